package engine

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/origin"
)

// Queue is one sharded queue as this sidecar works on it.
type Queue struct {
	vhost  *VHost
	name   string
	layout atomic.Pointer[layout.Layout]
	route  atomic.Pointer[Route]
	ctx    context.Context
	cancel context.CancelFunc
	// driven makes this sidecar advance the queue's layout change without
	// waiting to see whether another does.
	driven    atomic.Bool
	damaged   atomic.Bool
	restoring atomic.Bool
	counters  struct {
		keyless, late, parked, deadLettered, forwarded, bypassed, overtaken atomic.Uint64
	}

	mu sync.Mutex
	// readings holds one entry for each group, after the one for the inlets.
	readings    []*reading
	subscribers map[*Subscriber]struct{}
	exclusive   *Subscriber
	oldRoute    *Route
	// locking counts the exclusive consumers that wait for the lock.
	locking  int
	slowPath slowPath
	// backlogs is the last poll, which was of all shards or of this member's.
	backlogs  map[backlogKey]backlog
	polledAt  time.Time
	polledAll bool
	burials   []burial
	burying   bool
}

func newQueue(v *VHost, l *layout.Layout) *Queue {
	q := &Queue{vhost: v, name: l.Name, subscribers: map[*Subscriber]struct{}{}}
	q.ctx, q.cancel = context.WithCancel(v.ctx)
	q.layout.Store(l)
	q.route.Store(newRoute(q, &l.Generation))
	v.resolve(problemNotSharded, l.Name)
	q.reviewSettings(l)
	q.change(func() {
		if !v.engine.command {
			q.readings = append(q.readings, newForwarder(q))
		}
		q.followLayout()
	})
	return q
}

// Layout returns the queue's current layout.
func (q *Queue) Layout() *layout.Layout { return q.layout.Load() }

// Drive has this sidecar advance the queue's layout change without delay.
func (q *Queue) Drive() {
	q.driven.Store(true)
	q.vhost.upkeep.raise()
}

// Repair has the shards and the inlet declared again, because one seems to be missing.
func (q *Queue) Repair() {
	q.damaged.Store(true)
	q.restoreRealQueue()
	q.vhost.upkeep.raise()
}

// Bypassed counts a publish that was left to the inlet.
func (q *Queue) Bypassed() { q.counters.bypassed.Add(1) }

func (q *Queue) carrier() origin.Carrier {
	return origin.Carrier{Secret: q.vhost.log.State().Secret, Queue: q.name, Exchange: q.Layout().Exchange()}
}

// change runs under the queue's lock, then lets each group act on the result.
func (q *Queue) change(apply func()) {
	q.mu.Lock()
	defer q.mu.Unlock()
	apply()
	now := time.Now()
	for _, r := range q.readings {
		r.group.Advance(now)
	}
}

func (q *Queue) adopt(next *layout.Layout) {
	q.change(func() {
		previous := q.layout.Swap(next)
		if previous.Generation.ID != next.Generation.ID {
			q.oldRoute = q.route.Swap(newRoute(q, &next.Generation))
			q.vhost.closeRoute(q.oldRoute)
			q.vhost.engine.logger.Info("publishing to a new layout", "vhost", q.vhost.name, "queue", q.name,
				"backend", next.Generation.Backend, "shards", next.Generation.Shards, "key", next.Generation.Key.String())
		}
		if previous.Old != nil && next.Old == nil {
			q.driven.Store(false)
		}
		q.followLayout()
		q.registerGroups()
		if !reflect.DeepEqual(previous.Purge, next.Purge) {
			q.discardPurged(next.Purge)
		}
	})
	q.reviewSettings(next)
}

func (q *Queue) followLayout() {
	for _, r := range q.readings {
		r.follow(q.Layout())
	}
}

// remove stops all work on a queue that is deleted, or whose vhost closes.
func (q *Queue) remove() {
	q.cancel()
	q.vhost.closeRoute(q.route.Load())
	q.vhost.engine.problems.clear("", q.vhost.name, q.name)
	q.change(func() {
		for s := range q.subscribers {
			s.evict()
		}
		for _, r := range q.readings {
			r.dropFeeds(func(*feed) bool { return true })
		}
	})
}

func (q *Queue) tick() {
	q.mu.Lock()
	defer q.mu.Unlock()
	now := time.Now()
	q.readings = slices.DeleteFunc(q.readings, func(r *reading) bool {
		r.tick(now)
		if !r.isSpent() {
			return false
		}
		r.dropFeeds(func(*feed) bool { return true })
		return true
	})
}

func (q *Queue) isReading() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return slices.ContainsFunc(q.readings, func(r *reading) bool {
		return slices.ContainsFunc(r.feeds, func(f *feed) bool { return f.unit.Reading() })
	})
}

// reviewSettings tells the operator where the layout may not be what was meant.
func (q *Queue) reviewSettings(l *layout.Layout) {
	v := q.vhost
	if v.engine.command {
		return
	}
	if l.Unknown && !l.Generation.Backend.Borrowed() {
		v.raise(problemUnknownSettings, q.name,
			"AMQP cannot tell the broker policies on this name, nor an existing queue's arguments: any dead-lettering, TTL or length limit set that way does NOT reach the shards",
			"set `management`, or give the policy `arguments` ({} if there are none), then run `shardproxy reshard` on the queue")
	} else {
		v.resolve(problemUnknownSettings, q.name)
	}
	if difference := l.Difference(v.Policy(l.Kind, q.name)); difference != "" {
		v.raise(problemPolicyDiffers, q.name, difference,
			"the control log rules: change the layout with `shardproxy reshard` or `migrate`, or bring the policy up to date")
	} else {
		v.resolve(problemPolicyDiffers, q.name)
	}
}
