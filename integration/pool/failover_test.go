package pool_test

import (
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// awaitStandby waits until the member is in line for every shard.
func (m *member) awaitStandby() {
	m.pool.Helper()
	m.awaitStatus(m.Name+" is in line", func(s status.Pool) bool {
		if len(s.Queues) == 0 {
			return false
		}
		generations := s.Queues[0].Generations
		return !slices.ContainsFunc(generations[len(generations)-1].Shards, func(shard status.Shard) bool {
			return !slices.ContainsFunc(append(shard.Standbys, shard.Holder), func(name string) bool { return rig.NameOf(name) == m.Name })
		})
	})
}

func TestSurvivorsDrainAKilledPairsBacklog(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 6).pipelined()
		members, consumers := p.startConsuming(3, traffic.ConsumerOptions{Prefetch: 20})
		stop := members[0].load()
		awaitShares(members)
		p.awaitFlow(consumers...)
		consumers[2].Pause()
		rig.Eventually(t, "a full window", func() bool { return consumers[2].Held() == 20 })
		members[2].Kill()
		timed(t, "covered", members[0].awaitCovered)
		awaitShares(members[:2])
		stop()
		p.finish()
		if repeats := p.Counts().Repeats; repeats < 20 {
			t.Errorf("%d messages came again, but 20 were unacked", repeats)
		}
	})
}

func TestFailoverNeedsNoGossip(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 4)
		p.common["gossip"] = "off"
		doomed := p.start()
		first := doomed.consume(traffic.ConsumerOptions{})
		doomed.awaitCovered()
		survivor := p.start()
		second := survivor.consume(traffic.ConsumerOptions{})
		stop := survivor.load()
		survivor.awaitStandby()
		awaitPool(survivor)
		p.awaitFlow(first)
		if second.Received() > 0 {
			t.Error("both sidecars read")
		}
		doomed.Kill()
		timed(t, "covered", survivor.awaitCovered)
		stop()
		p.finish()
	})
}

func TestThawedSidecarDispatchesNothingStale(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		const window, backlog = 5, 200
		p := newPool(t, backend, 4)
		frozen := p.start(settings{"heartbeat": nil})
		var seen journal
		sleeper := frozen.consume(traffic.ConsumerOptions{Prefetch: window, Paused: true, Decide: seen.ack})
		frozen.publisher().Publish(t, backlog)
		frozen.awaitStatus("the sidecar has the backlog in memory", func(s status.Pool) bool {
			buffered := 0
			for _, shard := range frozen.Shards(t, queue) {
				buffered += shard.Buffered
			}
			return buffered == backlog-window
		})
		standby := p.start()
		// If it worked already, it would borrow the backlog that is to go stale.
		successor := standby.consume(traffic.ConsumerOptions{Prefetch: window, Paused: true})
		standby.awaitStandby()

		sleeper.Disown()
		frozen.Freeze()
		successor.Resume()
		// These acks wait in the socket, and make room for stale messages at the thaw.
		sleeper.Resume()
		timed(t, "taken over", func() {
			rig.Eventually(t, "the standby has it all", func() bool { return successor.Received() >= backlog })
		})
		// A stream's reader saves its position every second, and sends no more after that.
		standby.awaitStatus("the backlog is settled", func(s status.Pool) bool { return s.Queues[0].Lag == 0 })
		frozen.Thaw()
		fresh := frozen.Dial(t)
		rejoined := p.Consume(t, fresh, traffic.ConsumerOptions{Queue: queue, Decide: seen.ack})
		awaitPool(standby, frozen)
		stop := standby.load()
		p.awaitFlow(rejoined, successor)
		stop()
		p.finish()
		if stale := seen.count(func(d traffic.Delivery) bool { return d.Publisher == 0 }) - window; stale > 0 {
			t.Errorf("the thawed sidecar dispatched %d stale messages", stale)
		}
	})
}

func TestInletForwarderFailsOver(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 4)
		// Without gossip the first sidecar keeps the inlet.
		p.common["gossip"] = "off"
		forwarded := func(m *member) {
			m.awaitStatus(m.Name+" forwards", func(s status.Pool) bool { return len(s.Queues) > 0 && s.Queues[0].InletForwarded > 50 })
		}
		doomed := p.start()
		stop := p.NewPublisher(t, p.vhost.Dial(t), traffic.PublisherOptions{Queue: queue}).Start(t, 200)
		forwarded(doomed)
		survivor := p.start()
		consumer := survivor.consume(traffic.ConsumerOptions{})
		p.awaitFlow(consumer)
		throughout(t, time.Second, "one sidecar forwards", func() bool { return survivor.Status(t).Queues[0].InletForwarded == 0 })
		doomed.Kill()
		forwarded(survivor)
		rig.Check(t, "publish", stop())
		p.finish()
	})
}
