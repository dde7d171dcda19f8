package sharded

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// Queue is one sharded queue. Every field is safe to use without a lock.
type Queue struct {
	VHost *VHost
	Name  string
	// From lists the exchanges whose publishes this member routes straight to the shards.
	From []string
	// Ctx ends when the queue is deleted, or its vhost closes.
	Ctx context.Context
	// Run takes a planner through one round. It is set before the queue is used.
	Run func(context.Context, reconcile.Planner) error

	Counters struct {
		Keyless, Late, Parked, DeadLettered, Straight, Forwarded, Bypassed, Overtaken atomic.Uint64
	}
	// ShardPolicies is never nil.
	ShardPolicies atomic.Pointer[ShardPolicies]

	// Each of these is raised by whoever notices the need, and lowered by the loop that meets it.
	// Damaged says that a shard or the inlet seems to be missing, SettingsStale that the
	// broker's settings must be read again, and VisitDue by when the shards must be read.
	Damaged, SettingsStale atomic.Bool
	VisitDue               atomic.Int64
	// InletCaughtUp says that the real queue was empty when this member last had nobody forward it.
	InletCaughtUp atomic.Bool

	cancel   context.CancelFunc
	layout   atomic.Pointer[layout.Layout]
	sides    atomic.Pointer[[]layout.Side]
	settings atomic.Pointer[layout.Settings]
	pauses   atomic.Pointer[[]layout.Pause]
}

// ShardPolicies is what the broker's policies do to the current generation's own shards.
// Catch-all policies match their names, whether or not they match the queue's.
type ShardPolicies struct {
	layout.Settings
	MaxAge time.Duration
}

// NewQueue starts from a layout that is new to this member.
func NewQueue(v *VHost, l *layout.Layout, sides []layout.Side) *Queue {
	q := &Queue{VHost: v, Name: l.Name}
	q.Ctx, q.cancel = context.WithCancel(v.Ctx)
	if policy := v.Policy(l.Kind, l.Name); policy != nil {
		q.From = policy.From
	}
	q.Adopt(l, sides)
	return q
}

// Adopt makes a layout and its side queues the current ones.
func (q *Queue) Adopt(l *layout.Layout, sides []layout.Side) {
	q.sides.Store(&sides)
	q.settings.Store(new(layout.SettingsOf(l.Arguments)))
	previous := q.layout.Swap(l)
	if previous == nil || previous.Generation.ID != l.Generation.ID {
		q.ShardPolicies.Store(&ShardPolicies{Settings: layout.SettingsOf(nil)})
		q.VHost.SettingsDue.Raise()
	}
}

// End cancels Ctx, and drops the queue's problems.
func (q *Queue) End() {
	q.cancel()
	q.Resolve("")
}

// Layout returns the queue's current layout.
func (q *Queue) Layout() *layout.Layout { return q.layout.Load() }

// Sides lists the side queues. They are at least as new as a Layout that was returned before.
func (q *Queue) Sides() []layout.Side { return *q.sides.Load() }

// Side returns the side queue with this ID, or nil.
func (q *Queue) Side(id string) *layout.Side {
	sides := q.Sides()
	if at := slices.IndexFunc(sides, func(side layout.Side) bool { return side.ID() == id }); at >= 0 {
		return &sides[at]
	}
	return nil
}

// Settings are the queue's own, as its layout records them.
func (q *Queue) Settings() *layout.Settings { return q.settings.Load() }

// AdoptPauses reports whether they differ from those before.
func (q *Queue) AdoptPauses(pauses []layout.Pause) (changed bool) {
	if reflect.DeepEqual(pauses, q.Pauses()) {
		return false
	}
	q.pauses.Store(&pauses)
	return true
}

// Pauses lists those of all groups. The list never changes.
func (q *Queue) Pauses() []layout.Pause {
	if pauses := q.pauses.Load(); pauses != nil {
		return *pauses
	}
	return nil
}

// IsPaused reports whether a group is to get no message at all.
func (q *Queue) IsPaused(group string) bool {
	return slices.ContainsFunc(q.Pauses(), func(p layout.Pause) bool { return p.Key == "" && p.Covers(group) })
}

// Holds reports whether a fact is stated of the layout.
func (q *Queue) Holds(fact layout.Fact) bool { return q.VHost.Log.State().Holds(fact, q.Layout().ID) }

// DefaultGroup is the group of this member's consumers that name none, and where it starts.
func (q *Queue) DefaultGroup() (string, routing.Start) {
	if policy := q.VHost.Policy(q.Layout().Kind, q.Name); policy != nil {
		return policy.Group, policy.Start
	}
	return "", routing.Start{}
}

// DefaultGroupName is DefaultGroup without the start.
func (q *Queue) DefaultGroupName() string {
	name, _ := q.DefaultGroup()
	return name
}

// Carrier wraps and unwraps what the queue's messages carry across republishing.
func (q *Queue) Carrier() origin.Carrier {
	return origin.Carrier{Secret: q.VHost.Log.State().Secret, Queue: q.Name, Exchange: q.Layout().Exchange()}
}

// Repair has the shards and the inlet declared again, because one seems to be missing.
func (q *Queue) Repair() {
	q.Damaged.Store(true)
	q.VHost.Upkeep.Raise()
}

// VisitBy has the shards read no later than this, in Unix milliseconds, even if no
// consumer wants them. A stream does not expire messages by itself.
func (q *Queue) VisitBy(at int64) {
	for {
		due := q.VisitDue.Load()
		if due != 0 && due <= at || q.VisitDue.CompareAndSwap(due, at) {
			return
		}
	}
}

// Backlogs asks the broker about all of these shards, for a group. It fails when one of our own is missing.
func (q *Queue) Backlogs(ctx context.Context, s backend.Shards, group string) ([]backend.Backlog, error) {
	backlogs, err := q.VHost.Backend(s.Backend).Count(ctx, s, q.Layout().Position(&s, group), s.All())
	if at := slices.IndexFunc(backlogs, func(b backend.Backlog) bool { return b.Gone }); err == nil && at >= 0 && !s.External {
		return nil, fmt.Errorf("%q: %w", s.Names[at], backend.ErrGone)
	}
	return backlogs, err
}

// Raise reports a problem of the queue.
func (q *Queue) Raise(code, cause, remedy string) { q.VHost.Raise(code, q.Name, cause, remedy) }

// Resolve ends a problem.
func (q *Queue) Resolve(code string) { q.VHost.Problems.Clear(code, q.VHost.Name, q.Name) }

// Say logs a line about the queue.
func (q *Queue) Say(level slog.Level, message string, args ...any) {
	q.VHost.Logger.Log(q.Ctx, level, message, append([]any{"vhost", q.VHost.Name, "queue", q.Name}, args...)...)
}
