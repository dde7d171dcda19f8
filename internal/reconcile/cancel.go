package reconcile

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// CancelTarget returns the generation whose shape a cancellation goes back to, or nil when
// no change is under way that has not been cancelled. Its shards are not used again, since
// new messages there would overtake those that the cancelled change has taken.
func CancelTarget(l *layout.Layout) *routing.Generation {
	olds := l.Olds()
	at := slices.IndexFunc(olds, func(old *layout.Old) bool { return !old.Cancelled })
	if at < 0 {
		return nil
	}
	return &olds[at].Generation
}

// Supersede readies a proposal to replace the change under way, if there is one. It
// reports false when that change must go further first.
func Supersede(l *layout.Layout, p *layout.Proposal, cancels bool) (ready bool) {
	p.Supersedes, p.Cancels = l.Old != nil, l.Old != nil && cancels
	return l.Old == nil || l.MaySupersede(&p.Spec.Generation)
}

// AbandonProposals calls off the changes of a queue that have not opened yet.
func AbandonProposals(state *layout.State, queue string) (script Script) {
	for _, p := range state.Proposals {
		if p.Queue == queue {
			script = append(script, Append{layout.Abandon{Generation: p.Spec.Generation.ID}})
		}
	}
	return script
}
