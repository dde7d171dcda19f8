package layout

import (
	"errors"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

func TestSwapForwardsTheOldInletsFirst(t *testing.T) {
	for _, keep := range []bool{false, true} {
		generation := routing.Generation{ID: "g", Backend: routing.Classic, Shards: 1}
		state := &State{Layouts: map[string]*Layout{"q": {Name: "q", Spec: Spec{Generation: generation, Inlets: []string{"a", "b"}}}}}
		step := func(kind Type, swap Swap, verdict error, forwarded ...string) {
			t.Helper()
			var err error
			state, err = state.Apply(Record{Type: kind, Queue: "q", Generation: "g", Swap: &swap})
			if got := state.Layouts["q"].Forwarded(); !errors.Is(err, verdict) || !slices.Equal(got, forwarded) {
				t.Fatalf("%s %s gave %v and forwards %q, want %v and %q", kind, swap.ID, err, got, verdict, forwarded)
			}
		}
		swap := Swap{ID: "s", From: []string{"a", "b"}, To: "new", Keep: keep}
		step(TypeSwap, swap, nil, "a", "b")
		step(TypeSwap, Swap{ID: "rival", From: swap.From, To: "other"}, ErrBusy, "a", "b")
		if _, err := state.Apply(Record{Type: TypePropose, Proposal: &Proposal{Queue: "q", From: "g", Spec: Spec{Generation: routing.Generation{ID: "next"}}}}); !errors.Is(err, ErrBusy) {
			t.Errorf("a layout change during a swap gave %v", err)
		}
		step(TypeSeal, swap, nil)
		step(TypeUnseal, swap, nil, "a", "b")
		inlets, discarded := []string{"new"}, 1
		if keep {
			inlets, discarded = []string{"a", "b", "new"}, 0
		}
		step(TypeSwapped, swap, nil, inlets...)
		step(TypeSeal, swap, ErrStale, inlets...)
		if len(state.Discarded) != discarded {
			t.Errorf("with keep %v, %v is discarded", keep, state.Discarded)
		}
	}
}

func TestSpecFromBeforeASwapCannotUndoIt(t *testing.T) {
	h, seed := newHistory(t), proposal("", generation("a", routing.Classic, 1))
	seed.Proposal.Spec.Inlets = []string{"old"}
	h.accept(seed, about(TypeOpen, "a"))
	amendment, change := Record{Type: TypeAmend, Queue: queue, Spec: &h.layout().Spec}, proposal("a", generation("b", routing.Classic, 2))
	swap := func(kind Type) Record {
		return Record{Type: kind, Queue: queue, Generation: "a", Swap: &Swap{ID: "s", From: []string{"old"}, To: "new"}}
	}
	h.accept(change, swap(TypeSwap), swap(TypeSwapped))
	h.expect(ErrStale, amendment, about(TypeOpen, "b"))
	h.equal(h.layout().Inlets, `["new"]`)
}
