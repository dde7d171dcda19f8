package reconcile

import (
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// looksBeforeSeal in a row must find the old inlets empty, so that a busy one is not sealed between two messages.
const looksBeforeSeal = 2

// Swap finishes the replacement of inlets. It ends when the old ones have neither
// messages nor readers, since counts leave out what a reader holds.
type Swap struct {
	// moved is the ID of the swap whose bindings this member has moved.
	moved      string
	emptyLooks int
}

// Step implements Planner.
func (s *Swap) Step(v View, seen Observation) []Action {
	swap := v.Layout.Swap
	if swap == nil || v.Blocked {
		return nil
	}
	switch seen := seen.(type) {
	case nil:
		if s.moved != swap.ID {
			return []Action{MoveBindings{swap}, CountInlets{swap}}
		}
		return []Action{CountInlets{swap}}
	case Succeeded:
		if action, ok := seen.Action.(MoveBindings); ok {
			*s = Swap{moved: action.Swap.ID}
		}
	case InletsCounted:
		return s.judge(v.Layout, seen)
	case ProvedEmpty:
		return []Action{RemoveSwitch(seen), Append{layout.Swapped(sealOf(v.Layout, seen.Swap))}}
	}
	return nil
}

func sealOf(l *layout.Layout, swap *layout.Swap) layout.Seal {
	return layout.Seal{Queue: l.Name, Swap: &layout.Swap{ID: swap.ID}}
}

// judge goes by the swap as it was before the count, since a later seal says nothing about that count.
func (s *Swap) judge(l *layout.Layout, counted InletsCounted) []Action {
	swap := counted.Swap
	s.emptyLooks++
	if counted.Messages > 0 {
		s.emptyLooks = 0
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
	}
	return []Action{ProveEmpty{swap}}
}

// MayGetRealQueue reports whether a real queue could take the place of the layout's internal inlet now.
func MayGetRealQueue(l *layout.Layout) bool {
	// The shards outlive their consumers, and so must the queue in front of them.
	lasts := layout.WhyUnshardable(false, false, l.DeclaredArguments()) == ""
	return lasts && !l.HasRealQueue() && l.Old == nil && l.Swap == nil && len(l.Inlets) == 1 && !routing.IsPluginShard(l.Inlets[0])
}
