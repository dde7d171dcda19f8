package pool_test

import (
	"net"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// alarm is one memory alarm that several scenarios go through together.
type alarm struct {
	// prepared and finished count the scenarios before and during the alarm.
	prepared, finished sync.WaitGroup
	raised, cleared    chan struct{}
}

func TestDuringAMemoryAlarm(t *testing.T) {
	extra(t)
	node := rig.StartNode(t, rig.Options{})
	scenarios := map[string]func(p *pool, awaitAlarm, awaitEnd func()){
		"classic/join name merges islands":      joinNameMergesIslands,
		"classic/unannounced member joins":      unannouncedMemberJoins,
		"classic/loans go on without appending": loansGoOnWithoutAppending,
		"quorum/shards move without appending":  shardsMoveWithoutAppending,
		"stream/shards move without appending":  shardsMoveWithoutAppending,
	}
	a := alarm{raised: make(chan struct{}), cleared: make(chan struct{})}
	a.prepared.Add(len(scenarios))
	a.finished.Add(len(scenarios))
	var running sync.WaitGroup
	defer running.Wait()
	raised, cleared := sync.OnceFunc(func() { close(a.raised) }), sync.OnceFunc(func() { close(a.cleared) })
	defer raised()
	defer cleared()
	for name, scenario := range scenarios {
		running.Go(func() {
			prepared, finished := sync.OnceFunc(a.prepared.Done), sync.OnceFunc(a.finished.Done)
			defer prepared()
			defer finished()
			t.Run(name, func(t *testing.T) {
				backend, _, _ := strings.Cut(name, "/")
				scenario(newPoolOn(t, node.Broker, backend, 6), func() { prepared(); <-a.raised }, func() { finished(); <-a.cleared })
			})
		})
	}
	a.prepared.Wait()
	node.MemoryAlarm(t, true)
	raised()
	a.finished.Wait()
	node.MemoryAlarm(t, false)
}

var slowConsumer = traffic.ConsumerOptions{Prefetch: 5, Work: 20 * time.Millisecond}

// The alarm keeps the addresses of new members out of the control log, so here
// nothing but DNS can introduce them.
func joinNameMergesIslands(p *pool, awaitAlarm, awaitEnd func()) {
	founder := p.start(settings{"gossip": "off"})
	founder.publisher().Publish(p, 3000)
	founder.Kill()
	awaitAlarm()

	server, port := startNameServer(p.T), strconv.Itoa(rig.FreePort(p))
	hosts := []string{"127.0.0.11", "127.0.0.12", "127.0.0.13"}
	var members []*member
	for _, host := range hosts {
		m := p.start(settings{"gossip": net.JoinHostPort(host, port), "join": []string{"pool.test."}, "join_resolver": server.address})
		m.consume(slowConsumer)
		members = append(members, m)
	}
	for _, answer := range [][]string{nil, {"127.0.0.21", "127.0.0.22"}} {
		server.answer(answer...)
		rig.Eventually(p, "the name is asked for again", func() bool { return int(server.queries.Load()) > len(members) })
		for _, m := range members {
			awaitPool(m)
		}
	}
	p.Await(p, "the islands deliver", func(c traffic.Counts) bool { return c.Acked > 0 })
	server.answer(hosts...)
	timed(p.T, "merged", func() { awaitPool(members...) })
	awaitShares(members)
	for _, m := range members {
		m.consume(traffic.ConsumerOptions{})
	}
	p.finishWithoutRepeats()
	awaitEnd()
}

func unannouncedMemberJoins(p *pool, awaitAlarm, awaitEnd func()) {
	// That the two meet shows that an address is in the log.
	veterans, _ := p.startConsuming(2, traffic.ConsumerOptions{})
	awaitPool(veterans...)
	awaitAlarm()

	latecomer := p.start()
	latecomer.consume(traffic.ConsumerOptions{})
	awaitShares(append(veterans, latecomer))
	throughout(p.T, sized(6*time.Second, time.Minute), "the latecomer stays", func() bool { return !veterans[0].hasLost(latecomer) })
	for _, veteran := range veterans {
		veteran.Kill()
	}
	awaitEnd()

	// Now only the latecomer's own record can lead to it.
	awaitPool(latecomer, p.start())
}

func shardsMoveWithoutAppending(p *pool, awaitAlarm, awaitEnd func()) {
	members := []*member{p.start(), p.start()}
	awaitPool(members...)
	members[0].publisher().Publish(p, 3000)
	awaitAlarm()

	first := members[0].consume(slowConsumer)
	p.awaitFlow(first)
	second := members[1].consume(slowConsumer)
	timed(p.T, "handed over", func() { p.awaitFlow(second) })
	awaitShares(members)
	p.CheckNoRepeats(p)
	members[0].Kill()
	members[1].consume(traffic.ConsumerOptions{})
	p.finish()
	awaitEnd()
}
