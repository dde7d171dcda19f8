package queue

import (
	"fmt"
	"slices"
	"strconv"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestMain(m *testing.M) { rig.Main(m) }

// bed is a vhost with one generation's queues.
type bed struct {
	*testing.T
	vhost     *rig.VHost
	g         routing.Generation
	budget    *budget.Budget
	backend   *Backend
	topology  *rabbit.Topology
	publisher *Publisher
	// plainType is the type of an app's own queue.
	plainType routing.Backend
}

func generation(kind routing.Backend, shards, prefetch int) routing.Generation {
	return routing.Generation{Backend: kind, Shards: shards, Prefetch: prefetch, Base: routing.Prefix + "test"}
}

func emptyBed(t *testing.T, on *rig.Broker, g routing.Generation) *bed {
	b := &bed{T: t, vhost: on.NewVHost(t), g: g, budget: budget.New(256 << 20)}
	b.publisher = NewPublisher(b.vhost.Dialer(), b.vhost.Name, b.budget.Account())
	b.backend = b.newBackend(b.vhost.Dialer())
	b.topology = b.backend.Topology
	t.Cleanup(b.publisher.Close)
	return b
}

func (b *bed) newBackend(dialer *rabbit.Dialer) *Backend {
	topology := rabbit.NewTopology(dialer, b.vhost.Name)
	b.Cleanup(topology.Close)
	return &Backend{Dialer: dialer, VHost: b.vhost.Name, Topology: topology, Publisher: b.publisher}
}

func (b *bed) shards() backend.Shards {
	s := backend.ShardsOf(&b.g)
	s.Quorum = s.Quorum || b.plainType == routing.Quorum
	return s
}

func (b *bed) expectBacklogs(want []backend.Backlog) {
	b.Helper()
	shards := b.shards()
	if got, err := b.backend.Count(b.Context(), shards, "", shards.All()); err != nil || !slices.Equal(got, want) {
		b.Errorf("counted %v, %v", got, err)
	}
}

func (b *bed) expectGone() {
	b.Helper()
	b.expectBacklogs(slices.Repeat([]backend.Backlog{{Gone: true}}, b.g.Shards))
}

func newBed(t *testing.T, g routing.Generation, arguments wire.Table) *bed {
	b := emptyBed(t, rig.Shared(t), g)
	rig.Check(t, "declare", b.backend.Make(t.Context(), &g, arguments))
	return b
}

// limitedBed has one shard with limits of its own, as a broker policy or the first release gives it.
func limitedBed(t *testing.T, kind routing.Backend, limits wire.Table) *bed {
	b := emptyBed(t, rig.Shared(t), generation(kind, 1, 1))
	arguments := slices.Clone(limits).Append("x-queue-type", wire.String(string(kind))).Append("x-single-active-consumer", wire.Bool(true))
	rig.Check(t, "declare", b.backend.declareWithExchange(t.Context(), b.g.ShardName(0), arguments, false))
	return b
}

// plainBed has an app's own queue, which is not single-active.
func plainBed(t *testing.T, queueType routing.Backend, prefetch int) *bed {
	b := emptyBed(t, rig.Shared(t), routing.Generation{Backend: routing.Plain, Shards: 1, Prefetch: prefetch, Queues: []string{"orders"}})
	b.plainType = queueType
	arguments := wire.Table{}.Append("x-queue-type", wire.String(string(queueType)))
	rig.Check(t, "declare", b.backend.declareWithExchange(t.Context(), "orders", arguments, false))
	return b
}

func bothTypes(t *testing.T, test func(*testing.T, routing.Backend)) {
	t.Parallel()
	for _, kind := range []routing.Backend{routing.Classic, routing.Quorum} {
		t.Run(string(kind), func(t *testing.T) {
			t.Parallel()
			test(t, kind)
		})
	}
}

// everyQueue adds the fenced forms to bothTypes.
func everyQueue(t *testing.T, prefetch int, test func(*bed)) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		t.Run("shard", func(t *testing.T) { test(newBed(t, generation(kind, 1, prefetch), nil)) })
		t.Run("fenced", func(t *testing.T) { test(plainBed(t, kind, prefetch)) })
	})
}

func (b *bed) count(shard int) rabbit.Queue {
	b.Helper()
	shown, err := b.topology.Inspect(b.Context(), b.g.ShardName(shard))
	rig.Check(b, "count", err)
	return shown
}

func numbered(n int, body []byte) *wire.Message {
	return &wire.Message{RoutingKey: strconv.Itoa(n), Body: body}
}

// fill publishes the numbers from first up to end, and waits for their confirms.
func (b *bed) fill(shard, first, end int, body []byte) {
	b.Helper()
	writer, results := b.backend.NewWriter(&b.g, nil), &confirms{}
	defer writer.Close()
	for n := first; n < end; n++ {
		rig.Check(b, "write", writer.Write(b.Context(), shard, numbered(n, body), nil, results, uint64(n)))
	}
	writer.Flush()
	for _, err := range results.await(b.T, end-first) {
		rig.Check(b, "confirm", err)
	}
}

type confirms struct {
	mu       sync.Mutex
	outcomes map[uint64]error
}

func (c *confirms) Confirmed(tokens []uint64, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.outcomes == nil {
		c.outcomes = map[uint64]error{}
	}
	for _, token := range tokens {
		if _, twice := c.outcomes[token]; twice {
			panic(fmt.Sprint("token confirmed twice: ", token))
		}
		c.outcomes[token] = err
	}
}

func (c *confirms) await(t *testing.T, n int) map[uint64]error {
	t.Helper()
	rig.Eventually(t, "confirms", func() bool {
		c.mu.Lock()
		defer c.mu.Unlock()
		return len(c.outcomes) >= n
	})
	return c.outcomes
}

// member is one sidecar's source.
type member struct {
	backend.Source
	bed     *bed
	account *budget.Account
	reasons sync.Map
}

func (b *bed) member() *member { return b.memberWith(b.vhost.Dialer()) }

func (b *bed) relayedDialer() (*rabbit.Dialer, *rig.Relay) {
	relay, dialer := rig.NewRelay(b, b.vhost.Broker.Address), b.vhost.Dialer()
	dialer.Endpoints[0].Address = relay.Addr()
	return dialer, relay
}

func (b *bed) memberWith(dialer *rabbit.Dialer) *member {
	m := &member{bed: b, account: b.budget.Account()}
	m.Source = b.newBackend(dialer).NewSource(b.shards(), backend.SourceOptions{
		WantsFront: func() bool { return true }, Repack: func(_ int, d backend.Delivery) wire.Message { return d.Message },
		Account: m.account, Blocked: func(shard int, reason string) { m.reasons.Store(shard, reason) },
	})
	b.Cleanup(m.Close)
	return m
}

func (m *member) blocked() string {
	reason, _ := m.reasons.Load(0)
	text, _ := reason.(string)
	return text
}

// heard is what a sink has been told.
type heard struct {
	subscribed, active, closed bool
	deliveries                 []backend.Delivery
	// ends holds the number of deliveries before each ReachedEnd.
	ends []int
	err  error
}

func (h heard) numbers() []int {
	var numbers []int
	for _, delivery := range h.deliveries {
		n, _ := strconv.Atoi(delivery.RoutingKey)
		numbers = append(numbers, n)
	}
	return numbers
}

// tap is a reader with its sink.
type tap struct {
	backend.Reader
	*member
	mu    sync.Mutex
	heard heard
	acked int
}

func (m *member) open(shard int) *tap {
	p := &tap{member: m}
	p.Reader = m.Open(shard, p)
	return p
}

func (m *member) subscribe(shard int) *tap {
	m.bed.Helper()
	p := m.open(shard)
	p.await("subscription", func(h heard) bool { return h.subscribed })
	return p
}

func (p *tap) note(change func(*heard)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.heard.closed {
		p.bed.Error("the sink was called after Closed")
	}
	change(&p.heard)
}

func (p *tap) Subscribed() { p.note(func(h *heard) { h.subscribed = true }) }

func (p *tap) ReachedEnd() { p.note(func(h *heard) { h.ends = append(h.ends, len(h.deliveries)) }) }

func (p *tap) Closed(err error) { p.note(func(h *heard) { h.closed, h.err = true, err }) }

func (p *tap) Deliver(batch []backend.Delivery) {
	p.note(func(h *heard) {
		if !h.subscribed {
			p.bed.Error("Deliver came before Subscribed")
		}
		h.active, h.deliveries = true, append(h.deliveries, batch...)
		for _, delivery := range batch {
			p.account.Add(delivery.Size())
		}
	})
}

func (p *tap) now() heard {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.heard
}

func (p *tap) await(what string, condition func(heard) bool) heard {
	p.bed.Helper()
	var h heard
	rig.Eventually(p.bed, what, func() bool {
		h = p.now()
		return condition(h) || h.closed
	})
	if !condition(h) {
		p.bed.Fatalf("the reader closed before %s: %v", what, h.err)
	}
	return h
}

func (p *tap) awaitDeliveries(n int) heard {
	p.bed.Helper()
	return p.await(fmt.Sprint(n, " deliveries"), func(h heard) bool { return len(h.deliveries) >= n })
}

func (p *tap) awaitEnds(n int) heard {
	p.bed.Helper()
	return p.await("the end", func(h heard) bool { return len(h.ends) >= n })
}

func (p *tap) awaitClosed() error {
	p.bed.Helper()
	return p.await("Closed", func(h heard) bool { return h.closed }).err
}

// ackUpTo acks the first n deliveries one by one, as they come.
func (p *tap) ackUpTo(n int) {
	p.bed.Helper()
	for ; p.acked < n; p.acked++ {
		delivery := p.awaitDeliveries(p.acked + 1).deliveries[p.acked]
		p.Ack([]uint64{delivery.ID})
		p.account.Add(-delivery.Size())
	}
}

func (p *tap) release() {
	p.bed.Helper()
	p.Close(0)
	rig.Check(p.bed, "close", p.awaitClosed())
}

func span(first, end int) []int {
	var numbers []int
	for n := first; n < end; n++ {
		numbers = append(numbers, n)
	}
	return numbers
}

func (p *tap) expect(want []int) {
	p.bed.Helper()
	if got := p.awaitDeliveries(len(want)).numbers(); !slices.Equal(got[:len(want)], want) {
		p.bed.Fatalf("got %v, want %v", got, want)
	}
}

func checkLeaks(t *testing.T) {
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
}
