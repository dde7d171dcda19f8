// Package hotkeys_test holds sidecars to what they promise about hot shards, hot
// keys and messages that keep failing.
package hotkeys_test

import (
	"fmt"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

func TestMain(m *testing.M) { rig.Main(m) }

func eachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	t.Parallel()
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			test(t, backend)
		})
	}
}

// orders is a sharded queue of that name, keyed by the header "key".
type orders struct {
	traffic.History
	t       *testing.T
	vhost   *rig.VHost
	policy  string
	sidecar *rig.Sidecar
	app     *amqp.Connection
}

func newOrders(t *testing.T, backend, settings string, arguments amqp.Table) *orders {
	o := &orders{t: t, vhost: rig.Shared(t).NewVHost(t)}
	o.policy = fmt.Sprintf(`- {queue: ^orders$, key: "header:key", backend: %s, %s}`, backend, settings)
	o.sidecar = o.anotherSidecar()
	o.app = o.sidecar.Dial(t)
	rig.DeclareQueue(t, o.app, "orders", arguments)
	return o
}

func (o *orders) anotherSidecar() *rig.Sidecar {
	return rig.StartSidecar(o.t, o.vhost, rig.SidecarOptions{Policies: o.policy})
}

func (o *orders) publisher(options traffic.PublisherOptions) *traffic.Publisher {
	options.Queue = "orders"
	return o.NewPublisher(o.t, o.app, options)
}

// publish sends count messages with these keys in turn.
func (o *orders) publish(count int, keys ...string) {
	o.publisher(traffic.PublisherOptions{KeyOf: inTurn(keys)}).Publish(o.t, count)
}

func inTurn(keys []string) func(int) string {
	return func(seq int) string { return keys[seq%len(keys)] }
}

func (o *orders) consume(count int, options traffic.ConsumerOptions) []*traffic.Consumer {
	options.Queue = "orders"
	consumers := make([]*traffic.Consumer, count)
	for i := range consumers {
		consumers[i] = o.Consume(o.t, o.app, options)
	}
	return consumers
}

func (o *orders) awaitAcked(count int) {
	o.t.Helper()
	o.Await(o.t, fmt.Sprint(count, " acks"), func(c traffic.Counts) bool { return c.Acked >= count })
}

func (o *orders) awaitStatus(what string, holds func(status.Queue) bool) (found status.Queue) {
	o.t.Helper()
	defer func() {
		if o.t.Failed() {
			o.t.Logf("the last status: %+v, advice %+v", found, found.Advice)
		}
	}()
	rig.Eventually(o.t, what, func() bool {
		queues := o.sidecar.Status(o.t).Queues
		if len(queues) != 1 {
			return false
		}
		found = queues[0]
		return holds(found)
	})
	return found
}

func (o *orders) command(args ...string) []string {
	return append(args, "--config", o.sidecar.ConfigFile)
}

// take removes the next message of an ordinary queue.
func (o *orders) take(queue string) (d amqp.Delivery) {
	o.t.Helper()
	channel := rig.Channel(o.t, o.vhost.Dial(o.t))
	rig.Eventually(o.t, "a message in "+queue, func() bool {
		var found bool
		d, found, _ = channel.Get(queue, true)
		return found
	})
	return d
}

// keysOn makes up keys that land on one shard.
func keysOn(shard, shards, count int) (keys []string) {
	placement := (&routing.Generation{Shards: shards}).Placement()
	for n := 0; len(keys) < count; n++ {
		if key := fmt.Sprint("buyer-", n); placement.Shard(key) == shard {
			keys = append(keys, key)
		}
	}
	return keys
}

func held(consumers []*traffic.Consumer) (messages, busy int) {
	for _, consumer := range consumers {
		n := consumer.Held()
		messages, busy = messages+n, busy+min(n, 1)
	}
	return messages, busy
}

func resume(consumers []*traffic.Consumer) {
	for _, consumer := range consumers {
		consumer.Resume()
	}
}
