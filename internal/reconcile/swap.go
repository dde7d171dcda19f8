package reconcile

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// looksBeforeSeal in a row must find the old inlets empty, so that a busy one is not sealed between two messages.
	looksBeforeSeal = 2
	// One look at the fences could fall between two forwarders, of which the second takes what the first hands back.
	looksAtFences = 2
	// A fence with no consumer has leaked after this time and this many heartbeats. By then a
	// living reader has given it up, and the broker has dropped a frozen one.
	fenceLeaksAfter, fenceLeaksAfterHeartbeats = 15 * time.Second, 3
)

// Swap finishes the replacement of inlets. It ends when the old ones have neither
// messages nor readers, since counts leave out what a reader holds. A forwarder that is
// stopping has cancelled its consumer and still holds messages, so only its fence shows it.
type Swap struct {
	// moved is the ID of the swap whose bindings this member has moved.
	moved      string
	emptyLooks int
	// fencedSince is when a fence was first seen on old inlets that look unused.
	fencedSince time.Time
	// These say how often this round has looked at the fences, and whether it has seen one.
	fenceLooks int
	fenced     bool
}

// Step implements Planner.
func (s *Swap) Step(v View, seen Observation) []Action {
	swap := v.Layout.Swap
	if swap == nil || v.Blocked {
		return nil
	}
	switch seen := seen.(type) {
	case nil:
		s.fenceLooks, s.fenced = 0, false
		if s.moved != swap.ID {
			return []Action{MoveBindings{swap}, CountInlets{swap}}
		}
		return []Action{CountInlets{swap}}
	case Succeeded:
		if action, ok := seen.Action.(MoveBindings); ok {
			*s = Swap{moved: action.Swap.ID}
		}
	case InletsCounted:
		return s.judge(v, seen)
	case FenceChecked:
		s.fenced = s.fenced || seen.Fenced
		if s.fenced && s.fencedSince.IsZero() {
			s.fencedSince = v.Now
		}
	case ProvedEmpty:
		return []Action{RemoveSwitch(seen), Append{layout.Swapped(sealOf(v.Layout, seen.Swap))}}
	}
	return nil
}

func sealOf(l *layout.Layout, swap *layout.Swap) layout.Seal {
	return layout.Seal{Queue: l.Name, Swap: &layout.Swap{ID: swap.ID}}
}

// judge goes by the swap as it was before the count, since a later seal says nothing about that count.
func (s *Swap) judge(v View, counted InletsCounted) []Action {
	l, swap := v.Layout, counted.Swap
	s.emptyLooks++
	if counted.Messages > 0 {
		s.emptyLooks = 0
	}
	if counted.Messages+counted.Consumers > 0 {
		s.fencedSince = time.Time{}
	}
	switch {
	case counted.Messages > 0 && swap.Sealed:
		return []Action{Append{layout.Unseal(sealOf(l, swap))}}
	case s.emptyLooks < looksBeforeSeal:
		return nil
	case !swap.Sealed:
		return []Action{Append{sealOf(l, swap)}}
	case counted.Consumers > 0:
		return nil
	case s.fenceLooks < looksAtFences:
		return s.checkFences(swap)
	case s.fenced && v.Now.Sub(s.fencedSince) < fenceLeaksAfter+fenceLeaksAfterHeartbeats*v.Heartbeat:
		return nil
	}
	return []Action{ProveEmpty{swap}}
}

// checkFences ends with another count, since a reader that has just left may have handed messages back.
func (s *Swap) checkFences(swap *layout.Swap) (actions []Action) {
	s.fenceLooks++
	for _, inlet := range swap.From {
		actions = append(actions, CheckFence{Queue: inlet})
	}
	return append(actions, CountInlets{swap})
}

// MayGetRealQueue reports whether a real queue could take the place of the layout's internal inlet now.
func MayGetRealQueue(l *layout.Layout) bool {
	// The shards outlive their consumers, and so must the queue in front of them.
	lasts := layout.WhyUnshardable(false, false, l.DeclaredArguments()) == ""
	return lasts && !l.HasRealQueue() && l.Old == nil && l.Swap == nil && len(l.Inlets) == 1 && !routing.IsPluginShard(l.Inlets[0])
}
