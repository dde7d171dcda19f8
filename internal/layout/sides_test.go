package layout

import (
	"os"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

func stateWithSide(t *testing.T) *State {
	stored, err := os.ReadFile("testdata/side-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	l := &Layout{Name: "orders", ID: "0layout", Spec: Spec{Generation: routing.Generation{ID: "0stream", Backend: routing.Stream, Shards: 4}}}
	l.Groups = map[string]string{"billing": "epoch"}
	return &State{Layouts: map[string]*Layout{"orders": l}, Notes: map[string][]byte{"sides/0side": stored, "0side/made": {1}}}
}

func TestStoredSideQueueOpens(t *testing.T) {
	source, _ := routing.ParseKeySource("header:key")
	want := Side{
		Queue: "orders", Layout: "0layout", Key: KeyHash("1042"), KeyText: "1042", From: "0stream", Shard: 3,
		Generation: routing.Generation{ID: "0side", Backend: routing.Quorum, Shards: 1, Key: routing.Key{source}, Prefetch: 100, Base: "shardproxy.q.orders.0side"},
		Grouped:    true, Group: "billing", Epoch: "epoch", Ahead: []string{"17"}, After: []string{"0earlier"},
		At: time.Date(2026, 1, 31, 8, 0, 0, 0, time.UTC), Stage: SideMade,
	}
	if got := stateWithSide(t).Sides(); !reflect.DeepEqual(got, []Side{want}) {
		t.Errorf("got %+v\nwant %+v", got, want)
	}
}

func TestWhatEndsASideQueue(t *testing.T) {
	for name, c := range map[string]struct {
		records []Record
		want    Stage
	}{
		"a stage that comes late": {[]Record{SideCut.Of("0side"), SideOpen.Of("0side")}, SideCut},
		"a reset of its group":    {[]Record{AddGroup{Queue: "orders", Group: "billing", Epoch: "next"}}, SideRead},
		"a reset of another":      {[]Record{AddGroup{Queue: "orders", Group: "audit", Epoch: "next"}}, SideMade},
	} {
		state := stateWithSide(t)
		for _, record := range c.records {
			state, _ = state.Apply(record)
		}
		if got := state.Sides()[0].Stage; got != c.want || len(state.OrphanNotes()) > 0 {
			t.Errorf("%s: stage %d, want %d; orphans %v", name, got, c.want, state.OrphanNotes())
		}
	}
	state, err := stateWithSide(t).Apply(Delete{Ref{Queue: "orders", Generation: "0layout"}})
	if err != nil || len(state.Notes) > 0 || !slices.ContainsFunc(state.Discarded, func(g routing.Generation) bool { return g.ID == "0side" }) {
		t.Errorf("after the queue's deletion: %+v, %v", state, err)
	}
}
