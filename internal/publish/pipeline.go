package publish

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// Pipeline republishes batches in order, and does not wait for one before it sends the next.
// After its first failure it sends nothing more, so that nothing overtakes a message that
// has to be sent again. It belongs to one goroutine.
type Pipeline struct {
	route    *Route
	ctx      context.Context
	fail     context.CancelCauseFunc
	progress wait.Signal
	// probes has each shard that may be down tried with one message of a batch first.
	probes bool
	// batches holds those that were sent and not taken back, the oldest first.
	batches []*batch
}

// NewPipeline raises progress when a batch has all its verdicts. Call Finish when done.
func (q *Queue) NewPipeline(ctx context.Context, progress wait.Signal) *Pipeline {
	p := &Pipeline{route: q.Route(), progress: progress}
	p.ctx, p.fail = context.WithCancelCause(ctx)
	return p
}

// Err returns the first failure, or nil.
func (p *Pipeline) Err() error { return context.Cause(p.ctx) }

// Stop fails the pipeline.
func (p *Pipeline) Stop(reason error) { p.fail(reason) }

// Send starts a batch. When the layout has changed or the sidecar must register, it waits
// for that instead, and returns false. The caller then decides again what to send.
func (p *Pipeline) Send(messages []backend.Delivery) (sent bool) {
	if p.route.Hold() {
		p.start(messages)
		return true
	}
	// What fails on the old route is sent again, and must still come first.
	p.awaitVerdicts()
	q := p.route.Queue
	if q.Ctx.Err() != nil {
		p.fail(layout.ErrNoQueue)
	} else if err := p.route.Await(p.ctx); err != nil {
		p.fail(err)
	}
	p.route = q.Route()
	return false
}

// start takes over a hold on the route.
func (p *Pipeline) start(messages []backend.Delivery) {
	b := &batch{pipeline: p, route: p.route, verdicts: notSent(len(messages))}
	p.batches = append(p.batches, b)
	b.pending.Add(1)
	defer b.decided(1)
	if b.route.Generation == nil {
		p.fail(ErrNoShards)
		return
	}
	waves := b.route.prepare(messages, p.probes, p.fail)
	b.send(waves[0])
	for b.pending.Load() > 1 {
		<-p.progress
	}
	b.send(waves[1])
}

func (p *Pipeline) awaitVerdicts() {
	for slices.ContainsFunc(p.batches, (*batch).isPending) {
		<-p.progress
	}
}

// TakeStored removes the oldest batch if the shards have all of it. It returns
// the number of its messages, or 0, and the ID of the generation that has them.
func (p *Pipeline) TakeStored() (count int, generation string) {
	if len(p.batches) == 0 {
		return 0, ""
	}
	b := p.batches[0]
	if b.isPending() || cmp.Or(b.verdicts...) != nil {
		return 0, ""
	}
	p.batches = slices.Delete(p.batches, 0, 1)
	return len(b.verdicts), b.route.Generation.ID
}

// Finish waits for the verdicts on the messages that TakeStored has not returned, and gives them in order.
func (p *Pipeline) Finish() (verdicts []error, err error) {
	p.awaitVerdicts()
	for _, b := range p.batches {
		verdicts = append(verdicts, b.verdicts...)
	}
	err = p.Err()
	p.fail(nil)
	if errors.Is(err, backend.ErrGone) {
		p.route.Queue.Repair()
	}
	return verdicts, err
}

// batch gathers the confirms of one Send, and holds its route until the last.
type batch struct {
	pipeline *Pipeline
	route    *Route
	verdicts []error
	// pending counts the messages with no verdict, and one more while they are being written.
	pending atomic.Int64
}

func (b *batch) isPending() bool { return b.pending.Load() > 0 }

func (b *batch) send(wave []*parcel) {
	ctx, writer := b.pipeline.ctx, b.route.Writer()
	for i := 0; i < len(wave) && ctx.Err() == nil; i++ {
		b.pending.Add(1)
		if err := wave[i].write(ctx, writer, b); err != nil {
			b.Confirmed([]uint64{uint64(wave[i].index)}, err)
		}
	}
	if len(wave) > 0 {
		writer.Flush()
	}
}

// Confirmed implements backend.Confirmer.
func (b *batch) Confirmed(tokens []uint64, err error) {
	if err != nil || b.route.IsSurelyInTime() {
		b.decide(tokens, err)
		return
	}
	doubted := slices.Clone(tokens)
	Verify([]*Route{b.route}, func(err error) { b.decide(doubted, err) })
}

func (b *batch) decide(tokens []uint64, err error) {
	if err != nil {
		b.pipeline.fail(err)
	}
	for _, token := range tokens {
		b.verdicts[token] = err
	}
	b.decided(len(tokens))
}

func (b *batch) decided(count int) {
	left := b.pending.Add(-int64(count))
	if left == 0 {
		b.route.Release()
	}
	if left <= 1 {
		b.pipeline.progress.Raise()
	}
}
