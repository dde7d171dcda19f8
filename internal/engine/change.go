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
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/queuebackend"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// NewGeneration names a generation of the given backend, shards, weights, key,
// prefetch and stream settings. With streamName it takes that name, and the
// partitions too if such a super stream exists. It changes nothing.
func (v *VHost) NewGeneration(ctx context.Context, queue, streamName string, shape routing.Generation) (routing.Generation, error) {
	if shape.Backend.Borrowed() {
		return *borrow(newID(), shape.Backend, shape.Key, shape.Queues), nil
	}
	g := routing.Generation{ID: newID(), Backend: shape.Backend, Shards: shape.Shards, Weights: shape.Weights, Key: shape.Key}
	g.Base = routing.Stem(queue) + g.ID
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
	if err := p.Spec.Generation.Validate(); err != nil {
		return err
	}
	p.At = time.Now().UTC().Truncate(time.Second)
	err := v.log.Append(ctx, layout.Record{Type: layout.TypePropose, Proposal: &p})
	// Sidecars that meet a new name together build the same layout together.
	if earlier := v.log.State().Seed(p.Queue); errors.Is(err, layout.ErrBusy) && p.From == "" && earlier != nil {
		p, err = *earlier, nil
	}
	if err != nil {
		return err
	}
	g := p.Spec.Generation
	if err = v.build(ctx, p.Queue, &p.Spec); err == nil {
		err = v.log.Append(ctx, layout.Record{Type: layout.TypeOpen, Generation: g.ID})
	}
	if err != nil {
		return v.giveUp(ctx, p, err)
	}
	if q := v.Queue(p.Queue); q != nil {
		q.Drive()
	}
	return nil
}

// giveUp removes what was made for a proposal, unless it did open after all.
func (v *VHost) giveUp(ctx context.Context, p layout.Proposal, cause error) error {
	const giveUpTimeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), giveUpTimeout)
	defer cancel()
	g := p.Spec.Generation
	if v.log.Append(ctx, layout.Record{Type: layout.TypeAbandon, Generation: g.ID}) != nil {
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

func (v *VHost) build(ctx context.Context, name string, spec *layout.Spec) error {
	if err := v.declareShards(ctx, &spec.Generation, spec.Arguments); err != nil {
		return fmt.Errorf("making the shards: %w", err)
	}
	if err := v.bindInlets(ctx, name, spec); err != nil {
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

// bindInlets has the inlet of an exchange layout catch all that reaches the exchange.
func (v *VHost) bindInlets(ctx context.Context, name string, spec *layout.Spec) error {
	if spec.Kind != routing.KindExchange || spec.Generation.Backend == routing.Plain {
		return nil
	}
	for _, inlet := range spec.Inlets {
		if routing.IsPluginShard(inlet) {
			continue
		}
		if inlet != name {
			if err := v.DeclareInlet(ctx, inlet, spec.Generation.Backend); err != nil {
				return err
			}
		} else if _, err := v.inspect(ctx, inlet); errors.Is(err, backend.ErrGone) {
			continue
		}
		if err := v.bindInlet(ctx, inlet, name, spec.ExchangeType); err != nil {
			return err
		}
	}
	return nil
}

func (v *VHost) bindInlet(ctx context.Context, inlet, exchange, exchangeType string) error {
	return v.topology.Do(ctx, func(channel *amqp.Channel) error {
		return channel.QueueBind(inlet, catchAll(exchangeType), exchange, false, nil)
	})
}

// DeclareInlet makes an internal inlet that is missing, a quorum queue if the shards are.
func (v *VHost) DeclareInlet(ctx context.Context, inlet string, shards routing.Backend) error {
	arguments := amqp.Table{"x-queue-type": string(routing.Classic)}
	if shards == routing.Quorum {
		arguments = unlimitedQuorum()
	}
	return queuebackend.BesideRivals(ctx, func() error {
		if _, err := v.inspect(ctx, inlet); !errors.Is(err, backend.ErrGone) {
			return err
		}
		return v.topology.Do(ctx, func(channel *amqp.Channel) error {
			_, err := channel.QueueDeclare(inlet, true, false, false, false, arguments)
			return err
		})
	})
}

// bound is the layout's spec with only the inlets that should get bindings now.
func bound(l *layout.Layout) *layout.Spec {
	spec := l.Spec
	if l.Swap != nil {
		spec.Inlets = []string{l.Swap.To}
	}
	return &spec
}

// catchAll is the binding key that takes the most from a type of exchange.
func catchAll(exchangeType string) string {
	if exchangeType == "x-consistent-hash" {
		return "1"
	}
	return "#"
}

// ExchangeDeclared binds the inlet again, as the exchange may be a new one.
func (q *Queue) ExchangeDeclared(ctx context.Context, exchangeType string) error {
	if q.Layout().ExchangeType != exchangeType {
		if err := q.Amend(ctx, func(spec *layout.Spec) { spec.ExchangeType = exchangeType }); err != nil && !isVerdict(err) {
			return err
		}
	}
	spec := bound(q.Layout())
	spec.ExchangeType = exchangeType
	return q.vhost.bindInlets(ctx, q.name, spec)
}

// Amend edits the latest spec, and does so again when another record came first.
func (q *Queue) Amend(ctx context.Context, edit func(*layout.Spec)) error {
	for q.ctx.Err() == nil {
		spec := q.Layout().Spec
		edit(&spec)
		if err := q.vhost.log.Append(ctx, layout.Record{Type: layout.TypeAmend, Queue: q.name, Spec: &spec}); !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
	return layout.ErrNoQueue
}

// Bind applies an app's binding to the internal inlet, which stands in for a
// queue of the logical name.
func (q *Queue) Bind(ctx context.Context, bind bool, exchange, key string, arguments wire.Table) error {
	l := bound(q.Layout())
	if len(l.Inlets) == 0 || !bind && exchange == q.name && key == catchAll(l.ExchangeType) {
		return nil
	}
	inlet := l.Inlets[len(l.Inlets)-1]
	return q.vhost.topology.Do(ctx, func(channel *amqp.Channel) error {
		if bind {
			return channel.QueueBind(inlet, key, exchange, false, arguments.Decoded())
		}
		return channel.QueueUnbind(inlet, key, exchange, arguments.Decoded())
	})
}

// Delete removes the layout, and with it the shards and their messages.
func (q *Queue) Delete(ctx context.Context) error {
	v := q.vhost
	err := v.log.Append(ctx, layout.Record{Type: layout.TypeDelete, Queue: q.name, Generation: q.Layout().ID})
	if err != nil && !errors.Is(err, layout.ErrNoQueue) {
		return err
	}
	// Whatever this leaves is swept by the pool.
	_ = v.SweepDiscarded(ctx)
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
		if err := v.log.Append(ctx, layout.Record{Type: layout.TypeSwept, Generation: g.ID}); err != nil {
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
	_, err := v.topology.DeleteQueues(ctx, g.ShardNames())
	return err
}
