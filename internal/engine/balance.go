package engine

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// balancePause gathers a burst of changes into one assignment.
	balancePause = 5 * time.Millisecond
	// inletSuffix ends the id of the generation that stands for a queue's inlets.
	inletSuffix = ".inlet"
	// releaseClaim is a claim on no shards, by which members tell each other that they
	// know notes of unseen messages, front queues and stamps of expiry.
	releaseClaim = "release/2"
)

// Gossip is how the engine hears of its peers. Only balance depends on it.
type Gossip interface {
	Address() string
	SetState(state []byte)
	States() map[string][]byte
	Changed() <-chan struct{}
	Collect(ctx context.Context) map[string][]byte
}

// pool is what this member knows of the others.
type pool struct {
	gossip atomic.Pointer[Gossip]
	// dirty says that the assignment must be worked out again.
	dirty signal
	// peers holds the other members' claims, and is replaced whole.
	peers atomic.Pointer[map[string]consumerpool.Claims]

	// collecting guards the peers' latest reports.
	collecting  sync.Mutex
	collected   []peerReport
	collectedAt time.Time
}

// Join makes the engine share its shards with the members that gossip finds,
// until leave. After that it acts alone, since what it last heard would go stale.
func (e *Engine) Join(gossip Gossip) (leave func()) {
	e.pool.gossip.Store(&gossip)
	e.pool.dirty.raise()
	return func() {
		e.pool.gossip.Store(nil)
		e.pool.dirty.raise()
	}
}

func (p *pool) claims() map[string]consumerpool.Claims {
	if peers := p.peers.Load(); peers != nil {
		return *peers
	}
	return nil
}

func (p *pool) size() int { return len(p.claims()) + 1 }

// hasOlderPeers reports whether a sidecar of the first release reads any queue.
func (p *pool) hasOlderPeers() bool {
	for _, claims := range p.claims() {
		if _, current := claims[releaseClaim]; !current && len(claims) > 0 {
			return true
		}
	}
	return false
}

// isSharedWithOlderPeers reports whether the first release made the layout, and still runs in the pool.
func (q *Queue) isSharedWithOlderPeers(ctx context.Context) bool {
	const gossipPatience = 3 * time.Second
	v, pool := q.vhost, &q.vhost.engine.pool
	if first := (routing.Generation{ID: q.Layout().ID}); first.Bare() || first.Has(routing.MarkAwaiting) {
		return false
	}
	// An app declares as soon as its sidecar has started, when gossip may not have found the pool yet.
	unheard := func(writer string) bool { return writer != v.log.Writer() && !pool.knowsWriter(writer) }
	for time.Since(v.openedAt) < gossipPatience && slices.ContainsFunc(v.log.State().Writers, unheard) && ctx.Err() == nil {
		wait.Sleep(ctx, balancePause)
	}
	return pool.hasOlderPeers()
}

// knowsWriter reports whether gossip has the member behind a writer's name.
func (p *pool) knowsWriter(writer string) bool {
	_, known := p.claims()[writer[:max(0, strings.LastIndexByte(writer, '.'))]]
	return known
}

// balancer turns claims into seats, again and again.
type balancer struct {
	engine *Engine
	// states holds what each peer's decoded claims were decoded from.
	states map[string][]byte
}

func (e *Engine) balance() {
	b := balancer{engine: e}
	var peersChanged <-chan struct{}
	for wait.Sleep(e.ctx, balancePause) {
		select {
		case <-e.ctx.Done():
			return
		case <-e.pool.dirty:
		case <-peersChanged:
		}
		queues := e.queues()
		own := consumerpool.Claims{releaseClaim: {}}
		for _, q := range queues {
			q.addClaims(own)
		}
		view := map[string]consumerpool.Claims{e.member: own}
		if gossip := e.pool.gossip.Load(); gossip != nil {
			peersChanged = (*gossip).Changed()
			b.exchange(*gossip, view)
		} else {
			e.pool.peers.Store(nil)
		}
		seats := assign(e.member, view)
		for _, q := range queues {
			q.seat(seats)
		}
	}
}

// assign spreads the inlets apart from the shards, or a member that forwards
// many idle inlets would get fewer shards for its consumers.
func assign(self string, view map[string]consumerpool.Claims) map[string][]consumerpool.Seat {
	shards, inlets := map[string]consumerpool.Claims{}, map[string]consumerpool.Claims{}
	for member, claims := range view {
		shards[member], inlets[member] = consumerpool.Claims{}, consumerpool.Claims{}
		for unit, claim := range claims {
			if generation, _, _ := strings.Cut(unit, "/"); strings.HasSuffix(generation, inletSuffix) {
				inlets[member][unit] = claim
			} else {
				shards[member][unit] = claim
			}
		}
	}
	seats := consumerpool.Assign(self, shards)
	maps.Copy(seats, consumerpool.Assign(self, inlets))
	return seats
}

// exchange tells the pool our claims, and adds the peers' to the view.
func (b *balancer) exchange(gossip Gossip, view map[string]consumerpool.Claims) {
	e := b.engine
	gossip.SetState(consumerpool.EncodeClaims(view[e.member]))
	known, states, peers := e.pool.claims(), gossip.States(), map[string]consumerpool.Claims{}
	for member, state := range states {
		if member == e.member {
			continue
		}
		claims, decoded := known[member]
		if !decoded || !bytes.Equal(state, b.states[member]) {
			// A member whose claims we cannot read counts as one without consumers.
			claims, _ = consumerpool.DecodeClaims(state)
		}
		peers[member], view[member] = claims, claims
	}
	b.states = states
	e.pool.peers.Store(&peers)
}

func (q *Queue) addClaims(claims consumerpool.Claims) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, r := range q.readings {
		for _, f := range r.feeds {
			if !r.group.Idle() {
				claim := f.unit.Claim()
				if f.leaving && f.shared {
					// The feed that replaces it has the same consumers.
					claim.Consumers = 0
				}
				claim.Load = f.loads
				claims[f.unit.Key] = claim
			}
		}
	}
}

func (q *Queue) seat(seats map[string][]consumerpool.Seat) {
	q.change(func() {
		for _, r := range q.readings {
			for _, f := range r.feeds {
				f.unit.Seat(seats[f.unit.Key])
			}
		}
	})
}

// peerClaims calls visit for each claim that a peer has on the queue's shards.
func (q *Queue) peerClaims(visit func(generation string, claim consumerpool.Claim)) {
	generations := q.Layout().Generations()
	for _, claims := range q.vhost.engine.pool.claims() {
		for key, claim := range claims {
			for _, g := range generations {
				if strings.HasPrefix(key, g.ID+"/") {
					visit(g.ID, claim)
				}
			}
		}
	}
}

// Consumers counts the app consumers in the whole pool.
func (q *Queue) Consumers() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.peerConsumers() + q.localConsumers()
}

func (q *Queue) peerConsumers() int {
	total, prefix := 0, q.Layout().Generation.ID+"/"
	for _, claims := range q.vhost.engine.pool.claims() {
		for key, claim := range claims {
			if strings.HasPrefix(key, prefix) {
				total += claim.Consumers
			}
		}
	}
	return total
}

func (q *Queue) localConsumers() int {
	total := 0
	for s := range q.subscribers {
		if !s.subscription.Pulls {
			total++
		}
	}
	return total
}
