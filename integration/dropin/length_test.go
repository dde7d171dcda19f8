package dropin_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestLengthLimitIsTheWholeQueues(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app, reader := s.app(), s.direct()
		s.declareDeadLetters(reader)
		s.declareSharded(app, "orders", table("x-max-length", 1000, "x-dead-letter-exchange", "dlx"))
		app.publishConfirmed(series("", "orders", 1, 0, 500)...)
		app.awaitCounts("orders", 500, 0)

		app.publishConfirmed(series("", "orders", 1, 500, 1200)...)
		app.awaitCounts("orders", 1000, 0)
		reader.consume("dead")
		if dead := reader.work(200); deaths(dead[0]) != "orders maxlen 1 ;" || string(dead[199].Body) != "k0/0199" {
			s.Errorf("the dead letters run from %s to %s", seen(dead[0], "QUEUE"), dead[199].Body)
		}
		app.consume("orders")
		got := app.work(1000)
		checkOrder(s.T, got)
		if string(got[0].Body) != "k0/0200" {
			s.Errorf("the oldest that is left is %s", got[0].Body)
		}
	})
}

func TestTotalStaysNearTheLimitBehindAStuckConsumer(t *testing.T) {
	t.Parallel()
	for limit, exchange := range map[int]string{400: "amq.topic", 10_000: ""} {
		t.Run(fmt.Sprint(limit), func(t *testing.T) {
			rig.NotCore(t)
			eachBackend(t, func(s *site) {
				app, publisher := s.app(), s.app()
				s.declareSharded(app, "orders", table("x-max-length", limit, "x-overflow", "reject-publish"))
				app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})
				app.must(&wire.BasicQos{PrefetchCount: 1})
				app.consume("orders")
				if refused := publisher.publishConfirmed(series(exchange, "orders", 8, 0, limit)...); refused > 0 {
					s.Fatalf("%d were refused under the limit", refused)
				}
				accepted, step := limit, limit/10
				for from := limit; from < limit+4*step; from += step {
					accepted += step - publisher.publishConfirmed(series(exchange, "orders", 8, from, from+step)...)
				}
				if accepted > limit*115/100 {
					s.Errorf("%d were accepted", accepted)
				}
				app.awaitCounts("orders", uint32(accepted-1), 1)
				app.closeChannel()
				app.reopen()
				app.deliveries = nil
				app.consume("orders")
				app.work(accepted)
			})
		})
	}
}

func TestClockRunsFromThePublishUnderALengthLimit(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "quorum")
	app := s.app()
	s.declareSharded(app, "orders", append(table("x-message-ttl", 600_000, "x-max-length", 1000), quorum...))
	// In the real queue a message has no stamp, and its clock would start again when it leaves.
	rig.Eventually(t, "the forwarder reads with no consumer", func() bool { return s.direct().inspect("orders").Consumers == 1 })
	app.publishConfirmed(series("", "orders", 8, 0, 40)...)
	rig.Eventually(t, "they are in the shards", func() bool { return s.status("orders").InletForwarded == 40 })
}

func TestUnshardingIntoAFullQueueRepeatsNothing(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic")
	app, direct := s.app(), s.direct()
	s.declareSharded(app, "orders", table("x-max-length", 200, "x-overflow", "reject-publish"))
	app.must(&wire.BasicQos{PrefetchCount: 1})
	app.consume("orders")
	publisher, accepted := s.app(), 0
	rig.Eventually(t, "the shards hold some beside a full queue", func() bool {
		accepted += 1 - publisher.publishConfirmed(series("", "orders", 8, accepted, accepted+1)...)
		return accepted >= 208
	})
	app.hangUp()
	publisher.hangUp()
	s.sidecar.Stop(s)
	command := rig.StartCommand(s, "unshard", "orders", "--config", s.sidecar.ConfigFile)
	rig.Eventually(t, "the move is held up", func() bool { return strings.Contains(command.Log(), "cannot be moved") })
	direct.consume("orders")
	checkOrder(t, direct.work(accepted))
	if code := command.Wait(t); code != 0 {
		t.Errorf("the command ended with %d: %s", code, command.Log())
	}
	direct.awaitCounts("orders", 0, 1)
	if len(direct.deliveries) > 0 {
		t.Errorf("%d came again", len(direct.deliveries))
	}
}
