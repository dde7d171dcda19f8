package layout_test

import (
	"reflect"
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// change checks what the planners make of the states that a layout change goes through.
type change struct {
	*testing.T
	state *layout.State
}

func shards(id string, kind routing.Backend) routing.Generation {
	return routing.Generation{ID: id, Backend: kind, Shards: 1, Base: id}
}

func propose(from string, g routing.Generation) layout.Propose {
	return layout.Propose{Proposal: &layout.Proposal{Queue: "q", From: from, Spec: layout.Spec{Generation: g}}}
}

func (c *change) accept(records ...layout.Record) {
	c.Helper()
	for _, record := range records {
		var err error
		if c.state, err = c.state.Apply(record); err != nil {
			c.Fatalf("%T: %v", record, err)
		}
	}
}

// needs takes nil for a change that only waits.
func (c *change) needs(want reconcile.Action) {
	c.Helper()
	var got reconcile.Action
	if actions := new(reconcile.Change).Step(reconcile.View{State: c.state, Layout: c.state.Layouts["q"]}, nil); len(actions) > 0 {
		got = actions[0]
	}
	if _, appends := want.(reconcile.Append); reflect.TypeOf(got) != reflect.TypeOf(want) || appends && got != want {
		c.Fatalf("the next action is %#v, want %#v", got, want)
	}
}

func (c *change) readsOldShard(group string, open bool, endRound int) {
	c.Helper()
	duty := reconcile.ConsumerPlan(c.state.Layouts["q"], reconcile.Group{Name: group}).Duties[0]
	if duty.Open[0] != open || duty.EndRound[0] != endRound {
		c.Fatalf("the old shard is open: %t, in round %d", duty.Open[0], duty.EndRound[0])
	}
}

var oldShards = layout.Ref{Queue: "q", Generation: "a"}

func TestPlannersFollowAChange(t *testing.T) {
	c := change{t, &layout.State{}}
	c.accept(propose("", shards("a", routing.Quorum)), layout.Open{Generation: "a"}, layout.Register{Writer: "w"})
	c.accept(propose("a", shards("b", routing.Quorum)), layout.Open{Generation: "b"})
	c.needs(nil)
	c.readsOldShard("", true, 0)

	c.accept(layout.Switched{Ref: oldShards, Writer: "w"})
	c.needs(reconcile.CountShards{})
	c.readsOldShard("", true, layout.Drained)

	c.accept(layout.Read{Ref: oldShards, Round: layout.Drained, Shards: []int{0}})
	c.needs(reconcile.CutOff{})
	c.readsOldShard("", true, 0)

	c.accept(layout.Cut{Ref: oldShards})
	c.needs(reconcile.CountShards{})
	c.readsOldShard("", true, layout.Emptied)

	c.accept(layout.Read{Ref: oldShards, Round: layout.Emptied, Shards: []int{0}})
	c.needs(reconcile.Append{Record: layout.Retire{Ref: oldShards}})
	c.readsOldShard("", true, 0)
}

func TestPlannersLeaveAnAdoptedQueueAfterOneRound(t *testing.T) {
	c, first := change{t, &layout.State{}}, propose("", shards("b", routing.Classic))
	first.Before = new(layout.External("a", routing.Plain, nil, []string{"q"}))
	c.accept(first, layout.Open{Generation: "b"}, layout.Read{Ref: oldShards, Round: layout.Drained, Shards: []int{0}})
	c.needs(reconcile.Append{Record: layout.Retire{Ref: oldShards}})
	c.readsOldShard("", false, 0)
}

func TestPlannersHaveALateGroupReadTheOldStream(t *testing.T) {
	c := change{t, &layout.State{}}
	c.accept(propose("", shards("a", routing.Stream)), layout.Open{Generation: "a"})
	c.accept(propose("a", shards("b", routing.Stream)), layout.Open{Generation: "b"}, layout.AddGroup{Queue: "q", Group: "billing"})
	c.readsOldShard("billing", true, layout.Drained)
}
