package publish

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
)

var (
	// ErrNoShards reports that the broker itself routes to the queue at present.
	ErrNoShards = errors.New("the queue has no shards of shardproxy's to publish to")
	// ErrNotSent is the verdict on a message that an earlier failure held back.
	ErrNotSent = errors.New("the message was not sent")
)

// Republish sends messages through the hash with the sidecar's account, in order and as
// they were first published. It returns the broker's verdict on each, and the first failure.
func (q *Queue) Republish(ctx context.Context, messages []backend.Delivery) (verdicts []error, err error) {
	for {
		route := q.Route()
		if route.Hold() {
			verdicts, err = route.Republish(ctx, messages)
			route.Release()
			return verdicts, err
		}
		err = layout.ErrNoQueue
		if q.Ctx.Err() == nil {
			err = route.Await(ctx)
		}
		if err != nil {
			return slices.Repeat([]error{ErrNotSent}, len(messages)), err
		}
	}
}

// Republish is Queue.Republish by this route, which the caller holds.
func (r *Route) Republish(ctx context.Context, messages []backend.Delivery) (verdicts []error, err error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	outcome := &batchOutcome{verdicts: slices.Repeat([]error{ErrNotSent}, len(messages)), fail: cancel}
	if r.Generation == nil {
		return outcome.verdicts, ErrNoShards
	}
	for _, wave := range r.prepare(messages, cancel) {
		outcome.send(ctx, r.Writer(), wave)
	}
	err = context.Cause(ctx)
	if errors.Is(err, backend.ErrGone) {
		r.Queue.Repair()
	}
	return outcome.verdicts, err
}

// parcel is a message that is ready for its shard.
type parcel struct {
	wire.Message
	properties   wire.Properties
	index, shard int
}

// prepare splits a batch in two waves. A shard whose one node is down nacks at
// once, and may be back in time for the batch's end. So its first message goes
// ahead alone, and the rest only when that is confirmed.
func (r *Route) prepare(messages []backend.Delivery, fail func(error)) (waves [2][]parcel) {
	carrier, traits, tried := r.Queue.Carrier(), r.Generation.Traits(), map[int]bool{}
	for i := range messages {
		m := &messages[i]
		p := parcel{Message: m.Message, index: i}
		if err := wire.ParseProperties(p.Properties, &p.properties); err != nil {
			fail(err)
			break
		}
		p.shard = r.Shard(&p.Message, &p.properties)
		// A stream keeps all the rest by itself, where native readers can see it.
		wrapped := !traits.Positions || m.Redelivered
		if wrapped {
			carrier.Rewrap(&p.Message, &p.properties, m.Redelivered)
		}
		r.stamp(&p.properties, m.Expiry, time.Now())
		if wrapped || m.Expiry.At != 0 {
			p.Properties = p.properties.Append(nil)
		}
		if tried[p.shard] {
			waves[1] = append(waves[1], p)
		} else {
			waves[0], tried[p.shard] = append(waves[0], p), traits.SingleNode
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
		if errors.Is(err, amqpconn.ErrUnfit) {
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
