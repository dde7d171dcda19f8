package routing

import (
	"regexp"
	"slices"
	"testing"
)

func TestExplain(t *testing.T) {
	all := regexp.MustCompile("")
	policies := Policies{
		{Kind: KindQueue, Pattern: all},
		{Kind: KindQueue, Pattern: regexp.MustCompile("^orders$"), Priority: 1},
		{Kind: KindQueue, Pattern: all, Priority: 1},
		{Kind: KindQueue, Pattern: all, Priority: 9, VHost: "/mirror"},
		{Kind: KindExchange, Pattern: all, Priority: 9},
	}
	reserved := slices.Repeat([]Outcome{ReservedName}, len(policies))
	for lookup, want := range map[[2]string][]Outcome{
		{"/", "orders"}:            {LowerPriority, Chosen, LowerPriority, WrongVHost, WrongKind},
		{"mirror", "orders.dlq"}:   {LowerPriority, WrongPattern, Chosen, WrongVHost, WrongKind},
		{"/mirror", "orders"}:      {LowerPriority, LowerPriority, LowerPriority, Chosen, WrongKind},
		{"/", "amq.gen-1"}:         reserved,
		{"/", "shardproxy.q.a"}:    reserved,
		{"/", "sharding: a - n@h"}: reserved,
		{"/", ""}:                  reserved,
	} {
		var got []Outcome
		for _, verdict := range policies.Explain(lookup[0], KindQueue, lookup[1]) {
			got = append(got, verdict.Outcome)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%q: got %v, want %v", lookup, got, want)
		}
	}
}
