package rabbit

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// maxTopologyCalls limits the channels of a Topology; more callers wait.
	maxTopologyCalls = 64
	// ParallelChannels is how many channels share a job on many shards.
	ParallelChannels = 8
	// abortGrace lets a cancelled call finish before the connection, which
	// other calls share, is dropped to end it.
	abortGrace = 250 * time.Millisecond
)

// Topology makes, counts and removes queues and exchanges in one vhost. It
// connects on demand and is safe for concurrent use. The broker's refusals come
// back as Typed gives them.
type Topology struct {
	dialer *Dialer
	vhost  string
	calls  *semaphore.Weighted
	ctx    context.Context
	cancel context.CancelCauseFunc

	// narrow is set once the account has run out of channels. From then on, one call runs at a time.
	narrow     atomic.Bool
	oneChannel *semaphore.Weighted

	// turn admits one call of InTurn, and guards the fences that it has last had to do without.
	turn   *semaphore.Weighted
	leaked map[string]bool

	connecting *semaphore.Weighted
	connection *Connection
	idle       idleChannels
	version    atomic.Pointer[Version]
}

// NewTopology does not connect yet.
func NewTopology(dialer *Dialer, vhost string) *Topology {
	t := &Topology{
		dialer: dialer, vhost: vhost, turn: semaphore.NewWeighted(1), leaked: map[string]bool{},
		calls: semaphore.NewWeighted(maxTopologyCalls), oneChannel: semaphore.NewWeighted(1), connecting: semaphore.NewWeighted(1),
	}
	t.ctx, t.cancel = context.WithCancelCause(context.Background())
	return t
}

// Close fails the calls in progress and all later ones.
func (t *Topology) Close() {
	t.cancel(ErrClosed)
	_ = t.connecting.Acquire(context.Background(), 1)
	defer t.connecting.Release(1)
	if t.connection != nil {
		t.connection.Shutdown()
		t.connection = nil
	}
}

// Do runs work on a channel of its own, and again if the connection ends
// meanwhile, so work must be safe to repeat. An internal error in the broker
// ends it for every call that shares it.
func (t *Topology) Do(ctx context.Context, work func(*Channel) error) error {
	return t.do(ctx, (*Connection).Do, work)
}

// runner finds a channel for some work.
type runner func(*Connection, func(*Channel) error) error

func (t *Topology) do(ctx context.Context, run runner, work func(*Channel) error) error {
	if err := t.calls.Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.calls.Release(1)
	return repeat(ctx, func() (again bool, err error) {
		if t.narrow.Load() {
			if err := t.oneChannel.Acquire(ctx, 1); err != nil {
				return false, err
			}
			defer t.oneChannel.Release(1)
		}
		connection, err := t.connect(ctx)
		if err != nil {
			return false, err
		}
		err = onChannel(ctx, connection, run, work)
		if errors.Is(err, ErrChannelLimit) {
			return !t.narrow.Swap(true), err
		}
		return wasCutShort(connection, err), err
	})
}

func (t *Topology) connect(ctx context.Context) (*Connection, error) {
	ctx, cancel := wait.Either(ctx, t.ctx)
	defer cancel()
	if t.connecting.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	defer t.connecting.Release(1)
	if t.connection == nil || t.connection.IsClosed() {
		connection, err := t.dialer.Connect(ctx, t.vhost, "topology")
		if err != nil {
			return nil, errors.Join(err, context.Cause(ctx))
		}
		t.connection = connection
		t.version.Store(new(ParseVersion(connection.Property("version"))))
	}
	return t.connection, nil
}

func onChannel(ctx context.Context, connection *Connection, run runner, work func(*Channel) error) error {
	finished := make(chan struct{})
	defer close(finished)
	defer context.AfterFunc(ctx, func() {
		select {
		case <-finished:
		case <-time.After(abortGrace):
			connection.Abort()
		}
	})()
	err := run(connection, work)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	return Typed(err)
}

// Each runs step for 0 to n-1 on a few channels. It passes over a queue that does
// not exist, and stops at any other error.
func (t *Topology) Each(ctx context.Context, n int, step func(channel *Channel, i int) error) error {
	return t.each(ctx, (*Connection).Do, n, step)
}

func (t *Topology) each(ctx context.Context, run runner, n int, step func(channel *Channel, i int) error) error {
	var next atomic.Int64
	var failed atomic.Bool
	// A failure must not cancel the others, since that drops the connection that all calls share.
	var workers errgroup.Group
	take := func() int { return int(next.Add(1)) - 1 }
	for range min(n, ParallelChannels) {
		// When work is repeated, it goes on with the step that failed.
		i := take()
		work := func(channel *Channel) error {
			for ; i < n && !failed.Load(); i = take() {
				if err := cmp.Or(step(channel, i), ctx.Err()); err != nil {
					return err
				}
			}
			return nil
		}
		workers.Go(func() error {
			err := t.do(ctx, run, work)
			for errors.Is(err, ErrNoQueue) {
				i = take()
				err = t.do(ctx, run, work)
			}
			failed.CompareAndSwap(false, err != nil)
			return err
		})
	}
	return workers.Wait()
}
