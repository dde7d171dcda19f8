package doctor

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

// maxNamed is how many connections a finding names.
const maxNamed = 5

// checkBindings finds what a sidecar's publishes pass by, as they go straight to a shard.
func (v *visit) checkBindings(ctx context.Context) error {
	for _, s := range v.subjects {
		if v.api == nil || s.layout.Kind != routing.KindExchange || !s.straight {
			continue
		}
		bindings, err := v.api.BindingsFrom(ctx, v.vhost, s.name)
		if err != nil {
			return err
		}
		for _, binding := range bindings {
			name, kind := binding.Destination, routing.KindExchange
			if !binding.ToExchange {
				kind = routing.KindQueue
				if name == s.name || routing.IsPluginShard(name) || strings.HasPrefix(name, routing.Stem(s.name)) {
					continue
				}
			}
			v.find(Fault, "other-binding", s.name, fmt.Sprintf("%s %q is bound to a hashing exchange, and misses what sidecars publish straight to the shards", kind, name),
				"unbind it, or shard the queue with a `queue` policy, which leaves the exchange's routing to the broker")
		}
	}
	return nil
}

// isDirect reports whether a connection is an app's own, with no sidecar in between.
func isDirect(c *management.Connection) bool {
	name, _ := c.Properties["connection_name"].(string)
	// The properties are missing for the first seconds of a connection.
	return len(c.Properties) > 0 && c.Properties["shardproxy"] == nil && !strings.HasPrefix(name, "shardproxy ")
}

func (v *visit) checkBypass(ctx context.Context) error {
	if v.api == nil || !slices.ContainsFunc(v.subjects, func(s *subject) bool { return s.logged }) {
		return nil
	}
	available, err := v.api.HasStatistics(ctx)
	if err != nil {
		return err
	}
	if !available {
		v.find(Note, "no-statistics", "", "the broker keeps no statistics, so apps that bypass the sidecars were not looked for",
			"to have that checked, set management.disable_stats and management_agent.disable_metrics_collector to false on the broker")
		return nil
	}
	connections, err := v.api.Connections(ctx, v.vhost)
	if err != nil {
		return err
	}
	connections = slices.DeleteFunc(connections, func(c *management.Connection) bool { return !isDirect(c) })
	publishers := describe(connections, func(c *management.Connection) bool { return c.Publishes })
	for _, s := range v.subjects {
		if !s.logged {
			continue
		}
		v.checkConsumers(s, connections)
		if err := v.checkInlet(ctx, s, publishers); err != nil {
			return err
		}
	}
	return nil
}

func (v *visit) checkConsumers(s *subject, connections []*management.Connection) {
	const fix = "point those apps at a sidecar"
	consumersOf := func(queues []string) string {
		return describe(connections, func(c *management.Connection) bool {
			return slices.ContainsFunc(c.Consumes, func(queue string) bool { return slices.Contains(queues, queue) })
		})
	}
	l := s.layout
	queues := slices.Clone(l.Inlets)
	for _, g := range l.Generations() {
		// Reading a stream takes nothing from its other readers.
		if !g.Traits().Positions {
			queues = append(queues, g.ShardNames()...)
		}
	}
	// The pool makes way for consumers of the real queue, unless several groups must each get its messages.
	makesWay := slices.Equal(l.Inlets, []string{s.name}) && (!l.Generation.Traits().Positions || len(l.Groups) <= 1)
	if makesWay || l.QueueType() == routing.StreamQueue {
		queues = slices.DeleteFunc(queues, func(queue string) bool { return queue == s.name })
	}
	if consumers := consumersOf(queues); consumers != "" {
		v.find(Fault, "consumer-bypass", s.name, "consumers with no sidecar take its messages out of order: "+consumers, fix)
	}
	if consumers := consumersOf([]string{s.name}); consumers != "" && makesWay && l.QueueType() != routing.StreamQueue {
		v.find(Warning, "direct-consumers", s.name, "it stays an ordinary queue, with no order by key, while these consume with no sidecar: "+consumers,
			fix+"; it is sharded when they have left, and nothing is lost meanwhile")
	}
}

func describe(connections []*management.Connection, wanted func(*management.Connection) bool) string {
	var names []string
	for _, c := range connections {
		if wanted(c) {
			names = append(names, fmt.Sprintf("user %q on %s", c.User, c.Name))
		}
	}
	if len(names) > maxNamed {
		names = append(names[:maxNamed], fmt.Sprintf("%d more", len(names)-maxNamed))
	}
	return strings.Join(names, ", ")
}
