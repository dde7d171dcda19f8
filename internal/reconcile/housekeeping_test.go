package reconcile

import (
	"fmt"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

func TestReview(t *testing.T) {
	awaiting := func(l *layout.Layout) {
		l.Unknown, l.Generation = true, layout.External("8a", routing.Plain, l.Generation.Key, l.Inlets)
	}
	known, agrees := "resolve "+status.SettingsUnknown, ", resolve "+status.PolicyDiffers
	for name, c := range map[string]struct {
		edit func(*layout.Layout)
		want string
	}{
		"as the policy says":   {func(*layout.Layout) {}, known + agrees},
		"unknown settings":     {func(l *layout.Layout) { l.Unknown = true }, "raise " + status.SettingsUnknown + agrees},
		"other shards":         {func(l *layout.Layout) { l.Generation.Shards = 3 }, known + ", raise " + status.PolicyDiffers},
		"awaiting a take-over": {awaiting, known + agrees + ", raise " + status.DirectConsumers},
		"being taken over":     {func(l *layout.Layout) { l.Old = &layout.Old{} }, known + agrees + ", resolve " + status.DirectConsumers},
	} {
		l := sharded("0a", routing.Classic)
		c.edit(l)
		expect(t, name, round(Review(l, &routing.Policy{Shards: 2, Key: routing.ByRoutingKey()}), viewOf(l), nil), c.want)
	}
}

func TestAddPluginQueues(t *testing.T) {
	const a, b = routing.PluginPrefix + "a", routing.PluginPrefix + "b"
	asShards, weighted, asInlets := sharded("p", routing.Plugin), sharded("p", routing.Plugin), sharded("0a", routing.Stream)
	asShards.Generation, asShards.Inlets = layout.External("p", routing.Plugin, routing.ByRoutingKey(), []string{a}), nil
	weighted.Spec = asShards.Spec
	weighted.Generation.Weights = []int{2}
	asInlets.Inlets = []string{a}
	for name, c := range map[string]struct {
		layout *layout.Layout
		found  []string
		want   string
	}{
		"nothing new":                  {asShards, []string{a}, ""},
		"a new shard goes last":        {asShards, []string{b, a}, "2 shards [sharding: a sharding: b], inlets []"},
		"it would have no weight":      {weighted, []string{a, b}, ""},
		"an inlet after the migration": {asInlets, []string{a, b}, "2 shards [], inlets [sharding: a sharding: b]"},
	} {
		got := ""
		for _, action := range AddPluginQueues(c.layout, slices.Clone(c.found)) {
			spec := recordOf(action).(layout.Amend).Spec
			got += fmt.Sprintf("%d shards %v, inlets %v", spec.Generation.Shards, spec.Generation.Queues, spec.Inlets)
		}
		expect(t, name, got, c.want)
	}
}
