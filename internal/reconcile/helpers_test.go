package reconcile

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

var start = time.Unix(1e9, 0)

// generation has two shards that shardproxy made and named.
func generation(id string, kind routing.Backend) routing.Generation {
	return routing.Generation{ID: id, Backend: kind, Shards: 2, Key: routing.ByRoutingKey(), Prefetch: 10, Base: routing.Stem("orders") + id}
}

// sharded is a queue at rest in its first generation.
func sharded(id string, kind routing.Backend) *layout.Layout {
	spec := layout.Spec{Kind: routing.KindQueue, Generation: generation(id, kind), Order: routing.OrderKey, Inlets: []string{"orders"}}
	return &layout.Layout{Name: "orders", ID: id, Spec: spec}
}

func viewOf(l *layout.Layout) View {
	state := &layout.State{Layouts: map[string]*layout.Layout{l.Name: l}}
	return View{State: state, Layout: l, Now: start, Member: Member{OnShards: layout.SettingsOf(nil)}}
}

func number(name string, n int64) wire.Table { return wire.Table{}.Append(name, wire.Long(n)) }

func queueType(kind routing.QueueType) wire.Table {
	return wire.Table{}.Append("x-queue-type", wire.String(string(kind)))
}

// round runs a planner once and describes its actions. The function answer may be nil.
func round(planner Planner, v View, answer func(Action) (Observation, error)) string {
	var taken []string
	for run := Start(planner, v); run.Next() != nil; {
		var seen Observation
		var err error
		if answer != nil {
			seen, err = answer(run.Next())
		}
		taken = append(taken, describe(run.Next()))
		run.Done(v, seen, err)
	}
	return strings.Join(taken, ", ")
}

func describe(action Action) string {
	switch a := action.(type) {
	case Append:
		return fmt.Sprintf("%T", a.Record)
	case Reshape:
		return "reshape with mark " + string(a.Mark)
	case CountShards:
		return fmt.Sprintf("count %s for %s", a.Source.ID, cmp.Or(a.Read.Group, "all"))
	case DeleteShards:
		return "delete " + a.Generation.ShardName(0)
	case Report:
		if a.Cause == "" {
			return "resolve " + a.Code
		}
		return "raise " + a.Code
	}
	return strings.TrimPrefix(fmt.Sprintf("%T", action), "reconcile.")
}

func expect[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %+v\nwant %+v", what, got, want)
	}
}
