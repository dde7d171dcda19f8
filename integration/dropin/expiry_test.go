package dropin_test

import (
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func expectExpired(reader *client, queue string, count int) {
	reader.t.Helper()
	for _, d := range reader.work(count) {
		if deaths(d) != queue+" expired 1 ;" && deaths(d) != queue+" expired 1 amq.topic;" || d.headers().HasPrefixed("x-shardproxy") || strings.Contains(seen(d, "QUEUE"), "original-expiration") {
			reader.t.Fatalf("a dead letter is %s", seen(d, "QUEUE"))
		}
	}
}

func TestExpiredMessagesAreDeadLetteredAndNeverDelivered(t *testing.T) {
	eachBackend(t, func(s *site) {
		app, reader := s.app(), s.direct()
		s.declareDeadLetters(reader)
		reader.consume("dead")
		s.declareSharded(app, "orders", table("x-message-ttl", 1000, "x-dead-letter-exchange", "dlx"))
		app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})

		// These wait in the shards, or in the inlet, with no consumer.
		app.publishMany("", "orders", 10)
		app.publishMany("amq.topic", "eu", 10)
		expectExpired(reader, "orders", 20)

		// These wait in the sidecar, behind a consumer that has no room.
		app.must(&wire.BasicQos{PrefetchCount: 1})
		app.consume("orders")
		var first delivery
		rig.Eventually(s, "a message is delivered in time", func() bool {
			s.app().publishMany("", "orders", 1)
			app.await("its delivery or its death", func() bool { return reader.sync() && len(app.deliveries)+len(reader.deliveries) > 0 })
			reader.deliveries = nil
			return len(app.deliveries) > 0
		})
		if first = app.take(1)[0]; first.property(wire.Expiration) != nil || first.headers().HasPrefixed("x-") {
			s.Errorf("the delivery is %s", seen(first, "QUEUE"))
		}
		s.app().publishMany("", "orders", 10)
		app.publishMany("amq.topic", "eu", 10)
		expectExpired(reader, "orders", 20)
		app.ack(first)
		app.awaitCounts("orders", 0, 1)
		if len(app.deliveries) > 0 {
			s.Errorf("%s was delivered after its time", app.deliveries[0].Body)
		}
	})
}

// A message of a plain queue with the same TTL, published just after, is the clock.
func TestClockDoesNotStartAgain(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		s.declareDeadLetters(direct)
		s.declareSharded(app, "orders", table("x-message-ttl", 4000))
		direct.declare("clock", table("x-dead-letter-exchange", "dlx"))
		app.must(&wire.BasicQos{PrefetchCount: 1})
		app.consume("orders")
		app.publishConfirmed(series("", "orders", 8, 0, 10)...)
		app.hangUp()
		s.sidecar.Stop(s)
		direct.publishConfirmed(series("", "orders", 8, 10, 20)...)
		direct.publishMany("", "clock", 1, with(wire.Expiration, "2000"))
		direct.publishMany("", "clock", 1, with(wire.Expiration, "4100"))
		direct.awaitCounts("dead", 1, 0)
		s.sidecar.Restart(s)
		direct.awaitCounts("dead", 2, 0)

		app = s.app()
		app.consume("orders")
		app.publish(keyed("", "orders", "fresh", 0))
		if d := app.work(1)[0]; string(d.Body) != "fresh/0000" {
			s.Errorf("%s was delivered after its time", d.Body)
		}
		app.awaitCounts("orders", 0, 1)
		if len(app.deliveries) > 0 {
			s.Errorf("%s was delivered after its time", app.deliveries[0].Body)
		}
	})
}

func TestPolicyChangesAreFollowedWithNoReshard(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, reader := s.app(), s.direct()
		s.declareDeadLetters(reader)
		reader.consume("dead")
		s.declareSharded(app, "orders", nil)
		generation := s.status("orders").Generations[0].ID
		follow := func(times int, definition map[string]any) {
			s.setPolicy("orders", "^orders$", 0, definition)
			rig.Within(s, 30*time.Second, "the sidecar follows", func() bool { return strings.Count(s.sidecar.Log(), "following a change") == times })
		}
		follow(1, map[string]any{"dead-letter-exchange": "dlx", "message-ttl": 100})
		app.publishMany("", "orders", 10)
		expectExpired(reader, "orders", 10)

		follow(2, map[string]any{"dead-letter-exchange": "dlx"})
		app.publishMany("", "orders", 10)
		app.publishMany("", "orders", 1, with(wire.Expiration, "300"), withHeaders("last", true))
		// It outlasts the old TTL, and expires once it is at the head of its shard or has been read.
		app.must(&wire.BasicQos{PrefetchCount: 1})
		app.consume("orders")
		if _, last := reader.work(1)[0].headers().Get("last"); !last {
			s.Error("a message expired by a TTL that is gone")
		}
		app.work(10)
		if now := s.status("orders").Generations[0].ID; now != generation {
			s.Errorf("the shards were replaced by %s", now)
		}
	})
}
