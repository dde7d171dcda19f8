package dropin_test

import (
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// ackOneAndLeave is a worker that does one job, and holds the next when it goes.
func (s *site) ackOneAndLeave(queue string) (job delivery) {
	s.Helper()
	worker := s.app()
	worker.must(&wire.BasicQos{PrefetchCount: 1})
	worker.consume(queue)
	job = worker.take(1)[0]
	worker.must(&wire.BasicCancel{Tag: queue})
	worker.ack(job)
	worker.hangUp()
	return job
}

func (s *site) expectUnflagged(deliveries []delivery) {
	s.Helper()
	for _, d := range deliveries {
		if d.redelivered || d.headers().HasPrefixed("x-") {
			s.Fatalf("the first delivery of %s has the flag %t and the headers %v", d.Body, d.redelivered, d.headers().Decoded())
		}
	}
}

func TestRestartsUseUpNoDeliveries(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]func(s *site){
		"in a queue that is taken over": func(s *site) {
			direct := s.direct()
			direct.declare("orders", quorum)
			direct.publishConfirmed(series("", "orders", 8, 0, 200)...)
		},
		"in the shards": func(s *site) {
			app := s.app()
			s.declareSharded(app, "orders", quorum)
			app.publishConfirmed(series("", "orders", 8, 0, 200)...)
			app.hangUp()
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachBackend(t, func(s *site) {
				s.setOperatorPolicy(".*", map[string]any{"delivery-limit": 1})
				prepare(s)
				var done []delivery
				for range 3 {
					done = append(done, s.ackOneAndLeave("orders"))
					s.restartCleanly()
				}
				app := s.app()
				app.awaitCounts("orders", 197, 0)
				app.consume("orders")
				done = append(done, app.work(197)...)
				checkOrder(s.T, done)
				s.expectUnflagged(done)
				s.awaitSharded("orders")
			})
		})
	}
}

func TestRestartsUseUpNoDeliveriesInTheInlet(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		s.declareSharded(app, "orders", append(table("x-delivery-limit", 0), quorum...))
		app.hangUp()
		const each = 1500
		for round := range 3 {
			s.sidecar.Stop(s)
			direct.publishConfirmed(series("", "orders", 8, round*each, (round+1)*each)...)
			s.sidecar.Restart(s)
			direct.await("the forwarder", func() bool { return direct.inspect("orders").Consumers == 1 })
		}
		app = s.app()
		app.consume("orders")
		done := app.work(3 * each)
		checkOrder(s.T, done)
		s.expectUnflagged(done)
	})
}

func TestOnlyWhatAnAppHasSeenIsFlaggedAfterAHandOver(t *testing.T) {
	eachBackend(t, func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.publishConfirmed(series("", "orders", 8, 0, 100)...)
		app.must(&wire.BasicQos{PrefetchCount: 5})
		app.consume("orders")
		held := map[string]bool{}
		for _, d := range app.take(5) {
			held[string(d.Body)] = true
		}
		app.hangUp()
		// This one has the shards for a while, and delivers nothing from them.
		other := s.startSidecar(nil)
		s.sidecar.Stop(s)
		s.sidecar = other
		job := s.ackOneAndLeave("orders")
		s.restartCleanly()

		app = s.app()
		app.consume("orders")
		for _, d := range append(app.work(99), job) {
			if d.redelivered != held[string(d.Body)] {
				s.Errorf("%s has the flag %t", d.Body, d.redelivered)
			}
		}

		// After a crash, nobody knows what was seen.
		app.publishMany("", "orders", 1)
		app.take(1)
		s.sidecar.Restart(s)
		app = s.app()
		app.consume("orders")
		app.await("the message", func() bool {
			return slices.ContainsFunc(app.deliveries, func(d delivery) bool { return string(d.Body) == "k0/0000" })
		})
		if at := slices.IndexFunc(app.deliveries, func(d delivery) bool { return !d.redelivered }); at >= 0 {
			s.Errorf("%s came again unflagged", app.deliveries[at].Body)
		}
	})
}

func TestDeliveryLimitThatComesLaterGetsGuardedShards(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	app := s.app()
	s.declareSharded(app, "orders", quorum)
	s.setOperatorPolicy(".*", map[string]any{"delivery-limit": 3})
	rig.Eventually(t, "new shards", func() bool {
		q := s.status("orders")
		return len(q.Generations) == 1 && strings.HasPrefix(q.Generations[0].ID, string(routing.MarkGuarded))
	})
}

func TestDeliveryLimitThatTheSidecarCannotSeeLosesNothing(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.blind()
	s.setOperatorPolicy(".*", map[string]any{"delivery-limit": 1})
	app := s.app()
	s.declareSharded(app, "orders", quorum)
	app.publishConfirmed(series("", "orders", 8, 0, 50)...)
	app.hangUp()
	for range 3 {
		s.ackOneAndLeave("orders")
		s.restartCleanly()
	}
	app = s.app()
	app.consume("orders")
	app.work(47)
}

func TestExpiresRemovesNothingOfOurs(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		s.setPolicy("clean-up", ".*", 0, map[string]any{"expires": 5000})
		other, app, direct := s.startSidecar(nil), s.app(), s.direct()
		s.declareSharded(app, "orders", nil)
		app.publishConfirmed(series("", "orders", 8, 0, 20)...)
		// An unused quorum queue is the clock. The broker looks at those every few seconds.
		direct.declare("clock", quorum)
		rig.Eventually(s, "an unused queue expires", func() bool {
			_, err := s.vhost.Management.GetQueue(s.vhost.Name, "clock")
			return err != nil
		})
		direct.publishConfirmed(series("", "orders", 8, 20, 520)...)
		app.consume("orders")
		done := app.work(520)
		checkOrder(s.T, done)
		s.expectUnflagged(done)
		direct.await("the inlet has one reader", func() bool { return direct.inspect("orders").Consumers == 1 })
		if logs := s.sidecar.Log() + other.Log(); strings.Contains(logs, "WARN") {
			s.Errorf("the sidecars logged\n%s", logs)
		}
	})
}

// The queue's own policy hides the catch-all one from it, but not from its shards.
func TestCatchAllPolicyThatTheQueueEscapes(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		s.setPolicy("orders", "^orders", 1, map[string]any{"dead-letter-exchange": "dlx"})
		s.setPolicy("short", ".*", 0, map[string]any{"max-length": 30, "overflow": "drop-head"})
		s.declareSharded(app, "orders", nil)
		rig.Eventually(s, "the sidecar has read the policy", func() bool {
			probe := s.app()
			probe.publishConfirmed(series("", "orders", 1, 0, 1)...)
			probe.must(&wire.QueuePurge{Queue: "orders"})
			return s.backend == "stream" || s.status("orders").InletBypassed > 0
		})
		if refused := app.publishConfirmed(series("", "orders", 1, 0, 100)...); refused > 0 {
			s.Errorf("%d were refused", refused)
		}
		app.consume("orders")
		checkOrder(s.T, app.work(100))

		for _, key := range []string{"message-ttl", "expires"} {
			s.setPolicy("short", `^shardproxy\.q\.orders-`, 0, map[string]any{key: 60000})
			declare := &wire.QueueDeclare{Queue: "orders-" + key, Durable: true}
			if s.backend == "stream" {
				// The broker applies no such policy to a stream.
				app.must(declare)
				continue
			}
			app.cast(declare)
			if text := app.refused(wire.PreconditionFailed).Text; !strings.Contains(text, key) || !strings.Contains(text, `"short"`) {
				s.Errorf("the refusal is %q", text)
			}
		}
	})
}

func TestBrokerLimitsRefuseTheFirstUseByName(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		api, app := s.vhost.Management, s.app()
		// Each limit stops the making of the layout at a later step, until there is room for all.
		var refusals int
		for limit := 4; ; limit++ {
			rig.Check(s, "set a limit", rig.Done(api.PutVhostLimits(s.vhost.Name, rabbithole.VhostLimitsValues{"max-queues": limit})))
			if app.call(&wire.QueueDeclare{Queue: "orders", Durable: true}) != nil {
				break
			}
			if refusals++; app.refusal.Code != wire.PreconditionFailed || !strings.Contains(app.refusal.Text, "max-queues") || limit > 12 {
				s.Fatalf("with room for %d queues, the refusal is %v", limit, app.refusal)
			}
			app.reopen()
		}
		s.direct().publishMany("", "orders", 20)
		app.consume("orders")
		if app.work(20); refusals < 3 {
			s.Errorf("only %d limits were too low", refusals)
		}
		rig.Check(s, "lift the limit", rig.Done(api.DeleteVhostLimits(s.vhost.Name, rabbithole.VhostLimits{"max-queues"})))
		app.must(&wire.QueueDelete{Queue: "orders"})

		account := s.vhost.NewUser(s, ".*", ".*", ".*")
		rig.Check(s, "set a limit", rig.Done(api.PutUserLimits(account.Name, rabbithole.UserLimitsValues{"max-channels": 6})))
		s.restartWith("", map[string]any{"broker": s.vhost.URLAs(account)})
		app = s.app()
		app.cast(&wire.QueueDeclare{Queue: "orders", Durable: true})
		if text := app.refused(wire.PreconditionFailed).Text; !strings.Contains(text, "max-channels") {
			s.Errorf("the refusal is %q", text)
		}
	})
}

func TestShardsAreFoundWhenTheControlLogAndItsBackupAreGone(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		s.declareSharded(app, "orders", nil)
		app.publishConfirmed(series("", "orders", 8, 0, 300)...)
		app.hangUp()
		s.sidecar.Stop(s)
		queues, err := s.vhost.Management.ListQueuesIn(s.vhost.Name)
		rig.Check(s, "list the queues", err)
		for _, queue := range queues {
			if queue.Type == "stream" && !strings.HasPrefix(queue.Name, routing.Stem("orders")) {
				direct.must(&wire.QueueDelete{Queue: queue.Name})
			}
		}
		s.sidecar.Restart(s)
		app = s.app()
		app.declare("orders", nil)
		app.publishConfirmed(series("", "orders", 8, 300, 400)...)
		app.consume("orders")
		checkOrder(s.T, app.work(400))
		s.awaitSharded("orders")
	})
}

func TestCrashesUseUpNoMoreThanOneDelivery(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.setOperatorPolicy(".*", map[string]any{"delivery-limit": 2})
	direct := s.direct()
	direct.declare("orders", quorum)
	direct.publishConfirmed(series("", "orders", 8, 0, 200)...)
	seen := map[string]bool{}
	for range 4 {
		worker := s.app()
		worker.must(&wire.BasicQos{PrefetchCount: 1})
		worker.consume("orders")
		for _, d := range worker.work(3) {
			seen[string(d.Body)] = true
		}
		s.sidecar.Restart(s)
	}
	app := s.app()
	app.consume("orders")
	for len(seen) < 200 {
		seen[string(app.work(1)[0].Body)] = true
	}
}

func TestCatchAllDeadLetterKeyStaysOffTheQueuesDeadLetters(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.setPolicy("all", ".*", 0, map[string]any{"dead-letter-exchange": "graveyard", "dead-letter-routing-key": "unknown"})
	s.setPolicy("own", "^orders$", 1, map[string]any{"dead-letter-exchange": "amq.direct", "message-ttl": 300})
	app, reader := s.app(), s.direct()
	reader.declare("dead", nil)
	reader.must(&wire.QueueBind{Queue: "dead", Exchange: "amq.direct", RoutingKey: "orders"})
	s.declareSharded(app, "orders", quorum)
	app.publishConfirmed(series("", "orders", 8, 0, 20)...)
	reader.consume("dead")
	reader.work(20)
}

func TestCatchAllLimitInBytesRemovesNothingUnreadFromAStream(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "stream", pipelined)
	const limit = 4_000_000
	s.setOperatorPolicy(".*", map[string]any{"max-length-bytes": limit})
	s.declareSharded(s.app(), "orders", quorum)
	partition, err := s.vhost.Management.GetQueue(s.vhost.Name, s.status("orders").Generations[0].Shards[0].Name)
	rig.Check(t, "look at a partition", err)
	// The broker removes whole segments, and one of the usual size would hold all that is unread.
	if segment, _ := partition.Arguments["x-stream-max-segment-size-bytes"].(float64); segment == 0 || segment > limit/4 {
		t.Errorf("the partition has the arguments %v", partition.Arguments)
	}
}
