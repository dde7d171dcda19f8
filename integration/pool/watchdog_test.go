package pool_test

import (
	"encoding/binary"
	"io"
	"net"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/shardproxy/shardproxy/internal/rig"
	"github.com/shardproxy/shardproxy/internal/rig/traffic"
	"github.com/shardproxy/shardproxy/internal/status"
)

// consumerUpdate is the stream command that tells a consumer that it is active.
const consumerUpdate = 0x1a

// muffler relays the stream protocol, and can drop the consumer updates. The
// broker's own fault looks the same, but cannot be had on demand.
type muffler struct {
	target   string
	muffling atomic.Bool
}

func (m *muffler) listen(t *testing.T) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, "listen", err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go m.serve(client)
		}
	}()
	return listener.Addr().String()
}

func (m *muffler) serve(client net.Conn) {
	defer client.Close()
	server, err := net.Dial("tcp", m.target)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()
	for header := make([]byte, 6); err == nil; {
		if _, err = io.ReadFull(server, header); err != nil {
			return
		}
		var to io.Writer = client
		if binary.BigEndian.Uint16(header[4:]) == consumerUpdate && m.muffling.Load() {
			to = io.Discard
		}
		_, _ = to.Write(header)
		_, err = io.CopyN(to, server, int64(binary.BigEndian.Uint32(header))-2)
	}
}

func TestSilentPartitionShowsInStatusAndIsFreed(t *testing.T) {
	extra(t)
	p := newPool(t, "stream", 3)
	host, _, err := net.SplitHostPort(p.vhost.Broker.Address)
	rig.Check(t, "split the broker's address", err)
	link := &muffler{target: net.JoinHostPort(host, strconv.Itoa(p.vhost.StreamPort()))}
	m := p.start(settings{"stream_addresses": []string{link.listen(t)}})
	m.publisher().Publish(t, 30)
	link.muffling.Store(true)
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
	link.muffling.Store(false)
	timed(t, "freed", func() { p.AwaitConfirmed(t) })
	p.finishWithoutRepeats()
}
