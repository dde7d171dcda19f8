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

	held := false
	err := wait.Retry(ctx, wait.Backoff{First: firstTurnPoll, Most: lastTurnPoll}, patience, func() (bool, error) {
		err := t.Do(ctx, func(channel *Channel) error {
			if err := channel.DeclareExclusive(fence); err != nil {
				return err
			}
			held = true
			return work(channel)
		})
		return IsTaken(err, fence), err
	})
	if held {
		t.dropFence(fence)
	}
	// A full vhost has no room for the fence.
	if IsTaken(err, fence) || !held && errors.Is(err, ErrQueueLimit) {
		return t.Do(ctx, work)
	}
	return err
}

// dropFence runs also when the caller has given up. If it fails, the fence has gone with its connection.
func (t *Topology) dropFence(fence string) {
	ctx, cancel := context.WithTimeout(t.ctx, DialTimeout)
	defer cancel()
	_ = t.Do(ctx, func(channel *Channel) error { return channel.DeleteQueue(fence) })
}
