package pool_test

import (
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestPoolFormsWithDefaultsOnOneHost(t *testing.T) {
	t.Parallel()
	p := newPool(t, "classic", 3)
	p.common["gossip"] = nil
	members, _ := p.startConsuming(3, traffic.ConsumerOptions{})
	awaitPool(members...)
	awaitShares(members)
	members[0].awaitCovered()
}

func TestPoolFormsAnewWithItsVHost(t *testing.T) {
	extra(t)
	p := newPool(t, "classic", 2)
	members := []*member{p.start(), p.start()}
	awaitPool(members...)
	rig.Check(t, "delete the vhost", rig.Done(p.vhost.Management.DeleteVhost(p.vhost.Name)))
	p.vhost.Broker.NewNamedVHost(t, p.vhost.Name)
	for _, m := range members {
		rig.Eventually(t, "gossip starts with the new secret", func() bool { return strings.Count(m.Log(), "msg=gossiping") == 2 })
		m.AwaitReady(t)
		m.app = m.Dial(t)
		m.declare(queue)
		m.consume(traffic.ConsumerOptions{})
	}
	awaitShares(members)
	members[0].awaitCovered()
}

func TestRecycledAddressFusesNoPools(t *testing.T) {
	extra(t)
	x, y, recycled := newPool(t, "classic", 4), newPool(t, "classic", 4), settings{"gossip": rig.FreeAddress(t)}
	// Names tell the members of the two pools apart.
	x1, y1 := x.start(settings{"name": "x1"}), y.start(settings{"name": "y1"})
	x2 := x.start(recycled, settings{"name": "x2"})
	for _, m := range []*member{x1, x2, y1} {
		m.consume(traffic.ConsumerOptions{})
	}
	awaitShares([]*member{x1, x2})
	x2.Kill()
	y2 := y.start(recycled, settings{"name": "y2"})
	y2.consume(traffic.ConsumerOptions{})
	awaitPool(x1)
	awaitShares([]*member{y1, y2})
	// X goes on looking for its lost member at that address, every 5 s.
	throughout(t, 6*time.Second, "the pools stay apart", func() bool {
		return !strings.Contains(x1.Log(), "member=y") && !strings.Contains(y1.Log()+y2.Log(), "member=x")
	})
	awaitPool(y1, y2)
	awaitShares([]*member{x1})
	x1.awaitCovered()
	y1.awaitCovered()
	x.finish()
	y.finish()
}

func TestCutGossipCostsOnlyBalanceAndHeals(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 8)
		links := &network{pool: p}
		var members []*member
		var consumers []*traffic.Consumer
		for i := range 4 {
			members = append(members, p.start(links.settings(i/2)))
			consumers = append(consumers, members[i].consume(traffic.ConsumerOptions{}))
		}
		stop := members[0].load()
		awaitShares(members)

		links.split()
		for i, m := range members {
			rig.Eventually(t, m.Name+" has given up the other half", func() bool {
				other := members[2-i/2*2:]
				return m.hasLost(other[0]) && m.hasLost(other[1])
			})
		}
		throughout(t, sized(2*time.Second, 120*time.Second), "the shards are covered", func() bool {
			members[3].awaitCovered()
			time.Sleep(time.Second)
			return true
		})
		links.heal()
		timed(t, "reunited", func() { awaitPool(members...) })
		awaitShares(members)
		p.awaitFlow(consumers...)
		stop()
		p.finishWithoutRepeats()
	})
}

func (m *member) hasLost(other *member) bool {
	return strings.Contains(m.Log(), `"member gone" member=`+other.Name+"-")
}
