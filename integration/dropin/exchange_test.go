package dropin_test

import (
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// shardEvents declares the exchange "events" and the queue of that name.
func (s *site) shardEvents(exchangeType string) *client {
	app := s.app()
	app.must(&wire.ExchangeDeclare{Exchange: "events", Type: exchangeType, Durable: true})
	s.declareSharded(app, "events", nil)
	return app
}

// expectFrom takes messages that must show no trace of how they were routed.
func (c *client) expectFrom(exchange, routingKey string, count int) {
	c.t.Helper()
	got := c.take(count)
	checkOrder(c.t, got)
	for _, d := range got {
		if _, traced := d.headers().Get("BCC"); traced || d.Exchange != exchange || d.RoutingKey != routingKey {
			c.t.Fatalf("sent to %q with %q, got %q with %q and headers %q", exchange, routingKey, d.Exchange, d.RoutingKey, d.headers())
		}
		c.ack(d)
	}
}

func TestDefaultExchangeReachesTheQueueOfAnExchangePolicy(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		app := s.shardEvents("fanout")
		app.consume("events")
		app.declare("copies", nil)
		app.publishMany("", "events", 20)
		app.expectFrom("", "events", 20)

		publisher := s.app()
		publisher.must(wire.TxSelectID)
		publisher.publishMany("", "events", 3, withHeaders("BCC", wire.Array(wire.String("copies"))))
		publisher.must(wire.TxCommitID)
		app.expectFrom("", "events", 3)
		app.awaitCounts("copies", 3, 0)

		forbidden := connect(s.T, s.sidecar.URLAs(s.vhost.NewUser(s, "", "^events$", "")))
		forbidden.publishMany("", "events", 1)
		forbidden.refused(wire.AccessRefused)
	})
}

func TestBindingsDecideUnderAnExchangePolicy(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		for _, exchangeType := range []string{"fanout", "direct", "topic", "headers"} {
			app := s.app()
			app.must(&wire.ExchangeDeclare{Exchange: "events", Type: exchangeType, Durable: true})
			// Until the app binds the queue it gets everything, as with the sharding plugin.
			app.publishConfirmed(series("events", "any", 8, 0, 10)...)
			app.declare("events", nil)
			app.consume("events")
			app.expectFrom("events", "any", 10)

			app.declare("audit", nil)
			for _, queue := range []string{"events", "audit"} {
				app.must(&wire.QueueBind{Queue: queue, Exchange: "events", RoutingKey: "bound", Arguments: table("x-match", "any", "wanted", true)})
			}
			for _, publisher := range []*client{app, s.direct()} {
				publisher.publishMany("events", "bound", 10, withHeaders("wanted", true))
				app.expectFrom("events", "bound", 10)
			}
			app.awaitCounts("audit", 20, 0)
			if exchangeType != "fanout" {
				app.publishMany("events", "any", 1)
				app.await("a return", func() bool { return len(app.returns) == 1 })
			}
			app.must(&wire.QueueDelete{Queue: "events"})
			app.must(&wire.QueueDelete{Queue: "audit"})
			app.must(&wire.ExchangeDelete{Exchange: "events"})
		}
	})
}

func TestDeadLettersReachTheQueueOfAnExchangePolicyByItsName(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		// This app declares no queue, as one that was written for the sharding plugin.
		app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "x-modulus-hash", Durable: true})
		app.consume("events")
		direct.declare("wait", table("x-message-ttl", 1, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", "events"))
		for _, routingKey := range []string{"wait", "events"} {
			direct.publishMany("", routingKey, 20)
			app.expectFrom("", "events", 20)
		}
		// Another app's declare still counts, although the broker has the queue by now.
		app.declare("events", table("x-dead-letter-exchange", "dlx"))
	})
}

func TestInletIsBoundToAnExchangeThatWasReplaced(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	_ = s.shardEvents("fanout").socket.Close()
	// A restart brings the next survey forward.
	s.sidecar.Stop(t)
	direct := s.direct()
	direct.must(&wire.ExchangeDelete{Exchange: "events"})
	direct.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
	s.sidecar.Restart(t)
	rig.Eventually(t, "the inlet is bound", func() bool {
		bindings, err := s.vhost.Management.ListExchangeBindingsWithSource(s.vhost.Name, "events")
		return err == nil && len(bindings) == 1
	})
	app := s.app()
	app.consume("events")
	direct.publishMany("events", "any", 1)
	app.expectFrom("events", "any", 1)
}

func TestDeleteIfEmptyNeedsACountOfTheInlet(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	_ = s.shardEvents("fanout").socket.Close()
	s.sidecar.Stop(t)
	bindings, err := s.vhost.Management.ListExchangeBindingsWithSource(s.vhost.Name, "events")
	rig.Check(t, "find the inlet", err)
	// An exclusive queue stands in for an inlet whose node is down.
	direct, inlet := s.direct(), bindings[0].Destination
	direct.must(&wire.QueueDelete{Queue: inlet})
	direct.must(&wire.QueueDeclare{Queue: inlet, Exclusive: true})
	direct.publishMany("", inlet, 1)
	s.sidecar.Restart(t)
	if s.app().call(&wire.QueueDelete{Queue: "events", IfEmpty: true}) != nil {
		t.Error("a queue with a message in its inlet was deleted as empty")
	}
}

func TestPassiveDeclareMakesALayoutOnlyForAReader(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	s.direct().must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
	passive := &wire.QueueDeclare{Queue: "events", Passive: true}
	if connect(t, s.sidecar.URLAs(s.vhost.NewUser(t, "", "", ""))).call(passive) != nil || s.status("events").Name != "" {
		t.Fatal("a user with no rights made a layout")
	}
	connect(t, s.sidecar.URLAs(s.vhost.NewUser(t, "", "", "^events$"))).must(passive)
	s.awaitSharded("events")
}

func TestExchangePolicyRefusesASingleActiveConsumer(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	// Only the second declare of the exchange makes a layout.
	for _, declarer := range []*client{s.direct(), s.app()} {
		declarer.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
		app := s.app()
		app.cast(&wire.QueueDeclare{Queue: "events", Durable: true, Arguments: table("x-single-active-consumer", true)})
		if refusal := app.refused(wire.PreconditionFailed); !strings.Contains(refusal.Text, "single active consumer") {
			t.Errorf("the refusal is %q", refusal.Text)
		}
	}
	s.declareSharded(s.app(), "events", table("x-single-active-consumer", false, "x-expires", 60000))
}
