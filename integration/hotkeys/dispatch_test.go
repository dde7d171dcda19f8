package hotkeys_test

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestAllConsumersWorkOneHotShardInOrder(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 12", nil)
		o.publish(2000, keysOn(5, 12, 400)...)
		consumers := o.consume(16, traffic.ConsumerOptions{Prefetch: 4, Paused: true})
		rig.Eventually(t, "every consumer has a full window", func() bool {
			messages, _ := held(consumers)
			return messages == 16*4
		})
		resume(consumers)
		o.AwaitAll(t)
		o.Check(t)
		o.CheckNoRepeats(t)
	})
}

func TestOrderSetsHowMuchOfAKeyIsInFlight(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	for order, want := range map[string]struct{ messages, busy int }{"strict": {2, 2}, "key": {20, 2}, "none": {40, 4}} {
		t.Run(order, func(t *testing.T) {
			eachBackend(t, func(t *testing.T, backend string) {
				o := newOrders(t, backend, "shards: 1, order: "+order, nil)
				consumers := o.consume(4, traffic.ConsumerOptions{Prefetch: 10, Paused: true})
				o.publish(200, "a", "b")
				o.awaitStatus("the sidecar has read everything", func(q status.Queue) bool {
					shard := q.Generations[len(q.Generations)-1].Shards[0]
					return shard.Unacked == want.messages && shard.Buffered == 200-want.messages
				})
				rig.Eventually(t, "the consumers hold their share", func() bool {
					messages, busy := held(consumers)
					return messages == want.messages && busy == want.busy
				})
				resume(consumers)
				o.AwaitAll(t)
				o.CheckNoRepeats(t)
				if order == "none" {
					o.Check(t, traffic.Order, traffic.OneHolder)
				} else {
					o.Check(t)
				}
			})
		})
	}
}

func TestAStuckConsumerHoldsUpOnlyItsOwnKeys(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 1, prefetch: 200, order: key", nil)
		stuck := o.consume(1, traffic.ConsumerOptions{Prefetch: 5, Paused: true})[0]
		o.publish(100, "slow")
		rig.Eventually(t, "the slow key is held", func() bool { return stuck.Held() == 5 })
		o.consume(2, traffic.ConsumerOptions{})
		// Far more than the window passes the messages that wait in it.
		o.publish(1500, keysOn(0, 1, 30)...)
		o.awaitAcked(1500)
		stuck.Resume()
		o.AwaitAll(t)
		o.Check(t)
		o.CheckNoRepeats(t)
	})
}

// An app that acks only full batches would stop for good if it were ever kept
// below its batch size, so this needs no clock to show full speed.
func TestBatchAckersGetFullBatches(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(t *testing.T, backend string) {
		const batch, batches = 50, 40
		o := newOrders(t, backend, "shards: 12, order: key", nil)
		o.publish(batch*batches, keysOn(3, 12, 3)...)
		channel := rig.Channel(t, o.app)
		rig.Check(t, "qos", channel.Qos(batch, 0, false))
		deliveries, err := channel.Consume("orders", "", false, false, false, false, nil)
		rig.Check(t, "consume", err)
		for n := 1; n <= batch*batches; n++ {
			if d := rig.Receive(t, deliveries); n%batch == 0 {
				rig.Check(t, "ack", d.Ack(true))
			}
		}
		rig.Check(t, "close", channel.Close())

		shared := &traffic.History{}
		shared.NewPublisher(t, o.app, traffic.PublisherOptions{Queue: "orders", KeyOf: inTurn(keysOn(3, 12, 400))}).Publish(t, 2000)
		for range 4 {
			shared.Consume(t, o.app, traffic.ConsumerOptions{Queue: "orders", Prefetch: 2 * batch, Batch: batch})
		}
		shared.AwaitAll(t)
		shared.Check(t)
		shared.CheckNoRepeats(t)
	})
}
