// Package queue keeps shards in classic and quorum queues.
package queue

import (
	"errors"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
)

var (
	// ErrUnfit reports a message that no retry can send.
	ErrUnfit = amqpconn.ErrUnfit
	// ErrClosed reports work that a Close has cut short.
	ErrClosed = amqpconn.ErrClosed
)

// markGone adds backend.ErrGone to the refusal for a queue that does not exist.
func markGone(err error) error {
	if errors.Is(rabbit.Typed(err), rabbit.ErrNoQueue) {
		return fmt.Errorf("%w: %w", backend.ErrGone, err)
	}
	return err
}
