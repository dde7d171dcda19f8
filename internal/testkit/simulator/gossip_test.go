package simulator

import (
	"bytes"
	"maps"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

const (
	balancePause = 5 * ms
	// suspicionTime is how long a silent peer stays in the view.
	suspicionTime = 5 * second
)

// rumour is one version of a sidecar's claims.
type rumour struct {
	version int
	claims  consumerpool.Claims
	heardAt time.Duration
}

type gossip struct {
	// Only sidecars on the same side hear each other.
	side    int
	dirty   bool
	encoded []byte
	own     rumour
	peers   map[string]rumour
}

func (m *member) rebalance() {
	if !m.gossip.dirty && !m.isCommand {
		m.gossip.dirty = true
		m.after(balancePause, m.balance)
	}
}

func (m *member) balance() {
	g, pools := &m.gossip, []*pool{m.consumers, m.forwarder.pool}
	g.dirty = false
	own := consumerpool.Claims{}
	for _, p := range pools {
		for _, set := range p.Sets() {
			if !p.Idle() {
				own[set.Name] = set.Claim()
			}
		}
	}
	m.consumers.AddOffers(own)
	if encoded := consumerpool.EncodeClaims(own); !bytes.Equal(encoded, g.encoded) {
		claims, err := consumerpool.DecodeClaims(encoded)
		if err != nil {
			m.fail(balance, "%s cannot decode its own claims: %v", m.name, err)
		}
		g.encoded, g.own = encoded, rumour{version: g.own.version + 1, claims: claims}
		m.spread()
	}
	view := map[string]consumerpool.Claims{m.name: own}
	for name, peer := range g.peers {
		view[name] = peer.claims
	}
	m.meet(view)
	assignments := consumerpool.AssignApart(m.name, view, reconcile.IsBalancedApart)
	for _, p := range pools {
		for _, set := range p.Sets() {
			set.Assign(assignments[set.Name])
		}
	}
}

// spread tells the peers our claims, and forgets those that have gone quiet.
func (m *member) spread() {
	own := m.gossip.own
	for _, peer := range m.members {
		if peer == m || peer.isCommand || peer.gossip.side != m.gossip.side || m.mishap(0.3) {
			continue
		}
		delay := m.upTo(50 * ms)
		if m.rough {
			delay = m.upTo(pick(m.world, 50*ms, 300*ms, 3*second))
		}
		peer.after(delay, func() { peer.hear(m.name, own) })
	}
	known := len(m.gossip.peers)
	maps.DeleteFunc(m.gossip.peers, func(_ string, r rumour) bool { return m.elapsed-r.heardAt > suspicionTime })
	if len(m.gossip.peers) < known {
		m.rebalance()
	}
}

func (m *member) hear(from string, news rumour) {
	if m.gossip.peers == nil {
		m.gossip.peers = map[string]rumour{}
	}
	latest := m.gossip.peers[from]
	if news.version > latest.version {
		latest = news
		m.rebalance()
	}
	latest.heardAt = m.elapsed
	m.gossip.peers[from] = latest
}

// share sums up what the peers are heard to do for a generation and for its inlet.
func (g *gossip) share(generation string) (consumers int, forwards bool) {
	for _, peer := range g.peers {
		for name, claim := range peer.claims {
			if id, _, _ := strings.Cut(name, "/"); id == generation {
				consumers += claim.Consumers
			}
			forwards = forwards || len(claim.Active) > 0 && reconcile.IsInletClaim(name)
		}
	}
	return consumers, forwards
}
