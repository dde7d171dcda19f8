package dropin_test

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func (s *site) command(args ...string) string {
	s.Helper()
	return rig.CLI(s, append(args, "--config", s.sidecar.ConfigFile, "--management", s.vhost.Broker.ManagementURL)...)
}

func (s *site) awaitOrdinary(queue string) {
	s.Helper()
	rig.Eventually(s, queue+" is an ordinary queue", func() bool {
		q := s.status(queue)
		return len(q.Generations) == 1 && q.Generations[0].Backend == "plain"
	})
}

// share acks what comes to any of the workers, and returns how much each got.
func share(t *testing.T, total int, workers ...*client) []int {
	t.Helper()
	counts := make([]int, len(workers))
	rig.Eventually(t, fmt.Sprint(total, " deliveries"), func() bool {
		for i, worker := range workers {
			worker.sync()
			done := len(worker.work(len(worker.deliveries)))
			counts[i], total = counts[i]+done, total-done
		}
		return total == 0
	})
	return counts
}

func TestRollingOutAndBackInAnyOrder(t *testing.T) {
	eachBackend(t, func(s *site) {
		direct, publisher := s.direct(), s.app()
		direct.declare("orders", nil)
		direct.consume("orders")

		// The publisher moves first.
		publisher.declare("orders", nil)
		publisher.publishMany("", "orders", 300)
		checkOrder(s.T, direct.work(300))
		s.awaitProblem("direct-consumers", "orders", "bypass")

		// Then a worker, while another has yet to.
		moved := s.app()
		moved.consume("orders")
		direct.await("both consume", func() bool { return direct.inspect("orders").Consumers == 2 })
		publisher.publishMany("", "orders", 100)
		if counts := share(s.T, 100, direct, moved); slices.Min(counts) == 0 {
			s.Errorf("the workers got %v", counts)
		}
		direct.must(&wire.BasicCancel{Tag: "orders"})
		s.awaitSharded("orders")
		publisher.publishMany("", "orders", 100)
		checkOrder(s.T, moved.work(100))
		rig.Eventually(s, "all 100 count as sharded, and the problem ends", func() bool {
			return s.status("orders").Published == 100 && s.problem("direct-consumers", "orders") == ""
		})

		// And back: the worker first, with a backlog in the shards.
		moved.hangUp()
		publisher.publishConfirmed(series("", "orders", 8, 0, 200)...)
		direct.consume("orders")
		done := direct.work(200)
		s.awaitOrdinary("orders")
		publisher.publishConfirmed(series("", "orders", 8, 200, 400)...)
		checkOrder(s.T, append(done, direct.work(200)...))
	})
}

func TestUnshardNeedsNoSidecarAndNoConsumer(t *testing.T) {
	eachBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		s.declareSharded(app, "orders", quorum)
		app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})
		app.publishConfirmed(series("", "orders", 8, 0, 250)...)
		app.publishConfirmed(series("amq.topic", "eu", 8, 250, 500)...)
		rig.Eventually(s, "the inlet is forwarded", func() bool { return s.status("orders").InletForwarded == 250 })
		app.hangUp()
		s.sidecar.Stop(s)
		// These are newer than the shards' messages, and are in the real queue before them.
		direct.publishConfirmed(series("amq.topic", "eu", 8, 500, 600)...)

		s.command("unshard", "orders")
		direct.awaitCounts("orders", 600, 0)
		direct.consume("orders")
		done := direct.work(600)
		checkOrder(s.T, done)
		for _, d := range done {
			byName := string(d.Body[3:]) < "0250"
			if d.RoutingKey != map[bool]string{true: "orders", false: "eu"}[byName] || byName && d.Exchange != "" || !bytes.Equal(d.Properties, keyed("", "", string(d.Body[:2]), 0).Properties) {
				s.Fatalf("a moved message is %s", seen(d, "QUEUE"))
			}
		}
	})
}

func TestUnshardDoesNotWaitForConsumersThatHaveLeftTheirSidecars(t *testing.T) {
	t.Parallel()
	s := newSite(t, "quorum")
	direct, publisher := s.direct(), s.app()
	direct.declare("orders", quorum)
	direct.must(&wire.BasicQos{PrefetchCount: 1})
	direct.consume("orders")
	publisher.declare("orders", quorum)
	publisher.publishConfirmed(series("", "orders", 8, 0, 50)...)
	s.awaitProblem("direct-consumers", "orders", "bypass")

	s.command("unshard", "orders")
	checkOrder(t, direct.work(50))
	rig.Eventually(t, "the problem ends", func() bool { return s.problem("direct-consumers", "orders") == "" })
}

func TestAllConsumersShareTheQueueAfterUnshard(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		publisher := s.app()
		s.declareSharded(publisher, "orders", nil)
		workers := []*client{s.app(), connect(s.T, s.startSidecar(nil).URL())}
		for _, worker := range workers {
			worker.must(&wire.BasicQos{PrefetchCount: 1})
			worker.consume("orders")
		}
		s.command("unshard", "orders")
		direct := s.direct()
		direct.await("both read the real queue", func() bool { return direct.inspect("orders").Consumers == 2 })
		// Neither acks, so each gets one message of the one key, and the third stays for anybody.
		publisher.publishConfirmed(series("", "orders", 1, 0, 3)...)
		for _, worker := range workers {
			worker.take(1)
		}
		direct.awaitCounts("orders", 1, 2)
	})
}

func TestTakeOverLeavesNoMarkAndNoFlag(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, direct := s.app(), s.direct()
		direct.declare("orders", quorum)
		direct.publishConfirmed(series("", "orders", 8, 0, 600)...)
		app.must(&wire.BasicQos{PrefetchCount: 50})
		app.consume("orders")
		// Publishers with no sidecar go on, so the real queue is never empty.
		var done []delivery
		next := 600
		for ; s.status("orders").Change != nil || next == 600; next += 100 {
			direct.publishConfirmed(series("", "orders", 8, next, next+100)...)
			done = append(done, app.work(100)...)
		}
		done = append(done, app.work(next-len(done))...)
		checkOrder(s.T, done)
		s.expectUnflagged(done)
	})
}

func TestUnshardingDeadLettersWhatWasRejectedThroughTheRealQueue(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	s.setPolicy("own", "^orders$", 0, map[string]any{"dead-letter-exchange": "dlx"})
	direct := s.direct()
	s.declareDeadLetters(direct)
	s.blind()
	app := s.app()
	s.declareSharded(app, "orders", quorum)
	app.publishConfirmed(series("", "orders", 8, 0, 20)...)
	app.must(&wire.BasicQos{PrefetchCount: 1})
	app.consume("orders")
	app.reject(app.take(1)[0])
	direct.awaitCounts("dead", 1, 0)
	app.hangUp()
	s.sidecar.Stop(s)

	// A sidecar that stops just after a reject leaves such a message in the real queue.
	bindings, err := s.vhost.Management.ListQueueBindings(s.vhost.Name, "orders")
	rig.Check(t, "list the bindings", err)
	at := slices.IndexFunc(bindings, func(b rabbithole.BindingInfo) bool { return strings.HasSuffix(b.Source, "-rejected") })
	direct.publishConfirmed(keyed(bindings[at].Source, "orders", "rejected", 0))
	s.command("unshard", "orders")
	direct.awaitCounts("dead", 2, 0)
	direct.awaitCounts("orders", 19, 0)
}
