package consume

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/settings"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// batchPatience is how long strict order may leave a consumer short before the status says so.
const batchPatience = 5 * time.Second

// Queue is the apps' consumers of one sharded queue on this sidecar.
type Queue struct {
	*sharded.Queue
	deadLetters *deadletter.Queue
	settings    *settings.Reader
	// attached counts the subscribers that take deliveries, for callers that must take no lock.
	attached atomic.Int32

	mu        sync.Mutex
	groups    []*group
	exclusive *Subscriber
	// locking counts the exclusive consumers that wait for the lock.
	locking                              int
	visitedAt, sidesVisitedAt, checkedAt time.Time
	errands                              []*Errand
	trouble                              trouble
}

// group is the consumers that share one position. It is under the Queue's lock.
type group struct {
	*Readers
	subscribers []*Subscriber
	// unread is what a private consumer has yet to read, the oldest first.
	unread []routing.Generation
	// registering is set while the log is being told of the group.
	registering bool
}

// NewQueue has no consumers yet.
func NewQueue(deadLetters *deadletter.Queue, reader *settings.Reader) *Queue {
	q := &Queue{Queue: deadLetters.Queue.Queue, deadLetters: deadLetters, settings: reader}
	q.PlanVisit()
	return q
}

// Attached counts this member's consumers, and the pollers that have asked lately. It takes no lock.
func (q *Queue) Attached() int { return int(q.attached.Load()) }

// Consumers counts the apps' consumers in the whole pool, as the broker would.
func (q *Queue) Consumers() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.VHost.Peers.Share(q.Layout()).Consumers + q.localConsumers()
}

func (q *Queue) localConsumers() (count int) {
	for _, g := range q.groups {
		for _, s := range g.subscribers {
			if !s.subscription.Pulls {
				count++
			}
		}
	}
	return count
}

// Readers lists those of every group.
func (q *Queue) Readers() (all []*Readers) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, g := range q.groups {
		all = append(all, g.Readers)
	}
	return all
}

// Group returns the readers of a group, or nil.
func (q *Queue) Group(name string) *Readers {
	q.mu.Lock()
	defer q.mu.Unlock()
	if g := q.group(name); g != nil {
		return g.Readers
	}
	return nil
}

func (q *Queue) group(name string) *group {
	if at := slices.IndexFunc(q.groups, func(g *group) bool { return g.spec.name == name }); at >= 0 {
		return q.groups[at]
	}
	return nil
}

func (q *Queue) groupFor(spec groupSpec) *group {
	g := q.group(spec.name)
	if g == nil {
		g = &group{Readers: newReaders(q.deadLetters, spec), unread: spec.history}
		q.groups = append(q.groups, g)
		q.applyRules(g)
		q.follow(g)
	}
	return g
}

// Follow brings the readers in line with the layout, which was previous before.
func (q *Queue) Follow(previous *layout.Layout) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.followAll()
	for _, g := range q.groups {
		g.DiscardPurged(previous)
	}
}

func (q *Queue) followAll() {
	for _, g := range q.groups {
		q.follow(g)
	}
	q.registerGroups()
}

func (q *Queue) follow(g *group) {
	l := q.Layout()
	known := reconcile.Group{Name: g.spec.name, Member: q.VHost.ID, DefaultGroup: q.DefaultGroupName(), Sides: q.Sides()}
	known.Suspended = q.VHost.Withdrawn() || l.Exclusive != "" && q.exclusive == nil
	for _, s := range g.subscribers {
		known.Prefetch += cmp.Or(s.consumer.Prefetch, layout.ExternalPrefetch)
	}
	if g.spec.role == forPrivate {
		g.unread = reconcile.Unread(l, g.unread)
		g.Follow(reconcile.PrivatePlan(l, known, g.unread))
	} else {
		g.Follow(reconcile.ConsumerPlan(l, known))
	}
}

// Close cancels the consumers of a queue that has ended.
func (q *Queue) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, g := range q.groups {
		q.evictAll(g)
		g.Close()
	}
}

// Tick lets time pass. Call it several times a second.
func (q *Queue) Tick(now time.Time) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.visit(now)
	q.lookForTrouble(now)
	q.groups = slices.DeleteFunc(q.groups, func(g *group) bool {
		g.Tick(now)
		if g.spec.role == forPrivate {
			q.moveOn(g)
		}
		// The default group stays, since purges name its messages by a sequence that must not start over.
		spent := len(g.subscribers) == 0 && g.spec.name != q.DefaultGroupName() && !g.IsReading()
		if spent {
			g.Close()
		}
		return spent
	})
	if now.Sub(q.checkedAt) >= meterInterval && len(q.groups) > 0 {
		q.checkedAt = now
		q.refreshReaders(now)
		q.checkStrictOrder(now)
	}
}

func (q *Queue) checkStrictOrder(now time.Time) {
	heldBack := false
	for _, g := range q.groups {
		g.Do(func(pool *consumerpool.Group) { heldBack = heldBack || pool.HeldBack(batchPatience, now) })
	}
	if !heldBack {
		q.Resolve(status.StrictOrderWaits)
		return
	}
	q.Raise(status.StrictOrderWaits, "a consumer has room and has settled nothing for a while, and `order: strict` holds back the next messages of its keys",
		"if the app acks in batches, set `order: key` and run `shardproxy reshard NAME --order key`; if its handler is only slow, nothing is wrong")
}
