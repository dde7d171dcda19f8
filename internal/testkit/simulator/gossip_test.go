package simulator

import (
	"bytes"
	"maps"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
)

const (
	balancePause = 5 * ms
	// suspicionTime is how long a silent peer stays in the view.
	suspicionTime = 5 * second
)

// rumour is one version of a member's claims.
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

func (s *sidecar) ClaimChanged() {
	if !s.gossip.dirty {
		s.gossip.dirty = true
		s.after(balancePause, s.balance)
	}
}

func (s *sidecar) balance() {
	g := &s.gossip
	g.dirty = false
	own := consumerpool.Claims{}
	for _, unit := range s.group.Units() {
		if !s.group.Idle() {
			own[unit.Key] = unit.Claim()
		}
	}
	if encoded := consumerpool.EncodeClaims(own); !s.command && !bytes.Equal(encoded, g.encoded) {
		claims, err := consumerpool.DecodeClaims(encoded)
		if err != nil {
			s.fail(balance, "%s cannot decode its own claims: %v", s.name, err)
		}
		g.encoded, g.own = encoded, rumour{version: g.own.version + 1, claims: claims}
		s.spread()
	}
	view := map[string]consumerpool.Claims{s.name: own}
	for name, peer := range g.peers {
		view[name] = peer.claims
	}
	seats := s.parts.assign(s.name, view)
	for _, unit := range s.group.Units() {
		unit.Seat(seats[unit.Key])
	}
}

// spread tells the peers our claims, and forgets those that have gone quiet.
func (s *sidecar) spread() {
	own := s.gossip.own
	for _, peer := range s.sidecars {
		if peer == s || peer.command || peer.gossip.side != s.gossip.side || s.rough && s.chance(0.3) {
			continue
		}
		delay := s.upTo(50 * ms)
		if s.rough {
			delay = s.upTo(pick(s.world, 50*ms, 300*ms, 3*second))
		}
		peer.after(delay, func() { peer.hear(s.name, own) })
	}
	known := len(s.gossip.peers)
	maps.DeleteFunc(s.gossip.peers, func(_ string, r rumour) bool { return s.elapsed-r.heardAt > suspicionTime })
	if len(s.gossip.peers) < known {
		s.ClaimChanged()
	}
}

func (s *sidecar) hear(from string, news rumour) {
	if s.gossip.peers == nil {
		s.gossip.peers = map[string]rumour{}
	}
	latest := s.gossip.peers[from]
	if news.version > latest.version {
		latest = news
		s.ClaimChanged()
	}
	latest.heardAt = s.elapsed
	s.gossip.peers[from] = latest
}
