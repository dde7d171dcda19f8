package rabbit

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	maxTries   = 6
	firstPause = 100 * time.Millisecond
)

func repeat(ctx context.Context, call func() (again bool, err error)) error {
	pauses := wait.Backoff{First: firstPause, Most: firstPause << maxTries}
	for try := 1; ; try++ {
		again, err := call()
		if err == nil || !again || try == maxTries || !pauses.Sleep(ctx) {
			return err
		}
	}
}

// BesideRivals repeats a declare of a queue that other members may be declaring too. Until
// a quorum queue has started, the broker tells all but the first that its node is down.
func BesideRivals(ctx context.Context, declare func() error) error {
	return repeat(ctx, func() (bool, error) {
		err := declare()
		return errors.Is(err, ErrQueueDown), err
	})
}

// wasCutShort reports whether a call failed because its connection ended, and
// not because the broker refused it.
func wasCutShort(connection *Connection, err error) bool {
	if reason, refused := errors.AsType[*wire.Error](err); refused {
		return reason.Code == wire.InternalError || reason.Code == wire.ConnectionForced
	}
	// The library notes a failed write only after it has returned the error.
	_, failedWrite := errors.AsType[*net.OpError](err)
	return failedWrite || connection.IsClosed()
}
