package stream

import (
	"context"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streammsg"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

type source struct {
	backend.SourceOptions
	client     *Backend
	shards     backend.Shards
	ctx        context.Context
	cancel     context.CancelCauseFunc
	wanted     map[string]bool
	overdrafts *semaphore.Weighted

	mu      sync.Mutex
	running sync.WaitGroup
}

// NewSource implements backend.Backend.
func (c *Backend) NewSource(shards backend.Shards, options backend.SourceOptions) backend.Source {
	s := &source{SourceOptions: options, client: c, shards: shards}
	s.ctx, s.cancel = context.WithCancelCause(c.readers.ctx)
	s.overdrafts = semaphore.NewWeighted(maxOverdrafts)
	if len(options.Filter) > 0 {
		s.wanted = map[string]bool{"": options.MatchUnfiltered}
		for _, value := range options.Filter {
			s.wanted[value] = true
		}
	}
	return s
}

func (s *source) Open(shard int, sink backend.Sink) backend.Reader {
	h := &handle{wakeup: wait.NewSignal()}
	r := &reader{source: s, handle: h, shard: shard, sink: sink}
	r.life, r.endLife = context.WithCancelCause(s.ctx)
	r.untilClose, h.interrupt = context.WithCancelCause(r.life)
	s.spawn(func() {
		err := r.run()
		h.end()
		r.endLife(errClosed)
		sink.Closed(streamError(s.shards.Names[shard], err))
	})
	return h
}

// spawn runs work in a goroutine that Close waits for, unless it came first.
func (s *source) spawn(work func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ctx.Err() != nil {
		go work()
		return
	}
	s.running.Go(work)
}

func (s *source) Close() {
	s.mu.Lock()
	s.cancel(errClosed)
	s.mu.Unlock()
	s.running.Wait()
}

// properties are those of a subscription that delivers.
func (s *source) properties() map[string]string {
	properties := map[string]string{}
	for i, value := range s.Filter {
		properties["filter."+strconv.Itoa(i)] = value
	}
	if s.wanted[""] || slices.ContainsFunc(s.Filter, streammsg.MayLoseFilter) {
		properties["match-unfiltered"] = "true"
	}
	return properties
}

// wants filters exactly; the broker only skips chunks that hold no match.
func (s *source) wants(m *wire.Message) bool {
	if s.wanted == nil {
		return true
	}
	var properties wire.Properties
	return wire.ParseProperties(m.Properties, &properties) != nil || s.wanted[filterValue(s.shards.Filter, m, &properties)]
}

// handle is the part of a reader that other goroutines use.
type handle struct {
	wakeup    wait.Signal
	interrupt context.CancelCauseFunc
	// conn is nil before the reader connects.
	conn  atomic.Pointer[streamwire.Conn]
	stale atomic.Bool
	// These are from the last backend.Demand.
	wanted  atomic.Int64
	standby atomic.Bool

	mu   sync.Mutex
	asks asks
	// eager says that the reader waits for acks.
	eager bool
}

// asks is what a reader has yet to act on.
type asks struct {
	acks        []uint64
	findEnd     bool
	close       bool
	firstUnseen uint64
}

func (h *handle) wake() { h.wakeup.Raise() }

func (h *handle) Ack(ids []uint64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.asks.close {
		return
	}
	h.asks.acks = append(h.asks.acks, ids...)
	if h.eager {
		h.eager = false
		h.wake()
	}
}

func (h *handle) Reject(id uint64) { h.Ack([]uint64{id}) }

func (h *handle) Fresh() bool {
	conn := h.conn.Load()
	return !h.stale.Load() && (conn == nil || conn.Fresh())
}

// Adapt implements backend.Adapter.
func (h *handle) Adapt(demand backend.Demand) {
	wanted, wasStandby := h.wanted.Swap(int64(demand.Messages)), h.standby.Swap(demand.Standby)
	if int64(demand.Messages) > wanted || wasStandby && !demand.Standby {
		h.wake()
	}
}

func (h *handle) FindEnd() { h.ask(func(a *asks) { a.findEnd = true }) }

func (h *handle) Close(firstUnseen uint64) {
	h.ask(func(a *asks) { a.close, a.firstUnseen = true, firstUnseen })
	h.interrupt(errReleased)
}

func (h *handle) ask(change func(*asks)) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if !h.asks.close {
		change(&h.asks)
	}
	h.wake()
}

// collect takes the asks, and leaves a buffer for the next acks.
func (h *handle) collect(buffer []uint64) asks {
	h.mu.Lock()
	defer h.mu.Unlock()
	taken := h.asks
	h.asks = asks{acks: buffer[:0], close: taken.close, firstUnseen: taken.firstUnseen}
	return taken
}

// wakeOnAck makes the next ack wake the reader. Others wait for its next tick.
func (h *handle) wakeOnAck() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.eager = len(h.asks.acks) == 0
	if !h.eager {
		h.wake()
	}
}

func (h *handle) end() {
	h.stale.Store(true)
	h.interrupt(errClosed)
	h.mu.Lock()
	defer h.mu.Unlock()
	h.asks.close = true
}
