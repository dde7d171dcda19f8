package engine

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
)

// Queue is one sharded queue as this sidecar works on it.
type Queue struct {
	vhost  *VHost
	name   string
	layout atomic.Pointer[layout.Layout]
	route  atomic.Pointer[Route]
	// settings follow the layout, and shardPolicies the broker.
	settings      atomic.Pointer[layout.Settings]
	shardPolicies atomic.Pointer[shardPolicies]
	// These names are needed for each message, and never change.
	rejectExchange, hashedNote string

	ctx    context.Context
	cancel context.CancelFunc
	// driven makes this sidecar advance the queue's layout change without
	// waiting to see whether another does.
	driven    atomic.Bool
	damaged   atomic.Bool
	restoring atomic.Bool
	// settingsDoubted has the broker's settings read again.
	settingsDoubted atomic.Bool
	// inletCaughtUp says that the real queue was empty when this member last had nobody forward it.
	inletCaughtUp      atomic.Bool
	moving             atomic.Bool
	moveFailure        atomic.Pointer[string]
	realQueueRefusedAt atomic.Pointer[time.Time]
	// visitDue is in Unix milliseconds, or 0.
	visitDue atomic.Int64
	room     room
	slowPath slowPath

	// askingSettings guards the times at which dead-lettering last asked the broker.
	askingSettings                    sync.Mutex
	settingsAskedAt, settingsFailedAt time.Time

	counters struct {
		keyless, late, parked, deadLettered, forwarded, bypassed, overtaken atomic.Uint64
	}

	mu sync.Mutex
	// readings holds one entry for each group, after the one for the inlets.
	readings []*reading
	// forwarder is nil in a command.
	forwarder   *forwarder
	subscribers map[*Subscriber]struct{}
	exclusive   *Subscriber
	oldRoute    *Route
	// locking counts the exclusive consumers that wait for the lock.
	locking   int
	visitedAt time.Time
	// backlogs is the last poll, which was of all shards or of this member's.
	backlogs  map[backlogKey]backlog
	polledAt  time.Time
	polledAll bool
	burials   []*consumerpool.Message
	burying   bool
	heldBack  bool
}

func newQueue(v *VHost, l *layout.Layout) *Queue {
	q := &Queue{
		vhost: v, name: l.Name, subscribers: map[*Subscriber]struct{}{},
		rejectExchange: rejectExchange(l), hashedNote: layoutNote(l.ID, string(hashedExchange)),
	}
	q.settings.Store(new(layout.SettingsOf(l.Arguments)))
	q.shardPolicies.Store(noShardPolicies())
	q.ctx, q.cancel = context.WithCancel(v.ctx)
	q.layout.Store(l)
	q.route.Store(newRoute(q, &l.Generation))
	v.resolve(problemNotSharded, l.Name)
	v.resolve(problemRefused, l.Name)
	v.policiesDue.raise()
	q.planVisit()
	q.reviewSettings(l)
	q.change(func() {
		if !v.engine.command {
			q.readings = append(q.readings, newForwarder(q))
			q.forwarder = q.readings[0].forwarder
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
		q.settings.Store(new(layout.SettingsOf(next.Arguments)))
		if previous.Generation.ID != next.Generation.ID {
			q.shardPolicies.Store(noShardPolicies())
			q.vhost.policiesDue.raise()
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
	now, heldBack := time.Now(), false
	q.visit(now)
	defer func() { q.reportHeldBack(heldBack) }()
	q.readings = slices.DeleteFunc(q.readings, func(r *reading) bool {
		r.tick(now)
		heldBack = heldBack || r.heldBack
		if !r.isSpent() {
			return false
		}
		r.dropFeeds(func(*feed) bool { return true })
		return true
	})
}

func (q *Queue) reportHeldBack(heldBack bool) {
	switch {
	case heldBack == q.heldBack:
	case heldBack:
		q.vhost.raise(problemHeldBack, q.name,
			"a consumer has room and has settled nothing for a while, and `order: strict` holds back the next messages of its keys",
			"if the app acks in batches, set `order: key` and run `shardproxy reshard NAME --order key`; if its handler is only slow, nothing is wrong")
	default:
		q.vhost.resolve(problemHeldBack, q.name)
	}
	q.heldBack = heldBack
}

func (q *Queue) hasSubscribers() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.subscribers) > 0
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
			"the broker's policies on this name cannot be read, so a TTL or a length limit set that way holds only for messages in the real queue",
			"set `management`, or give the policy `arguments` ({} if there are none) and run `shardproxy reshard` on the queue")
	} else {
		v.resolve(problemUnknownSettings, q.name)
	}
	if l.AwaitsTakeOver() {
		v.raise(problemDirectConsumers, q.name, "the queue is not sharded while it has consumers that bypass the sidecars, so keys keep no order",
			"point them at a sidecar; the take-over follows when they have left and an app consumes through a sidecar")
	} else if l.Old != nil {
		v.resolve(problemDirectConsumers, q.name)
	}
	if difference := l.Difference(v.Policy(l.Kind, q.name)); difference != "" {
		v.raise(problemPolicyDiffers, q.name, difference,
			"the control log rules: change the layout with `shardproxy reshard` or `migrate`, or bring the policy up to date")
	} else {
		v.resolve(problemPolicyDiffers, q.name)
	}
}
