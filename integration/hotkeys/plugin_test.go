package hotkeys_test

import (
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestReplayThroughTheShardingPlugin(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	vhost := rig.StartNode(t, rig.Options{Plugins: []string{"rabbitmq_sharding"}}).NewVHost(t)
	rig.Check(t, "declare", rig.Channel(t, vhost.Dial(t)).ExchangeDeclare("orders", "x-modulus-hash", true, false, false, false, nil))
	rig.Check(t, "set the policy", rig.Done(vhost.Management.PutPolicy(vhost.Name, "shard", rabbithole.Policy{
		Pattern: "^orders$", ApplyTo: "exchanges", Definition: rabbithole.PolicyDefinition{"shards-per-node": 2},
	})))
	o := &orders{t: t, vhost: vhost, policy: `- {exchange: ^orders$, max_deliveries: 1}`}
	o.sidecar = o.anotherSidecar()
	o.app = o.sidecar.Dial(t)
	rig.DeclareQueue(t, o.app, "orders", nil)
	o.NewPublisher(t, o.app, traffic.PublisherOptions{Exchange: "orders"}).Publish(t, 20)
	o.park(20)
	if backend := o.sidecar.Status(t).Queues[0].Generations[0].Backend; backend != "plugin" {
		t.Fatalf("the backend is %s", backend)
	}
	o.dlq("replay", "orders")
	o.consume(1, traffic.ConsumerOptions{Decide: func(d traffic.Delivery) traffic.Verdict {
		if d.Exchange != "orders" || d.RoutingKey != d.Key {
			t.Errorf("%v came from %q with key %q", d.Message, d.Exchange, d.RoutingKey)
		}
		return traffic.Ack
	}})
	o.AwaitAll(t)
	// The plugin's queues have no way to carry the redelivered flag.
	o.Check(t, traffic.Flagged)
}
