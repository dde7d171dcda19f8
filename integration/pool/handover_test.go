package pool_test

import (
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestPlannedHandOversRepeatAndReorderNothing(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 6)
		batching := traffic.ConsumerOptions{Batch: 10}
		members, consumers := p.startConsuming(1, batching)
		stop := members[0].load()
		for range 2 {
			m := p.start()
			members, consumers = append(members, m), append(consumers, m.consume(batching))
			awaitShares(members)
			p.awaitFlow(consumers...)
		}
		members[1].leave(consumers[1])
		awaitShares([]*member{members[0], members[2]})
		p.awaitFlow(consumers[0], consumers[2])
		stop()
		p.finishWithoutRepeats()
	})
}

func TestScalingOutUnderABacklogSettlesAndLeavesOtherShardsAlone(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		joins := sized(3, 6)
		p := newPool(t, backend, 2*(2+joins))
		var seen [2]journal
		slow := traffic.ConsumerOptions{Prefetch: 10, Work: 20 * time.Millisecond}
		members := []*member{p.start(), p.start()}
		for i, m := range members {
			options := slow
			options.Decide = seen[i].ack
			m.consume(options)
		}
		awaitShares(members)
		publisher := members[0].publisher()
		publisher.Publish(t, sized(2500, 20000))
		p.Await(t, "the backlog flows", func(c traffic.Counts) bool { return c.Acked > 4*p.shards })
		awaitShares(members)
		before, began := members[0].holders(), time.Now()
		for range joins {
			members = append(members, p.start())
			members[len(members)-1].consume(slow)
			time.Sleep(sized(0, time.Second))
		}
		timed(t, "settled", func() { awaitShares(members) })
		after, stayed := members[0].holders(), 0
		for _, m := range members {
			m.consume(traffic.ConsumerOptions{})
		}
		p.finishWithoutRepeats()

		for shard, holder := range after {
			i := slices.Index(namesOf(members[:2]), holder)
			if i < 0 {
				continue
			}
			// A reader that had let go would have got its window back flagged.
			flagged := seen[i].count(func(d traffic.Delivery) bool { return p.shardOf(d.Key) == shard && d.Redelivered && d.At.After(began) })
			if stayed++; holder != before[shard] || flagged > 0 {
				t.Errorf("shard %d went from %s to %s, with %d flagged deliveries", shard, before[shard], holder, flagged)
			}
		}
		if stayed != 4 {
			t.Errorf("the holders went from %v to %v", before, after)
		}
	})
}

func TestNewcomerWaitsForTheHoldersAcks(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 4).pipelined()
		a := p.start()
		holder, publisher := a.consume(traffic.ConsumerOptions{Prefetch: 50, Paused: true}), a.publisher()
		publisher.Publish(t, 50)
		rig.Eventually(t, "A holds all", func() bool { return holder.Held() == 50 })
		b := p.start()
		newcomer := b.consume(traffic.ConsumerOptions{})
		publisher.Publish(t, 200)
		a.awaitStatus("B is in line", func(s status.Pool) bool { return len(s.Members) == 2 && s.Queues[0].Consumers == 2 })
		throughout(t, sized(2*time.Second, 5*time.Second), "B has nothing", func() bool { return newcomer.Received() == 0 })
		holder.Resume()
		awaitShares([]*member{a, b})
		publisher.Publish(t, 100)
		p.finishWithoutRepeats()
		if newcomer.Received() == 0 {
			t.Error("B got nothing in the end")
		}
	})
}

func TestHeldTaskDelaysTheMoveAndItsShardFlows(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 2)
		p.common["handover_timeout"] = "1s"
		a := p.start()
		// The tasks have keys of their own, since the history never hears of their acks.
		taskKeys, tasks := p.keys(5)[4*p.shards:], make(chan traffic.Delivery, 2*p.shards)
		var seen journal
		holder := a.consume(traffic.ConsumerOptions{Decide: func(d traffic.Delivery) traffic.Verdict {
			if slices.Contains(taskKeys, d.Key) {
				tasks <- d
				return traffic.Keep
			}
			return seen.ack(d)
		}})
		p.NewPublisher(t, a.app, traffic.PublisherOptions{Queue: queue, KeyOf: func(seq int) string { return taskKeys[seq] }}).Publish(t, p.shards)
		p.AwaitConfirmed(t)
		stop := a.load()
		b := p.start()
		newcomer := b.consume(traffic.ConsumerOptions{Decide: seen.ack})
		awaitPool(a, b)
		throughout(t, 3*time.Second, "the newcomer holds no shard", func() bool { return !slices.Contains(a.holders(), b.Name) })
		since := time.Now()
		for shard := range p.shards {
			rig.Eventually(t, "the shard flows past the task", func() bool {
				return seen.count(func(d traffic.Delivery) bool { return p.shardOf(d.Key) == shard && d.At.After(since) }) > 20
			})
		}
		for range p.shards {
			rig.Check(t, "ack a task", (<-tasks).Ack(false))
		}
		awaitShares([]*member{a, b})
		p.awaitFlow(holder, newcomer)
		stop()
		p.AwaitConfirmed(t)
		p.Check(t)
		p.CheckNoRepeats(t)
	})
}

func TestRollOutLeavesNoShardSilent(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 10)
		p.common["grace"] = "20s"
		members, consumers := p.startConsuming(4, traffic.ConsumerOptions{})
		stop := members[0].load()
		random := rand.New(rand.NewPCG(1, 2))
		var leaving sync.WaitGroup
		// A round is a join and a leave, and the next does not wait for them.
		for round := range sized(8, 100) {
			i := 1 + random.IntN(len(members)-1)
			old, consumer := members[i], consumers[i]
			if round%4 == 0 {
				old.Signal(syscall.SIGTERM)
				members[i] = p.start()
				leaving.Go(func() { old.Wait(t) })
			}
			consumers[i] = members[i].consume(traffic.ConsumerOptions{})
			time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
			consumer.Stop(t)
			if old != members[i] {
				rig.Check(t, "close", old.app.Close())
			} else {
				consumers[i].Stop(t)
				consumers[i] = old.consume(traffic.ConsumerOptions{})
			}
		}
		timed(t, "covered", func() {
			stop()
			members[0].awaitCovered()
		})
		leaving.Wait()
		awaitShares(members)
		p.finishWithoutRepeats()
	})
}
