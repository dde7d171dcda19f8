// Package mainjob_test holds one sidecar to its main job: unchanged apps get a
// sharded queue on every backend.
package mainjob_test

import (
	"fmt"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestMain(m *testing.M) { rig.Main(m) }

func eachBackend(t *testing.T, test func(t *testing.T, backend string)) {
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) { test(t, backend) })
	}
}

func start(t *testing.T, policies string, args ...any) (*rig.VHost, *rig.Sidecar) {
	vhost := rig.Shared(t).NewVHost(t)
	return vhost, rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: fmt.Sprintf(policies, args...)})
}

const ordersPolicy = `- {queue: ^orders$, key: "header:key", shards: 4, backend: %s}`

func TestQueuePolicyKeepsOrderAcrossConsumers(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		_, sidecar := start(t, ordersPolicy, backend)
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, "orders", nil)
		var history traffic.History
		for _, mode := range []traffic.Mode{traffic.Confirms, traffic.NoConfirms, traffic.Transactions} {
			history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders", Mode: mode}).Publish(t, 1000)
		}
		var consumers []*traffic.Consumer
		for range 6 {
			consumers = append(consumers, history.Consume(t, sidecar.Dial(t), traffic.ConsumerOptions{
				Queue: "orders", Prefetch: 5, Paused: true,
				Decide: func(d traffic.Delivery) traffic.Verdict {
					if d.Exchange != "" || d.RoutingKey != "orders" {
						t.Errorf("delivered from %q with key %q", d.Exchange, d.RoutingKey)
					}
					return traffic.Ack
				},
			}))
		}
		for _, consumer := range consumers {
			rig.Eventually(t, "more consumers than shards each get a full window", func() bool { return consumer.Held() == 5 })
		}
		for _, consumer := range consumers {
			consumer.Resume()
		}
		history.AwaitAll(t)
		history.Check(t)
		history.CheckNoRepeats(t)
		for _, shard := range sidecar.Shards(t, "orders") {
			if shard.Published == 0 {
				t.Errorf("shard %s got nothing", shard.Name)
			}
		}
	})
}

func TestExchangePolicyKeepsNames(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		_, sidecar := start(t, `- {exchange: ^events$, shards: 3, backend: %s}`, backend)
		app := sidecar.Dial(t)
		rig.Check(t, "declare", rig.Channel(t, app).ExchangeDeclare("events", "x-modulus-hash", true, false, false, false, nil))
		rig.DeclareQueue(t, app, "events", nil)
		var history traffic.History
		history.Consume(t, app, traffic.ConsumerOptions{Queue: "events", Decide: func(d traffic.Delivery) traffic.Verdict {
			if d.Exchange != "events" || d.RoutingKey != d.Key {
				t.Errorf("%v came from %q with key %q", d.Message, d.Exchange, d.RoutingKey)
			}
			return traffic.Ack
		}})
		history.NewPublisher(t, app, traffic.PublisherOptions{Exchange: "events"}).Publish(t, 2000)
		history.AwaitAll(t)
		history.Check(t)
		history.CheckNoRepeats(t)
	})
}

func TestRequeueAndReject(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		vhost, sidecar := start(t, ordersPolicy, backend)
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, "rejects", nil)
		rig.DeclareQueue(t, app, "orders", amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "rejects"})
		var history traffic.History
		history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 300)
		history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders", Decide: func(d traffic.Delivery) traffic.Verdict {
			switch {
			case d.Seq%3 == 0 && !d.Redelivered:
				return traffic.Requeue
			case d.Seq%3 == 1:
				return traffic.Reject
			}
			return traffic.Ack
		}})
		history.Await(t, "the acks", func(c traffic.Counts) bool { return c.Acked == 200 })
		direct := rig.Channel(t, vhost.Dial(t))
		rig.Eventually(t, "the dead letters", func() bool {
			rejects, err := direct.QueueDeclarePassive("rejects", true, false, false, false, nil)
			return err == nil && rejects.Messages == 100
		})
		history.Check(t)
		if repeats := history.Counts().Repeats; repeats != 100 {
			t.Errorf("%d messages came again, want the 100 that were requeued", repeats)
		}
	})
}

func TestLayoutAndPositionOutliveTheSidecar(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		vhost, first := start(t, ordersPolicy, backend)
		app := first.Dial(t)
		rig.DeclareQueue(t, app, "orders", nil)
		var history traffic.History
		history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 3000)
		consumer := history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders", Prefetch: 10})
		history.Await(t, "some acks", func(c traffic.Counts) bool { return c.Acked > 200 })
		consumer.Stop(t)
		rig.Check(t, "close", app.Close())
		first.Stop(t)

		// This one has no policy at all: the control log rules.
		second := rig.StartSidecar(t, vhost, rig.SidecarOptions{})
		app = second.Dial(t)
		history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 500)
		history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
		history.AwaitAll(t)
		history.Check(t)
		history.CheckNoRepeats(t)
	})
}

func TestBacklogOfAnExistingQueueComesFirst(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		vhost, sidecar := start(t, ordersPolicy, backend)
		rig.DeclareQueue(t, vhost.Dial(t), "orders", nil)
		var history traffic.History
		publisher := history.NewPublisher(t, sidecar.Dial(t), traffic.PublisherOptions{Queue: "orders"})
		direct := history.NewPublisher(t, vhost.Dial(t), traffic.PublisherOptions{Queue: "orders"})
		publisher.Publish(t, 2000)
		stop, stopDirect := publisher.Start(t, 1000), direct.Start(t, 500)
		history.Consume(t, sidecar.Dial(t), traffic.ConsumerOptions{Queue: "orders"})
		rig.Eventually(t, "the inlet to be forwarded", func() bool {
			queues := sidecar.Status(t).Queues
			return len(queues) == 1 && queues[0].InletForwarded > 100
		})
		rig.Check(t, "publish", stop())
		rig.Check(t, "publish without a sidecar", stopDirect())
		history.AwaitAll(t)
		history.Check(t)
		history.CheckNoRepeats(t)
	})
}
