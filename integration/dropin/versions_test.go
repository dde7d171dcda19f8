package dropin_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// These tests cover what differs between the broker's versions. Each takes the
// answers of a vhost with no sidecar for the right ones.

// trial is one of the two runs of a script.
type trial struct {
	*site
	sharded bool
	notes   []string
}

// compare runs a script with no sidecar and then with one, and wants the same notes of both.
func (s *site) compare(script func(*trial)) {
	s.Helper()
	plain := &trial{site: &site{T: s.T, vhost: s.vhost.Broker.NewVHost(s)}}
	sharded := &trial{site: s, sharded: true}
	script(plain)
	script(sharded)
	if len(plain.notes) == 0 || !slices.Equal(sharded.notes, plain.notes) {
		s.Errorf("got\n%s\nwant\n%s", strings.Join(sharded.notes, "\n"), strings.Join(plain.notes, "\n"))
	}
}

func (r *trial) note(format string, args ...any) {
	r.notes = append(r.notes, strings.ReplaceAll(fmt.Sprintf(format, args...), r.vhost.Name, "V"))
}

func (r *trial) appAs(user rig.User) *client {
	if r.sharded {
		return connect(r.T, r.sidecar.URLAs(user))
	}
	return connect(r.T, r.vhost.URLAs(user))
}

func (r *trial) app() *client { return r.appAs(r.vhost.Broker.Admin) }

// declare returns the app that has declared "orders".
func (r *trial) declare(arguments wire.Table) *client {
	app := r.app()
	if app.declare("orders", arguments); r.sharded {
		r.awaitSharded("orders")
	}
	return app
}

// handOver ends the app, and has another sidecar read the shards for the one that it returns.
func (r *trial) handOver(app *client) *client {
	if app.hangUp(); r.sharded {
		r.restartCleanly()
	}
	return r.app()
}

// take notes the next delivery and its counts. Some versions show a count of 0, and others none.
func (r *trial) take(app *client, after string) delivery {
	r.Helper()
	d := app.take(1)[0]
	failures, _ := d.headers().Integer("x-delivery-count")
	returns, _ := d.headers().Integer("x-acquired-count")
	r.note("after %s: %s, redelivered %t, delivery count %d, acquired count %d", after, d.Body, d.redelivered, failures, returns)
	return d
}

// try notes whether a call is refused.
func (r *trial) try(app *client, what string, method wire.Method) (accepted bool) {
	r.Helper()
	if accepted = app.call(method) != nil; accepted {
		r.note("%s: accepted", what)
	} else {
		r.note("%s: %d %s", what, app.refusal.Code, app.refusal.Text)
		app.reopen()
	}
	return accepted
}

// giveBack has the ways to give a delivery back, after which the app still consumes "orders".
var giveBack = map[string]func(*client, delivery){
	"nack": func(c *client, d delivery) {
		c.settle(wire.Settle{Method: wire.BasicNackID, Tag: d.tag, Requeue: true})
	},
	"reject": func(c *client, d delivery) {
		c.settle(wire.Settle{Method: wire.BasicRejectID, Tag: d.tag, Requeue: true})
	},
	"recover": func(c *client, _ delivery) { c.must(&wire.BasicRecover{Requeue: true}) },
	"close": func(c *client, _ delivery) {
		c.closeChannel()
		c.reopen()
		c.consume("orders")
	},
}

func needs43(t *testing.T, feature string) {
	t.Helper()
	if !rig.Shared(t).AtLeast(4, 3, 0) {
		t.Skip("this broker has no " + feature)
	}
}

func quorumWith(fields ...any) wire.Table { return append(table(fields...), quorum...) }

func TestDeliveriesAreCountedAsOnTheBroker(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		ways := []string{"nack", "reject", "close", "nack"}
		if s.vhost.Broker.AtLeast(4, 3, 0) {
			// Older brokers count a recover as a failure, which sidecars never do.
			ways = append(ways, "recover", "nack", "nack", "nack")
		}
		s.compare(func(r *trial) {
			app := r.declare(quorumWith("x-delivery-limit", 6, "x-dead-letter-exchange", "dlx"))
			r.declareDeadLetters(app)
			app.publishMany("", "orders", 1)
			app.consume("orders")
			d := r.take(app, "the publish")
			for _, way := range ways {
				giveBack[way](app, d)
				d = r.take(app, way)
			}
			// The counts in the headers must not make it another message to the next sidecar.
			app = r.handOver(app)
			app.consume("orders")
			app.await("the dead letter", func() bool {
				for len(app.deliveries) > 0 {
					giveBack["reject"](app, r.take(app, "a failure"))
				}
				return app.inspect("dead").Messages == 1
			})
		})
	})
}

func TestRetriesAreDelayedAsOnTheBroker(t *testing.T) {
	needs43(t, "delayed retry")
	const least = 400 * time.Millisecond
	eachBackend(t, func(s *site) {
		s.compare(func(r *trial) {
			app := r.declare(quorumWith("x-delayed-retry-type", "all", "x-delayed-retry-min", 400, "x-delayed-retry-max", 1000))
			app.publishMany("", "orders", 1)
			app.consume("orders")
			d := r.take(app, "the publish")
			for _, step := range []struct {
				way   string
				delay time.Duration
			}{{"nack", least}, {"recover", least}, {"reject", least}, {"close", 2 * least}, {"reject", time.Second}} {
				began := time.Now()
				giveBack[step.way](app, d)
				// The broker's clock counts whole milliseconds.
				if d = r.take(app, step.way); time.Since(began) < step.delay-time.Millisecond {
					r.Errorf("sharded %t: after %s it came again in %s", r.sharded, step.way, time.Since(began))
				}
			}
		})
	})
}

func TestOnlyTheChosenKindOfRetryIsDelayed(t *testing.T) {
	needs43(t, "delayed retry")
	t.Parallel()
	for kind, ways := range map[string][]string{"failed": {"nack", "recover", "reject"}, "returned": {"reject", "close", "recover"}} {
		newSite(t, "classic").compare(func(r *trial) {
			r.setPolicy("retry", "^orders$", 0, map[string]any{"delayed-retry-type": kind, "delayed-retry-min": 3600_000})
			app := r.declare(quorum)
			app.publish(keyed("", "orders", "delayed", 0))
			app.consume("orders")
			d := r.take(app, "the publish")
			for _, way := range ways[:2] {
				giveBack[way](app, d)
				d = r.take(app, way)
			}
			giveBack[ways[2]](app, d)
			app.sync()
			app.publish(keyed("", "orders", "other", 0))
			r.take(app, ways[2])
		})
	}
}

func TestDelayedMessageOutlastsAHandOverAndAReshard(t *testing.T) {
	needs43(t, "delayed retry")
	const delay = 6 * time.Second
	eachBackend(t, func(s *site) {
		s.compare(func(r *trial) {
			app := r.declare(quorumWith("x-delayed-retry-type", "all", "x-delayed-retry-min", int(delay.Milliseconds())))
			app.publishMany("", "orders", 1)
			app.consume("orders")
			d, began := r.take(app, "the publish"), time.Now()
			giveBack["nack"](app, d)
			if app = r.handOver(app); r.sharded {
				reshard := rig.StartCommand(r, "reshard", "orders", "--shards", "5", "--config", r.sidecar.ConfigFile)
				defer reshard.Wait(r)
			}
			app.consume("orders")
			app.ack(r.take(app, "the hand-over"))
			if waited := time.Since(began); waited < delay-time.Millisecond {
				r.Errorf("sharded %t: it came again after %s", r.sharded, waited)
			}
			app.awaitCounts("orders", 0, 1)
		})
	})
}

// The delay is far longer than the test waits, and a catch-all policy also matches the shards.
func TestWhatWasOnlyReadAheadIsNotDelayed(t *testing.T) {
	needs43(t, "delayed retry")
	t.Parallel()
	for name, declare := range map[string]func(*trial) *client{
		"in the shards": func(r *trial) *client { return r.declare(quorum) },
		"in a queue that is taken over": func(r *trial) *client {
			direct := r.direct()
			direct.declare("orders", quorum)
			return direct
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachBackend(t, func(s *site) {
				s.compare(func(r *trial) {
					r.setPolicy("retry", ".*", 0, map[string]any{"delayed-retry-type": "all", "delayed-retry-min": 3600_000})
					publisher := declare(r)
					publisher.publishConfirmed(series("", "orders", 1, 0, 50)...)
					publisher.hangUp()
					app := r.app()
					for range 2 {
						app.must(&wire.BasicQos{PrefetchCount: 1})
						app.consume("orders")
						d := r.take(app, "a hand-over")
						app.must(&wire.BasicCancel{Tag: "orders"})
						app.ack(d)
						app = r.handOver(app)
					}
					app.awaitCounts("orders", 48, 0)
					app.consume("orders")
					for range 48 {
						app.ack(r.take(app, "an ack"))
					}
				})
			})
		})
	}
}

func TestGlobalQosLimitsAsOnTheBroker(t *testing.T) {
	t.Parallel()
	newSite(t, "classic").compare(func(r *trial) {
		app := r.declare(nil)
		app.publishConfirmed(series("", "orders", 30, 0, 30)...)
		app.must(&wire.BasicQos{PrefetchCount: 5, Global: true})
		for range 3 {
			app.must(&wire.BasicConsume{Queue: "orders"})
		}
		out := map[bool]int{false: 5, true: 15}[r.vhost.Broker.AtLeast(4, 3, 0)]
		app.take(out)
		r.note("%d are left", app.inspect("orders").Messages)
	})
}

func TestTransientQueueOfAnExchangePolicy(t *testing.T) {
	t.Parallel()
	newSite(t, "classic").compare(func(r *trial) {
		app := r.app()
		app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
		if !r.try(app, "a transient declare", &wire.QueueDeclare{Queue: "events"}) {
			r.try(app, "a durable declare", &wire.QueueDeclare{Queue: "events", Durable: true})
		}
		app.must(&wire.QueueBind{Queue: "events", Exchange: "events"})
		if app.publishConfirmed(series("events", "any", 8, 0, 10)...); r.sharded {
			r.command("unshard", "events")
		}
		r.direct().awaitCounts("events", 10, 0)
	})
}

func TestPassiveDeclareNeedsTheRightsThatTheBrokerWants(t *testing.T) {
	t.Parallel()
	newSite(t, "classic").compare(func(r *trial) {
		owner := r.app()
		owner.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
		// An auto-delete queue stays internal, so the sidecar must answer for it.
		owner.must(&wire.QueueDeclare{Queue: "events", Durable: true, AutoDelete: true})
		for _, grants := range [][3]string{{"", "", ""}, {"^events$", "", ""}, {"", "^events$", ""}, {"", "", "^events$"}} {
			user := r.vhost.NewUser(r, grants[0], grants[1], grants[2])
			r.try(r.appAs(user), fmt.Sprintf("with %q", grants), &wire.QueueDeclare{Queue: "events", Passive: true})
			last := &r.notes[len(r.notes)-1]
			*last = strings.ReplaceAll(*last, user.Name, "U")
		}
	})
}

func TestQueueVersionPolicyIsNoArgumentOfOurs(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	newSite(t, "classic").compare(func(r *trial) {
		r.setPolicy("version", "^(orders|events)$", 0, map[string]any{"queue-version": 1})
		app := r.declare(nil)
		app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
		// This one has no real queue until unshard makes it.
		app.must(&wire.QueueDeclare{Queue: "events", Durable: true, AutoDelete: true})
		app.must(&wire.QueueBind{Queue: "events", Exchange: "events"})
		if app.publishConfirmed(keyed("", "orders", "k", 0), keyed("events", "any", "k", 1)); r.sharded {
			r.command("unshard", "events")
		}
		app.consume("orders")
		r.take(app, "a publish to the queue")
		direct := r.direct()
		direct.consume("events")
		r.take(direct, "a publish to the exchange")
	})
}

func TestConsumerTimeoutArgumentIsCheckedAsOnTheBroker(t *testing.T) {
	t.Parallel()
	newSite(t, "classic").compare(func(r *trial) {
		for _, kind := range []string{"classic", "quorum"} {
			app := r.declare(table("x-queue-type", kind))
			for _, timeout := range []any{60_000, -1} {
				r.try(app, fmt.Sprint(timeout, " on ", kind), &wire.BasicConsume{Queue: "orders", Arguments: table("x-consumer-timeout", timeout)})
			}
			app.call(&wire.BasicConsume{Queue: "orders", Arguments: table("x-consumer-timeout", "soon")})
			r.note("a text on %s is refused: %t", kind, app.refusal != nil)
			r.app().must(&wire.QueueDelete{Queue: "orders"})
		}
	})
}

// awaitEnd notes how a consumer that overstays is ended.
func (r *trial) awaitEnd(app *client, who string) {
	r.Helper()
	rig.Eventually(r, "the end of "+who, func() bool { return !app.sync() || len(app.cancels) > 0 })
	if app.refusal != nil {
		r.note("%s is closed with %d", who, app.refusal.Code)
	} else {
		r.note("%s is cancelled", who)
	}
}

func TestConsumerThatOverstaysItsOwnTimeoutIsEnded(t *testing.T) {
	needs43(t, "timeout for one consumer")
	eachBackend(t, func(s *site) {
		s.compare(func(r *trial) {
			app := r.declare(quorum)
			app.publishMany("", "orders", 1)
			hasty := &wire.BasicConsume{Queue: "orders", Tag: "hasty", Arguments: table("x-consumer-timeout", 1000)}
			app.must(hasty)
			r.take(app, "the publish")
			r.awaitEnd(app, "a consumer")
			app.hangUp()

			app = r.app()
			app.hangUp()
			app.deaf, app.lost = true, true
			app.reopen()
			app.must(hasty)
			r.take(app, "a cancel")
			r.awaitEnd(app, "a consumer that cannot be told")

			app = r.app()
			app.must(hasty)
			r.take(app, "a close")
			app.must(&wire.BasicCancel{Tag: hasty.Tag})
			r.awaitEnd(app, "a consumer that has cancelled")
		})
	})
}

func TestConsumersThatAPolicysTimeoutSpares(t *testing.T) {
	needs43(t, "timeout for one consumer")
	eachBackend(t, func(s *site) {
		s.compare(func(r *trial) {
			r.setPolicy("timeout", ".*", 0, map[string]any{"consumer-timeout": 500})
			patient, clock := r.declare(quorum), r.app()
			for queue, arguments := range map[string]wire.Table{"orders-classic": nil, "orders-clock": quorum} {
				if clock.declare(queue, arguments); r.sharded {
					r.awaitSharded(queue)
				}
			}
			patient.must(&wire.BasicConsume{Queue: "orders", Arguments: table("x-consumer-timeout", 3600_000)})
			patient.consume("orders-classic")
			patient.publishMany("", "orders", 1)
			patient.publishMany("", "orders-classic", 1)
			held := patient.take(2)

			clock.publishConfirmed(keyed("", "orders-clock", "k", 0))
			clock.must(&wire.BasicGet{Queue: "orders-clock"})
			r.take(clock, "a get")
			r.awaitEnd(clock, "a get that came later")
			for _, d := range held {
				patient.ack(d)
			}
			patient.publishConfirmed(keyed("", "orders", "k0", 1))
			r.take(patient, "the acks")
			r.note("%d cancels", len(patient.cancels))
		})
	})
}
