package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// streamNameRoom is what a partition's name has left for the names of the vhost and the
// queue. The broker makes one folder name of both, and hangs when that passes 255 bytes.
const streamNameRoom = 200

// NewGeneration names a generation of the given backend, shards, weights, key,
// prefetch and stream settings. With streamName it takes that name, and the
// partitions too if such a super stream exists. It changes nothing.
func (v *VHost) NewGeneration(ctx context.Context, queue, streamName string, shape routing.Generation) (routing.Generation, error) {
	if shape.Backend.Borrowed() {
		return *borrow(newID(), shape.Backend, shape.Key, shape.Queues), nil
	}
	g := routing.Generation{Backend: shape.Backend, Shards: shape.Shards, Weights: shape.Weights, Key: shape.Key}
	stem := routing.Stem(queue)
	if g.Backend == routing.Stream {
		stem = routing.Stem(queue[:min(len(queue), max(0, streamNameRoom-len(v.name)))])
	}
	name := func(mark routing.Mark) {
		g.ID = markedID(mark)
		g.Base = stem + g.ID
	}
	name(routing.MarkBare)
	switch {
	case g.Backend == routing.Quorum && v.needsGuard(ctx, queue, &g):
		name(routing.MarkGuarded)
	case shape.ID == string(routing.MarkRolled):
		name(routing.MarkRolled)
	}
	if g.Backend == routing.Stream {
		g.Stream = shape.Stream
	}
	if g.Backend == routing.Stream && streamName != "" {
		g.Base = streamName
		partitions, bindingKeys, err := v.streams.Describe(ctx, streamName)
		if err == nil {
			g.Attached, g.Queues, g.Shards, g.BindingKeys = true, partitions, len(partitions), bindingKeys
		} else if !errors.Is(err, backend.ErrGone) {
			return g, err
		}
	}
	g.Prefetch = cmp.Or(shape.Prefetch, routing.DefaultPrefetch(max(1, g.Shards)))
	return g, g.Validate()
}

// Change proposes a generation, makes its shards and opens it. From then on the
// pool finishes the change, whatever becomes of the caller.
func (v *VHost) Change(ctx context.Context, p layout.Proposal) error {
	return v.change(ctx, p, func(*layout.Proposal) error { return nil })
}

// change calls annotate once the proposal is in the log, for the notes that go with it.
func (v *VHost) change(ctx context.Context, p layout.Proposal, annotate func(*layout.Proposal) error) error {
	if err := p.Spec.Generation.Validate(); err != nil {
		return err
	}
	if err := v.checkPolicies(ctx, &p.Spec); err != nil {
		return err
	}
	p.At = time.Now().UTC().Truncate(time.Second)
	err := v.log.Append(ctx, layout.Propose{Proposal: &p})
	// Sidecars that meet a new name together build the same layout together.
	if earlier := v.log.State().Seed(p.Queue); errors.Is(err, layout.ErrBusy) && p.From == "" && earlier != nil {
		p, err = *earlier, nil
	}
	if err != nil {
		return err
	}
	g := p.Spec.Generation
	if err = v.prepare(ctx, &p, annotate); err == nil {
		err = v.log.Append(ctx, layout.Open{Generation: g.ID})
	}
	if err != nil {
		return v.giveUp(ctx, p, err)
	}
	if q := v.Queue(p.Queue); q != nil {
		q.Drive()
	}
	return nil
}

// prepare makes all that a proposal needs before it opens.
func (v *VHost) prepare(ctx context.Context, p *layout.Proposal, annotate func(*layout.Proposal) error) error {
	layoutID := p.Spec.Generation.ID
	if q := v.Queue(p.Queue); q != nil {
		layoutID = q.Layout().ID
	}
	err := annotate(p)
	if err == nil {
		err = v.build(ctx, p.Queue, layoutID, &p.Spec)
	}
	if err == nil && !p.Spec.Generation.Backend.Borrowed() {
		channels, queues := needs(p)
		err = v.topology.CheckRoom(ctx, channels, queues)
	}
	if limit := queuebackend.ReachedLimit(err); limit != "" {
		return &Refusal{
			Summary: fmt.Sprintf("the broker's limit %s leaves no room for this queue's shards and their readers: raise it, or use fewer shards", limit),
			Detail:  err.Error(),
		}
	}
	return err
}

// needs says how many more channels and queues it takes to read and write a new generation.
func needs(p *layout.Proposal) (channels, queues int) {
	g := &p.Spec.Generation
	switch {
	case g.Has(routing.MarkGuarded):
		// Each reader has a fence, and one more channel to hold it.
		channels, queues = 2*g.Shards, g.Shards
	case g.Backend != routing.Stream:
		channels = g.Shards
	}
	if p.From == "" {
		// The inlet has a fenced reader, and the sidecar publishes what it forwards and dead-letters.
		const perQueue = 5
		return channels + perQueue, queues + 1
	}
	return channels, queues
}

// giveUp removes what was made for a proposal, unless it did open after all.
func (v *VHost) giveUp(ctx context.Context, p layout.Proposal, cause error) error {
	const giveUpTimeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), giveUpTimeout)
	defer cancel()
	g := p.Spec.Generation
	if v.log.Append(ctx, layout.Abandon{Generation: g.ID}) != nil {
		return cause
	}
	if l := v.log.State().Layouts[p.Queue]; l != nil && l.Has(g.ID) {
		return nil
	}
	if g.Disposable() && !v.log.State().Shares(&g) {
		// The pool may have swept the generation while we were still making it.
		_ = v.sweep(ctx, g)
	}
	return cause
}

func (v *VHost) build(ctx context.Context, name, layoutID string, spec *layout.Spec) error {
	if err := v.declareShards(ctx, &spec.Generation, spec.Arguments); err != nil {
		return fmt.Errorf("making the shards: %w", err)
	}
	if err := v.bindInlets(ctx, name, layoutID, spec); err != nil {
		return fmt.Errorf("making the inlet: %w", err)
	}
	return nil
}

func (v *VHost) declareShards(ctx context.Context, g *routing.Generation, arguments wire.Table) error {
	switch {
	case g.Backend.Borrowed(), g.Attached:
		return nil
	case g.Backend == routing.Stream:
		return v.streams.Declare(ctx, *g)
	}
	return v.topology.DeclareShards(ctx, *g, arguments)
}

// unlimitedQuorum declares a quorum queue that never drops a message for
// having been read too often.
func unlimitedQuorum() amqp.Table {
	return amqp.Table{"x-queue-type": string(routing.Quorum), "x-delivery-limit": int64(math.MaxInt32)}
}

// Amend edits the latest spec, and does so again when another record came first.
func (q *Queue) Amend(ctx context.Context, edit func(*layout.Spec)) error {
	for q.ctx.Err() == nil {
		spec := q.Layout().Spec
		edit(&spec)
		if err := q.vhost.log.Append(ctx, layout.Amend{Queue: q.name, Spec: &spec}); !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
	return layout.ErrNoQueue
}

// Delete removes the layout, and with it the shards and their messages.
func (q *Queue) Delete(ctx context.Context) error {
	v := q.vhost
	if err := q.deleteTakeOverFront(ctx, q.Layout()); err != nil {
		return err
	}
	err := v.log.Append(ctx, layout.Delete{Ref: layout.Ref{Queue: q.name, Generation: q.Layout().ID}})
	if err != nil && !errors.Is(err, layout.ErrNoQueue) {
		return err
	}
	// Whatever this leaves is swept by the pool.
	_ = v.SweepDiscarded(ctx)
	return nil
}

// deleteTakeOverFront removes the real queue's front queue, which the control log does not track.
func (q *Queue) deleteTakeOverFront(ctx context.Context, l *layout.Layout) error {
	if l.Old == nil || !l.Old.Generation.Backend.Borrowed() {
		return nil
	}
	for _, front := range frontsOf(l, &l.Old.Generation) {
		if _, err := q.vhost.inspect(ctx, front); errors.Is(err, backend.ErrGone) {
			continue
		}
		if _, err := q.vhost.topology.DeleteQueues(ctx, []string{front}); err != nil {
			return err
		}
	}
	return nil
}

// SweepDiscarded removes from the broker what the control log has given up.
func (v *VHost) SweepDiscarded(ctx context.Context) error {
	select {
	case v.sweeping <- struct{}{}:
		defer func() { <-v.sweeping }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for _, g := range v.log.State().Discarded {
		if err := v.sweep(ctx, g); err != nil {
			return err
		}
		if err := v.log.Append(ctx, layout.Swept{Generation: g.ID}); err != nil {
			return err
		}
	}
	return nil
}

func (v *VHost) sweep(ctx context.Context, g routing.Generation) error {
	if g.Backend == routing.Stream {
		if err := v.streams.Delete(ctx, g); !errors.Is(err, backend.ErrGone) {
			return err
		}
		return nil
	}
	if !g.Backend.Borrowed() {
		if err := v.topology.DeleteExchanges(ctx, g); err != nil {
			return err
		}
	}
	_, err := v.topology.DeleteQueues(ctx, append(g.ShardNames(), frontsOf(nil, &g)...))
	return err
}
