package rabbit

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// The calls on queues, exchanges and bindings, by their names.

// Queue is what a passive declare shows. The zero value is a queue that does not exist.
type Queue struct {
	// Name differs from the one that was asked for when the sharding plugin answers.
	Name string
	// Messages counts those that are ready.
	Messages, Consumers int
}

// Inspect fails with ErrNoQueue only for a queue that is surely absent.
func (t *Topology) Inspect(ctx context.Context, name string) (Queue, error) {
	var shown amqp.Queue
	err := t.Do(ctx, func(channel *amqp.Channel) (err error) {
		shown, err = channel.QueueDeclarePassive(name, false, false, false, false, nil)
		return err
	})
	return Queue(shown), err
}

// InspectAll gives the zero Queue for each that does not exist.
func (t *Topology) InspectAll(ctx context.Context, names []string) ([]Queue, error) {
	queues := make([]Queue, len(names))
	err := t.Each(ctx, len(names), func(channel *amqp.Channel, i int) error {
		shown, err := channel.QueueDeclarePassive(names[i], false, false, false, false, nil)
		queues[i] = Queue(shown)
		return err
	})
	return queues, err
}

// Count adds up the queues that exist. The sum has the name of the last of them.
func (t *Topology) Count(ctx context.Context, names ...string) (Queue, error) {
	queues, err := t.InspectAll(ctx, names)
	var sum Queue
	for _, q := range queues {
		sum = Queue{cmp.Or(q.Name, sum.Name), sum.Messages + q.Messages, sum.Consumers + q.Consumers}
	}
	return sum, err
}

// ProveEmpty asks the queues for a message, since a quorum queue that has no leader counts as empty.
func (t *Topology) ProveEmpty(ctx context.Context, names []string) (bool, error) {
	var found atomic.Bool
	err := t.Each(ctx, len(names), func(channel *amqp.Channel, i int) error {
		_, got, err := channel.Get(names[i], false)
		found.CompareAndSwap(false, got)
		return err
	})
	return err == nil && !found.Load(), err
}

// Purge removes the ready messages of the queues that exist.
func (t *Topology) Purge(ctx context.Context, names []string) error {
	return t.Each(ctx, len(names), func(channel *amqp.Channel, i int) error {
		_, err := channel.QueuePurge(names[i], false)
		return err
	})
}

// DeclareMissing leaves a queue that exists as it is.
func (t *Topology) DeclareMissing(ctx context.Context, name string, durable bool, arguments wire.Table) error {
	return BesideRivals(ctx, func() error {
		if _, err := t.Inspect(ctx, name); !errors.Is(err, ErrNoQueue) {
			return err
		}
		return t.Do(ctx, func(channel *amqp.Channel) error {
			_, err := channel.QueueDeclare(name, durable, false, false, false, arguments.Decoded())
			return err
		})
	})
}

// Binding leads from an exchange to a queue, or to another exchange.
type Binding struct {
	Exchange, To, Key string
	Arguments         wire.Table
	ToExchange        bool
}

// Bind makes a binding.
func (t *Topology) Bind(ctx context.Context, b Binding) error {
	return t.Do(ctx, func(channel *amqp.Channel) error {
		if b.ToExchange {
			return channel.ExchangeBind(b.To, b.Key, b.Exchange, false, b.Arguments.Decoded())
		}
		return channel.QueueBind(b.To, b.Key, b.Exchange, false, b.Arguments.Decoded())
	})
}

// Unbind removes a binding, if it exists.
func (t *Topology) Unbind(ctx context.Context, b Binding) error {
	return t.Do(ctx, func(channel *amqp.Channel) error {
		if b.ToExchange {
			return channel.ExchangeUnbind(b.To, b.Key, b.Exchange, false, b.Arguments.Decoded())
		}
		return channel.QueueUnbind(b.To, b.Key, b.Exchange, b.Arguments.Decoded())
	})
}

// Fanout is a durable fanout exchange of ours that leads to one queue. It lets a
// publish reach that queue alone and keep its routing key.
type Fanout struct {
	Name, Queue string
	// Alternate, when set, takes what the exchange cannot route.
	Alternate string
	// Internal exchanges take no publishes, and outlast their binding. The others go with
	// their queue: left behind, they would confirm publishes and drop them.
	Internal bool
}

// DeclareFanout makes the exchange and binds its queue.
func (t *Topology) DeclareFanout(ctx context.Context, f Fanout) error {
	return t.Do(ctx, f.Declare)
}

// Declare is DeclareFanout on a channel that the caller has.
func (f Fanout) Declare(channel *amqp.Channel) error {
	var arguments amqp.Table
	if f.Alternate != "" {
		arguments = amqp.Table{"alternate-exchange": f.Alternate}
	}
	if err := channel.ExchangeDeclare(f.Name, wire.Fanout, true, !f.Internal, f.Internal, false, arguments); err != nil {
		return err
	}
	return channel.QueueBind(f.Queue, "", f.Name, false, nil)
}

// CheckExchange fails with ErrNoExchange for one that does not exist.
func (t *Topology) CheckExchange(ctx context.Context, name string) error {
	return t.Do(ctx, func(channel *amqp.Channel) error {
		return channel.ExchangeDeclarePassive(name, wire.Fanout, false, false, false, false, nil)
	})
}

// DeleteExchanges removes those that exist.
func (t *Topology) DeleteExchanges(ctx context.Context, names ...string) error {
	return t.Each(ctx, len(names), func(channel *amqp.Channel, i int) error { return channel.ExchangeDelete(names[i], false, false) })
}

// DeclareExclusive makes a classic queue that goes with the channel's connection.
func DeclareExclusive(channel *amqp.Channel, name string) error {
	const exclusive = true
	_, err := channel.QueueDeclare(name, false, false, exclusive, false, amqp.Table{"x-queue-type": "classic"})
	return err
}
