package queue

import (
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestEndComesAfterTheBacklogAndMarksStayHidden(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 1, 10), nil)
		b.fill(0, 0, 15, nil)
		rig.Check(t, "stale mark", b.publisher.PublishAndWait(t.Context(), "", newMark(b.g.ShardName(0), "another's")))
		b.fill(0, 15, 30, nil)
		reader := b.member().open(0)
		reader.FindEnd()
		reader.ackUpTo(25)
		reader.awaitEnds(1)
		b.fill(0, 30, 32, nil)
		reader.FindEnd()
		if h := reader.awaitEnds(2); !slices.Equal(h.ends, []int{30, 32}) || !slices.Equal(h.numbers(), span(0, 32)) {
			t.Errorf("ends after %v of %v", h.ends, h.numbers())
		}
		reader.release()
		rig.Eventually(t, "only the unacked messages to stay", func() bool { return b.count(0).Messages == 7 })
	})
}

// The active reader's window is full, so a standby's marks stay in the queue.
func TestStandbyFindsTheEndOncePromoted(t *testing.T) {
	for name, test := range map[string]struct {
		arguments wire.Table
		eat       func(*bed)
	}{
		"marks do not pile up": {nil, func(*bed) {}},
		"eaten by a TTL":       {wire.Table{}.Append("x-message-ttl", wire.Long(300)), func(*bed) {}},
		"eaten by a length limit": {wire.Table{}.Append("x-max-length", wire.Long(1)), func(b *bed) {
			b.fill(0, 1, 3, nil)
		}},
		"eaten by a purge": {nil, func(b *bed) {
			_, err := b.backend.Purge(b.Context(), b.shards(), nil)
			rig.Check(b, "purge", err)
		}},
	} {
		t.Run(name, func(t *testing.T) {
			bothTypes(t, func(t *testing.T, kind routing.Backend) {
				b := limitedBed(t, kind, test.arguments)
				stuck := b.member().subscribe(0)
				b.fill(0, 0, 1, nil)
				stuck.awaitDeliveries(1)
				standby := b.member().subscribe(0)
				standby.FindEnd()
				rig.Eventually(t, "a mark", func() bool { return b.count(0).Messages > 0 })
				test.eat(b)
				for end := time.Now().Add(markRepeat * 3 / 2); time.Now().Before(end); time.Sleep(markPoll) {
					if n := b.count(0).Messages; n > 1 || len(standby.now().ends) > 0 {
						t.Fatalf("%d messages are ready, and the standby heard %+v", n, standby.now())
					}
				}
				stuck.ackUpTo(1)
				stuck.release()
				standby.await("the end", func(h heard) bool {
					standby.ackUpTo(len(h.deliveries))
					return len(h.ends) > 0
				})
			})
		})
	}
}

func TestAMarkThatWasHandedBackEndsNothingEarly(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		const backlog = 5
		b := newBed(t, generation(kind, 1, 100), nil)
		holder := rig.Channel(t, b.vhost.Dial(t))
		held, err := holder.Consume(b.shards().Names[0], "", false, false, false, false, nil)
		rig.Check(t, "consume", err)
		b.fill(0, 0, backlog, nil)
		standby := b.member().subscribe(0)
		standby.FindEnd()
		// The last of these is the standby's mark.
		for range backlog + 1 {
			<-held
		}
		rig.Check(t, "close", holder.Close())
		if h := standby.awaitEnds(1); h.ends[0] != backlog {
			t.Errorf("the end came after %d messages, want %d", h.ends[0], backlog)
		}
	})
}

func TestPlainQueueEndsBehindItsBacklogWhileStillBusy(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := plainBed(t, kind, 10)
		b.fill(0, 0, 30, nil)
		reader := b.member().open(0)
		reader.awaitDeliveries(10)
		reader.FindEnd()
		// The queue never runs empty: a message follows for each that is acked.
		acked := 0
		rig.Eventually(t, "the end", func() bool {
			b.fill(0, 30+acked, 31+acked, nil)
			acked++
			reader.await("a delivery or the end", func(h heard) bool { return len(h.deliveries) >= acked || len(h.ends) > 0 })
			reader.ackUpTo(min(acked, len(reader.now().deliveries)))
			return len(reader.now().ends) > 0
		})
		end := reader.now().ends[0]
		reader.ackUpTo(end)
		reader.FindEnd()
		reader.awaitEnds(2)
		reader.release()
		if got := reader.now().numbers(); end < 30 || !slices.Equal(got, span(0, end)) {
			t.Errorf("delivered %v, with the end after %d", got, end)
		}
		b.member().open(0).expect(span(end, end+10))
	})
}

func TestNoMarkGoesWhereAnAppWouldGetIt(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := plainBed(t, kind, 10)
		app := rig.Channel(t, b.vhost.Dial(t))
		deliveries, err := app.Consume("orders", "app", true, false, false, false, nil)
		rig.Check(t, "consume", err)
		reader := b.member().open(0)
		reader.FindEnd()
		rig.Eventually(t, "a reason", func() bool { return strings.Contains(reader.blocked(), "consumers") })
		rig.Check(t, "cancel", app.Cancel("app", false))
		for range deliveries {
			t.Error("the app got a mark")
		}
		reader.awaitEnds(1)
		rig.Eventually(t, "the reason to clear", func() bool { return reader.blocked() == "" })
	})
}

func TestOnAPrivateBroker(t *testing.T) {
	t.Parallel()
	node := rig.StartNode(t, rig.Options{Config: "consumer_timeout = 200"})
	node.Ctl(t, "eval", "application:set_env(rabbit, channel_tick_interval, 100).")
	t.Run("readers outlast the consumer timeout", func(t *testing.T) { readersOutlastTheConsumerTimeout(t, node) })
	t.Run("an alarm blocks marks but not readers", func(t *testing.T) { alarmBlocksMarksButNotReaders(t, node) })
}

func readersOutlastTheConsumerTimeout(t *testing.T, node *rig.Node) {
	for _, kind := range []routing.Backend{routing.Classic, routing.Quorum} {
		b := emptyBed(t, node.Broker, generation(kind, 1, 10))
		rig.Check(t, "declare", b.backend.Make(t.Context(), &b.g, nil))
		b.fill(0, 0, 1, nil)
		reader := b.member().open(0)
		reader.awaitDeliveries(1)

		app := b.vhost.Dial(t)
		rig.DeclareQueue(t, app, "ordinary", amqp.Table{"x-queue-type": "quorum"})
		channel := rig.Channel(t, app)
		rig.Check(t, "publish", channel.Publish("", "ordinary", false, false, amqp.Publishing{}))
		cancels := channel.NotifyCancel(make(chan string, 1))
		_, err := channel.Consume("ordinary", "", false, false, false, false, nil)
		rig.Check(t, "consume", err)
		// From RabbitMQ 4.3 only quorum queues time out, and the channel stays open.
		rig.Eventually(t, "an ordinary consumer that began later times out", func() bool { return channel.IsClosed() || len(cancels) > 0 })
		reader.ackUpTo(1)
		reader.release()
	}
}

func alarmBlocksMarksButNotReaders(t *testing.T, node *rig.Node) {
	b := emptyBed(t, node.Broker, generation(routing.Quorum, 1, 10))
	rig.Check(t, "declare", b.backend.Make(t.Context(), &b.g, nil))
	b.fill(0, 0, 30, nil)
	node.MemoryAlarm(t, true)
	held, sending := &confirms{}, &sender{publisher: b.publisher}
	for n := range 2 {
		rig.Check(t, "publish", sending.publish(t.Context(), "amq.fanout", numbered(n, make([]byte, 8<<20)), held, uint64(n)))
	}
	rig.Eventually(t, "a blocked publisher", b.publisher.Blocked)
	reader := b.member().open(0)
	reader.FindEnd()
	reader.ackUpTo(30)
	rig.Eventually(t, "the reason", func() bool { return reader.blocked() == blockedByAlarm })
	for end := time.Now().Add(3*b.vhost.Dialer().Heartbeat + time.Second); time.Now().Before(end); time.Sleep(markPoll) {
		if !b.publisher.Blocked() {
			t.Fatal("the publisher gave up its connection")
		}
	}
	node.MemoryAlarm(t, false)
	reader.awaitEnds(1)
	rig.Eventually(t, "the reason to clear", func() bool { return reader.blocked() == "" })
}
