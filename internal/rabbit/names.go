package rabbit

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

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
	var shown Queue
	err := t.do(ctx, t.onIdleChannel, func(channel *Channel) (err error) {
		shown, err = channel.Inspect(name)
		return err
	})
	return shown, err
}

// InspectAll gives the zero Queue for each that does not exist.
func (t *Topology) InspectAll(ctx context.Context, names []string) ([]Queue, error) {
	queues := make([]Queue, len(names))
	err := t.each(ctx, t.onIdleChannel, len(names), func(channel *Channel, i int) (err error) {
		queues[i], err = channel.Inspect(names[i])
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
	err := t.Each(ctx, len(names), func(channel *Channel, i int) error {
		_, got, err := channel.raw.Get(names[i], false)
		found.CompareAndSwap(false, got)
		return err
	})
	return err == nil && !found.Load(), err
}

// Purge removes the ready messages of the queues that exist.
func (t *Topology) Purge(ctx context.Context, names []string) error {
	return t.Each(ctx, len(names), func(channel *Channel, i int) error {
		_, err := channel.raw.QueuePurge(names[i], false)
		return err
	})
}

// DeleteUnused succeeds for a queue that does not exist, and is refused for one that has consumers.
func (t *Topology) DeleteUnused(ctx context.Context, name string) error {
	return t.Do(ctx, func(channel *Channel) error {
		const ifUnused = true
		_, err := channel.raw.QueueDelete(name, ifUnused, false, false)
		return err
	})
}

// DeclareMissing leaves a queue that exists as it is.
func (t *Topology) DeclareMissing(ctx context.Context, name string, durable bool, arguments wire.Table) error {
	return BesideRivals(ctx, func() error {
		if _, err := t.Inspect(ctx, name); !errors.Is(err, ErrNoQueue) {
			return err
		}
		return t.Do(ctx, func(channel *Channel) error {
			_, err := channel.DeclareQueue(name, durable, arguments)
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
	return t.Do(ctx, func(channel *Channel) error { return channel.Bind(b) })
}

// Unbind removes a binding, if it exists.
func (t *Topology) Unbind(ctx context.Context, b Binding) error {
	return t.Do(ctx, func(channel *Channel) error { return channel.Unbind(b) })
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
	return t.Do(ctx, func(channel *Channel) error { return channel.DeclareFanout(f) })
}

// CheckExchange fails with ErrNoExchange for one that does not exist.
func (t *Topology) CheckExchange(ctx context.Context, name string) error {
	return t.Do(ctx, func(channel *Channel) error {
		return channel.raw.ExchangeDeclarePassive(name, wire.Fanout, false, false, false, false, nil)
	})
}

// DeleteExchanges removes those that exist.
func (t *Topology) DeleteExchanges(ctx context.Context, names ...string) error {
	return t.Each(ctx, len(names), func(channel *Channel, i int) error { return channel.raw.ExchangeDelete(names[i], false, false) })
}
