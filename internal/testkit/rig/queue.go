package rig

import (
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
)

// DeclareQueue declares a durable queue, as an app would.
func DeclareQueue(t T, connection *amqp.Connection, name string, arguments amqp.Table) {
	t.Helper()
	channel := Channel(t, connection)
	_, err := channel.QueueDeclare(name, true, false, false, false, arguments)
	Check(t, "declare "+name, err)
	Check(t, "close a channel", channel.Close())
}

// Shards returns the newest generation of a queue as this sidecar sees it, or
// nil while it knows of none.
func (s *Sidecar) Shards(t T, queue string) []status.Shard {
	t.Helper()
	// A sidecar repeats its last answer for a moment, and that may be older than the layout.
	asked, pool := time.Now(), status.Pool{}
	Eventually(t, s.Name+" gives a new status", func() bool {
		pool = s.Status(t)
		return pool.Time.After(asked)
	})
	for _, q := range pool.Queues {
		if q.Name == queue && len(q.Generations) > 0 {
			return q.Generations[len(q.Generations)-1].Shards
		}
	}
	return nil
}

// NameOf gives the Sidecar.Name of a pool member, whose own name has a suffix
// that is new at each start.
func NameOf(member string) string { return member[:max(0, strings.LastIndexByte(member, '-'))] }

// AwaitBalance waits until these sidecars, and no others, hold all shards of a
// queue in equal parts. They must have equally many consumers.
func AwaitBalance(t T, queue string, sidecars ...*Sidecar) {
	t.Helper()
	Eventually(t, "the shards of "+queue+" are spread evenly", func() bool {
		shards := sidecars[0].Shards(t, queue)
		held := map[string]int{}
		for _, shard := range shards {
			if shard.Role != status.RoleDraining {
				held[NameOf(shard.Holder)]++
			}
		}
		total := 0
		for _, sidecar := range sidecars {
			if held[sidecar.Name] < len(shards)/len(sidecars) {
				return false
			}
			total += held[sidecar.Name]
		}
		return total > 0 && total == len(shards)
	})
}
