package soak

import (
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const maxPacket = 64 << 10

// gossipLink stands at a sidecar's advertised address, and passes on what its
// peers send.
type gossipLink struct {
	inside  netip.AddrPort
	outside string
	streams *rig.Relay
	// heard lists the peers that get through. With nil, all do.
	heard atomic.Pointer[[]netip.AddrPort]
}

func newGossipLink(t rig.T) *gossipLink {
	g := &gossipLink{inside: netip.MustParseAddrPort(rig.FreeAddress(t))}
	g.streams = rig.NewRelay(t, g.inside.String())
	g.outside = g.streams.Addr()
	packets, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.MustParseAddrPort(g.outside)))
	rig.Check(t, "listen for gossip", err)
	var passing sync.WaitGroup
	passing.Go(func() { g.pass(packets) })
	t.Cleanup(func() {
		_ = packets.Close()
		passing.Wait()
	})
	return g
}

func (g *gossipLink) pass(packets *net.UDPConn) {
	buffer := make([]byte, maxPacket)
	for {
		n, from, err := packets.ReadFromUDPAddrPort(buffer)
		if err != nil {
			return
		}
		if heard := g.heard.Load(); heard == nil || slices.Contains(*heard, from) {
			_, _ = packets.WriteToUDPAddrPort(buffer[:n], g.inside)
		}
	}
}

// isolate lets the members hear only each other. A TCP connection does not show
// whose it is, so all of those are refused.
func isolate(side []*member) (heal func()) {
	var heard []netip.AddrPort
	for _, m := range side {
		heard = append(heard, m.gossip.inside)
	}
	for _, m := range side {
		m.gossip.heard.Store(&heard)
		m.gossip.streams.Refuse()
	}
	return func() {
		for _, m := range side {
			m.gossip.heard.Store(nil)
			m.gossip.streams.Heal()
		}
	}
}
