package amqpstream

import (
	"context"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// SilentMeansEmpty outlasts the 5 s by which the broker's count of a stream can lag.
	SilentMeansEmpty = 6 * time.Second
	// chunkPrefetch has room for all the messages of a chunk.
	chunkPrefetch = 4096

	firstPatience = time.Second
	maxPatience   = 16 * time.Second
)

// ErrEmpty reports a stream that holds no message.
var ErrEmpty = errors.New("the stream is empty")

var errSilent = errors.New("the stream is silent")

// Last returns a stream's last message without appending one, and waits while
// there is none.
func Last(ctx context.Context, connection *rabbit.Connection, stream string) (Message, error) {
	// A consumer that starts just as a stream gets its first message can miss it.
	patience := wait.Backoff{First: firstPatience, Most: maxPatience}
	for {
		attempt, cancel := context.WithTimeoutCause(ctx, patience.Next(), errSilent)
		last, err := readLast(attempt, connection, stream)
		cancel()
		if !errors.Is(err, errSilent) {
			return last, err
		}
	}
}

// readLast relies on the broker to send a whole chunk in one go: once the last
// chunk has begun, the reply to a cancel comes after its end.
func readLast(ctx context.Context, connection *rabbit.Connection, stream string) (Message, error) {
	c, err := open(connection, stream, "last", chunkPrefetch)
	if err != nil {
		return Message{}, err
	}
	defer c.Close()
	last, err := c.receive(ctx)
	if err != nil {
		return Message{}, err
	}
	if err := c.Channel.Cancel(consumerTag); err != nil {
		return Message{}, err
	}
	for delivery := range c.deliveries {
		last = delivery
	}
	return c.message(&last), nil
}

// LastOrEmpty is Last for a stream that may be empty.
func LastOrEmpty(ctx context.Context, connection *rabbit.Connection, stream string) (Message, error) {
	return LastOrSilence(ctx, connection, stream, SilentMeansEmpty, func() bool { return true })
}

// LastOrSilence gives ErrEmpty after a silence, if mayBeEmpty allows it.
// Silence may be a slow read, so the broker's count must agree.
func LastOrSilence(ctx context.Context, connection *rabbit.Connection, stream string, silence time.Duration, mayBeEmpty func() bool) (Message, error) {
	search, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	go wait.Repeat(search, nil, silence, func() {
		if mayBeEmpty() && countsNothing(connection, stream) {
			giveUp(ErrEmpty)
		}
	})
	return Last(search, connection, stream)
}

func countsNothing(connection *rabbit.Connection, stream string) bool {
	queue, err := connection.Inspect(stream)
	return err == nil && queue.Messages == 0
}
