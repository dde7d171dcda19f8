package rabbit

import (
	"context"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// TurnPatience is how long a rival may take for a few requests. After that its fence is taken to have leaked.
const TurnPatience = 15 * time.Second

const firstTurnPoll, lastTurnPoll = 10 * time.Millisecond, 200 * time.Millisecond

// IsTaken reports whether the declare of an exclusive queue met another's. The 404 is for one that is being deleted.
func IsTaken(err error, fence string) bool {
	return IsAbout(err, fence) && (wire.HasCode(err, wire.ResourceLocked) || wire.HasCode(err, wire.NotFound))
}

// InTurn is Do behind a fence, an exclusive queue. The fence lasts as long as the connection, so
// however long this process stalls, the broker takes no request on that channel after a rival's turn has begun.
func (t *Topology) InTurn(ctx context.Context, fence string, patience time.Duration, work func(*Channel) error) error {
	// An exclusive queue does not keep out its own connection.
	if err := t.turn.Acquire(ctx, 1); err != nil {
		return err
	}
	defer t.turn.Release(1)

	// A leak lasts until its node restarts, and must not delay each call.
	if t.leaked[fence] {
		patience = 0
	}
	held, err := t.TakeTurn(ctx, fence, patience, work)
	switch {
	case held:
		delete(t.leaked, fence)
		t.dropFence(fence)
	case err == nil:
		t.leaked[fence] = true
		return t.Do(ctx, work)
	}
	return err
}

// TakeTurn waits for a fence, runs work on the same channel, and keeps the fence until Close. When the fence
// stays taken, or a full vhost has no room for it, work is not run and the error is nil.
func (t *Topology) TakeTurn(ctx context.Context, fence string, patience time.Duration, work func(*Channel) error) (held bool, err error) {
	err = wait.Retry(ctx, wait.Backoff{First: firstTurnPoll, Most: lastTurnPoll}, patience, func() (bool, error) {
		err := t.Do(ctx, func(channel *Channel) error {
			err := channel.DeclareExclusive(fence)
			held = err == nil
			if !held {
				return err
			}
			return work(channel)
		})
		return IsTaken(err, fence), err
	})
	if !held && (IsTaken(err, fence) || errors.Is(err, ErrQueueLimit)) {
		return false, nil
	}
	return held, err
}

// dropFence runs also when the caller has given up. A fence that stays is taken for a leaked one.
func (t *Topology) dropFence(fence string) {
	ctx, cancel := context.WithTimeout(t.ctx, DialTimeout)
	defer cancel()
	_ = t.Do(ctx, func(channel *Channel) error { return channel.DeleteQueue(fence) })
}
