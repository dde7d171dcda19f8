package engine

import (
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// AMQP cannot move a binding. Unbinding first loses messages, and binding first
// repeats them. So a swap's bindings pass through a switch: an exchange that leads to
// the old inlet, and whose alternate exchange leads to the new one. Removing its one
// binding turns all traffic at once. In the steps before and after, both ways lead to
// the same queue, which takes a message only once.

func (q *Queue) switchNames(swap *layout.Swap) (name, alternate string) {
	name = routing.Stem(q.name) + swap.ID + "-switch"
	return name, name + "-next"
}

// needsSwitch is false for the sharding plugin's queues, whose exchange gives each message to only one binding.
func needsSwitch(swap *layout.Swap) bool {
	return len(swap.From) == 1 && len(swap.Bindings) > 0 && !routing.IsPluginShard(swap.From[0])
}

// declareSwitch must come before the swap is in the log, so that no keeper can turn the switch back.
func (q *Queue) declareSwitch(ctx context.Context, swap *layout.Swap) error {
	if !needsSwitch(swap) {
		return nil
	}
	name, alternate := q.switchNames(swap)
	if err := q.vhost.topology.Feed(ctx, alternate, swap.To); err != nil {
		return err
	}
	return q.vhost.topology.Do(ctx, func(channel *amqp.Channel) error {
		const internal = true
		if err := channel.ExchangeDeclare(name, amqp.ExchangeFanout, true, false, internal, false, amqp.Table{"alternate-exchange": alternate}); err != nil {
			return err
		}
		return channel.QueueBind(swap.From[0], "", name, false, nil)
	})
}

func (q *Queue) deleteSwitch(ctx context.Context, swap *layout.Swap) error {
	if !needsSwitch(swap) {
		return nil
	}
	name, alternate := q.switchNames(swap)
	return q.vhost.topology.Do(ctx, func(channel *amqp.Channel) error {
		if err := channel.ExchangeDelete(name, false, false); err != nil {
			return err
		}
		return channel.ExchangeDelete(alternate, false, false)
	})
}

// moveBindings is safe to repeat, and beside another keeper's run.
func (q *Queue) moveBindings(ctx context.Context, swap *layout.Swap) error {
	v := q.vhost
	// A keeper that was paused must not bring back bindings that apps have since removed.
	if err := v.log.Sync(ctx); err != nil {
		return err
	}
	name, _ := q.switchNames(swap)
	leave := func(channel *amqp.Channel, b layout.Binding) error {
		return channel.QueueUnbind(b.Queue, b.Key, b.Exchange, b.Arguments.Decoded())
	}
	if needsSwitch(swap) {
		err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
			return channel.ExchangeDeclarePassive(name, amqp.ExchangeFanout, false, false, false, false, nil)
		})
		if err == nil {
			err = q.turnSwitch(ctx, swap, leave)
			leave = func(channel *amqp.Channel, b layout.Binding) error {
				return channel.ExchangeUnbind(name, b.Key, b.Exchange, false, b.Arguments.Decoded())
			}
		} else if wire.HasCode(err, wire.NotFound) {
			// The first release began this swap, or another keeper is ending it.
			err = nil
		}
		if err != nil {
			return err
		}
	}
	return v.eachBinding(ctx, swap, func(channel *amqp.Channel, b layout.Binding) error {
		if err := channel.QueueBind(swap.To, b.Key, b.Exchange, false, b.Arguments.Decoded()); err != nil {
			return err
		}
		return leave(channel, b)
	})
}

type bindingStep func(*amqp.Channel, layout.Binding) error

func (q *Queue) turnSwitch(ctx context.Context, swap *layout.Swap, leaveInlet bindingStep) error {
	name, _ := q.switchNames(swap)
	err := q.vhost.eachBinding(ctx, swap, func(channel *amqp.Channel, b layout.Binding) error {
		if err := channel.ExchangeBind(name, b.Key, b.Exchange, false, b.Arguments.Decoded()); err != nil {
			return err
		}
		return leaveInlet(channel, b)
	})
	if err != nil {
		return err
	}
	return q.vhost.topology.Do(ctx, func(channel *amqp.Channel) error { return channel.QueueUnbind(swap.From[0], "", name, nil) })
}

func (v *VHost) eachBinding(ctx context.Context, swap *layout.Swap, step bindingStep) error {
	for _, b := range swap.Bindings {
		err := v.topology.Do(ctx, func(channel *amqp.Channel) error { return step(channel, b) })
		// A binding goes with its exchange.
		if err != nil && !errors.Is(v.checkExchange(ctx, b.Exchange, &layout.Spec{}), backend.ErrGone) {
			return err
		}
	}
	return nil
}
