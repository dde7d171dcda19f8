package reconcile

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

func TestAMemberThatLagsDoesNotMakeSweptShardsAgain(t *testing.T) {
	changing, finished := sharded("0new", routing.Classic), sharded("0new", routing.Classic)
	changing.Old = &layout.Old{Generation: generation("0old", routing.Classic)}
	missing := ShardsCounted{CountShards{Read: layout.Read{Ref: refOf(changing, changing.Old), Round: layout.Drained, Shards: []int{0}}}, []backend.Backlog{{Gone: true}}}

	for l, want := range map[*layout.Layout]int{changing: 1, finished: 0} {
		var change Change
		actions := change.Step(viewOf(changing), missing)
		if len(actions) != 1 || actions[0] != (ReadLog{"0old"}) {
			t.Fatalf("for a missing shard: %+v", actions)
		}
		expect(t, "declares after reading the log", len(change.Step(viewOf(l), Succeeded{actions[0]})), want)
	}
}

func TestACountFinishesNoPartitionWhoseSideQueueIsStillClosed(t *testing.T) {
	l := sharded("0new", routing.Stream)
	l.Old = &layout.Old{Generation: generation("0old", routing.Stream)}
	empty := ShardsCounted{count(l, &l.Old.Generation, layout.Read{Ref: refOf(l, l.Old), Round: layout.Drained, Shards: []int{0}}), []backend.Backlog{{}}}

	for stage, want := range map[layout.Stage]int{layout.SideMade: 0, layout.SideOpen: 1} {
		v := viewOf(l)
		v.Sides = []layout.Side{{From: "0old", Stage: stage}}
		expect(t, "records", len(new(Change).Step(v, empty)), want)
	}
}
