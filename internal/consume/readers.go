// Package consume takes messages from shards to apps' consumers, and their outcomes back.
// It carries out what reconcile plans and consumerpool decides.
//
// Locks are taken in this order: Queue, a reader's flagKeeper, Readers. No broker is
// waited for under any of them, and an app is reached only through its Mailbox.
package consume

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status/hotkeys"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

const (
	meterInterval  = time.Second
	hotKeyHalfLife = 10 * time.Second
)

// role says whom a Readers reads for.
type role int

const (
	// forGroup is for the consumers that share a group's messages.
	forGroup role = iota
	// forPrivate is for one consumer that reads a stream's history, and takes nothing from the queue.
	forPrivate
	// forForwarder is for the consumer that only passes messages on to the shards.
	forForwarder
)

// Readers are this member's readers of one queue, for one group or for the forwarder.
type Readers struct {
	queue       *sharded.Queue
	deadLetters *deadletter.Queue
	spec        groupSpec

	mu   sync.Mutex
	pool *consumerpool.Group
	// logged holds the messages whose failures the control log counts.
	logged map[*consumerpool.Message]bool
	// burials wait for the one goroutine that dead-letters. The first may be in its hands.
	burials []*consumerpool.Message
	// errands are those that concern the group.
	errands []*Errand

	hotKeys              *hotkeys.Sketch
	meteredAt, decayedAt time.Time
	pastHandovers        uint64
}

// NewInletReaders returns readers whose consumer forwards.
func NewInletReaders(q *deadletter.Queue) *Readers {
	return newReaders(q, groupSpec{role: forForwarder})
}

func newReaders(q *deadletter.Queue, spec groupSpec) *Readers {
	r := &Readers{queue: q.Queue.Queue, deadLetters: q, spec: spec, logged: map[*consumerpool.Message]bool{}}
	v := q.VHost
	settings := consumerpool.Settings{Self: v.ID, HandoverTimeout: v.Config.HandoverTimeout, KeepsExpired: spec.role == forForwarder}
	if spec.role == forGroup {
		settings.Lending, settings.Siding = (*host)(r), (*host)(r)
	}
	r.pool = consumerpool.NewGroup(settings, (*host)(r))
	return r
}

// Do makes a change under the lock, and then lets the pool act on it.
func (r *Readers) Do(change func(*consumerpool.Group)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	change(r.pool)
	r.pool.Advance(time.Now())
}

// Follow applies a plan, unless the queue has ended.
func (r *Readers) Follow(plan consumerpool.Plan) {
	r.Do(func(pool *consumerpool.Group) {
		if r.queue.Ctx.Err() == nil {
			pool.Follow(plan)
		}
	})
}

// Close ends every reader at once.
func (r *Readers) Close() { r.Do((*consumerpool.Group).Abandon) }

// Tick lets time pass. Call it several times a second.
func (r *Readers) Tick(now time.Time) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pool.Tick(now)
	r.adaptReaders(now)
	for _, set := range r.pool.Sets() {
		for i, state := range sourceOf(set).state {
			if state.sink != nil {
				state.sink.dropCrashNote(set.Shards[i])
			}
		}
	}
	if now.Sub(r.meteredAt) >= meterInterval && r.spec.role != forForwarder {
		r.meteredAt = now
		for _, set := range r.pool.Sets() {
			sourceOf(set).measure(now)
		}
	}
	if r.hotKeys != nil && now.Sub(r.decayedAt) >= hotKeyHalfLife {
		r.decayedAt = now
		r.hotKeys.Decay()
	}
}

// eachShard calls visit under the lock.
func (r *Readers) eachShard(visit func(*source, *consumerpool.Shard)) {
	r.Do(func(pool *consumerpool.Group) {
		for _, set := range pool.Sets() {
			for _, shard := range set.Shards {
				visit(sourceOf(set), shard)
			}
		}
	})
}

// Retry ends the waits that follow failed readers.
func (r *Readers) Retry() { r.eachShard(func(_ *source, shard *consumerpool.Shard) { shard.Retry() }) }

// IsReading reports whether any reader is still open.
func (r *Readers) IsReading() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.ContainsFunc(r.pool.Sets(), (*consumerpool.ShardSet).Reading)
}

// AddClaims implements peers.Claimant.
func (r *Readers) AddClaims(claims consumerpool.Claims) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.pool.Idle() {
		return
	}
	for _, set := range r.pool.Sets() {
		claim := set.Claim()
		if set.Leaving && set.Source.Shared {
			// The set that replaces it has the same consumers.
			claim.Consumers = 0
		}
		claim.Load = sourceOf(set).loads
		claims[set.Name] = claim
	}
	r.pool.AddOffers(claims)
}

// Assign implements peers.Claimant.
func (r *Readers) Assign(assignments map[string][]consumerpool.Assignment, heard consumerpool.Peers) {
	r.Do(func(pool *consumerpool.Group) {
		for _, set := range pool.Sets() {
			set.Assign(assignments[set.Name])
		}
		pool.Meet(heard, time.Now())
	})
}

// source is the broker's side of one set of shards. It is under the Readers' lock.
type source struct {
	backend.Source
	readers *Readers
	set     *consumerpool.ShardSet
	// shards never changes, so sinks may use it with no lock.
	shards  *backend.Shards
	account *budget.Account
	state   []shardState

	failures int
	meter    consumerpool.LoadMeter
	loads    map[int]uint32
}

type shardState struct {
	sink *sink
	// next is one more than the last ID that the shard's reader gave, or 0.
	next uint64
	// blocked says why the reader cannot find the shard's end.
	blocked string
	// ended says that a private consumer has read the shard to its end.
	ended bool
	// rescued says that flagged messages were sent to the front queue once.
	rescued bool
}

func sourceOf(set *consumerpool.ShardSet) *source { return set.Host.(*source) }

func (s *source) handovers() (total uint64) {
	for _, shard := range s.set.Shards {
		total += shard.Handovers
	}
	return total
}

func (s *source) measure(now time.Time) {
	claim := s.set.Claim()
	// An idle queue never shows as active, but its load of 0 counts.
	for _, shard := range slices.Compact(slices.Sorted(slices.Values(append(claim.Active, claim.Owned...)))) {
		s.meter.Observe(shard, s.set.Shards[shard].Settled, now)
	}
	if loads := s.meter.Loads(); !maps.Equal(loads, s.loads) {
		s.loads = loads
		s.readers.queue.VHost.Peers.Rebalance()
	}
}

// host is Readers as their pool sees them. Its methods implement consumerpool.Host, Lending and Siding, under the lock.
type host Readers

func (h *host) Added(set *consumerpool.ShardSet) {
	r, q := (*Readers)(h), h.queue
	s := &source{readers: r, set: set, shards: new(set.Source), account: q.VHost.Budget.Account(), state: make([]shardState, len(set.Shards))}
	options := backend.SourceOptions{
		Account: s.account, Position: set.Position, ReadsPastEnd: true, FromStart: h.spec.readsFromStart(q.Layout(), s.shards),
		Blocked: func(shard int, reason string) { r.Do(func(*consumerpool.Group) { s.state[shard].blocked = reason }) },
	}
	if s.shards.HasGroups() {
		options.Filter, options.MatchUnfiltered = h.spec.filter, h.spec.matchUnfiltered
	}
	s.Source, set.Host = read.NewSource(q, set.Source, options), s
}

func (h *host) Dropped(set *consumerpool.ShardSet) {
	h.pastHandovers += sourceOf(set).handovers()
	h.queue.VHost.Tasks.Go(sourceOf(set).Close)
}

func (h *host) Open(subscription *consumerpool.Subscription) backend.Reader {
	return sourceOf(subscription.Shard().Set).open(subscription)
}

func (h *host) Freed(m *consumerpool.Message, settled bool) {
	switch {
	case !settled && m.Failures > 0:
		h.recordFailures(m, m.Failures)
	case settled && h.logged[m]:
		h.recordFailures(m, 0)
	}
	delete(h.logged, m)
	s := sourceOf(m.Shard().Set)
	if !settled {
		s.state[m.Shard().Index].sink.handBack(m)
	}
	if !settled && m.Expiry.At != 0 && s.shards.Streamed() {
		h.queue.VisitBy(m.Expiry.At)
	}
	s.account.Add(-m.Weight)
	if !m.IsWithApp() {
		// Messages are allocated in batches, so one that stays must not keep the others' bytes.
		m.Delivery = backend.Delivery{}
	}
}

func (h *host) Emptied(shard *consumerpool.Shard, round int) {
	s := sourceOf(shard.Set)
	if h.spec.role == forPrivate {
		s.state[shard.Index].ended = true
		return
	}
	if shard.Set.IsSide {
		h.queue.VHost.Tell(layout.SideRead.Of(s.shards.ID))
		return
	}
	end := layout.Read{Ref: layout.Ref{Queue: h.queue.Name, Generation: s.shards.ID}, Group: h.spec.name, Round: round, Shards: []int{shard.Index}}
	read.TellEnd(h.queue.VHost, s.shards, s.state[shard.Index].sink.reader, end)
}

func (h *host) ClaimChanged() { h.queue.VHost.Peers.Rebalance() }
