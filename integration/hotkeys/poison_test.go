package hotkeys_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// failing requeues the messages of the key "bad", and counts how often.
func failing(tries *atomic.Int32) traffic.ConsumerOptions {
	return traffic.ConsumerOptions{Prefetch: 1, Decide: func(d traffic.Delivery) traffic.Verdict {
		if d.Key != "bad" {
			return traffic.Ack
		}
		tries.Add(1)
		return traffic.Requeue
	}}
}

func (o *orders) awaitParked(count uint64) {
	o.t.Helper()
	o.awaitStatus("parked messages", func(q status.Queue) bool { return q.Parked == count })
}

// crash takes a window of messages, drops the connection and returns the first.
func crash(t *testing.T, sidecar *rig.Sidecar, window int) amqp.Delivery {
	t.Helper()
	relay := rig.NewRelay(t, sidecar.Address)
	defer relay.Cut()
	channel := rig.Channel(t, rig.Dial(t, strings.Replace(sidecar.URL(), sidecar.Address, relay.Addr(), 1)))
	rig.Check(t, "qos", channel.Qos(window, 0, false))
	deliveries, err := channel.Consume("orders", "", false, false, false, false, nil)
	rig.Check(t, "consume", err)
	first := rig.Receive(t, deliveries)
	for range window - 1 {
		rig.Receive(t, deliveries)
	}
	return first
}

func TestARequeueComesBeforeItsKeyWhileOthersFlow(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(t *testing.T, backend string) {
		const delay = 400 * time.Millisecond
		o := newOrders(t, backend, "shards: 1, retry_delay: 400ms", nil)
		o.publish(3, "flaky")
		o.publish(5, "other")
		seen, tries := make(chan traffic.Delivery, 16), 0
		o.consume(1, traffic.ConsumerOptions{Prefetch: 1, Decide: func(d traffic.Delivery) traffic.Verdict {
			if seen <- d; d.Key == "flaky" && tries < 2 {
				tries++
				return traffic.Requeue
			}
			return traffic.Ack
		}})
		o.AwaitAll(t)
		var flaky []traffic.Delivery
		for i := range 10 {
			if d := rig.Receive(t, seen); d.Key == "flaky" && i == 1 {
				t.Error("the other key waited for the back-off")
			} else if d.Key == "flaky" {
				flaky = append(flaky, d)
			}
		}
		if len(flaky) != 5 || flaky[1].Message != flaky[0].Message || flaky[2].Message != flaky[0].Message {
			t.Fatalf("the key's deliveries were %v", flaky)
		}
		if first, second := flaky[1].At.Sub(flaky[0].At), flaky[2].At.Sub(flaky[1].At); first < delay || second < 2*delay {
			t.Errorf("it came again after %v and %v", first, second)
		}
		o.Check(t)
	})
}

func TestOutOfTriesGoesToTheDeadLetterExchange(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 1, max_deliveries: 3", amqp.Table{"x-dead-letter-exchange": "amq.fanout"})
		rig.DeclareQueue(t, o.app, "dead", nil)
		rig.Check(t, "bind", rig.Channel(t, o.app).QueueBind("dead", "", "amq.fanout", false, nil))
		o.publish(1, "bad")
		o.publish(20, "good")
		var tries atomic.Int32
		o.consume(1, failing(&tries))
		o.awaitAcked(20)
		d := o.take("dead")
		death := d.Headers["x-death"].([]any)[0].(amqp.Table)
		if tries.Load() != 3 || d.RoutingKey != "orders" || death["queue"] != "orders" || death["reason"] != "delivery_limit" ||
			d.Headers["key"] != "bad" || strings.Contains(fmt.Sprint(d.Headers), "shardproxy") {
			t.Errorf("after %d tries, the dead letter has the routing key %q and %v", tries.Load(), d.RoutingKey, d.Headers)
		}
		o.awaitStatus("the count", func(q status.Queue) bool { return q.DeadLettered == 1 && q.Parked == 0 && q.Lag == 0 })
	})
}

func TestADeadLetterWithNowhereToGoIsParked(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	for _, exchange := range []string{"missing", "amq.fanout"} {
		o := newOrders(t, "classic", "shards: 1, max_deliveries: 1", amqp.Table{"x-dead-letter-exchange": exchange})
		o.publish(1, "bad")
		o.consume(1, failing(new(atomic.Int32)))
		o.awaitParked(1)
	}
}

func TestAQuorumQueuesOwnLimitIsTheDefault(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	cases := map[int32]amqp.Table{3: {"x-queue-type": "quorum", "x-delivery-limit": 2}}
	if !strings.HasPrefix(rig.Shared(t).Version(), "3.") {
		cases[21] = amqp.Table{"x-queue-type": "quorum"}
	}
	for want, arguments := range cases {
		o := newOrders(t, "quorum", "shards: 1", arguments)
		o.publish(1, "bad")
		var tries atomic.Int32
		o.consume(1, failing(&tries))
		if o.awaitParked(1); tries.Load() != want {
			t.Errorf("with %v it came %d times, want %d", arguments, tries.Load(), want)
		}
	}
}

// Each try meets a new sidecar, as when the app's whole pod restarts.
func TestCrashesCountAcrossSidecarsAndOnlyForTheCulprit(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 1, max_deliveries: 3", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 1})
		o.publish(1, "bad")
		o.publish(30, keysOn(0, 1, 30)...)
		rig.Check(t, "close", o.app.Close())
		for try := range 3 {
			if try > 0 {
				o.sidecar.Stop(t)
				o.sidecar = o.anotherSidecar()
			}
			if d := crash(t, o.sidecar, 5); d.Headers["key"] != "bad" {
				t.Fatalf("try %d began with %v", try, d.Headers)
			}
		}
		o.awaitParked(1)

		// Four were in the crashing app's hands each time, and the rest were buffered.
		o.app = o.sidecar.Dial(t)
		tries := map[string]int{}
		o.consume(1, traffic.ConsumerOptions{Decide: func(d traffic.Delivery) traffic.Verdict {
			if tries[d.Key]++; tries[d.Key] < 3 {
				return traffic.Requeue
			}
			return traffic.Ack
		}})
		o.awaitAcked(30)
		if parked := o.parked(); len(parked) != 1 || parked[0].Key != "bad" || parked[0].Deliveries != 3 {
			t.Errorf("parked: %+v", parked)
		}
	})
}

func TestOneUnackedMessageHaltsNoOtherKey(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 12, max_deliveries: 3", amqp.Table{"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"})
		rig.DeclareQueue(t, o.app, "dead", nil)
		// Whoever gets the message hangs, and is replaced later.
		hung := make(chan int, 1)
		var reconnects []func()
		start := func() {
			connection, n := o.sidecar.Dial(t), len(reconnects)
			consumer := o.Consume(t, connection, traffic.ConsumerOptions{Queue: "orders", Prefetch: 1, Decide: func(d traffic.Delivery) traffic.Verdict {
				if d.Type != "poison" {
					return traffic.Ack
				}
				hung <- n
				return traffic.Keep
			}})
			reconnects = append(reconnects, func() {
				consumer.Disown()
				rig.Check(t, "close", connection.Close())
			})
		}
		for range 12 {
			start()
		}
		key := keysOn(7, 12, 1)[0]
		o.publisher(traffic.PublisherOptions{KeyOf: inTurn([]string{key}), Edit: func(_ traffic.Message, p *amqp.Publishing) { p.Type = "poison" }}).Publish(t, 1)
		o.publish(5, key)
		others := o.publisher(traffic.PublisherOptions{})
		for try := 1; try <= 3; try++ {
			reconnect := reconnects[rig.Receive(t, hung)]
			others.Publish(t, 200)
			o.awaitAcked(200 * try)
			o.awaitStatus("the held message and its age", func(q status.Queue) bool {
				shards := q.Generations[len(q.Generations)-1].Shards
				return shards[7].Unacked == 1 && shards[7].BlockedSeconds > 0.1 && q.Lag == 6
			})
			if try == 1 && rig.Long() {
				rig.Eventually(t, "status names the shard", func() bool {
					return slices.ContainsFunc(o.sidecar.Status(t).Problems, func(p status.PoolProblem) bool {
						return p.Code == "shard-blocked" && strings.Contains(p.Cause, "shard 7")
					})
				})
			}
			reconnect()
			start()
		}
		var dead traffic.Message
		rig.Check(t, "read the dead letter", json.Unmarshal(o.take("dead").Body, &dead))
		if o.awaitAcked(605); dead.Key != key {
			t.Errorf("%v was dead-lettered", dead)
		}
		o.Check(t)
	})
}
