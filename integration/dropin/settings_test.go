package dropin_test

import (
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/origin"
	"github.com/shardproxy/shardproxy/internal/rig"
	"github.com/shardproxy/shardproxy/internal/wire"
)

func (s *site) declareDeadLetters(app *client) {
	app.must(&wire.ExchangeDeclare{Exchange: "dlx", Type: "fanout"})
	app.declare("dead", nil)
	app.must(&wire.QueueBind{Queue: "dead", Exchange: "dlx"})
}

func TestBrokerPolicyReachesTheShardsThroughManagement(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		rig.Check(s, "set a policy", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, "dlx", rabbithole.Policy{
			Pattern: "^orders", ApplyTo: "queues", Definition: rabbithole.PolicyDefinition{"dead-letter-routing-key": "failed"},
		})))
		s.sidecar.Kill()
		s.sidecar = s.startSidecar(map[string]any{"management": "off"})
		s.declareSharded(s.app(), "orders-unknown", nil)
		s.awaitProblem("settings-unknown", "orders-unknown", "NOT reach")
		s.sidecar.Kill()

		s.sidecar = s.startSidecar(map[string]any{"management": s.vhost.Broker.ManagementURL})
		app, direct := s.app(), s.direct()
		s.declareDeadLetters(direct)
		// Only the broker knows the arguments of "orders".
		direct.declare("orders", table("x-dead-letter-exchange", "dlx"))
		s.declareSharded(app, "orders-without-dead-letters", nil)
		app.consume("orders")
		s.awaitSharded("orders")
		app.publishMany("", "orders", 1)
		app.reject(app.take(1)[0])
		direct.consume("dead")
		if d := direct.take(1)[0]; d.Exchange != "dlx" || d.RoutingKey != "failed" {
			s.Errorf("the dead letter came from %q with key %q", d.Exchange, d.RoutingKey)
		}
		if cause := s.problem("settings-unknown", "orders"); cause != "" {
			s.Errorf("with management, the status says %q", cause)
		}
	})
}

// This also shows the row dead-letter-names.
func TestRejectedMessageKeepsItsRoutingKey(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		s.declareDeadLetters(app)
		s.declareSharded(app, "orders", table("x-dead-letter-exchange", "dlx"))
		app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})
		app.consume("orders")
		app.consume("dead")
		for exchange, routingKey := range map[string]string{"": "orders", "amq.topic": "eu.order"} {
			app.publishMany(exchange, routingKey, 1)
			app.reject(app.take(1)[0])
			d, streamed := app.take(1)[0], s.backend == "stream"
			_, sealed := d.headers().Get(origin.Header)
			if d.RoutingKey != routingKey || strings.HasPrefix(deaths(d), "orders rejected 1") != streamed || sealed != (streamed || exchange != "") {
				s.Errorf("sent to %q with %q, it died with %q and %q", exchange, routingKey, d.RoutingKey, d.headers())
			}
		}
	})
}

// This also shows the rows shared-limits and stream-arguments.
func TestLimitsReachQueueShards(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		s.declareDeadLetters(app)
		s.declareSharded(app, "orders-ttl", table("x-message-ttl", 1, "x-dead-letter-exchange", "dlx"))
		s.declareSharded(app, "orders-short", table("x-max-length", 9))
		for number := range 10 {
			app.publish(keyed("", "orders-ttl", "k", number))
			app.publish(keyed("", "orders-short", "k", number))
		}
		if s.backend == "stream" {
			app.awaitCounts("orders-short", 10, 0)
			app.awaitCounts("orders-ttl", 10, 0)
			return
		}
		app.awaitCounts("orders-short", 3, 0)
		app.awaitCounts("dead", 10, 0)
	})
}

// This shows the row buffered-messages.
func TestBufferedMessagesDoNotExpire(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	app := s.app()
	s.declareDeadLetters(app)
	s.declareSharded(app, "orders", nil)
	app.must(&wire.BasicQos{PrefetchCount: 1})
	app.consume("orders")
	app.publish(keyed("", "orders", "k", 1))
	first := app.take(1)[0]
	app.publish(keyed("", "orders", "k", 2, with(wire.Expiration, "500")))
	app.awaitCounts("orders", 1, 1)
	app.declare("clock", table("x-message-ttl", 1000, "x-dead-letter-exchange", "dlx"))
	app.publishMany("", "clock", 1)
	app.awaitCounts("dead", 1, 0)
	app.ack(first)
	app.take(1)
}

// The inlet offers a refused message again, and each refusal would dead-letter a copy.
func TestFullShardDeadLettersAForwardedMessageAtMostTwice(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	app := s.app()
	s.declareDeadLetters(app)
	s.declareSharded(app, "orders", table("x-max-length", 3, "x-overflow", "reject-publish-dlx", "x-dead-letter-exchange", "dlx"))
	app.publish(keyed("", "orders", "k", 1))
	app.awaitCounts("orders", 1, 0)
	s.direct().publish(keyed("", "orders", "k", 2))
	app.awaitCounts("dead", 2, 0)
	app.awaitCounts("orders", 1, 0)
}

func TestQueuesThatStayWhole(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	app := s.app()
	for reason, m := range map[string]wire.QueueDeclare{
		"exclusive":              {Exclusive: true},
		"auto-delete":            {Durable: true, AutoDelete: true},
		"x-expires":              {Durable: true, Arguments: table("x-expires", 600000)},
		"single active consumer": {Durable: true, Arguments: table("x-single-active-consumer", true, "x-max-length", 5, "x-dead-letter-exchange", "")},
		"single active":          {Durable: true, Arguments: table("x-single-active-consumer", true, "x-queue-type", "quorum")},
	} {
		declarers := map[string]*client{"orders of ours, ": app, "orders of others, ": s.direct()}
		if m.Exclusive {
			delete(declarers, "orders of others, ")
		}
		for prefix, declarer := range declarers {
			m.Queue = prefix + reason
			declarer.must(&m)
			app.consume(m.Queue)
			app.publishMany("", m.Queue, 1)
			app.take(1)
			s.awaitProblem("not-sharded", m.Queue, reason)
			if s.status(m.Queue).Name != "" {
				t.Errorf("%q is sharded", m.Queue)
			}
		}
	}
}
