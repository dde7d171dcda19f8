package stream

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streammsg"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// With fewer unconfirmed messages than gatherFrom, a flush sends at once.
	// Otherwise it waits until writes pause for a step, or for all the steps.
	gatherFrom  = 32
	gatherStep  = time.Millisecond
	gatherSteps = 5

	// maxInFlight is what a partition has at the broker. It bounds the chunks
	// that readers must hold.
	maxInFlight = 1 << 20
	// receiptSize is the memory that a message takes beside its record.
	receiptSize = 32
	// maxReusedBatch keeps the memory of a huge message from being held on to.
	maxReusedBatch = 128 << 10
)

// batch is records with those who wait for their confirms.
type batch struct {
	streamwire.Batch
	confirmers []backend.Confirmer
	tokens     []uint64
	charged    int
	// detour is set once the batch, of one record, has not fitted a frame.
	detour *detour
}

var batches = sync.Pool{New: func() any { return new(batch) }}

// outbox is one partition's unconfirmed batches, oldest first.
type outbox struct {
	stream  string
	batches []*batch
	// The first sent batches went to the publisher, and hold inFlight bytes.
	sent, inFlight int
	// open says that the last batch was never sent, so it can take more.
	open      bool
	dirty     bool
	publisher *streamwire.Publisher
	// tended says that a goroutine keeps a publisher for this partition.
	tended bool
	// waiting is when the batches last moved; fault is why they may not.
	waiting time.Time
	fault   error
	// detourDue signals that the oldest batch needs a detour. While one is under
	// way, only its goroutine settles batches, and abandon makes it give up.
	detourDue wait.Signal
	abandon   context.CancelCauseFunc
}

type writer struct {
	client    *Backend
	ctx       context.Context
	cancel    context.CancelCauseFunc
	name      string
	filter    routing.Key
	account   *budget.Account
	onBlocked func(bool)
	patience  patience
	// ask is nil unless AskBeforeSending was called.
	ask     func(context.Context) error
	running sync.WaitGroup

	// reporting keeps confirms in order. It is taken before mu.
	reporting sync.Mutex

	mu          sync.Mutex
	closed      bool
	encoder     streammsg.Encoder
	outboxes    []outbox
	dirty       []*outbox
	unconfirmed int
	gather      *time.Timer
	// steps is above 0 while gathering; written says that the last one saw a write.
	steps   int
	written bool
}

// NewWriter implements backend.Backend.
func (c *Backend) NewWriter(g *routing.Generation, account *budget.Account) backend.Writer {
	return c.newWriter(*g, account, func(blocked bool) {
		if blocked {
			c.blockedWriters.Add(1)
		} else {
			c.blockedWriters.Add(-1)
		}
	}, defaultPatience)
}

// Blocked implements backend.Backend.
func (c *Backend) Blocked() bool { return c.blockedWriters.Load() > 0 }

// newWriter calls onBlocked, which must not block, when an alarm starts or stops holding the writer up.
func (c *Backend) newWriter(g routing.Generation, account *budget.Account, onBlocked func(bool), patience patience) *writer {
	w := &writer{
		client: c, name: c.takeName(), filter: g.Stream.Filter,
		account: account, onBlocked: onBlocked, patience: patience, outboxes: make([]outbox, g.Shards),
	}
	w.ctx, w.cancel = context.WithCancelCause(c.writers.ctx)
	for shard := range w.outboxes {
		w.outboxes[shard] = outbox{stream: g.ShardName(shard), detourDue: wait.NewSignal()}
	}
	w.gather = time.AfterFunc(time.Hour, w.step)
	w.gather.Stop()
	w.running.Go(w.supervise)
	return w
}

// AskBeforeSending implements backend.Resender.
func (w *writer) AskBeforeSending(ask func(context.Context) error) { w.ask = ask }

// filterValue is "" for a message that has none.
func filterValue(key routing.Key, m *wire.Message, properties *wire.Properties) string {
	if value := key.Of(m, properties); value != "" {
		return value
	}
	return properties.Headers().Text(streammsg.FilterHeader)
}

func (w *writer) Write(ctx context.Context, shard int, m *wire.Message, properties *wire.Properties, to backend.Confirmer, token uint64) error {
	if m.Size() > streamwire.MaxRecord {
		return fmt.Errorf("a message of %d bytes is over the limit of %d", m.Size(), streamwire.MaxRecord)
	}
	if !w.account.HasRoom() {
		if err := w.awaitRoom(ctx); err != nil {
			return err
		}
	}
	filter := filterValue(w.filter, m, properties)

	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return errClosed
	}
	o := &w.outboxes[shard]
	b := w.batchFor(o, m.Size(), filter)
	b.Add(w.client.publishingID.Add(1), filter, func(dst []byte) []byte { return w.encoder.Append(dst, m, properties) })
	w.addReceipt(b, to, token)
	w.unconfirmed++
	w.written = true
	if !o.dirty {
		o.dirty, w.dirty = true, append(w.dirty, o)
	}
	if !o.tended {
		o.tended = true
		w.running.Go(func() { w.tend(o) })
	}
	return nil
}

// addReceipt notes who waits for the batch's newest record, and charges for both.
func (w *writer) addReceipt(b *batch, to backend.Confirmer, token uint64) {
	b.confirmers, b.tokens = append(b.confirmers, to), append(b.tokens, token)
	if size := b.Size() + receiptSize*cap(b.tokens); size != b.charged {
		w.account.Add(size - b.charged)
		b.charged = size
	}
}

func (w *writer) awaitRoom(ctx context.Context) error {
	w.mu.Lock()
	w.sendAll()
	w.mu.Unlock()
	ctx, cancel := wait.Either(ctx, w.ctx)
	defer cancel()
	if !w.account.Wait(ctx.Done()) {
		return context.Cause(ctx)
	}
	return nil
}

func (w *writer) batchFor(o *outbox, size int, filter string) *batch {
	if o.open {
		if last := o.batches[len(o.batches)-1]; last.Takes(size, filter) {
			return last
		}
	}
	if len(o.batches) == 0 {
		o.waiting = time.Now()
	}
	b := batches.Get().(*batch)
	o.batches, o.open = append(o.batches, b), true
	return b
}

func (w *writer) Flush() {
	w.mu.Lock()
	defer w.mu.Unlock()
	switch {
	case len(w.dirty) == 0:
	case w.unconfirmed < gatherFrom:
		w.sendAll()
	case w.steps == 0:
		w.steps, w.written = 1, false
		w.gather.Reset(gatherStep)
	}
}

func (w *writer) step() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.steps > 0 && w.written && w.steps < gatherSteps {
		w.steps, w.written = w.steps+1, false
		w.gather.Reset(gatherStep)
		return
	}
	w.sendAll()
}

func (w *writer) sendAll() {
	for _, o := range w.dirty {
		o.dirty = false
		w.send(o)
	}
	w.dirty, w.steps = w.dirty[:0], 0
}

// send passes on what the window allows, except a batch that is still gathering.
func (w *writer) send(o *outbox) {
	for o.publisher != nil && o.sent < len(o.batches) && o.inFlight < maxInFlight {
		if o.sent == len(o.batches)-1 {
			if o.open && o.dirty {
				return
			}
			o.open = false
		}
		b := o.batches[o.sent]
		switch {
		case b.detour == nil && o.publisher.Fits(&b.Batch):
			o.publisher.Publish(&b.Batch)
			o.sent, o.inFlight = o.sent+1, o.inFlight+b.Size()
		case len(b.tokens) > 1:
			o.batches = slices.Replace(o.batches, o.sent, o.sent+1, w.split(b)...)
		default:
			if b.detour == nil {
				b.detour = new(detour)
			}
			// It must not overtake what the stream connection has under way.
			if o.sent == 0 {
				o.detourDue.Raise()
			}
			return
		}
	}
}

// split gives each record a batch, for a broker whose frames are smaller than ours.
func (w *writer) split(whole *batch) (singles []*batch) {
	for i, record := range whole.Records() {
		b := new(batch)
		b.Add(record.ID, record.Filter, func(dst []byte) []byte { return append(dst, record.Data...) })
		w.addReceipt(b, whole.confirmers[i], whole.tokens[i])
		singles = append(singles, b)
	}
	w.account.Add(-whole.charged)
	return singles
}

// settle reports the outcome of the oldest batches. pick says how many, and
// runs under the lock.
func (w *writer) settle(o *outbox, pick func() (count int, outcome error)) {
	w.reporting.Lock()
	defer w.reporting.Unlock()
	var few [8]*batch
	w.mu.Lock()
	count, outcome := pick()
	settled := append(few[:0], o.batches[:count]...)
	for _, b := range settled {
		w.unconfirmed -= len(b.tokens)
		if o.sent > 0 {
			o.sent, o.inFlight = o.sent-1, o.inFlight-b.Size()
		}
	}
	if count > 0 {
		o.batches, o.waiting = slices.Delete(o.batches, 0, count), time.Now()
		o.open = o.open && len(o.batches) > 0
		w.send(o)
	}
	w.mu.Unlock()
	for _, b := range settled {
		w.account.Add(-b.charged)
		b.report(outcome)
	}
}

func (b *batch) report(outcome error) {
	for start := 0; start < len(b.tokens); {
		to, end := b.confirmers[start], start+1
		canCompare := reflect.TypeOf(to).Comparable()
		for canCompare && end < len(b.tokens) && b.confirmers[end] == to {
			end++
		}
		to.Confirmed(b.tokens[start:end], outcome)
		start = end
	}
	if b.Size() <= maxReusedBatch {
		b.Reset()
		clear(b.confirmers)
		b.confirmers, b.tokens, b.charged, b.detour = b.confirmers[:0], b.tokens[:0], 0, nil
		batches.Put(b)
	}
}

func (w *writer) Close() {
	w.mu.Lock()
	closed := w.closed
	w.closed = true
	w.gather.Stop()
	w.mu.Unlock()
	if closed {
		return
	}
	w.cancel(errClosed)
	w.running.Wait()
	for shard := range w.outboxes {
		o := &w.outboxes[shard]
		w.settle(o, func() (int, error) { return len(o.batches), errClosed })
	}
	w.client.releaseName(w.name)
}
