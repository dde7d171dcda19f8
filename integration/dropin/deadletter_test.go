package dropin_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func (s *site) declareDeadLetters(app *client) {
	app.must(&wire.ExchangeDeclare{Exchange: "dlx", Type: "fanout", Durable: true})
	app.declare("dead", nil)
	app.must(&wire.QueueBind{Queue: "dead", Exchange: "dlx"})
}

// seen is all that a reader sees of a message, with the queue's name and the times of death left out.
func seen(d delivery, queue string) string {
	headers := d.headers().Decoded()
	deaths, _ := headers["x-death"].([]any)
	for _, death := range deaths {
		delete(death.(map[string]any), "time")
	}
	var properties wire.Properties
	_ = wire.ParseProperties(d.Properties, &properties)
	properties[wire.Headers], properties[wire.ClusterID] = nil, nil
	return strings.ReplaceAll(fmt.Sprintf("%q %q %v %q %s", d.Exchange, d.RoutingKey, headers, properties, d.Body), queue, "QUEUE")
}

func TestRejectsReachTheExchangeThatTheBrokerWouldUseNow(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(*site){"management": func(*site) {}, "blind": (*site).blind} {
		t.Run(name, func(t *testing.T) {
			rig.NotCore(t)
			eachBackend(t, func(s *site) {
				prepare(s)
				app, direct := s.app(), s.direct()
				s.declareDeadLetters(direct)
				direct.consume("dead")
				rejectTen := func(queue, wantKey string) {
					s.Helper()
					app.publishMany("amq.topic", queue+".eu", 10)
					for range 10 {
						app.reject(app.take(1)[0])
					}
					// When the real queue does the work, the broker records the exchange that led there.
					want := queue + " rejected 1 " + map[string]string{"management": "amq.topic;"}[name]
					for _, d := range direct.work(10) {
						if !strings.HasPrefix(deaths(d), want) || d.RoutingKey != wantKey || d.headers().HasPrefixed("x-shardproxy") {
							s.Fatalf("a dead letter of %s is %s", queue, seen(d, "QUEUE"))
						}
					}
				}
				s.setPolicy("before", "^orders-before$", 0, map[string]any{"dead-letter-exchange": "dlx"})
				direct.declare("orders-before", nil)
				direct.declare("orders-after", nil)
				// The app declares nothing, so only the broker knows this argument.
				direct.declare("orders-argument", table("x-dead-letter-exchange", "dlx"))
				for _, queue := range []string{"orders-before", "orders-after", "orders-argument"} {
					direct.must(&wire.QueueBind{Queue: queue, Exchange: "amq.topic", RoutingKey: queue + ".*"})
					app.consume(queue)
					s.awaitSharded(queue)
				}
				rejectTen("orders-before", "orders-before.eu")
				rejectTen("orders-argument", "orders-argument.eu")
				for _, key := range []string{"first", "second"} {
					s.setPolicy("after", "^orders-after$", 0, map[string]any{"dead-letter-exchange": "dlx", "dead-letter-routing-key": key})
					rejectTen("orders-after", key)
				}
			})
		})
	}
}

func TestDeadLetterLooksAsFromAnOrdinaryQueue(t *testing.T) {
	eachBackend(t, func(s *site) {
		app, reader := s.app(), s.direct()
		s.declareDeadLetters(reader)
		reader.consume("dead")
		// The last one expires, in a shard that nobody reads.
		deaths := map[string][]string{}
		for _, queue := range []string{"plain", "orders"} {
			app.declare(queue, table("x-dead-letter-exchange", "dlx"))
			app.must(&wire.QueueBind{Queue: queue, Exchange: "amq.topic", RoutingKey: queue + ".*"})
			publisher := s.app()
			publisher.publish(keyed("", queue, "k", 0, with(wire.Expiration, "50"), with(wire.MessageID, "m")))
			deaths[queue] = append(deaths[queue], seen(reader.work(1)[0], queue))
			app.consume(queue)
			for _, m := range []wire.Message{
				keyed("", queue, "k", 1, with(wire.UserID, s.vhost.Broker.Admin.Name), with(wire.Expiration, "600000")),
				keyed("amq.topic", queue+".eu", "k", 2, withHeaders("CC", wire.Array(wire.String("other")))),
			} {
				publisher.publish(m)
				app.reject(app.take(1)[0])
				deaths[queue] = append(deaths[queue], seen(reader.work(1)[0], queue))
			}
		}
		if !slices.Equal(deaths["orders"], deaths["plain"]) {
			s.Errorf("got\n%s\nwant\n%s", strings.Join(deaths["orders"], "\n"), strings.Join(deaths["plain"], "\n"))
		}
	})
}

// Each rejection goes to a retry queue and to an audit queue, whose reader has no sidecar.
func TestWholeHistoryShowsWhetherOrNotTheRetryQueueIsSharded(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		laps := map[string][]string{}
		for queue, retry := range map[string]string{"plain": "plain-retry", "orders-a": "wait-a", "orders-b": "orders-retry"} {
			app, reader := s.app(), s.direct()
			app.must(&wire.ExchangeDeclare{Exchange: "dlx-" + queue, Type: "fanout", Durable: true})
			app.declare(queue, table("x-dead-letter-exchange", "dlx-"+queue))
			app.declare(retry, table("x-message-ttl", 20, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", queue))
			app.declare("audit-"+queue, nil)
			for _, bound := range []string{retry, "audit-" + queue} {
				app.must(&wire.QueueBind{Queue: bound, Exchange: "dlx-" + queue})
			}
			app.consume(queue)
			reader.consume("audit-" + queue)
			app.publishMany("", queue, 1)
			for range 4 {
				d := app.take(1)[0]
				app.reject(d)
				lap := seen(d, retry) + " then " + seen(reader.work(1)[0], retry)
				laps[queue] = append(laps[queue], strings.ReplaceAll(lap, queue, "MAIN"))
			}
		}
		for _, queue := range []string{"orders-a", "orders-b"} {
			if !slices.Equal(laps[queue], laps["plain"]) {
				s.Errorf("%s saw\n%s\nwant\n%s", queue, strings.Join(laps[queue], "\n"), strings.Join(laps["plain"], "\n"))
			}
		}
	})
}

func TestRetriesAreCountedWhenTheRealQueueDeadLetters(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		s.blind()
		app := s.app()
		s.setPolicy("retry", "^orders$", 0, map[string]any{"dead-letter-exchange": "", "dead-letter-routing-key": "wait"})
		app.declare("wait", table("x-message-ttl", 1, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", "orders"))
		s.declareSharded(app, "orders", nil)
		app.consume("orders")
		app.publishMany("", "orders", 1)
		app.reject(app.take(1)[0])
		for lap := 1; lap <= 3; lap++ {
			d := app.take(1)[0]
			if want := fmt.Sprintf("wait expired %d ;orders rejected %[1]d ;", lap); deaths(d) != want || strings.Contains(seen(d, "QUEUE"), "shardproxy") {
				s.Fatalf("want %q, got %s", want, seen(d, "QUEUE"))
			}
			app.reject(d)
		}
	})
}

func TestCycleOfExpiriesEnds(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		app.declare("wait", table("x-message-ttl", 1, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", "orders-round"))
		s.declareSharded(app, "orders-round", table("x-message-ttl", 100, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", "wait"))
		s.declareSharded(app, "orders-self", table("x-message-ttl", 100, "x-dead-letter-exchange", ""))
		for _, queue := range []string{"orders-round", "orders-self"} {
			// A sidecar has the broker end a cycle by itself until it has seen the real queue empty.
			rig.Eventually(s, "a message is dropped", func() bool {
				app.publishMany("", queue, 1)
				app.awaitCounts(queue, 0, 0)
				return regexp.MustCompile(`dropped a message in a cycle.*queue=` + queue).MatchString(s.sidecar.Log())
			})
			if q := s.status(queue); q.InletForwarded > 0 || q.Parked > 0 {
				s.Errorf("%s forwarded %d and parked %d", queue, q.InletForwarded, q.Parked)
			}
		}
	})
}

func TestExpiredDeadLetterThatSomebodyMovesBackIsDelivered(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, shovel := s.app(), s.direct()
		s.declareDeadLetters(shovel)
		s.declareSharded(app, "orders", table("x-dead-letter-exchange", "dlx"))
		app.publishMany("", "orders", 1, with(wire.Expiration, "10"))
		shovel.consume("dead")
		moved := shovel.work(1)[0].Message
		moved.Exchange, moved.RoutingKey = "", "orders"
		shovel.publish(moved)
		app.consume("orders")
		if d := app.take(1)[0]; deaths(d) != "orders expired 1 ;" {
			s.Errorf("it came with the history %q", deaths(d))
		}
	})
}

func TestAtLeastOnceKeepsWhatItsExchangeCannotRoute(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.setPolicy("own", "^orders$", 0, map[string]any{"dead-letter-exchange": "amq.fanout", "dead-letter-strategy": "at-least-once", "overflow": "reject-publish"})
	app := s.app()
	s.declareSharded(app, "orders", quorum)
	app.publishConfirmed(series("", "orders", 8, 0, 5)...)
	app.consume("orders")
	for range 5 {
		app.reject(app.take(1)[0])
	}
	rig.Eventually(t, "the real queue keeps the dead letters", func() bool {
		queue, _ := s.vhost.Management.GetQueue(s.vhost.Name, "orders")
		return queue != nil && queue.Messages == 5 && queue.MessagesReady+queue.MessagesUnacknowledged == 0
	})
}

func TestRejectsPushNothingOutOfAFullQueueWhileTheAPIIsDown(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.setPolicy("own", "^orders$", 0, map[string]any{"dead-letter-exchange": "dlx", "max-length": 100})
	reader := s.direct()
	s.declareDeadLetters(reader)
	s.declareSharded(s.app(), "orders", quorum)
	s.restartWith("", map[string]any{"management": "http://" + rig.FreeAddress(t)})
	app, publisher := s.app(), s.app()
	publisher.publishConfirmed(series("", "orders", 1, 0, 100)...)
	app.must(&wire.BasicQos{PrefetchCount: 1})
	app.consume("orders")
	for i := range 10 {
		d := app.take(1)[0]
		publisher.publishConfirmed(series("", "orders", 1, 100+i, 101+i)...)
		app.reject(d)
	}
	checkOrder(t, app.work(100))
	reader.consume("dead")
	for _, d := range reader.work(10) {
		if deaths(d) != "orders rejected 1 ;" {
			t.Errorf("%s died as %s", d.Body, deaths(d))
		}
	}
}

func TestDeadLetterThatIsSentBackThroughARetryQueueIsDelivered(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	app, tool := s.app(), s.app()
	s.declareDeadLetters(tool)
	s.declareSharded(app, "orders", append(table("x-dead-letter-exchange", "dlx"), quorum...))
	tool.declare("wait", table("x-message-ttl", 100, "x-dead-letter-exchange", "", "x-dead-letter-routing-key", "orders"))
	app.publishConfirmed(series("", "orders", 1, 0, 1, with(wire.Expiration, "10"))...)
	tool.consume("dead")
	m := tool.work(1)[0].Message
	m.Exchange, m.RoutingKey = "", "wait"
	tool.publishConfirmed(m)
	app.consume("orders")
	app.work(1)
}
