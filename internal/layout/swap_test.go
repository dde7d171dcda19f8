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
		step := func(record Record, verdict error, want ...string) {
			t.Helper()
			var err error
			state, err = state.Apply(record)
			if got := forwarded(state.Layouts["q"]); !errors.Is(err, verdict) || !slices.Equal(got, want) {
				t.Fatalf("%T gave %v and forwards %q, want %v and %q", record, err, got, verdict, want)
			}
		}
		swap := Swap{ID: "s", From: []string{"a", "b"}, To: "new", Keep: keep}
		step(BeginSwap{Ref{"q", "g"}, &swap}, nil, "a", "b")
		step(BeginSwap{Ref{"q", "g"}, &Swap{ID: "rival", From: swap.From, To: "other"}}, ErrBusy, "a", "b")
		if _, err := state.Apply(Propose{Proposal: &Proposal{Queue: "q", From: "g", Spec: Spec{Generation: routing.Generation{ID: "next"}}}}); !errors.Is(err, ErrBusy) {
			t.Errorf("a layout change during a swap gave %v", err)
		}
		step(Seal{"q", &swap}, nil)
		step(Unseal{"q", &swap}, nil, "a", "b")
		inlets, discarded := []string{"new"}, 1
		if keep {
			inlets, discarded = []string{"a", "b", "new"}, 0
		}
		step(Swapped{"q", &swap}, nil, inlets...)
		step(Seal{"q", &swap}, ErrStale, inlets...)
		if len(state.Discarded) != discarded {
			t.Errorf("with keep %v, %v is discarded", keep, state.Discarded)
		}
	}
}

func TestSpecFromBeforeASwapCannotUndoIt(t *testing.T) {
	h, seed := newHistory(t), proposal("", generation("a", routing.Classic, 1))
	seed.Spec.Inlets = []string{"old"}
	h.accept(seed, Open{"a"})
	amendment, change := Amend{Queue: queue, Spec: &h.layout().Spec}, proposal("a", generation("b", routing.Classic, 2))
	swap := &Swap{ID: "s", From: []string{"old"}, To: "new"}
	h.accept(change, BeginSwap{ref("a"), swap}, Swapped{queue, swap})
	h.expect(ErrStale, amendment, Open{"b"})
	h.equal(h.layout().Inlets, `["new"]`)
}
