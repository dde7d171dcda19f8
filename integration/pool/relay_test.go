package pool_test

import (
	"net"
	"sync"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// network carries gossip between members, who advertise its relays.
type network struct {
	pool *pool
	cut  atomic.Bool
	// sides holds the side of each member, by the address that it sends from.
	sides   sync.Map
	streams []*rig.Relay
}

// settings are for a new member on one side.
func (n *network) settings(side int) settings {
	t, bound := n.pool, rig.FreeAddress(n.pool)
	n.sides.Store(bound, side)
	target, err := net.ResolveUDPAddr("udp", bound)
	rig.Check(t, "resolve", err)
	var streams *rig.Relay
	var packets net.PacketConn
	rig.Eventually(t, "a port is free for TCP and UDP", func() bool {
		streams = rig.NewRelay(t, bound)
		packets, err = net.ListenPacket("udp", streams.Addr())
		return err == nil
	})
	t.Cleanup(func() { _ = packets.Close() })
	n.streams = append(n.streams, streams)
	go func() {
		for buffer := make([]byte, 64<<10); ; {
			size, from, err := packets.ReadFrom(buffer)
			if err != nil {
				return
			}
			if origin, _ := n.sides.Load(from.String()); origin == side || !n.cut.Load() {
				_, _ = packets.WriteTo(buffer[:size], target)
			}
		}
	}()
	return settings{"gossip": bound, "gossip_advertise": streams.Addr()}
}

// split drops UDP between the sides. A connection does not show its side, so
// it drops all TCP.
func (n *network) split() {
	n.cut.Store(true)
	for _, relay := range n.streams {
		relay.Refuse()
	}
}

func (n *network) heal() {
	n.cut.Store(false)
	for _, relay := range n.streams {
		relay.Heal()
	}
}
