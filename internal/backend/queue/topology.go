package queue

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// maxTopologyCalls limits the channels of a Topology; more callers wait.
	maxTopologyCalls = 64
	// parallelChannels is how many channels share a job on many shards.
	parallelChannels = 8
	// abortGrace lets a cancelled call finish before the connection, which
	// other calls share, is dropped to end it.
	abortGrace = 250 * time.Millisecond
)

// Topology makes, counts and removes queues and exchanges in one vhost. It
// connects on demand and is safe for concurrent use. The broker's refusals come
// back as *wire.Error.
type Topology struct {
	dialer *rabbit.Dialer
	vhost  string
	calls  semaphore
	ctx    context.Context
	cancel context.CancelCauseFunc

	turnPatience time.Duration

	// narrow is set once the account has run out of channels. Calls then take turns at one.
	narrow     atomic.Bool
	oneChannel semaphore

	connecting semaphore
	connection *rabbit.Connection
	version    atomic.Pointer[Version]
}

// Count is what a queue shows: ready messages, and consumers.
type Count struct{ Messages, Consumers int }

// NewTopology does not connect yet.
func NewTopology(dialer *rabbit.Dialer, vhost string) *Topology {
	t := &Topology{
		dialer: dialer, vhost: vhost, turnPatience: turnPatience,
		calls: make(semaphore, maxTopologyCalls), oneChannel: make(semaphore, 1), connecting: make(semaphore, 1),
	}
	t.ctx, t.cancel = context.WithCancelCause(context.Background())
	return t
}

// Close fails the calls in progress and all later ones.
func (t *Topology) Close() {
	t.cancel(ErrClosed)
	_ = t.connecting.acquire(context.Background())
	defer t.connecting.release()
	if t.connection != nil {
		t.connection.Shutdown()
		t.connection = nil
	}
}

// Do runs work on a channel of its own, and again if the connection ends
// meanwhile, so work must be safe to repeat. An internal error in the broker
// ends it for every call that shares it.
func (t *Topology) Do(ctx context.Context, work func(*amqp.Channel) error) error {
	if err := t.calls.acquire(ctx); err != nil {
		return err
	}
	defer t.calls.release()
	return repeat(ctx, func() (again bool, err error) {
		if t.narrow.Load() {
			if err := t.oneChannel.acquire(ctx); err != nil {
				return false, err
			}
			defer t.oneChannel.release()
		}
		connection, err := t.connect(ctx)
		if err != nil {
			return false, err
		}
		err = onChannel(ctx, connection, work)
		if isChannelLimit(err) {
			return !t.narrow.Swap(true), err
		}
		return wasCutShort(connection, err), err
	})
}

func (t *Topology) connect(ctx context.Context) (*rabbit.Connection, error) {
	ctx, cancel := either(ctx, t.ctx)
	defer cancel()
	if err := t.connecting.acquire(ctx); err != nil {
		return nil, err
	}
	defer t.connecting.release()
	if t.connection == nil || t.connection.IsClosed() {
		connection, err := t.dialer.Connect(ctx, t.vhost, "topology")
		if err != nil {
			return nil, errors.Join(err, context.Cause(ctx))
		}
		t.connection = connection
		text, _ := connection.Properties["version"].(string)
		t.version.Store(new(ParseVersion(text)))
	}
	return t.connection, nil
}

func onChannel(ctx context.Context, connection *rabbit.Connection, work func(*amqp.Channel) error) error {
	finished := make(chan struct{})
	defer close(finished)
	defer context.AfterFunc(ctx, func() {
		select {
		case <-finished:
		case <-time.After(abortGrace):
			connection.Abort()
		}
	})()
	channel, err := connection.Channel()
	if err == nil {
		err = work(channel)
		_ = channel.Close()
	}
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return refusal(err)
}

// each runs step for 0 to n-1 on a few channels, and stops at the first error.
func (t *Topology) each(ctx context.Context, n int, step func(channel *amqp.Channel, i int) error) error {
	var (
		next    atomic.Int64
		failure atomic.Pointer[error]
		workers sync.WaitGroup
	)
	take := func() int { return int(next.Add(1)) - 1 }
	for range min(n, parallelChannels) {
		// A repeat of work goes on with the step that failed.
		i := take()
		work := func(channel *amqp.Channel) error {
			for ; i < n && failure.Load() == nil; i = take() {
				if err := errors.Join(step(channel, i), ctx.Err()); err != nil {
					return err
				}
			}
			return nil
		}
		workers.Go(func() {
			if err := t.Do(ctx, work); err != nil {
				failure.CompareAndSwap(nil, &err)
			}
		})
	}
	workers.Wait()
	if err := failure.Load(); err != nil {
		return markGone(*err)
	}
	return nil
}

// DeleteExchanges removes the shards' exchanges, so that nothing more arrives.
func (t *Topology) DeleteExchanges(ctx context.Context, g routing.Generation) error {
	return t.each(ctx, g.Shards, func(channel *amqp.Channel, shard int) error {
		return channel.ExchangeDelete(g.ShardName(shard), false, false)
	})
}

// Purge removes the queues' ready messages, and says how many there were.
func (t *Topology) Purge(ctx context.Context, names []string) (int, error) {
	return t.sum(ctx, names, func(channel *amqp.Channel, name string) (int, error) {
		return channel.QueuePurge(name, false)
	})
}

func (t *Topology) sum(ctx context.Context, names []string, step func(*amqp.Channel, string) (int, error)) (int, error) {
	var total atomic.Int64
	err := t.each(ctx, len(names), func(channel *amqp.Channel, i int) error {
		n, err := step(channel, names[i])
		total.Add(int64(n))
		return err
	})
	return int(total.Load()), err
}

// Count asks each queue. It fails with backend.ErrGone when one is missing.
func (t *Topology) Count(ctx context.Context, names []string) ([]Count, error) {
	counts := make([]Count, len(names))
	err := t.each(ctx, len(names), func(channel *amqp.Channel, i int) error {
		queue, err := channel.QueueDeclarePassive(names[i], false, false, false, false, nil)
		counts[i] = Count{queue.Messages, queue.Consumers}
		return err
	})
	if err != nil {
		return nil, err
	}
	return counts, nil
}

// HasExchangeType tries the type on a connection of its own, since some
// brokers close the connection over one that they do not know.
func (t *Topology) HasExchangeType(ctx context.Context, kind string) (bool, error) {
	probe := NewTopology(t.dialer, t.vhost)
	defer probe.Close()
	name := routing.Prefix + "probe." + rand.Text()
	err := probe.Do(ctx, func(channel *amqp.Channel) error {
		if err := channel.ExchangeDeclare(name, kind, false, true, false, false, nil); err != nil {
			return err
		}
		return channel.ExchangeDelete(name, false, false)
	})
	if mentions(err, "unknown exchange type") || mentions(err, "invalid exchange type") {
		return false, nil
	}
	return err == nil, err
}
