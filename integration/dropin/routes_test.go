package dropin_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestChannelKeepsOrderAcrossABindingAndTheDefaultExchange(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})
		app.consume("orders")
		for _, transactional := range []bool{false, true} {
			for _, exchanges := range [][]string{{"", "amq.topic"}, {"amq.topic", ""}} {
				publisher := s.app()
				if transactional {
					publisher.must(wire.TxSelectID)
				}
				for number := range 400 {
					publisher.publish(keyed(exchanges[number%2], "orders", "k", number))
				}
				if transactional {
					publisher.must(wire.TxCommitID)
				}
				checkOrder(s.T, app.work(400))
			}
		}
	})
}

func TestEveryNameThatTheBrokerAcceptsWorks(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		s.sidecar.Kill()
		s.sidecar = rig.StartSidecar(s, s.vhost, rig.SidecarOptions{Policies: fmt.Sprintf(`- {queue: ".*", key: "header:key", shards: 2, backend: %s}`, s.backend)})
		long := strings.Repeat("n", 254)
		for _, name := range []string{long + "a", long + "b", strings.Repeat("é", 127), "a/b %2F?#+&", "it's 'x' in vhost", ".", "..", "line\nbreak", "nul\x00\t", " "} {
			app, plain := s.app(), strings.ReplaceAll(name, "\n", "")
			app.declare(name, nil)
			s.awaitSharded(plain)
			app.publishConfirmed(series("", plain, 8, 0, 4)...)
			s.direct().publishConfirmed(series("", plain, 8, 4, 8)...)
			app.must(&wire.BasicConsume{Queue: name})
			checkOrder(s.T, app.work(8))
		}
	})
}

func TestConfirmedMessageIsCountedAndPurgedAtOnce(t *testing.T) {
	eachBackend(t, func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})
		// Only one of the two sidecars forwards the inlet.
		other := s.startSidecar(nil)
		rig.Eventually(s, "the sidecars meet", func() bool { return len(s.sidecar.Status(s).Members) == 2 && len(other.Status(s).Members) == 2 })
		apps := []*client{app, connect(s.T, other.URL())}
		// Four rounds have each sidecar purge with and without a count before.
		rounds := 8
		if rig.Long() {
			rounds = 20
		}
		for round := range rounds {
			app := apps[round%2]
			app.publishConfirmed(series("amq.topic", "eu", 8, 0, 3)...)
			if round%4 < 2 {
				if counted := app.inspect("orders").Messages; counted != 3 {
					s.Fatalf("in round %d, %d are counted", round, counted)
				}
			}
			purged := decode[wire.QueuePurgeOK](app, app.must(&wire.QueuePurge{Queue: "orders"})).Messages
			if left := app.inspect("orders").Messages; purged != 3 || left != 0 {
				s.Fatalf("in round %d, %d were purged and %d are left", round, purged, left)
			}
		}
	})
}

func TestStatusNamesTheOrderForAnAppThatAcksInBatches(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	s := &site{T: t, backend: "classic", vhost: vhost, sidecar: rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: `- {queue: orders, key: "header:key"}`})}
	app := s.app()
	s.declareSharded(app, "orders", nil)
	app.consume("orders")
	app.publishConfirmed(series("", "orders", 2, 0, 10)...)
	s.awaitProblem("strict-order-waits", "orders", "order: strict")
	if app.sync(); len(app.deliveries) != 2 || !strings.Contains(s.sidecar.Log(), "order: key") {
		t.Errorf("the app holds %d messages of two keys", len(app.deliveries))
	}
	s.command("reshard", "orders", "--order", "key")
	app.take(10)
	rig.Eventually(t, "the problem ends", func() bool { return s.problem("strict-order-waits", "orders") == "" })
}

func TestACopyThroughTheDefaultExchangeIsNotOvertaken(t *testing.T) {
	t.Parallel()
	s := newSite(t, "quorum")
	app := s.app()
	s.declareSharded(app, "orders", quorum)
	s.declareSharded(app, "orders2", nil)
	app.declare("plain", nil)
	app.consume("orders")
	for _, addressee := range []string{"plain", "orders2"} {
		publisher := s.app()
		for number := 0; number < 12; number += 3 {
			publisher.publish(keyed("", addressee, "k", number, withHeaders("CC", wire.Array(wire.String("orders")))))
			publisher.publish(keyed("", "orders", "k", number+1))
			publisher.publish(keyed("", "orders", "k", number+2))
		}
		checkOrder(t, app.work(12))
	}
}
