package pool_test

import (
	"net"
	"slices"
	"strconv"
	"testing"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestSilentPartitionShowsInStatusAndIsFreed(t *testing.T) {
	extra(t)
	p := newPool(t, "stream", 3)
	host, _, err := net.SplitHostPort(p.vhost.Broker.Address)
	rig.Check(t, "split the broker's address", err)
	link := rig.NewMuffler(t, net.JoinHostPort(host, strconv.Itoa(p.vhost.StreamPort())))
	m := p.start(settings{"stream_addresses": []string{link.Address}})
	m.publisher().Publish(t, 30)
	link.Muffling.Store(true)
	consumer := m.consume(traffic.ConsumerOptions{})
	m.awaitStatus("every partition is subscribed to and shows as unread", func(s status.Pool) bool {
		generations := s.Queues[0].Generations
		return !slices.ContainsFunc(generations[len(generations)-1].Shards, func(shard status.Shard) bool {
			return shard.Role != status.RoleOwner || shard.Health != status.HealthUnread
		})
	})
	if consumer.Received() > 0 {
		t.Fatal("the partitions are not silent")
	}
	link.Muffling.Store(false)
	timed(t, "freed", func() { p.AwaitConfirmed(t) })
	p.finishWithoutRepeats()
}
