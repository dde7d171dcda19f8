package consumerpool

import (
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// bench is a group that owns all its shards, with a host and readers that only take notes.
type bench struct {
	*Group
	t       testing.TB
	now     time.Time
	plan    Plan
	set     *ShardSet
	readers []*notedReader
	nextID  uint64
	buried  []*Message
	accused []*Message
	emptied []int
}

type notedReader struct {
	*Subscription
	acked, rejected []uint64
	closed          bool
}

func (r *notedReader) Ack(ids []uint64) { r.acked = append(r.acked, ids...) }
func (r *notedReader) Reject(id uint64) { r.rejected = append(r.rejected, id) }
func (r *notedReader) Fresh() bool      { return true }
func (r *notedReader) FindEnd()         {}
func (r *notedReader) Close(uint64)     { r.closed = true }

func newBench(t testing.TB, order routing.Order, shards int) *bench {
	b := &bench{t: t, now: time.Unix(1e9, 0), readers: make([]*notedReader, shards)}
	b.Group = NewGroup(Settings{Self: "self", HandoverTimeout: 5 * time.Second}, b)
	duty := Duty{Name: "set", Open: slices.Repeat([]bool{true}, shards), EndRound: make([]int, shards)}
	b.plan = Plan{Order: order, Duties: []Duty{duty}}
	b.Follow(b.plan)
	b.set.Assign(slices.Repeat([]Assignment{{Owner: "self", OwnerReady: true}}, shards))
	return b
}

func (b *bench) Open(s *Subscription) backend.Reader {
	b.readers[s.Shard().Index] = &notedReader{Subscription: s}
	return b.readers[s.Shard().Index]
}

func (b *bench) CameBack(m *Message, outcome Outcome) time.Duration {
	if outcome.Blames() {
		m.Failures++
	}
	return 0
}

func (b *bench) Added(set *ShardSet)         { b.set = set }
func (b *bench) Dropped(*ShardSet)           {}
func (b *bench) Freed(*Message, bool)        {}
func (b *bench) Emptied(_ *Shard, round int) { b.emptied = append(b.emptied, round) }
func (b *bench) Accuse(m *Message)           { b.accused = append(b.accused, m) }
func (b *bench) ClaimChanged()               {}

func (b *bench) Bury(m *Message) bool {
	rejected := m.Fate == FateRejected
	if !rejected {
		b.buried = append(b.buried, m)
	}
	return !rejected
}

// send has a message of each key arrive on shard 0. They are numbered from 1.
func (b *bench) send(keys ...uint64) {
	for _, key := range keys {
		b.nextID++
		b.readers[0].Activated()
		b.readers[0].Receive(&Message{Delivery: backend.Delivery{ID: b.nextID}, Key: key}, b.now)
	}
	b.Advance(b.now)
}

func (b *bench) wait(span time.Duration) {
	b.now = b.now.Add(span)
	b.Tick(b.now)
}

type worker struct {
	Consumer
	bench   *bench
	held    []*Message
	got     []uint64
	decline bool
}

func (b *bench) attach(prefetch, priority int) *worker {
	w := &worker{bench: b}
	w.Consumer = Consumer{Outlet: w, Prefetch: prefetch, Priority: priority}
	b.Attach(&w.Consumer)
	b.Advance(b.now)
	return w
}

func (w *worker) Offer(m *Message) bool {
	if !w.decline {
		w.held, w.got = append(w.held, m), append(w.got, m.ID)
	}
	return !w.decline
}

func (w *worker) settle(outcome Outcome, ids ...uint64) {
	b := w.bench
	b.t.Helper()
	for _, id := range ids {
		at := slices.IndexFunc(w.held, func(m *Message) bool { return m.ID == id })
		if at < 0 {
			b.t.Fatalf("message %d is not held; got %v", id, w.got)
		}
		b.Settle(Settlement{w.held[at], outcome}, b.now)
		w.held = slices.Delete(w.held, at, at+1)
	}
	b.Advance(b.now)
}

// ackOldest acks that many messages, if it holds them, and says how many it acked.
func (w *worker) ackOldest(count int) int {
	if len(w.held) < count {
		return 0
	}
	var ids []uint64
	for _, m := range w.held[:count] {
		ids = append(ids, m.ID)
	}
	w.settle(Acked, ids...)
	return count
}

// expect checks what came since the last check.
func (w *worker) expect(ids ...uint64) {
	w.bench.t.Helper()
	if !slices.Equal(w.got, ids) {
		w.bench.t.Fatalf("got %v, want %v", w.got, ids)
	}
	w.got = nil
}
