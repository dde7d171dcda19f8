package dropin_test

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// besideDirectConsumer gives a queue of 200 messages a consumer that has no sidecar and holds one.
func besideDirectConsumer(t *testing.T, keys int) (*site, *client) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.setOperatorPolicy(".*", map[string]any{"delivery-limit": 1})
	direct := s.direct()
	direct.declare("orders", quorum)
	direct.must(&wire.BasicQos{PrefetchCount: 1})
	direct.consume("orders")
	s.direct().publishConfirmed(series("", "orders", keys, 0, 200)...)
	return s, direct
}

func TestPollingBesideADirectConsumerUsesUpNoDeliveries(t *testing.T) {
	s, direct := besideDirectConsumer(t, 8)
	var done []delivery
	for range 4 {
		poller := s.app()
		poller.must(&wire.BasicGet{Queue: "orders"})
		done = append(done, poller.work(1)...)
		poller.hangUp()
	}
	direct.awaitCounts("orders", 195, 1)
	s.expectUnflagged(append(done, direct.work(196)...))
}

func TestPollerTakesOverWhenDirectConsumersHaveLeft(t *testing.T) {
	s, direct := besideDirectConsumer(t, 8)
	poller := s.app()
	poller.must(&wire.BasicGet{Queue: "orders"})
	poller.work(1)
	direct.work(199)
	direct.hangUp()
	rig.Eventually(t, "the queue is sharded", func() bool {
		poller.must(&wire.BasicGet{Queue: "orders"})
		return s.status("orders").Generations[0].Backend == s.backend
	})
}

func TestWorkersBesideADirectConsumerUseUpNoDeliveries(t *testing.T) {
	s, direct := besideDirectConsumer(t, 1)
	var done []delivery
	for range 4 {
		worker := s.app()
		worker.must(&wire.BasicQos{PrefetchCount: 10})
		worker.consume("orders")
		held := worker.take(10)
		worker.must(&wire.BasicCancel{Tag: "orders"})
		for _, d := range held {
			worker.ack(d)
		}
		worker.hangUp()
		direct.awaitCounts("orders", uint32(199-len(done)-10), 1)
		done = append(done, held...)
	}
	s.expectUnflagged(append(done, direct.work(160)...))
}

func TestFlagsOfADirectConsumersMessagesStay(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	app, direct := s.app(), s.direct()
	s.declareSharded(app, "orders", quorum)
	direct.publishConfirmed(series("", "orders", 8, 0, 1)...)
	app.consume("orders")
	app.work(1)
	app.hangUp()
	s.sidecar.Stop(s)
	direct.publishConfirmed(series("", "orders", 8, 1, 6)...)
	direct.consume("orders")
	direct.take(5)
	direct.hangUp()
	s.sidecar.Restart(s)
	app = s.app()
	app.consume("orders")
	for _, d := range app.work(5) {
		if !d.redelivered {
			t.Errorf("%s is not flagged", d.Body)
		}
	}
}
