package stream

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

type SourceOptions = backend.SourceOptions

func TestMain(m *testing.M) { rig.Main(m) }

// fixture is one super stream in a vhost of its own.
type fixture struct {
	t      testing.TB
	vhost  *rig.VHost
	client *Backend
	g      routing.Generation
	budget *budget.Budget
	notes  *memoryNotes
}

func newFixture(t testing.TB, shards int, change ...func(*routing.Generation)) *fixture {
	return newFixtureIn(t, rig.Shared(t).NewVHost(t), shards, change...)
}

func newFixtureIn(t testing.TB, vhost *rig.VHost, shards int, change ...func(*routing.Generation)) *fixture {
	f := &fixture{t: t, vhost: vhost, budget: budget.New(64 << 20), notes: &memoryNotes{values: map[string][]byte{}}}
	f.g = routing.Generation{ID: "g1", Backend: routing.Stream, Shards: shards, Prefetch: 100, Base: "orders"}
	for _, apply := range change {
		apply(&f.g)
	}
	t.Cleanup(func() {
		if used := f.budget.Used(); used != 0 {
			t.Errorf("%d bytes are still charged", used)
		}
	})
	f.client = f.newClient()
	rig.Check(t, "declare", f.client.Make(t.Context(), &f.g, nil))
	return f
}

func (f *fixture) newClient(addresses ...string) *Backend {
	c := New(Options{Dialer: f.vhost.Dialer(), Port: f.vhost.StreamPort(), Addresses: addresses, VHost: f.vhost.Name, Notes: f.notes})
	f.t.Cleanup(c.Close)
	return c
}

func (f *fixture) shards() backend.Shards { return backend.ShardsOf(&f.g) }

func (f *fixture) streamAddress() string {
	host, _, _ := net.SplitHostPort(f.vhost.Broker.Address)
	return net.JoinHostPort(host, strconv.Itoa(f.vhost.StreamPort()))
}

// relayed returns the same stream as reached through a link that can fail.
func (f *fixture) relayed() (*fixture, *rig.Relay) {
	relay := rig.NewRelay(f.t, f.streamAddress())
	return f.through(relay.Addr()), relay
}

func (f *fixture) through(addresses ...string) *fixture {
	other := *f
	other.client = f.newClient(addresses...)
	return &other
}

type memoryNotes struct {
	sync.Mutex
	values map[string][]byte
	err    error
}

func (n *memoryNotes) Save(_ context.Context, key string, value []byte) error {
	n.Lock()
	defer n.Unlock()
	if n.err == nil {
		n.values[key] = value
	}
	return n.err
}

func (n *memoryNotes) Load(_ context.Context, key string) ([]byte, error) {
	n.Lock()
	defer n.Unlock()
	return n.values[key], n.err
}

func (n *memoryNotes) Peek(key string) []byte {
	n.Lock()
	defer n.Unlock()
	return n.values[key]
}

func (n *memoryNotes) fail(err error) {
	n.Lock()
	defer n.Unlock()
	n.err = err
}

// publisher numbers its messages from 0.
type publisher struct {
	backend.Writer
	t    testing.TB
	sent uint64

	mu       sync.Mutex
	outcomes []uint64
	failures []error
	blocked  bool
}

func (f *fixture) publisher(limits ...patience) *publisher {
	p := &publisher{t: f.t}
	p.Writer = f.client.newWriter(f.g, f.budget.Account(), func(blocked bool) {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.blocked = blocked
	}, append(limits, defaultPatience)[0])
	f.t.Cleanup(p.Close)
	return p
}

func (p *publisher) Confirmed(tokens []uint64, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.outcomes = append(p.outcomes, tokens...)
	if err != nil {
		p.failures = append(p.failures, err)
	}
}

func (p *publisher) isBlocked() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.blocked
}

func (p *publisher) write(shard int, m wire.Message) {
	p.t.Helper()
	if m.Properties == nil {
		m.Properties = wire.NoProperties
	}
	var properties wire.Properties
	rig.Check(p.t, "parse", wire.ParseProperties(m.Properties, &properties))
	rig.Check(p.t, "write", p.Write(context.Background(), shard, &m, &properties, p, p.sent))
	p.sent++
}

// numbered writes messages whose routing keys are their numbers.
func (p *publisher) numbered(shard, count, size int) *publisher {
	for range count {
		p.write(shard, wire.Message{RoutingKey: strconv.FormatUint(p.sent, 10), Body: make([]byte, size)})
	}
	return p
}

func (p *publisher) outcome() error {
	p.t.Helper()
	p.Flush()
	rig.Eventually(p.t, "every publish has an outcome", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return uint64(len(p.outcomes)) >= p.sent
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	if uint64(len(p.outcomes)) != p.sent {
		p.t.Fatalf("%d outcomes for %d publishes", len(p.outcomes), p.sent)
	}
	err := errors.Join(p.failures...)
	p.failures = nil
	return err
}

func (p *publisher) confirm() {
	p.t.Helper()
	rig.Check(p.t, "confirm", p.outcome())
}

// consumer records what one reader says.
type consumer struct {
	backend.Reader
	t       testing.TB
	autoAck bool

	mu                 sync.Mutex
	deliveries         []backend.Delivery
	subscribed, active bool
	ends               int
	closed             chan error
}

func (f *fixture) source(options SourceOptions) backend.Source {
	if options.Account == nil {
		options.Account = f.budget.Account()
	}
	s := f.client.NewSource(f.shards(), options)
	f.t.Cleanup(s.Close)
	return s
}

func (f *fixture) open(s backend.Source, shard int, autoAck bool) *consumer {
	c := &consumer{t: f.t, autoAck: autoAck, closed: make(chan error, 1)}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.Reader = s.Open(shard, c)
	return c
}

// holder reads partition 0 and acks nothing by itself.
func (f *fixture) holder(options SourceOptions) *consumer {
	c := f.open(f.source(options), 0, false)
	c.await("subscribed", func() bool { return c.subscribed })
	return c
}

func (f *fixture) drainer(options SourceOptions) *consumer { return f.open(f.source(options), 0, true) }

func (c *consumer) locked(do func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	do()
}

func (c *consumer) Subscribed()      { c.locked(func() { c.subscribed = true }) }
func (c *consumer) ReachedEnd()      { c.locked(func() { c.ends++ }) }
func (c *consumer) Closed(err error) { c.closed <- err }

func (c *consumer) Deliver(batch []backend.Delivery) {
	c.locked(func() {
		c.active, c.deliveries = true, append(c.deliveries, batch...)
		if c.autoAck {
			c.Ack(ids(batch))
		}
	})
}

func (c *consumer) await(what string, condition func() bool) {
	c.t.Helper()
	rig.Eventually(c.t, what, func() (met bool) {
		if c.locked(func() { met = condition() }); !met && len(c.closed) > 0 {
			c.t.Fatalf("%s: the reader closed: %v", what, <-c.closed)
		}
		return met
	})
}

func (c *consumer) awaitActive() *consumer {
	c.t.Helper()
	c.await("active", func() bool { return c.active })
	return c
}

func (c *consumer) got(count int) (all []backend.Delivery) {
	c.t.Helper()
	c.await(strconv.Itoa(count)+" deliveries", func() bool {
		all = c.deliveries
		return len(all) >= count
	})
	return all
}

// toEnd returns every delivery up to the present end of the stream.
func (c *consumer) toEnd() (all []backend.Delivery) {
	c.t.Helper()
	c.locked(func() { c.ends = 0 })
	c.FindEnd()
	c.await("the end", func() bool {
		all = c.deliveries
		return c.ends > 0
	})
	return all
}

func (c *consumer) ended() error {
	c.t.Helper()
	select {
	case err := <-c.closed:
		return err
	case <-time.After(rig.Patience):
		c.t.Fatal("the reader did not close")
		return nil
	}
}

func (c *consumer) release(firstUnseen uint64) {
	c.t.Helper()
	c.Close(firstUnseen)
	rig.Check(c.t, "close the reader", c.ended())
}

const allSeen = ^uint64(0)

func ids(deliveries []backend.Delivery) (all []uint64) {
	for _, d := range deliveries {
		all = append(all, d.ID)
	}
	return all
}

func numbers(deliveries []backend.Delivery) (all []int) {
	for _, d := range deliveries {
		n, _ := strconv.Atoi(d.RoutingKey)
		all = append(all, n)
	}
	return all
}

func flagged(deliveries []backend.Delivery) []backend.Delivery {
	return slices.DeleteFunc(slices.Clone(deliveries), func(d backend.Delivery) bool { return !d.Redelivered })
}

func run(from, to int) (all []int) {
	for n := from; n < to; n++ {
		all = append(all, n)
	}
	return all
}

func expect(t testing.TB, what string, deliveries []backend.Delivery, want ...[]int) {
	t.Helper()
	if got, want := numbers(deliveries), slices.Concat(want...); !slices.Equal(got, want) {
		t.Fatalf("%s: got %d: %v\nwant %d: %v", what, len(got), got[:min(len(got), 120)], len(want), want[:min(len(want), 120)])
	}
}

// count fails with backend.ErrGone if any partition is missing.
func (f *fixture) count(group string) ([]backend.Backlog, error) {
	shards := f.shards()
	backlogs, err := f.client.Count(f.t.Context(), shards, group, shards.All())
	if slices.ContainsFunc(backlogs, func(b backend.Backlog) bool { return b.Gone }) {
		err = backend.ErrGone
	}
	return backlogs, err
}

func (f *fixture) position(group string) backend.Backlog {
	f.t.Helper()
	backlogs, err := f.count(group)
	rig.Check(f.t, "count", err)
	return backlogs[0]
}

type logRecorder struct {
	sync.Mutex
	text strings.Builder
}

// watchLog gives the fixture a new client whose log is recorded.
func watchLog(f *fixture) *logRecorder {
	l := &logRecorder{}
	f.client = f.newClient(f.client.options.Addresses...)
	f.client.options.Logger = slog.New(slog.NewTextHandler(l, &slog.HandlerOptions{Level: slog.LevelDebug}))
	return l
}

func (l *logRecorder) Write(line []byte) (int, error) {
	l.Lock()
	defer l.Unlock()
	return l.text.Write(line)
}

func (l *logRecorder) saw(text string) func() bool {
	return func() bool {
		l.Lock()
		defer l.Unlock()
		return strings.Contains(l.text.String(), text)
	}
}
