package faults_test

import (
	"fmt"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestAStuckConsumerStaysWithinTheBudget(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		for _, c := range []struct{ shards, size, messages, budget int }{
			{shards: 2, size: 100, messages: 4000, budget: 1 << 20},
			{shards: 16, size: 128 << 10, messages: 128, budget: 8 << 20},
		} {
			t.Run(fmt.Sprintf("%d shards of %d bytes", c.shards, c.size), func(t *testing.T) {
				// Only the budget holds the readers back: their windows would take it all.
				sidecar := rig.StartSidecar(t, rig.Shared(t).NewVHost(t), rig.SidecarOptions{
					Policies: policy(backend, c.shards, "prefetch: 10000"), Settings: map[string]any{"memory": c.budget},
				})
				app := sidecar.Dial(t)
				rig.DeclareQueue(t, app, queue, nil)
				var history traffic.History
				history.NewPublisher(t, app, traffic.PublisherOptions{Queue: queue, Keys: 1000, Size: c.size, Window: 20}).Publish(t, c.messages)
				consumer := history.Consume(t, app, traffic.ConsumerOptions{Queue: queue, Prefetch: 5, Paused: true})

				const calmPolls = 10
				var peak, calm int
				sample := func() {
					calm++
					if held := int(sidecar.Status(t).Members[0].MemoryBytes); held > peak {
						peak, calm = held, 0
					}
				}
				rig.Eventually(t, "the readers fill their share", func() bool { sample(); return peak > c.budget/4 && calm > calmPolls })
				consumer.Resume()
				history.Await(t, "the backlog is drained", func(counts traffic.Counts) bool { sample(); return counts.Acked == c.messages })
				history.Check(t)
				if peak > c.budget {
					t.Errorf("the sidecar held %d bytes, with a budget of %d", peak, c.budget)
				}
				rig.Eventually(t, "the budget is free again", func() bool { return sidecar.Status(t).Members[0].MemoryBytes == 0 })
			})
		}
	})
}
