package reconcile

import (
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// Opening proposes a generation, has its shards made, and opens it. From then on the
// pool finishes the change, whatever becomes of this member.
type Opening struct {
	Proposal layout.Proposal
	// Notes returns the notes that go with a proposal. It may be nil.
	Notes func(*layout.Proposal) []layout.Note
	// Err says, at the end of the round, why the generation did not open.
	Err error
}

// Step implements Planner.
func (o *Opening) Step(v View, seen Observation) []Action {
	switch seen := seen.(type) {
	case nil:
		o.Proposal.At = v.Now.UTC().Truncate(time.Second)
		return []Action{Append{layout.Propose{Proposal: new(o.Proposal)}}}
	case Failed:
		return o.fail(v, seen)
	case Succeeded:
		switch recordOf(seen.Action).(type) {
		case layout.Propose:
			return o.open(v)
		case layout.Abandon:
			return o.cleanUp(v)
		}
	}
	return nil
}

// NeedsInlet reports whether a proposal is still open, and must make and bind its inlet. A layout
// that has shards of its own has done that already.
func NeedsInlet(state *layout.State, p *layout.Proposal) bool {
	current := state.Layouts[p.Queue]
	return state.Proposal(p.Spec.Generation.ID) != nil && (current == nil || current.Generation.Traits().External)
}

// WantsInlet reports whether the messages of an exchange are to reach this inlet, which a swap may have replaced.
func WantsInlet(state *layout.State, queue, inlet string) bool {
	l := state.Layouts[queue]
	if l != nil && l.Swap != nil {
		return inlet == l.Swap.To
	}
	return l != nil && slices.Contains(l.Inlets, inlet) || slices.ContainsFunc(state.Proposals, func(p layout.Proposal) bool {
		return slices.Contains(p.Spec.Inlets, inlet) && NeedsInlet(state, &p)
	})
}

func recordOf(action Action) layout.Record {
	appended, _ := action.(Append)
	return appended.Record
}

func (o *Opening) open(v View) (actions []Action) {
	for _, g := range v.State.Discarded {
		// While an earlier inlet is still bound, an exchange that hashes would give it a share of the messages.
		if o.Proposal.From == "" && g.Traits().External && strings.HasPrefix(g.ShardName(0), routing.Stem(o.Proposal.Queue)) {
			actions = append(actions, DeleteShards{&g})
		}
	}
	if o.Notes != nil {
		for _, note := range o.Notes(&o.Proposal) {
			actions = append(actions, Append{note})
		}
	}
	return append(actions, Prepare{&o.Proposal}, Append{layout.Open{Generation: o.Proposal.Spec.Generation.ID}})
}

func (o *Opening) fail(v View, failure Failed) []Action {
	if o.Err != nil {
		// The clean-up has failed too. The pool abandons a proposal that stays behind.
		return nil
	}
	_, proposing := recordOf(failure.Action).(layout.Propose)
	earlier := v.State.Seed(o.Proposal.Queue)
	if proposing && errors.Is(failure.Err, layout.ErrBusy) && o.Proposal.From == "" && earlier != nil {
		// Sidecars that meet a new name together build the same layout together.
		o.Proposal = *earlier
		return o.open(v)
	}
	o.Err = failure.Err
	if proposing {
		return nil
	}
	return []Action{Append{layout.Abandon{Generation: o.Proposal.Spec.Generation.ID}}}
}

// cleanUp removes what was made for the proposal, unless it did open after all.
func (o *Opening) cleanUp(v View) (actions []Action) {
	g := &o.Proposal.Spec.Generation
	if l := v.State.Layouts[o.Proposal.Queue]; l != nil && l.Has(g.ID) {
		o.Err = nil
		return nil
	}
	// The pool may have swept the proposal while this member was still making it.
	if inlets := o.Proposal.Spec.Inlets; o.Proposal.From == "" && len(inlets) == 1 && strings.HasPrefix(inlets[0], routing.Prefix) {
		// An inlet that stayed bound would take the exchange's messages, and nobody would read it.
		actions = append(actions, DeleteShards{new(layout.External("", routing.Plain, nil, inlets))})
	}
	if g.Disposable() && !v.State.Shares(g) {
		actions = append(actions, DeleteShards{g})
	}
	return actions
}
