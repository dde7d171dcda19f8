package reconcile

import (
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestOpeningRemovesWhatARefusedProposalMade(t *testing.T) {
	const internal, shards = "shardproxy.q.orders.x-inlet", "delete shardproxy.q.orders.0b-0"
	for name, c := range map[string]struct{ id, from, inlet, want string }{
		"a first layout's own inlet": {"0b", "", internal, ", delete " + internal + ", " + shards},
		"never the real queue":       {"0b", "", "orders", ", " + shards},
		"never an inlet in use":      {"0b", "0a", internal, ", " + shards},
		"nothing if another opened":  {"0a", "", internal, ""},
	} {
		spec := layout.Spec{Generation: generation(c.id, routing.Classic), Inlets: []string{c.inlet}}
		opening := &Opening{Proposal: layout.Proposal{Queue: "orders", From: c.from, Spec: spec}}
		taken := round(opening, viewOf(sharded("0a", routing.Classic)), func(action Action) (Observation, error) {
			if _, opens := recordOf(action).(layout.Open); opens {
				return nil, layout.ErrStale
			}
			return nil, nil
		})
		expect(t, name, strings.TrimPrefix(taken, "layout.Propose, Prepare, layout.Open, layout.Abandon"), c.want)
	}
}

func TestAFirstLayoutRemovesAnAbandonedInletBeforeItBindsItsOwn(t *testing.T) {
	const abandoned = "shardproxy.q.orders.x-inlet"
	v := View{State: &layout.State{Discarded: []routing.Generation{
		layout.External("x", routing.Plain, nil, []string{abandoned}),
		layout.External("y", routing.Plain, nil, []string{"shardproxy.q.other.y-inlet"}),
	}}}
	opening := &Opening{Proposal: layout.Proposal{Queue: "orders", Spec: layout.Spec{Generation: generation("0b", routing.Classic)}}}
	taken := round(opening, v, func(Action) (Observation, error) { return nil, nil })
	expect(t, "the round", taken, "layout.Propose, delete "+abandoned+", Prepare, layout.Open")
}
