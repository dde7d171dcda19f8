package engine

import (
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// messageOverhead is about what a held message costs beside its own bytes.
	messageOverhead = 384
	// failuresBeforeProblem lets a reader fail a few times, as in a leader election.
	failuresBeforeProblem = 3
)

// feed is the readers of one generation for one group.
type feed struct {
	reading    *reading
	generation routing.Generation
	// streamed is set when the shards are read over the stream protocol.
	streamed bool
	// shared is set when every sidecar reads the real queue, as ordinary consumers would.
	shared bool
	// position names the group's place in a stream.
	position string
	sinks    []*sink
	unit     *consumerpool.Unit
	source   backend.Source
	account  *budget.Account

	// key is what new readers dispatch by.
	key     routing.Key
	leaving bool
	// next is, for each shard, one more than the last id that its reader gave.
	next     []uint64
	blocked  map[int]string
	failures int
	meter    consumerpool.LoadMeter
	loads    map[int]uint32
	// ended holds the shards that a private reading has read to their end.
	ended map[int]bool
}

// isStreamed also holds for the inlet of a queue that the app declared as a stream.
func isStreamed(l *layout.Layout, g *routing.Generation) bool {
	return g.Backend == routing.Stream || g.Backend == routing.Plain && l.QueueType() == routing.Stream
}

// isShared reports whether a generation is the real queue of a queue that is not sharded now.
func isShared(l *layout.Layout, g *routing.Generation) bool {
	return g.Backend == routing.Plain && g.ID == l.Generation.ID && !isStreamed(l, g)
}

// frontsOf lists the front queues that a generation may have. The layout may be nil for shards.
func frontsOf(l *layout.Layout, g *routing.Generation) []string {
	takenOver := l != nil && l.Old != nil && l.Old.Generation.ID == g.ID && g.Backend == routing.Plain && l.QueueType() == routing.Quorum
	if takenOver || g.Has(routing.MarkGuarded) {
		return queuebackend.FrontNames(g)
	}
	return nil
}

func newFeed(r *reading, l *layout.Layout, g *routing.Generation, unit *consumerpool.Unit) *feed {
	q := r.queue
	f := &feed{
		reading: r, generation: *g, streamed: isStreamed(l, g), shared: isShared(l, g), position: r.spec.position(l, g), unit: unit, key: g.Key,
		account: q.vhost.engine.budget.Account(), sinks: make([]*sink, g.Shards), next: make([]uint64, g.Shards),
		blocked: map[int]string{}, ended: map[int]bool{},
	}
	unit.Source = f
	f.source = q.newSource(l, &f.generation, r.spec, f.account, func(shard int, reason string) {
		q.change(func() { f.blocked[shard] = reason })
	})
	return f
}

func (q *Queue) newSource(l *layout.Layout, g *routing.Generation, group groupSpec, account *budget.Account, blocked func(int, string)) backend.Source {
	v := q.vhost
	if isStreamed(l, g) {
		options := streambackend.SourceOptions{
			Group: group.position(l, g), Account: account, Notes: controllog.Notes{Log: v.log, Generation: g.ID},
			Owed: group.isOwed(g), Overtaken: func(int) { q.counters.overtaken.Add(1) },
		}
		if g.Backend == routing.Stream {
			options.Filter, options.MatchUnfiltered = group.filter, group.matchUnfiltered
		}
		return v.streams.NewSource(*g, options)
	}
	options := queuebackend.SourceOptions{
		Dialer: v.engine.dialer, VHost: v.name, Generation: *g, Account: account, Publisher: v.publisher,
		Fenced: g.Backend.Borrowed() && !isShared(l, g) || g.Has(routing.MarkGuarded), Logger: v.engine.logger, Blocked: blocked,
		Quorum: g.Backend == routing.Quorum || g.Backend == routing.Plain && l.QueueType() == routing.Quorum,
	}
	if isShared(l, g) && l.AwaitsTakeOver() {
		options.Roll = rollName(q.name, g)
	}
	if frontsOf(l, g) != nil {
		options.Front = &queuebackend.Front{
			Topology: v.topology,
			Wanted:   func() bool { return q.wantsFront(g) },
			Repack:   func(shard int, d backend.Delivery) wire.Message { return q.repack(g, shard, d) },
		}
	}
	return queuebackend.NewSource(options)
}

// wantsFront is false once nobody will read a generation's front queues again. After
// a take-over, what is left in the real queue is the forwarder's.
func (q *Queue) wantsFront(g *routing.Generation) bool {
	l := q.Layout()
	if l.Old == nil || l.Old.Generation.ID != g.ID {
		return l.Generation.ID == g.ID && q.ctx.Err() == nil
	}
	return !g.Backend.Borrowed() || l.Old.Done("", 0) < layout.Drained
}

func (f *feed) handovers() uint64 {
	var total uint64
	for _, shard := range f.unit.Shards {
		total += shard.Handovers
	}
	return total
}

func (f *feed) measure(now time.Time) {
	claim := f.unit.Claim()
	// An idle queue never shows as active, but its load of 0 counts.
	for _, shard := range slices.Compact(slices.Sorted(slices.Values(append(claim.Active, claim.Owned...)))) {
		f.meter.Observe(shard, f.unit.Shards[shard].Settled, now)
	}
	if loads := f.meter.Loads(); !maps.Equal(loads, f.loads) {
		f.loads = loads
		f.reading.ClaimChanged()
	}
}
