package dropin_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestQueueSurfaceAcrossTwoSidecars(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		second := s.startSidecar(nil)
		here, there := s.app(), connect(s.T, second.URL())
		s.declareSharded(here, "orders", nil)
		rig.Eventually(s, "the sidecars to meet", func() bool { return len(s.sidecar.Status(s).Members) == 2 })

		// The other sidecar buffers all but the two that its app holds.
		there.must(&wire.BasicQos{PrefetchCount: 2})
		there.consume("orders")
		here.publishMany("", "orders", 50)
		held := there.take(2)
		rig.Eventually(s, "the backlog to be buffered", func() bool {
			buffered := 0
			for _, shard := range s.sidecar.Shards(s, "orders") {
				buffered += shard.Buffered
			}
			return buffered == 48
		})
		here.awaitCounts("orders", 48, 1)

		here.cast(&wire.BasicConsume{Queue: "orders", Exclusive: true})
		here.refused(wire.AccessRefused)
		here.cast(&wire.QueueDelete{Queue: "orders", IfUnused: true})
		here.refused(wire.PreconditionFailed)
		here.cast(&wire.QueueDelete{Queue: "orders", IfEmpty: true})
		here.refused(wire.PreconditionFailed)

		if purged := decode[wire.QueuePurgeOK](here, here.must(&wire.QueuePurge{Queue: "orders"})); purged.Messages != 48 {
			s.Errorf("purged %d, want 48", purged.Messages)
		}
		there.awaitCounts("orders", 0, 1)
		here.publish(keyed("", "orders", "after", 1))
		there.ack(held[0])
		there.ack(held[1])
		next := there.take(1)[0]
		if there.ack(next); string(next.Body) != "after/0001" {
			s.Errorf("%s outlived the purge", next.Body)
		}

		there.must(&wire.BasicCancel{Tag: "orders"})
		here.awaitCounts("orders", 0, 0)
		here.must(&wire.BasicConsume{Queue: "orders", Tag: "only", Exclusive: true})
		there.awaitCounts("orders", 0, 1)
		there.cast(&wire.BasicConsume{Queue: "orders"})
		if refusal := there.refused(wire.AccessRefused); !strings.HasSuffix(refusal.Text, "queue 'orders' in vhost '"+s.vhost.Name+"' in exclusive use") {
			s.Errorf("the refusal is %q", refusal.Text)
		}
		there.publishMany("", "orders", 24)
		checkOrder(s.T, here.take(24))

		there.must(&wire.QueueDelete{Queue: "orders"})
		here.await("the cancel notification", func() bool { return slices.Equal(here.cancels, []string{"only"}) })
		here.cast(&wire.QueueDeclare{Queue: "orders", Passive: true})
		here.refused(wire.NotFound)
		s.declareSharded(here, "orders", nil)
		here.awaitCounts("orders", 0, 0)
	})
}

func TestExchangePolicyHasTheQueueSurface(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "x-modulus-hash", Durable: true})
		s.declareSharded(app, "events", nil)
		app.must(&wire.QueueBind{Queue: "events", Exchange: "amq.direct", RoutingKey: "more"})
		app.declare("audit", nil)
		app.must(&wire.QueueBind{Queue: "audit", Exchange: "events"})
		app.publishMany("events", "any", 5)
		app.publishMany("amq.direct", "more", 3)
		app.awaitCounts("events", 8, 0)
		// This type of exchange gives each message to one queue.
		app.awaitCounts("audit", 0, 0)

		app.must(&wire.QueueUnbind{Queue: "events", Exchange: "amq.direct", RoutingKey: "more"})
		app.publishMany("amq.direct", "more", 1)
		app.await("the return", func() bool { return len(app.returns) == 1 })
		app.cast(&wire.QueueDeclare{Queue: "events", Durable: true, Arguments: table("x-max-length", 1)})
		app.refused(wire.PreconditionFailed)
		app.must(&wire.BasicGet{Queue: "events", NoAck: true})
		if purged := decode[wire.QueuePurgeOK](app, app.must(&wire.QueuePurge{Queue: "events"})); purged.Messages != 7 {
			s.Errorf("purged %d after one get, want 7", purged.Messages)
		}
		app.must(&wire.QueueDelete{Queue: "events", IfEmpty: true})
	})
}

func TestConsumerPriority(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	low, high := s.app(), s.app()
	s.declareSharded(low, "orders", nil)
	low.consume("orders")
	high.must(&wire.BasicQos{PrefetchCount: 3})
	high.must(&wire.BasicConsume{Queue: "orders", Arguments: table("x-priority", 5)})
	for _, key := range []string{"a", "b", "c"} {
		low.publish(keyed("", "orders", key, 1))
	}
	high.take(3)
	low.publish(keyed("", "orders", "d", 1))
	if d := low.take(1)[0]; string(d.Body) != "d/0001" {
		t.Errorf("the lower priority got %s", d.Body)
	}
}

// Publishes without confirms turn on confirms at the broker, which then refuses
// tx.select, so the sidecar keeps such a transaction by itself.
func TestTransactionAfterUnconfirmedPublishes(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.declare("plain", nil)
		app.publishMany("", "orders", 2)
		app.publishMany("", "plain", 2)
		app.must(wire.TxSelectID)
		app.must(&wire.BasicGet{Queue: "orders"})
		app.must(&wire.BasicGet{Queue: "plain"})
		work := func() {
			app.publishMany("", "orders", 10)
			app.publishMany("", "plain", 10)
			app.settle(wire.Settle{Method: wire.BasicAckID, Multiple: true})
		}
		work()
		app.must(wire.TxRollbackID)
		work()
		// This must not bring back what is acked and awaits the commit.
		app.must(&wire.BasicRecover{Requeue: true})
		app.must(wire.TxCommitID)

		work()
		app.publishMany("missing", "", 1)
		app.cast(wire.TxCommitID)
		app.refused(wire.NotFound)
		app.awaitCounts("orders", 11, 0)
		app.awaitCounts("plain", 11, 0)
		if len(app.confirms) > 0 {
			s.Errorf("an app that asked for no confirms got %v", app.confirms)
		}
	})
}

func TestUpdateSecretChecksRightsAgain(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	s.declareSharded(s.app(), "orders", nil)
	user := s.vhost.NewUser(t, "", ".*", "^orders$")
	app := rig.Dial(t, s.sidecar.URLAs(user))
	channel := rig.Channel(t, app)
	deliveries, err := channel.Consume("orders", "", true, false, false, false, nil)
	rig.Check(t, "consume", err)
	rig.Check(t, "update the secret", app.UpdateSecret(user.Password, "renewal"))
	s.app().publishMany("", "orders", 1)
	rig.Eventually(t, "a delivery after the update", func() bool {
		select {
		case _, open := <-deliveries:
			return open
		default:
			return false
		}
	})
	s.vhost.Grant(t, user, "", ".*", "")
	rig.Check(t, "update the secret", app.UpdateSecret(user.Password, "fewer rights"))
	rig.Within(t, rig.Patience/2, "the consumer to lose its channel", channel.IsClosed)
}

func TestChannelLimitCountsChannelsNotTheirNumbers(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	app := s.app()
	for id := range uint16(clientChannelMax - 1) {
		app.write(wire.AppendMethod(nil, 100+id, &wire.ChannelOpen{}))
		app.reply()
	}
	// The check of rights needs one more channel.
	s.declareSharded(app, "orders", nil)
	app.consume("orders")
	app.write(wire.AppendMethod(nil, 200, &wire.ChannelOpen{}))
	app.reply()
	app.refused(wire.NotAllowed)
}
