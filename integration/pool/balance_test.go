package pool_test

import (
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// consumeAtOnce releases all the consumers from one barrier.
func (p *pool) consumeAtOnce(members []*member, counts []int) []*traffic.Consumer {
	p.Helper()
	var (
		mu        sync.Mutex
		consumers []*traffic.Consumer
		failure   error
		opening   sync.WaitGroup
	)
	barrier := make(chan struct{})
	for i, m := range members {
		for range counts[i] {
			opening.Go(func() {
				<-barrier
				consumer, err := p.OpenConsumer(m.app, traffic.ConsumerOptions{Queue: queue})
				mu.Lock()
				defer mu.Unlock()
				consumers, failure = append(consumers, consumer), errors.Join(failure, err)
			})
		}
	}
	close(barrier)
	opening.Wait()
	rig.Check(p, "consume", failure)
	return consumers
}

func TestConsumersThatStartTogetherCoverAndShareTheShards(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, sized(20, 100))
		members := []*member{p.start(), p.start(), p.start(), p.start()}
		awaitPool(members...)
		for _, counts := range sized(
			[][]int{{5, 5, 5, 5}, {0, 1, 0, 0}, {1, 0, 1, 1}, {3, 6, 9, 12}},
			[][]int{{25, 25, 25, 25}, {0, 1, 0, 0}, {1, 0, 1, 1}, {15, 30, 45, 60}},
		) {
			consumers := p.consumeAtOnce(members, counts)
			timed(t, fmt.Sprint(counts, " covered"), members[0].awaitCovered)
			timed(t, "shared", func() { awaitShares(members, counts...) })
			members[0].awaitCovered()
			for _, consumer := range consumers {
				consumer.Stop(t)
			}
		}
		p.finishWithoutRepeats()
	})
}

func TestManySmallQueuesSpread(t *testing.T) {
	extra(t)
	p := newPool(t, "classic", 1)
	members := []*member{p.start(), p.start(), p.start()}
	names := []string{queue}
	for i := range 11 {
		names = append(names, fmt.Sprint(queue, i))
	}
	members[0].declare(names...)
	for _, m := range members {
		for _, name := range names {
			m.consume(traffic.ConsumerOptions{Queue: name})
		}
	}
	// Only a delivery shows who really holds a queue.
	for _, name := range names {
		p.NewPublisher(t, members[0].app, traffic.PublisherOptions{Queue: name, KeyOf: func(int) string { return name }}).Start(t, 5)
	}
	p.Await(t, "the queues flow", func(c traffic.Counts) bool { return c.Acked > 5*len(names) })
	awaitShares(members)
}

func TestStandbysAreCapped(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 5)
		members, _ := p.startConsuming(5, traffic.ConsumerOptions{})
		awaitShares(members)
		members[0].awaitStatus("each shard has its standbys", func(s status.Pool) bool {
			return !slices.ContainsFunc(s.Queues[0].Generations[0].Shards, func(shard status.Shard) bool {
				return len(shard.Standbys) != consumerpool.MaxStandbys
			})
		})
		// The broker's list of consumers can keep one that left while it gathered statistics. Its count cannot.
		for _, shard := range members[0].Shards(t, queue) {
			members[0].awaitStatus("the broker counts a reader and its standbys on "+shard.Name, func(status.Pool) bool {
				shown, err := p.vhost.Management.GetQueue(p.vhost.Name, shard.Name)
				return err == nil && shown.Consumers == 1+consumerpool.MaxStandbys
			})
		}
		members[0].awaitCovered()
	})
}
