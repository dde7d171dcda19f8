package engine

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status/hotkeys"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// borrowedPrefetch is the window on queues that are not ours. It is the same
	// for consumers and for the forwarder, which take turns on an inlet.
	borrowedPrefetch = 500
	meterInterval    = time.Second
	hotKeyHalfLife   = 10 * time.Second
	// batchPatience is how long strict order may leave a consumer short before the status says so.
	batchPatience = 5 * time.Second
)

// groupSpec is how one group reads a stream. Queues know one group only.
type groupSpec struct {
	name            string
	start           routing.Start
	filter          []string
	matchUnfiltered bool
	// private marks the group of a single consumer that chose its own offset.
	private bool
	// forwards marks the stand-in group of the inlet's forwarder.
	forwards bool
	// history is where a private group starts out.
	history []routing.Generation
	// joined lists the generations that were under way when a new group came.
	joined []string
}

// reading is one group's share of a queue on this sidecar, and the
// consumerpool.Host of its state machine. It is under the queue's lock.
type reading struct {
	queue *Queue
	spec  groupSpec
	group *consumerpool.Group
	feeds []*feed
	// forwarder is set on the reading whose consumer moves the inlets to the shards.
	forwarder   *forwarder
	subscribers int
	// registering is set while the log is being told of the group.
	registering bool
	// trail is what a private reading has yet to read, the oldest first.
	trail []routing.Generation
	// logged holds the messages whose failures the control log counts.
	logged map[*consumerpool.Message]bool

	hotKeys            *hotkeys.Sketch
	meteredAt, decayed time.Time
	pastHandovers      uint64
	heldBack           bool
}

func newReading(q *Queue, spec groupSpec, order routing.Order) *reading {
	e := q.vhost.engine
	r := &reading{queue: q, spec: spec, trail: spec.history, logged: map[*consumerpool.Message]bool{}}
	settings := consumerpool.Settings{Self: e.member, Order: order, HandoverTimeout: e.config.HandoverTimeout, KeepsExpired: spec.forwards}
	r.group = consumerpool.NewGroup(settings, r)
	return r
}

// generations lists what the reading should read under a layout.
func (r *reading) generations(l *layout.Layout) []*routing.Generation {
	switch {
	case r.spec.private:
		return r.walkTrail(l)
	case r.forwarder == nil:
		return r.consumed(l)
	case inletsOf(l) == nil:
		return nil
	}
	// What the forwarder has read ahead does not count toward the real queue's length limit.
	inlets := inletsOf(l)
	inlets.Prefetch = r.forwarder.prefetch
	return []*routing.Generation{inlets}
}

// consumed lists the generations that apps' consumers read.
func (r *reading) consumed(l *layout.Layout) []*routing.Generation {
	generations := l.Generations()
	if isShared(l, &l.Generation) {
		// Reading no further ahead than the apps would leaves the rest to other consumers.
		shared := l.Generation
		shared.Prefetch = r.appetite()
		generations[len(generations)-1] = &shared
	}
	if l.Moving() {
		return generations[1:]
	}
	return generations
}

// appetite adds up the prefetch of the group's consumers.
func (r *reading) appetite() int {
	total := 0
	for s := range r.queue.subscribers {
		if s.reading == r {
			total += cmp.Or(s.subscription.Consumer.Prefetch, borrowedPrefetch)
		}
	}
	return min(max(1, total), routing.MaxPrefetch)
}

// inletsOf describes the inlets that are forwarded now as a generation, or is nil.
func inletsOf(l *layout.Layout) *routing.Generation {
	if len(l.Forwarded()) == 0 {
		return nil
	}
	return borrow(l.ID+inletSuffix, routing.Plain, l.Generation.Key, l.Forwarded())
}

func borrow(id string, kind routing.Backend, key routing.Key, queues []string) *routing.Generation {
	return &routing.Generation{ID: id, Backend: kind, Shards: len(queues), Key: key, Prefetch: borrowedPrefetch, Queues: queues}
}

// follow brings the feeds, their gates and their keys in line with a layout.
func (r *reading) follow(l *layout.Layout) {
	q := r.queue
	if q.ctx.Err() != nil {
		return
	}
	idle := l.Exclusive != "" && q.exclusive == nil
	if r.forwarder == nil {
		r.group.Retries = consumerpool.Retries{MaxDeliveries: l.MaxDeliveries, Delay: l.RetryDelay}
		r.group.SetOrder(l.Order)
	} else {
		r.forwarder.review(time.Now())
		idle, r.group.Flushes = r.forwarder.resting, !l.Generation.Backend.Borrowed()
	}
	r.group.Suspend(q.vhost.engine.stopping.Load() || q.vhost.outdated.Load() || idle)
	for _, f := range r.feeds {
		f.leaving = true
	}
	for _, g := range r.generations(l) {
		f := r.feedFor(l, g)
		f.leaving = false
		switch {
		case r.spec.private:
			followPrivate(f, l)
		case l.Old != nil && g == &l.Old.Generation:
			r.followOld(f, l)
		default:
			r.followCurrent(f, l)
		}
	}
	for _, f := range r.feeds {
		for _, shard := range f.unit.Shards {
			if f.leaving {
				shard.SetGate(false)
			}
		}
	}
}

func (r *reading) followCurrent(f *feed, l *layout.Layout) {
	// The inlets outlive a change of key.
	f.rekey(l.Generation.Key)
	gates := l.Gates(r.spec.name)
	for i, shard := range f.unit.Shards {
		shard.SetGate(r.forwarder != nil || gates[i])
	}
}

func (r *reading) followOld(f *feed, l *layout.Layout) {
	old := l.Old
	if old.Finer {
		f.rekey(l.Generation.Key)
	}
	reads := old.Generation.Backend == routing.Stream || r.inheritsQueue(l)
	for i, shard := range f.unit.Shards {
		duty := old.Duty(r.spec.name, i)
		shard.SetGate(duty.Open && reads)
		shard.WantEnd(duty.Round)
	}
}

// rekey starts the readers again, so that no lanes of two keys are in use at once.
func (f *feed) rekey(key routing.Key) {
	if f.key.Equal(key) {
		return
	}
	f.key = key
	for _, shard := range f.unit.Shards {
		shard.Restart()
	}
}

// inheritsQueue reports whether the group gets the backlog of a queue that
// becomes a stream. Any other would take those messages from the usual consumers.
func (r *reading) inheritsQueue(l *layout.Layout) bool {
	usual := r.queue.defaultGroup().name
	_, usualReads := l.Groups[usual]
	return r.spec.name == usual || !usualReads || l.Generation.Backend != routing.Stream
}

// Position is the name under which a group's place in a stream is saved.
func Position(l *layout.Layout, g *routing.Generation, group string) string {
	if g.Backend != routing.Stream {
		return ""
	}
	return positionIn(group, l.Groups[group])
}

func positionIn(group, epoch string) string {
	if epoch == "" {
		return group
	}
	return group + "#" + epoch
}

func (s *groupSpec) position(l *layout.Layout, g *routing.Generation) string {
	if s.private {
		return s.name
	}
	return Position(l, g, s.name)
}

func unitKey(l *layout.Layout, g *routing.Generation, group string) string {
	key := g.ID + "/" + strconv.Itoa(g.Shards) + "/" + group + "/" + Position(l, g, group)
	if g.Backend.Borrowed() {
		// The set of borrowed queues can change within a generation.
		key += "/" + strconv.FormatUint(uint64(routing.Hash(strings.Join(g.Queues, "\n"))), 36)
	}
	return key
}

func (r *reading) feedFor(l *layout.Layout, g *routing.Generation) *feed {
	key := unitKey(l, g, r.spec.name)
	if isShared(l, g) {
		key += "/" + r.queue.vhost.engine.member
	}
	if g.Backend.Borrowed() && g.Prefetch != borrowedPrefetch {
		key += "/" + strconv.Itoa(g.Prefetch)
	}
	for _, f := range r.feeds {
		if f.unit.Key == key {
			return f
		}
	}
	f := newFeed(r, l, g, r.group.AddUnit(key, g.Shards))
	r.feeds = append(r.feeds, f)
	return f
}

func (r *reading) dropFeeds(unwanted func(*feed) bool) {
	r.feeds = slices.DeleteFunc(r.feeds, func(f *feed) bool {
		if !unwanted(f) {
			return false
		}
		r.pastHandovers += f.handovers()
		r.group.RemoveUnit(f.unit)
		r.queue.vhost.tasks.Go(f.source.Close)
		return true
	})
}

func (r *reading) tick(now time.Time) {
	r.dropFeeds(func(f *feed) bool { return f.leaving && !f.unit.Reading() })
	if r.spec.private {
		r.moveOn()
	}
	if r.forwarder != nil && r.forwarder.review(now) {
		r.follow(r.queue.Layout())
	}
	r.group.Tick(now)
	if now.Sub(r.meteredAt) >= meterInterval && r.forwarder == nil {
		r.meteredAt = now
		r.refreshReaders(now)
		r.heldBack = r.group.HeldBack(batchPatience, now)
		for _, f := range r.feeds {
			f.measure(now)
		}
	}
	if r.hotKeys != nil && now.Sub(r.decayed) >= hotKeyHalfLife {
		r.decayed = now
		r.hotKeys.Decay()
	}
}

func feedOf(shard *consumerpool.Shard) *feed { return shard.Unit.Source.(*feed) }

// Open implements consumerpool.Host.
func (r *reading) Open(subscription *consumerpool.Subscription) backend.Reader {
	return feedOf(subscription.Shard()).open(subscription)
}

// Freed implements consumerpool.Host.
func (r *reading) Freed(m *consumerpool.Message, settled bool) {
	if !settled && m.Failures > 0 {
		r.recordFailures(m, m.Failures)
	} else if settled && r.logged[m] {
		r.recordFailures(m, 0)
	}
	delete(r.logged, m)
	f := feedOf(m.Shard())
	if !settled && m.Redelivered {
		f.sinks[m.Shard().Index].handBack(m)
	}
	if !settled && m.Expiry.At != 0 && f.streamed {
		r.queue.visitBy(m.Expiry.At)
	}
	f.account.Add(-m.Weight)
	// Messages are allocated in batches, so one that stays must not keep the others' bytes.
	m.Delivery = backend.Delivery{}
}

// Emptied implements consumerpool.Host.
func (r *reading) Emptied(shard *consumerpool.Shard, round int) {
	if r.spec.private {
		feedOf(shard).ended[shard.Index] = true
		return
	}
	r.queue.vhost.tell(layout.Read{Ref: layout.Ref{Queue: r.queue.name, Generation: feedOf(shard).generation.ID}, Group: r.spec.name, Round: round, Shards: []int{shard.Index}})
}

// ClaimChanged implements consumerpool.Host.
func (r *reading) ClaimChanged() { r.queue.vhost.engine.pool.dirty.raise() }
