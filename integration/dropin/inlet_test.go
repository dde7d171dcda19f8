package dropin_test

import (
	"bytes"
	"fmt"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestInletKeepsOrderAndOrigin(t *testing.T) {
	eachPipelinedBackend(t, func(s *site) {
		const count = 200
		app, direct, user := s.app(), s.direct(), s.vhost.Broker.Admin.Name
		s.declareSharded(app, "orders", nil)
		app.consume("orders")
		check := func(exchange, routingKey string) []delivery {
			s.Helper()
			got := app.take(count)
			checkOrder(s.T, got)
			for _, d := range got {
				if d.Exchange != exchange || d.RoutingKey != routingKey || string(d.property(wire.UserID)) != user || d.headers().HasPrefixed("x-shardproxy") {
					s.Fatalf("sent by %q to %q with %q, got %q with %q and properties %q", user, exchange, routingKey, d.Exchange, d.RoutingKey, d.Properties)
				}
				app.ack(d)
			}
			return got
		}
		marks := []func(*wire.Properties){with(wire.UserID, user), withHeaders("kind", "order")}

		for kind, bindingKey := range map[string]string{"direct": "new.order", "topic": "*.order", "fanout": "", "headers": ""} {
			app.must(&wire.ExchangeDeclare{Exchange: kind, Type: kind})
			app.must(&wire.QueueBind{Queue: "orders", Exchange: kind, RoutingKey: bindingKey, Arguments: table("kind", "order")})
			app.publishMany(kind, "new.order", count, marks...)
			check(kind, "new.order")
		}

		direct.publishMany("", "orders", count, marks...)
		check("", "orders")

		direct.declare("delay", table("x-message-ttl", 0, "x-dead-letter-exchange", "topic"))
		direct.must(&wire.QueueBind{Queue: "delay", Exchange: "amq.fanout"})
		direct.publishMany("amq.fanout", "late.order", count, marks...)
		for _, d := range check("topic", "late.order") {
			if got := deaths(d); got != "delay expired 1 amq.fanout;" {
				s.Fatalf("a dead letter's history is %q", got)
			}
		}
		for _, shard := range s.sidecar.Shards(s, "orders") {
			if shard.Published == 0 {
				s.Errorf("%s got nothing from the inlet", shard.Name)
			}
		}
	})
}

func TestInletKeepsTheRedeliveredFlag(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		s.declareSharded(app, "orders", nil)
		_ = app.socket.Close()
		s.sidecar.Stop(s)
		direct.publishMany("", "orders", 1)
		direct.consume("orders")
		direct.take(1)
		direct.closeChannel()
		s.sidecar.Restart(s)
		app = s.app()
		app.consume("orders")
		if !app.take(1)[0].redelivered {
			s.Error("a message that an app had seen in the inlet is not flagged")
		}
	})
}

// deaths sums up an x-death header.
func deaths(d delivery) (summary string) {
	list, _ := d.headers().Get("x-death")
	for element := range list.Elements() {
		death := wire.Table(element.Data)
		count, _ := death.Integer("count")
		summary += fmt.Sprintf("%s %s %d %s;", death.Text("queue"), death.Text("reason"), count, death.Text("exchange"))
	}
	return summary
}

// The app rejects into a queue whose TTL sends the message back, and reads from
// x-death how often that has happened.
func TestRetryLoopCountsAsOnAnOrdinaryQueue(t *testing.T) {
	eachBackend(t, func(s *site) {
		laps := func(app *client, queue, exchange string) (seen []byte) {
			retry := queue + ".retry"
			app.declare(retry, table("x-message-ttl", 5, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", queue))
			app.declare(queue, table("x-dead-letter-exchange", "", "x-dead-letter-routing-key", retry))
			app.must(&wire.QueueBind{Queue: queue, Exchange: "amq.direct", RoutingKey: queue})
			if app.url == s.sidecar.URL() {
				s.awaitSharded(queue)
			}
			app.consume(queue)
			app.publish(keyed(exchange, queue, "k", 1, with(wire.UserID, s.vhost.Broker.Admin.Name)))
			for lap := range 5 {
				d := app.take(1)[0]
				seen = fmt.Appendf(seen, "%q %q user %q: %s", d.Exchange, d.RoutingKey, d.property(wire.UserID), deaths(d))
				for _, field := range []string{"first-death-queue", "first-death-reason", "first-death-exchange", "last-death-queue", "last-death-reason"} {
					seen = fmt.Appendf(seen, " %q", d.headers().Text("x-"+field))
				}
				if seen = append(seen, '\n'); lap < 4 {
					app.reject(d)
				}
			}
			return bytes.ReplaceAll(seen, []byte(queue), []byte("Q"))
		}
		for i, exchange := range []string{"", "amq.direct"} {
			want, got := laps(s.direct(), fmt.Sprint("plain", i), exchange), laps(s.app(), fmt.Sprint("orders", i), exchange)
			if !bytes.Equal(got, want) || !bytes.Contains(got, []byte("Q rejected 4")) {
				s.Errorf("through %q, an ordinary queue showed\n%sand the sharded one\n%s", exchange, want, got)
			}
		}
	})
}

// A publish with a CC header must take the inlet, while its neighbours need not.
func TestChannelKeepsOrderWhenOnePublishNeedsTheInlet(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.declare("copies", nil)
		for number := range 100 {
			if number%10 == 5 {
				app.publish(keyed("", "orders", "k", number, withHeaders("CC", wire.Array(wire.String("copies")))))
			} else {
				app.publish(keyed("", "orders", "k", number))
			}
		}
		app.consume("orders")
		checkOrder(s.T, app.take(100))
		app.awaitCounts("copies", 10, 0)
	})
}

func TestDirectReplyTo(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		const replyTo, calls = "amq.rabbitmq.reply-to", 20
		caller, server := s.app(), s.app()
		s.declareSharded(server, "orders", nil)
		server.consume("orders")
		caller.must(&wire.BasicConsume{Queue: replyTo, NoAck: true})
		for number := range calls {
			caller.publish(keyed("", "orders", "k", 2*number))
			caller.publish(keyed("", "orders", "k", 2*number+1, with(wire.ReplyTo, replyTo)))
		}
		requests := server.take(2 * calls)
		checkOrder(s.T, requests)
		for _, d := range requests {
			if address := d.property(wire.ReplyTo); address != nil {
				server.publish(wire.Message{RoutingKey: string(address), Properties: wire.NoProperties, Body: d.Body})
			}
		}
		checkOrder(s.T, caller.take(calls))
	})
}

// With no management API, the sidecar cannot know of the limit, and learns of it only by nacks.
func TestForwarderKeepsOrderThroughNacks(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic", func(s *site) {
		s.policies = `- {queue: orders, key: "header:key", shards: 2, prefetch: 2, order: key, backend: %[1]s, arguments: {}}`
	})
	s.sidecar.Kill()
	s.sidecar = s.startSidecar(map[string]any{"management": nil})
	app := s.app()
	s.declareSharded(app, "orders", nil)
	rig.Check(t, "limit the shards", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, "full", rabbithole.Policy{
		Pattern: `^shardproxy\.q\.`, ApplyTo: "queues", Definition: rabbithole.PolicyDefinition{"max-length": 20},
	})))
	const total = 200
	s.direct().publishConfirmed(series("", "orders", 8, 0, total)...)
	s.awaitProblem("inlet-stalled", "orders", "refused")
	app.consume("orders")
	var first []delivery
	for seen := map[string]bool{}; len(first) < total; {
		if d := app.work(1)[0]; !seen[string(d.Body)] {
			first, seen[string(d.Body)] = append(first, d), true
		} else if !d.redelivered {
			t.Fatalf("%s came again as new", d.Body)
		}
	}
	checkOrder(t, first)
}
