package controllog

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/layout"
)

const consumerTag = "shardproxy"

// cursor reads the log from some place on.
type cursor struct {
	channel    *amqp.Channel
	deliveries <-chan amqp.Delivery
}

// openCursor starts at an offset, or at "last".
func openCursor(connection *broker.Connection, from any) (*cursor, error) {
	channel, err := connection.Channel()
	if err != nil {
		return nil, err
	}
	c := &cursor{channel: channel}
	if err = channel.Qos(readPrefetch, 0, false); err == nil {
		c.deliveries, err = channel.Consume(Name, consumerTag, false, false, false, false, amqp.Table{"x-stream-offset": from})
	}
	if err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *cursor) close() { _ = c.channel.Close() }

func offsetOf(delivery *amqp.Delivery) int64 {
	offset, _ := delivery.Headers["x-stream-offset"].(int64)
	return offset
}

func (c *cursor) next() (layout.Entry, error) {
	delivery, open := <-c.deliveries
	if !open {
		return layout.Entry{}, errLost
	}
	entry := layout.Entry{Offset: offsetOf(&delivery)}
	if delivery.Exchange == Name {
		entry.Data = delivery.Body
	}
	if delivery.DeliveryTag%(readPrefetch/4) == 0 {
		return entry, delivery.Ack(true)
	}
	return entry, nil
}

func (c *cursor) through(end int64) ([]layout.Entry, error) {
	var run []layout.Entry
	for offset := int64(-1); offset < end; {
		entry, err := c.next()
		if err != nil {
			return nil, err
		}
		run, offset = append(run, entry), entry.Offset
	}
	return run, nil
}

// findEnd returns the offset of the last record without appending one. The
// broker sends a whole chunk in one go, so once the last chunk has begun, the
// reply to a cancel comes after its end.
func findEnd(ctx context.Context, connection *broker.Connection) (int64, error) {
	c, err := openCursor(connection, "last")
	if err != nil {
		return 0, err
	}
	defer c.close()
	var end int64
	select {
	case delivery, open := <-c.deliveries:
		if !open {
			return 0, errLost
		}
		end = offsetOf(&delivery)
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	if err := c.channel.Cancel(consumerTag, false); err != nil {
		return 0, err
	}
	for delivery := range c.deliveries {
		end = offsetOf(&delivery)
	}
	return end, nil
}
