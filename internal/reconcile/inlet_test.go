package reconcile_test

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

func TestOnlyTheInletInUseIsBound(t *testing.T) {
	spec := func(inlet string) layout.Spec {
		return layout.Spec{Inlets: []string{inlet}, Generation: routing.Generation{ID: "g", Backend: routing.Classic}}
	}
	with := func(l *layout.Layout, proposals ...layout.Proposal) *layout.State {
		return &layout.State{Layouts: map[string]*layout.Layout{"orders": l}, Proposals: proposals}
	}
	proposal := layout.Proposal{Queue: "orders", Spec: spec("old")}
	for name, c := range map[string]struct {
		state  *layout.State
		wanted string
	}{
		"proposed":                   {with(nil, proposal), "old"},
		"abandoned":                  {with(nil), ""},
		"open":                       {with(&layout.Layout{Spec: spec("old")}), "old"},
		"being swapped":              {with(&layout.Layout{Spec: spec("old"), Swap: &layout.Swap{From: []string{"old"}, To: "new"}}), "new"},
		"swapped":                    {with(&layout.Layout{Spec: spec("new")}), "new"},
		"swapped, with an old rival": {with(&layout.Layout{Spec: spec("new")}, proposal), "new"},
	} {
		for _, inlet := range []string{"old", "new"} {
			if got := reconcile.WantsInlet(c.state, "orders", inlet); got != (inlet == c.wanted) {
				t.Errorf("%s: the %s inlet is wanted: %t", name, inlet, got)
			}
		}
	}
}
