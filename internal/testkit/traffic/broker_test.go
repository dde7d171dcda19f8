package traffic

import (
	"slices"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

func plainQueue(t *testing.T, arguments amqp.Table) *amqp.Connection {
	connection := rig.Shared(t).NewVHost(t).Dial(t)
	_, err := rig.Channel(t, connection).QueueDeclare("q", true, false, false, false, arguments)
	rig.Check(t, "declare", err)
	return connection
}

func TestOneConsumerOfAPlainQueueBreaksNoRule(t *testing.T) {
	for name, options := range map[string]ConsumerOptions{"single": {}, "batch": {Batch: 32}, "auto": {AutoAck: true}} {
		t.Run(name, func(t *testing.T) {
			connection := plainQueue(t, nil)
			var h History
			options.Queue = "q"
			consumer := h.Consume(t, connection, options)
			for _, mode := range []Mode{Confirms, NoConfirms, Transactions} {
				h.NewPublisher(t, connection, PublisherOptions{Queue: "q", Mode: mode, Size: 200}).Publish(t, 150)
			}
			h.AwaitAll(t)
			consumer.Stop(t)
			h.Check(t)
			if got, want := h.Counts(), (Counts{Sent: 450, Confirmed: 300, Delivered: 450, Acked: 450}); got != want {
				t.Errorf("counts %+v, want %+v", got, want)
			}
		})
	}
}

func TestAbandonedMessagesAreCountedAsRepeats(t *testing.T) {
	connection := plainQueue(t, nil)
	var h History
	first := h.Consume(t, connection, ConsumerOptions{Queue: "q", Prefetch: 10, Paused: true})
	stop := h.NewPublisher(t, connection, PublisherOptions{Queue: "q"}).Start(t, 1000)
	rig.Eventually(t, "the window fills", func() bool { return first.Held() == 10 })
	rig.Check(t, "publish", stop())
	first.Abandon()
	h.Consume(t, connection, ConsumerOptions{Queue: "q"})
	h.AwaitAll(t)
	h.Check(t)
	if counts := h.Counts(); counts.Repeats != 10 || counts.RepeatsAfterAck != 0 {
		t.Errorf("counts %+v, want 10 repeats and none after an ack", counts)
	}
}

func TestCheckerCatchesWhatAPlainQueueDoes(t *testing.T) {
	for rule, c := range map[Rule]struct {
		arguments amqp.Table
		consumers int
		arrive    int
	}{
		NoLoss:    {amqp.Table{"x-max-length": 1}, 1, 1},
		Order:     {amqp.Table{"x-max-priority": 5}, 1, 2},
		OneHolder: {nil, 2, 2},
	} {
		t.Run(string(rule), func(t *testing.T) {
			connection := plainQueue(t, c.arguments)
			var h History
			rising := func(m Message, p *amqp.Publishing) { p.Priority = uint8(m.Seq) }
			h.NewPublisher(t, connection, PublisherOptions{Queue: "q", Keys: 1, Edit: rising}).Publish(t, 2)
			for i := range c.consumers {
				h.Consume(t, connection, ConsumerOptions{Queue: "q", Prefetch: 2 / c.consumers, Paused: true})
				// Two consumers that got their messages together could record them in either order.
				h.Await(t, "a message arrives", func(counts Counts) bool { return counts.Delivered > i })
			}
			h.Await(t, "the messages arrive", func(counts Counts) bool { return counts.Delivered == c.arrive })
			if got := rulesOf(h.Faults()); !slices.Equal(got, []Rule{rule}) {
				t.Errorf("broken rules %v", got)
			}
		})
	}
}
