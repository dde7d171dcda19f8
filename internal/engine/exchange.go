package engine

import (
	"context"
	"errors"
	"slices"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// hashes reports whether an exchange of this type gives each message to one queue,
// whatever the bindings say. Only then can a publish skip the broker's routing.
func hashes(exchangeType string) bool {
	return exchangeType == routing.ModulusHash || exchangeType == "x-consistent-hash" || exchangeType == "x-random"
}

// catchAll is the binding key that takes the most from a type of exchange.
func catchAll(exchangeType string) string {
	if exchangeType == "x-consistent-hash" {
		return "1"
	}
	return "#"
}

// catchesAll reports whether the inlet of an exchange layout has a binding of ours.
func (v *VHost) catchesAll(layoutID string) bool { return !v.has(layoutID, boundByApp) }

// bindInlets makes the inlet of an exchange layout, and has it catch all that reaches the exchange.
func (v *VHost) bindInlets(ctx context.Context, name, layoutID string, spec *layout.Spec) error {
	if spec.Kind != routing.KindExchange || spec.Generation.Backend == routing.Plain && !spec.Generation.Has(routing.MarkAwaiting) {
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
		if err := v.bindInlet(ctx, inlet, name, layoutID, spec.ExchangeType); err != nil {
			return err
		}
	}
	return nil
}

func (v *VHost) bindInlet(ctx context.Context, inlet, exchange, layoutID, exchangeType string) error {
	if !v.catchesAll(layoutID) {
		return nil
	}
	err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
		return channel.QueueBind(inlet, catchAll(exchangeType), exchange, false, nil)
	})
	if err != nil || hashes(exchangeType) {
		return err
	}
	// An app may have bound the queue through another sidecar meanwhile.
	if err := v.log.Sync(ctx); err != nil || v.catchesAll(layoutID) {
		return err
	}
	return v.unbindInlet(ctx, inlet, exchange, layoutID, exchangeType)
}

func (v *VHost) unbindInlet(ctx context.Context, inlet, exchange, layoutID, exchangeType string) error {
	if v.has(layoutID, boundToAll) {
		return nil
	}
	return v.topology.Do(ctx, func(channel *amqp.Channel) error {
		return channel.QueueUnbind(inlet, catchAll(exchangeType), exchange, nil)
	})
}

// DeclareInlet makes an internal inlet that is missing, a quorum queue if the shards are.
func (v *VHost) DeclareInlet(ctx context.Context, inlet string, shards routing.Backend) error {
	arguments := amqp.Table{"x-queue-type": string(routing.Classic)}
	if shards == routing.Quorum {
		arguments = unlimitedQuorum()
	}
	return v.declareMissing(ctx, inlet, true, arguments)
}

func (v *VHost) declareMissing(ctx context.Context, name string, durable bool, arguments amqp.Table) error {
	return queuebackend.BesideRivals(ctx, func() error {
		if _, err := v.inspect(ctx, name); !errors.Is(err, backend.ErrGone) {
			return err
		}
		return v.topology.Do(ctx, func(channel *amqp.Channel) error {
			_, err := channel.QueueDeclare(name, durable, false, false, false, arguments)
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

// ExchangeDeclared binds the inlet again, as the exchange may be a new one. With
// hashed, the app asked for the sharding plugin's type, whatever the broker has.
func (q *Queue) ExchangeDeclared(ctx context.Context, exchangeType string, hashed bool) error {
	// This comes first, or a publish in between would keep its channel to the inlet.
	// During an alarm publishes take the inlet, until a later declare.
	if hashed && !hashes(exchangeType) && !q.vhost.log.Blocked() {
		if err := q.set(ctx, hashedExchange); err != nil {
			return err
		}
	}
	if q.Layout().ExchangeType != exchangeType {
		if err := q.Amend(ctx, func(spec *layout.Spec) { spec.ExchangeType = exchangeType }); err != nil && !layout.IsVerdict(err) {
			return err
		}
	}
	l := q.Layout()
	spec := bound(l)
	spec.ExchangeType = exchangeType
	return q.vhost.bindInlets(ctx, q.name, l.ID, spec)
}

// isHashed reports whether publishes to the layout's exchange may go straight to a shard.
func (q *Queue) isHashed(l *layout.Layout) bool {
	return hashes(l.ExchangeType) || l.ExchangeType == amqp.ExchangeFanout && len(q.vhost.log.State().Notes[q.hashedNote]) > 0
}

// IsHashed is Queue.isHashed for a layout that no running engine follows.
func IsHashed(state *layout.State, l *layout.Layout) bool {
	return hashes(l.ExchangeType) || l.ExchangeType == amqp.ExchangeFanout && len(state.Notes[layoutNote(l.ID, string(hashedExchange))]) > 0
}

// Bind applies an app's binding to the internal inlet, which stands in for a
// queue of the logical name.
func (q *Queue) Bind(ctx context.Context, bind bool, exchange, key string, arguments wire.Table) error {
	l := bound(q.Layout())
	keepsOurs := exchange == q.name && key == catchAll(l.ExchangeType) && q.vhost.catchesAll(q.Layout().ID)
	if len(l.Inlets) == 0 || !bind && keepsOurs {
		return nil
	}
	if err := q.set(ctx, inletHasBindings); err != nil {
		return err
	}
	inlet := l.Inlets[len(l.Inlets)-1]
	return q.vhost.topology.Do(ctx, func(channel *amqp.Channel) error {
		if bind {
			return channel.QueueBind(inlet, key, exchange, false, arguments.Decoded())
		}
		return channel.QueueUnbind(inlet, key, exchange, arguments.Decoded())
	})
}

// Bound follows an app's binding of the queue. From its first one to the layout's
// own exchange, the queue gets only what the app's bindings match.
func (q *Queue) Bound(ctx context.Context, exchange, key string, arguments wire.Table) error {
	v, l := q.vhost, q.Layout()
	if l.Kind != routing.KindExchange || exchange != q.name || q.isHashed(l) || slices.ContainsFunc(l.Inlets, routing.IsPluginShard) {
		return nil
	}
	if key == catchAll(l.ExchangeType) && len(arguments) == 0 {
		if err := q.set(ctx, boundToAll); err != nil {
			return err
		}
	}
	// A sidecar of the first release would bind our catch-all again, and it is removed only once.
	if q.has(boundByApp) || q.isSharedWithOlderPeers(ctx) {
		return nil
	}
	if err := q.set(ctx, boundByApp); err != nil {
		return err
	}
	var failures []error
	for _, inlet := range bound(l).Inlets {
		failures = append(failures, v.unbindInlet(ctx, inlet, q.name, l.ID, l.ExchangeType))
	}
	return errors.Join(failures...)
}
