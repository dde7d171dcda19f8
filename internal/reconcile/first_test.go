package reconcile

import (
	"fmt"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

func TestFirst(t *testing.T) {
	queue := func(kind routing.QueueType) layout.Spec {
		return layout.Spec{Kind: routing.KindQueue, Arguments: queueType(kind)}
	}
	exchange := func(kind string) layout.Spec { return layout.Spec{Kind: routing.KindExchange, ExchangeType: kind} }
	const internal = "[shardproxy.q.orders.x-inlet]"
	classic, idle, consumed := queue(routing.ClassicQueue), Found{Queue: "orders"}, Found{Queue: "orders", Consumers: 1}
	orphans := Found{Queue: "orders", Orphans: &routing.Generation{Shards: 1, Base: "lost"}}
	for name, c := range map[string]struct {
		spec  layout.Spec
		found Found
		want  string
	}{
		"a queue":             {classic, idle, "classic, inlets [orders], after [orders]"},
		"a quorum queue":      {queue(routing.QuorumQueue), idle, "quorum, inlets [orders], after [orders]"},
		"direct consumers":    {classic, consumed, "plain, inlets [orders], later classic"},
		"those of a stream":   {queue(routing.StreamQueue), consumed, "stream, inlets [orders], after [orders]"},
		"shards with no log":  {classic, orphans, "classic, inlets [orders], after [lost-0]"},
		"the sharding plugin": {exchange(routing.ModulusHash), Found{PluginShards: []string{"a", "b"}}, "plugin, inlets []"},
		"an exchange":         {exchange(wire.Direct), Found{}, "classic, inlets " + internal + ", after " + internal},
		"a stand-in exchange": {exchange(wire.Fanout), Found{Hashed: true}, "classic, inlets " + internal + ", after " + internal + ", hashed"},
		"its app's own queue": {exchange(wire.Direct), idle, "classic, inlets [orders], after [orders], bound"},
		"a hashing exchange":  {exchange(routing.ModulusHash), idle, "classic, inlets [orders], after [orders]"},
	} {
		first := First("orders", &routing.Policy{Shards: 4, Key: routing.ByRoutingKey()}, c.spec, c.found, "x")
		got := fmt.Sprintf("%s, inlets %v", first.Shape.Generation.Backend, first.Proposal.Spec.Inlets)
		if before := first.Proposal.Before; before != nil {
			got += fmt.Sprint(", after ", before.ShardNames())
		}
		if first.Mark == routing.MarkAwaiting {
			got += ", later " + string(first.Later.Generation.Backend)
		}
		for _, fact := range first.Facts {
			got += ", " + string(fact)
		}
		expect(t, name, got, c.want)
	}
}

func TestFirstKeepsTheRetentionOfTheAppsStream(t *testing.T) {
	arguments := queueType(routing.StreamQueue).Append("x-max-age", wire.String("2h")).Append("x-max-length-bytes", wire.Long(1000))
	policy := &routing.Policy{Stream: routing.StreamSettings{MaxBytes: 5000}}
	stream := First("orders", policy, layout.Spec{Arguments: arguments}, Found{Queue: "orders"}, "x").Shape.Generation.Stream
	expect(t, "what the policy leaves open", stream.MaxAge, 2*time.Hour)
	expect(t, "what the policy sets", stream.MaxBytes, 5000)
}

func TestRedeclared(t *testing.T) {
	quorum, ttl := queueType(routing.QuorumQueue), number("x-message-ttl", 1000)
	for name, c := range map[string]struct {
		firstID, id string
		policy      *routing.Policy
		arguments   wire.Table
		// want is "" when the shards stay.
		want routing.Backend
	}{
		"the same":                   {"0a", "0a", &routing.Policy{}, nil, ""},
		"another type":               {"0a", "0a", &routing.Policy{}, quorum, routing.Quorum},
		"the policy names a backend": {"0a", "0a", &routing.Policy{Backend: routing.Classic}, quorum, ""},
		"an operator has chosen":     {"0a", "0b", &routing.Policy{}, quorum, ""},
		"no policy":                  {"0a", "0a", nil, quorum, ""},
		"streams take no weights":    {"0a", "0a", &routing.Policy{Weights: []int{1, 2}}, queueType(routing.StreamQueue), ""},
		"a TTL on bare shards":       {"0a", "0a", nil, ttl, ""},
		"a TTL in the shards":        {"a", "a", nil, ttl, routing.Classic},
		"priorities":                 {"0a", "0a", nil, number("x-max-priority", 5), routing.Classic},
	} {
		l := sharded(c.id, routing.Classic)
		l.ID = c.firstID
		var got routing.Backend
		if change := Redeclared(l, c.policy, layout.Spec{Arguments: c.arguments}); change != nil {
			got = change.Shape.Generation.Backend
			expect(t, name, change.Proposal.From, c.id)
		}
		expect(t, name, got, c.want)
	}
}
