package amqpstream

import (
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/rabbit"
)

const consumerTag = "shardproxy"

// ErrEnded reports a cursor that the broker no longer serves.
var ErrEnded = errors.New("the connection to the broker was lost, or the stream was deleted")

// Message is what a stream holds at an offset. One that did not come through
// the stream's exchange has no headers and no body.
type Message struct {
	Offset  int64
	Headers map[string]any
	Body    []byte
}

// Cursor reads a stream from some place on.
type Cursor struct {
	Channel    *rabbit.Channel
	stream     string
	deliveries <-chan amqp.Delivery
}

// Open starts at an offset, or at the oldest message if that offset is gone.
func Open(connection *rabbit.Connection, stream string, from int64, prefetch int) (*Cursor, error) {
	return open(connection, stream, from, prefetch)
}

func open(connection *rabbit.Connection, stream string, from any, prefetch int) (*Cursor, error) {
	channel, err := connection.Channel()
	if err != nil {
		return nil, err
	}
	c := &Cursor{Channel: channel, stream: stream}
	c.deliveries, err = channel.ConsumeStream(stream, consumerTag, from, prefetch)
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Close closes the cursor's channel.
func (c *Cursor) Close() { c.Channel.Close() }

// Next waits for a message. It acks at once, or the broker's consumer timeout
// would close the channel of a quiet stream.
func (c *Cursor) Next(ctx context.Context) (Message, error) {
	delivery, err := c.receive(ctx)
	if err != nil {
		return Message{}, err
	}
	return c.message(&delivery), delivery.Ack(false)
}

func (c *Cursor) receive(ctx context.Context) (amqp.Delivery, error) {
	select {
	case delivery, open := <-c.deliveries:
		if !open {
			return delivery, ErrEnded
		}
		return delivery, nil
	case <-ctx.Done():
		return amqp.Delivery{}, context.Cause(ctx)
	}
}

func (c *Cursor) message(delivery *amqp.Delivery) Message {
	offset, _ := delivery.Headers["x-stream-offset"].(int64)
	if delivery.Exchange != c.stream {
		return Message{Offset: offset}
	}
	return Message{Offset: offset, Headers: delivery.Headers, Body: delivery.Body}
}
