package reconcile

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestUnread(t *testing.T) {
	first := generation("0a", routing.Stream)
	leaving, kept := &layout.Old{Generation: first}, []routing.Generation{first}
	for name, c := range map[string]struct {
		current routing.Generation
		old     *layout.Old
		kept    []routing.Generation
		want    string
	}{
		"no change":                  {first, nil, nil, "0a"},
		"a change to another stream": {generation("0b", routing.Stream), leaving, nil, "0a 0b"},
		"the old stream is kept":     {generation("0b", routing.Stream), nil, kept, "0a 0b"},
		"the old stream is released": {generation("0b", routing.Stream), nil, nil, "0b"},
		"queues are never added":     {generation("0b", routing.Quorum), leaving, nil, "0a"},
		"no stream is left":          {generation("0b", routing.Quorum), nil, nil, ""},
	} {
		l := sharded("0a", routing.Stream)
		l.Generation, l.Old, l.Kept = c.current, c.old, c.kept
		var ids []string
		for _, g := range Unread(l, Unread(l, []routing.Generation{first})) {
			ids = append(ids, g.ID)
		}
		expect(t, name, strings.Join(ids, " "), c.want)
	}
	expect(t, "a consumer that has finished", len(Unread(sharded("0a", routing.Stream), nil)), 0)
}

func TestPrivatePlan(t *testing.T) {
	old, current := generation("0a", routing.Stream), generation("0b", routing.Stream)
	both := []routing.Generation{old, current}
	for name, c := range map[string]struct {
		old    *layout.Old
		unread []routing.Generation
		want   string
	}{
		"the current stream has no end": {nil, both[1:], "0b as private, open [true true], end [0 0]"},
		"nor one that still has writers": {
			&layout.Old{Generation: old, Writers: []string{"w"}}, both, "0a as private, open [true true], end [0 0]",
		},
		"all have switched": {&layout.Old{Generation: old}, both, "0a as private, open [true true], end [1 1]"},
		"a kept stream":     {nil, both, "0a as private, open [true true], end [1 1]"},
		"nothing to read":   {nil, nil, ""},
	} {
		l, got := sharded("0b", routing.Stream), ""
		l.Old = c.old
		for _, d := range PrivatePlan(l, Group{Name: "private"}, c.unread).Duties {
			got += fmt.Sprintf("%s as %s, open %v, end %v", d.Source.ID, d.Position, d.Open, d.EndRound)
		}
		expect(t, name, got, c.want)
	}
}

func TestOldShardsThatAreReadByAFinerKeySetNothingAside(t *testing.T) {
	region, err := routing.ParseKeySource("header:region")
	if err != nil {
		t.Fatal(err)
	}
	for _, finer := range []bool{false, true} {
		l := sharded("0new", routing.Quorum)
		l.Old = &layout.Old{Generation: generation("0old", routing.Quorum), Finer: finer}
		l.Old.Generation.Key = routing.Key{region}
		expect(t, "sets aside", ConsumerPlan(l, Group{}).Duties[0].SetsAside, !finer)
	}
}
