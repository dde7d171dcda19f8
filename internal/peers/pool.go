// Package peers is what a sidecar hears of the others by gossip. Only balance and
// counts depend on it, never what is safe.
package peers

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// balancePause gathers a burst of changes into one assignment.
	balancePause = 5 * time.Millisecond
	// releaseClaim is a claim on no shards. By it, members tell each other that they
	// know notes of seen messages, front queues, stamps of expiry and loans.
	releaseClaim = "release/2"
)

// Gossip carries the members' claims and reports.
type Gossip interface {
	Address() string
	SetState(state []byte)
	States() map[string][]byte
	Changed() <-chan struct{}
	Collect(ctx context.Context) map[string][]byte
	Dial(ctx context.Context, member string) (net.Conn, error)
}

// Claimant is a part of this sidecar that reads shards.
type Claimant interface {
	AddClaims(consumerpool.Claims)
	// Assign also gets what the peers say, for loans.
	Assign(map[string][]consumerpool.Assignment, consumerpool.Peers)
}

// Pool is safe for concurrent use. Until it joins, it has no other members.
type Pool struct {
	self   string
	gossip atomic.Pointer[Gossip]
	// changed says that the assignment must be worked out again.
	changed wait.Signal
	// claims holds the other members' claims, and is replaced whole.
	claims atomic.Pointer[map[string]consumerpool.Claims]
	// shares sums up those claims by the ID of their generation or inlet.
	shares    atomic.Pointer[map[string]Share]
	reports   reportCache
	bulletins sync.Map
}

// NewPool takes this member's name.
func NewPool(self string) *Pool {
	p := &Pool{self: self, changed: wait.NewSignal()}
	p.claims.Store(new(map[string]consumerpool.Claims))
	p.shares.Store(new(map[string]Share))
	return p
}

// Join shares the shards with the members that gossip finds, until leave is called.
// After that the sidecar acts alone, since what it last heard would go stale.
func (p *Pool) Join(gossip Gossip) (leave func()) {
	p.gossip.Store(&gossip)
	p.Rebalance()
	return func() {
		p.gossip.Store(nil)
		p.Rebalance()
	}
}

// Address is where this member gossips, or "".
func (p *Pool) Address() string {
	if gossip := p.gossip.Load(); gossip != nil {
		return (*gossip).Address()
	}
	return ""
}

// Dial makes a connection to a member that nobody outside the pool can read or answer.
func (p *Pool) Dial(ctx context.Context, member string) (net.Conn, error) {
	if gossip := p.gossip.Load(); gossip != nil {
		return (*gossip).Dial(ctx, member)
	}
	return nil, errors.New("gossip is not running")
}

// Rebalance says that a claim of this member has changed. It never blocks.
func (p *Pool) Rebalance() { p.changed.Raise() }

// Balance turns claims into assignments, again and again, until ctx ends.
func (p *Pool) Balance(ctx context.Context, claimants func() []Claimant) {
	var peersChanged <-chan struct{}
	var states map[string][]byte
	for wait.Sleep(ctx, balancePause) {
		select {
		case <-ctx.Done():
			return
		case <-p.changed:
		case <-peersChanged:
		}
		local, own, others := claimants(), consumerpool.Claims{releaseClaim: {}}, map[string]consumerpool.Claims{}
		for _, claimant := range local {
			claimant.AddClaims(own)
		}
		p.addBulletins(own)
		if gossip := p.gossip.Load(); gossip != nil {
			peersChanged = (*gossip).Changed()
			(*gossip).SetState(consumerpool.EncodeClaims(own))
			earlier := states
			states = (*gossip).States()
			others = p.decode(states, earlier)
		}
		p.claims.Store(&others)
		p.shares.Store(new(sharesOf(others)))
		view := map[string]consumerpool.Claims{p.self: own}
		maps.Copy(view, others)
		assignments := consumerpool.AssignApart(p.self, view, reconcile.IsBalancedApart)
		heard := consumerpool.Peers{Names: slices.Sorted(maps.Keys(others)), Claims: others, SomeOlder: p.HasOlderPeers()}
		for _, claimant := range local {
			claimant.Assign(assignments, heard)
		}
	}
}

// decode reads only the states that differ from the earlier ones.
func (p *Pool) decode(states, earlier map[string][]byte) map[string]consumerpool.Claims {
	known, others := *p.claims.Load(), map[string]consumerpool.Claims{}
	for member, state := range states {
		claims, decoded := known[member]
		if member == p.self {
			continue
		}
		if !decoded || !bytes.Equal(state, earlier[member]) {
			// A member whose claims cannot be read counts as one without consumers.
			claims, _ = consumerpool.DecodeClaims(state)
		}
		others[member] = claims
	}
	return others
}

// Size counts this member too.
func (p *Pool) Size() int { return len(*p.claims.Load()) + 1 }

// HasOlderPeers reports whether a sidecar of the first release reads any queue.
func (p *Pool) HasOlderPeers() bool {
	for _, claims := range *p.claims.Load() {
		if _, current := claims[releaseClaim]; !current && len(claims) > 0 {
			return true
		}
	}
	return false
}

// KnowsWriter reports whether gossip has the member behind a writer's name.
func (p *Pool) KnowsWriter(writer string) bool {
	_, known := (*p.claims.Load())[layout.MemberOf(writer)]
	return known
}

// Owned lists the shards that peers own of the set with this name.
func (p *Pool) Owned(name string) (shards []int) {
	for _, claims := range *p.claims.Load() {
		shards = append(shards, claims[name].Owned...)
	}
	return shards
}

// Share is the peers' part in one queue.
type Share struct {
	Consumers int
	// Reads says that a peer has a claim on the queue's shards, and Forwards that one forwards its inlet.
	Reads, Forwards bool
}

func sharesOf(others map[string]consumerpool.Claims) map[string]Share {
	shares := map[string]Share{}
	for _, claims := range others {
		for name, claim := range claims {
			id, _, _ := strings.Cut(name, "/")
			share := shares[id]
			shares[id] = Share{share.Consumers + claim.Consumers, true, share.Forwards || len(claim.Active) > 0}
		}
	}
	return shares
}

// Share returns the peers' part in a queue.
func (p *Pool) Share(l *layout.Layout) Share {
	shares := *p.shares.Load()
	return Share{
		Consumers: shares[l.Generation.ID].Consumers, Forwards: shares[l.ID+layout.InletSuffix].Forwards,
		Reads: slices.ContainsFunc(l.Generations(), func(g *routing.Generation) bool { return shares[g.ID].Reads }),
	}
}
