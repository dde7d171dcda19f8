// Package queue keeps shards in classic and quorum queues.
package queue

import (
	"errors"
	"fmt"
	"strings"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
)

var (
	// ErrUnroutable reports a message that reached no queue.
	ErrUnroutable = errors.New("the message reached no queue")
	// ErrNacked reports a message that a queue refused, as a full one may.
	ErrNacked = errors.New("the broker refused the message")
	// ErrUnfit reports a message that no retry can send.
	ErrUnfit = amqpconn.ErrUnfit
	// ErrClosed reports work that a Close has cut short.
	ErrClosed = amqpconn.ErrClosed
)

// refusal turns amqp091-go's form of a broker's refusal into a *wire.Error.
func refusal(err error) error {
	var reason *amqp.Error
	if errors.As(err, &reason) && reason.Server {
		return &wire.Error{Code: uint16(reason.Code), Text: reason.Reason}
	}
	return err
}

// mentions reports whether err is a refusal whose text holds these words.
func mentions(err error, words string) bool {
	var reason *wire.Error
	return errors.As(err, &reason) && strings.Contains(reason.Text, words)
}

// markGone adds backend.ErrGone to the refusal for a queue that does not exist.
// A queue whose node is down gets a 404 too, but still has its messages.
func markGone(err error) error {
	if wire.HasCode(err, wire.NotFound) && mentions(err, "NOT_FOUND - no queue ") {
		return fmt.Errorf("%w: %w", backend.ErrGone, err)
	}
	return err
}

func isChannelLimit(err error) bool {
	return wire.HasCode(err, wire.NotAllowed) && mentions(err, "number of channels opened")
}

func isQueueLimit(err error) bool { return mentions(err, "queue limit") }

// ReachedLimit names the broker's limit that a refusal is about, or returns "".
func ReachedLimit(err error) string {
	switch err = refusal(err); {
	case isChannelLimit(err):
		return "max-channels"
	case isQueueLimit(err):
		return "max-queues"
	}
	return ""
}
