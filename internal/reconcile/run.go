package reconcile

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
)

// View is all that a planner knows without asking the broker.
type View struct {
	State *layout.State
	// Layout is that of the queue in question. It is nil for work on the whole vhost.
	Layout *layout.Layout
	Sides  []layout.Side
	Now    time.Time
	Member
}

// Member is what a sidecar knows of itself and its pool. A command leaves most of it unset.
type Member struct {
	// Writer is its name in the control log, or "".
	Writer string
	// Unconfirmed says that it has publishes on their way by a route that is closed.
	Unconfirmed bool
	// Heartbeat is that of its connections to the broker.
	Heartbeat time.Duration
	// Blocked says that an alarm on the broker holds back the control log.
	Blocked bool
	// OlderPeers says that a sidecar of the first release is in the pool.
	OlderPeers bool

	// These are about the queue in question.
	Consumers, PeerConsumers        int
	ForwardsHere, ForwardsElsewhere bool
	DefaultGroup                    string
	// Forwarded counts the messages that this member has moved from the inlet.
	Forwarded uint64
	// Polled says that an app has lately asked this member for a message with basic.get.
	Polled bool
	// OnShards is what broker policies set on the shards themselves.
	OnShards layout.Settings
}

// Attended reports whether any sidecar is known to have a consumer.
func (m *Member) Attended() bool { return m.Consumers+m.PeerConsumers > 0 }

// Planner holds what one member remembers about one job.
type Planner interface {
	// Step gets the outcome of an action, or nil when only time has passed.
	Step(v View, seen Observation) []Action
}

// Script is a planner whose actions need no observations.
type Script []Action

// Step implements Planner.
func (s Script) Step(_ View, seen Observation) []Action {
	if seen != nil {
		return nil
	}
	return s
}

// Run is one round of a planner. Its actions are taken one at a time, in order.
type Run struct {
	planner Planner
	todo    []Action
}

// Start begins a round.
func Start(planner Planner, v View) *Run { return &Run{planner, planner.Step(v, nil)} }

// Next returns the action to take now, or nil at the end of the round.
func (r *Run) Next() Action {
	if len(r.todo) == 0 {
		return nil
	}
	return r.todo[0]
}

// Done takes the outcome of that action. After a failure, the actions that were to follow are dropped.
func (r *Run) Done(v View, seen Observation, err error) {
	action, rest := r.todo[0], r.todo[1:]
	switch {
	case err != nil:
		seen, rest = Failed{action, err}, nil
	case seen == nil:
		seen = Succeeded{action}
	}
	r.todo = slices.Concat(r.planner.Step(v, seen), rest)
}
