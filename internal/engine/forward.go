package engine

import (
	"context"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	forwardBatch      = 256
	forwardRetryDelay = 200 * time.Millisecond
)

// ErrNoShards reports that the broker itself routes to the queue at present.
var ErrNoShards = errors.New("the queue has no shards of shardproxy's to publish to")

var errNotSent = errors.New("the message was not sent")

// forwarder is the one consumer of a queue's inlets. It moves a batch at a
// time, so that nothing overtakes a message that has to be sent again.
type forwarder struct {
	reading  *reading
	consumer consumerpool.Consumer
	// waitingSince is set while the shards have no room.
	waitingSince atomic.Pointer[time.Time]
	// The rest is under the queue's lock.
	offered          []*consumerpool.Message
	working, resting bool
	prefetch         int
}

// review brings the forwarder in line with the queue's length limit and TTL, and
// reports whether that changed anything.
func (f *forwarder) review(now time.Time) bool {
	resting, prefetch := f.rests(now), borrowedPrefetch
	if allowance := f.reading.queue.allowance(); isTight(allowance) {
		// Powers of two keep a limit in bytes from replacing the reader all the time.
		prefetch = 1 << (bits.Len64(uint64(allowance)) - 1)
	}
	changed := resting != f.resting || prefetch != f.prefetch
	f.resting, f.prefetch = resting, prefetch
	return changed
}

func (f *forwarder) isActive() bool {
	return slices.ContainsFunc(f.reading.feeds, func(feed *feed) bool { return len(feed.unit.Claim().Active) > 0 })
}

// holds counts the messages that are on their way from the inlets to the shards.
func (f *forwarder) holds() (count int) {
	for _, feed := range f.reading.feeds {
		for _, shard := range feed.unit.Shards {
			holdings := shard.Holdings()
			count += holdings.Buffered + holdings.Unacked
		}
	}
	return count
}

func newForwarder(q *Queue) *reading {
	r := newReading(q, groupSpec{forwards: true}, routing.OrderStrict)
	r.forwarder = &forwarder{reading: r}
	r.forwarder.consumer.Outlet = r.forwarder
	r.group.Attach(&r.forwarder.consumer)
	return r
}

// Offer implements consumerpool.Outlet.
func (f *forwarder) Offer(m *consumerpool.Message) bool {
	if f.working || len(f.offered) == forwardBatch {
		return false
	}
	if f.offered = append(f.offered, m); len(f.offered) == 1 {
		f.reading.queue.vhost.tasks.Go(f.forward)
	}
	return true
}

func (f *forwarder) forward() {
	q := f.reading.queue
	q.mu.Lock()
	batch := f.offered
	f.offered, f.working = nil, true
	q.mu.Unlock()

	deliveries := make([]*backend.Delivery, f.awaitRoom(batch))
	for i := range deliveries {
		deliveries[i] = &batch[i].Delivery
	}
	verdicts, err := q.republish(q.ctx, deliveries)
	if err == nil {
		q.vhost.resolve(problemInlet, q.name)
	} else if wait.Sleep(q.ctx, forwardRetryDelay) && !errors.Is(err, ErrNoShards) {
		q.vhost.raise(problemInlet, q.name, fmt.Sprintf("cannot move messages from the inlet to the shards: %v", err),
			"they stay in the inlet, and are tried again until it works")
	}
	q.change(func() {
		now := time.Now()
		for i, m := range batch {
			settlement := consumerpool.Settlement{Message: m, Outcome: consumerpool.Returned}
			switch {
			case i >= len(verdicts), errors.Is(verdicts[i], errNotSent), errors.Is(verdicts[i], queuebackend.ErrNacked) && q.Layout().HasLimitsInShards():
				settlement.Outcome = consumerpool.Unseen
			case verdicts[i] == nil:
				settlement.Outcome = consumerpool.Acked
				q.counters.forwarded.Add(1)
			}
			f.reading.group.Settle(settlement, now)
		}
		f.working = false
		f.reading.group.Resume(&f.consumer)
	})
}

// Republish sends messages through the hash with the sidecar's account, in
// order and as they were first published. It reports which the broker confirmed.
func (q *Queue) Republish(ctx context.Context, messages []*backend.Delivery) (stored []bool, err error) {
	verdicts, err := q.republish(ctx, messages)
	for _, verdict := range verdicts {
		stored = append(stored, verdict == nil)
	}
	return stored, err
}

// republish returns each message's verdict, and the first failure.
func (q *Queue) republish(ctx context.Context, messages []*backend.Delivery) (verdicts []error, err error) {
	route, err := q.holdRoute(ctx)
	if err != nil {
		return slices.Repeat([]error{errNotSent}, len(messages)), err
	}
	defer route.Release()
	return q.sendBy(ctx, route, messages)
}

func (q *Queue) sendBy(ctx context.Context, route *Route, messages []*backend.Delivery) (verdicts []error, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	outcome := &batchOutcome{verdicts: slices.Repeat([]error{errNotSent}, len(messages)), fail: cancel}
	if route.Generation == nil {
		return outcome.verdicts, ErrNoShards
	}
	for _, wave := range q.prepare(route, messages, cancel) {
		outcome.send(ctx, route.Writer(), wave)
	}
	if err = context.Cause(ctx); errors.Is(err, backend.ErrGone) {
		q.Repair()
	}
	return outcome.verdicts, err
}

// parcel is a message that is ready for its shard.
type parcel struct {
	wire.Message
	properties   wire.Properties
	index, shard int
}

// prepare splits a batch in two waves. A classic shard that is down nacks at
// once, and may be back in time for the batch's end. So its first message goes
// ahead alone, and the rest only when that is confirmed.
func (q *Queue) prepare(route *Route, messages []*backend.Delivery, fail func(error)) (waves [2][]parcel) {
	carrier, tried := q.carrier(), map[int]bool{}
	for i, m := range messages {
		p := parcel{Message: m.Message, index: i}
		if err := wire.ParseProperties(p.Properties, &p.properties); err != nil {
			fail(err)
			break
		}
		p.shard = route.Shard(&p.Message, &p.properties)
		// A stream keeps all the rest by itself, where native readers can see it.
		wrapped := route.Generation.Backend != routing.Stream || m.Redelivered
		if wrapped {
			wrap(carrier, &p.Message, &p.properties, m.Redelivered)
		}
		route.stamp(&p.properties, m.Expiry, time.Now())
		if wrapped || m.Expiry.At != 0 {
			p.Properties = p.properties.Append(nil)
		}
		if tried[p.shard] {
			waves[1] = append(waves[1], p)
		} else {
			waves[0], tried[p.shard] = append(waves[0], p), route.Generation.Backend == routing.Classic
		}
	}
	return waves
}

// send writes a wave until something fails, and waits for the verdicts.
func (b *batchOutcome) send(ctx context.Context, writer backend.Writer, wave []parcel) {
	for i := 0; i < len(wave) && ctx.Err() == nil; i++ {
		p := &wave[i]
		b.pending.Add(1)
		err := writer.Write(ctx, p.shard, &p.Message, &p.properties, b, uint64(p.index))
		if errors.Is(err, queuebackend.ErrUnfit) {
			// Headers that fill a frame leave no room for ours, and must not block the inlet.
			origin.Unstamp(&p.properties)
			origin.Strip(&p.properties)
			p.Properties = p.properties.Append(nil)
			err = writer.Write(ctx, p.shard, &p.Message, &p.properties, b, uint64(p.index))
		}
		if err != nil {
			b.Confirmed([]uint64{uint64(p.index)}, err)
		}
	}
	writer.Flush()
	b.pending.Wait()
}

func (q *Queue) holdRoute(ctx context.Context) (*Route, error) {
	for {
		route := q.route.Load()
		if route.Hold() {
			return route, nil
		}
		if q.ctx.Err() != nil {
			return nil, layout.ErrNoQueue
		}
		if err := route.Await(ctx); err != nil {
			return nil, err
		}
	}
}

// batchOutcome gathers confirms. The first failure stops the batch.
type batchOutcome struct {
	pending  sync.WaitGroup
	verdicts []error
	fail     context.CancelCauseFunc
}

// Confirmed implements backend.Confirmer.
func (b *batchOutcome) Confirmed(tokens []uint64, err error) {
	if err != nil {
		b.fail(err)
	}
	for _, token := range tokens {
		b.verdicts[token] = err
		b.pending.Done()
	}
}
