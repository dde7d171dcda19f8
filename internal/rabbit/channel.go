package rabbit

import (
	"cmp"
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Channel is for calls that must share a channel or a connection; Topology has those that
// need not. A refusal closes it, and errors.Is finds this package's errors in that refusal.
type Channel struct {
	raw    *amqp.Channel
	closes chan *amqp.Error
}

// Channel opens a channel.
func (c *Connection) Channel() (*Channel, error) {
	raw, err := c.raw.Channel()
	if err != nil {
		return nil, explain(err)
	}
	return &Channel{raw, raw.NotifyClose(make(chan *amqp.Error, 1))}, nil
}

// Do runs work once, on a channel of its own.
func (c *Connection) Do(work func(*Channel) error) error {
	channel, err := c.Channel()
	if err != nil {
		return err
	}
	defer channel.Close()
	return work(channel)
}

// Inspect is Channel.Inspect on a channel of its own.
func (c *Connection) Inspect(name string) (shown Queue, err error) {
	err = c.Do(func(channel *Channel) (err error) {
		shown, err = channel.Inspect(name)
		return err
	})
	return shown, err
}

// Close may be called on a channel that has ended.
func (c *Channel) Close() { _ = c.raw.Close() }

// IsClosed reports whether the channel has ended.
func (c *Channel) IsClosed() bool { return c.raw.IsClosed() }

// TakeFailure returns, once, the error that has ended the channel. It is nil until then.
func (c *Channel) TakeFailure() error {
	if len(c.closes) == 0 {
		return nil
	}
	return explain(<-c.closes)
}

// Inspect fails with ErrNoQueue only for a queue that is surely absent.
func (c *Channel) Inspect(name string) (Queue, error) {
	shown, err := c.raw.QueueDeclarePassive(name, false, false, false, false, nil)
	return Queue(shown), explain(err)
}

// DeclareQueue makes a queue that is neither exclusive nor auto-delete.
func (c *Channel) DeclareQueue(name string, durable bool, arguments wire.Table) (Queue, error) {
	shown, err := c.raw.QueueDeclare(name, durable, false, false, false, table(arguments))
	return Queue(shown), explain(err)
}

// DeclareExclusive makes a classic queue that goes with the connection.
func (c *Channel) DeclareExclusive(name string) error {
	const exclusive = true
	_, err := c.raw.QueueDeclare(name, false, false, exclusive, false, amqp.Table{"x-queue-type": "classic"})
	return explain(err)
}

// Hold declares an exclusive queue and consumes from it, so that no policy's `expires`
// removes it. It calls received with each message's body, and lost when the queue is
// deleted all the same, or the channel ends.
func (c *Channel) Hold(name string, received func(body []byte), lost func()) error {
	if err := c.DeclareExclusive(name); err != nil {
		return err
	}
	deliveries, err := c.raw.Consume(name, "shardproxy-alive", true, false, false, false, nil)
	if err != nil {
		return explain(err)
	}
	go func() {
		for delivery := range deliveries {
			received(delivery.Body)
		}
		lost()
	}()
	return nil
}

// DeleteQueue removes a queue with its messages, if it exists.
func (c *Channel) DeleteQueue(name string) error {
	_, err := c.raw.QueueDelete(name, false, false, false)
	return explain(err)
}

// Exchange is how an exchange is declared.
type Exchange struct {
	Name, Type                    string
	Durable, AutoDelete, Internal bool
	Arguments                     wire.Table
}

// DeclareExchange makes an exchange.
func (c *Channel) DeclareExchange(x Exchange) error {
	return explain(c.raw.ExchangeDeclare(x.Name, x.Type, x.Durable, x.AutoDelete, x.Internal, false, table(x.Arguments)))
}

// ReplaceExchange deletes an exchange, declares it anew and binds a queue to it. It waits only
// for the last reply, so that the exchange is missing for as short a time as can be.
func (c *Channel) ReplaceExchange(x Exchange, queue, key string) error {
	const noWait = true
	return errors.Join(c.raw.ExchangeDelete(x.Name, false, noWait),
		c.raw.ExchangeDeclare(x.Name, x.Type, x.Durable, x.AutoDelete, x.Internal, noWait, table(x.Arguments)),
		c.Bind(Binding{Exchange: x.Name, To: queue, Key: key}))
}

// DeclareFanout makes the exchange and binds its queue.
func (c *Channel) DeclareFanout(f Fanout) error {
	x := Exchange{Name: f.Name, Type: wire.Fanout, Durable: true, AutoDelete: !f.Internal, Internal: f.Internal}
	if f.Alternate != "" {
		x.Arguments = x.Arguments.Append("alternate-exchange", wire.String(f.Alternate))
	}
	if err := c.DeclareExchange(x); err != nil {
		return err
	}
	return c.Bind(Binding{Exchange: f.Name, To: f.Queue})
}

// Bind makes a binding.
func (c *Channel) Bind(b Binding) error {
	if b.ToExchange {
		return explain(c.raw.ExchangeBind(b.To, b.Key, b.Exchange, false, table(b.Arguments)))
	}
	return explain(c.raw.QueueBind(b.To, b.Key, b.Exchange, false, table(b.Arguments)))
}

// Unbind removes a binding, if it exists.
func (c *Channel) Unbind(b Binding) error {
	if b.ToExchange {
		return explain(c.raw.ExchangeUnbind(b.To, b.Key, b.Exchange, false, table(b.Arguments)))
	}
	return explain(c.raw.QueueUnbind(b.To, b.Key, b.Exchange, table(b.Arguments)))
}

// SetPrefetch limits the consumers that start from now on. It also serves as a cheap round trip.
func (c *Channel) SetPrefetch(messages int) error { return explain(c.raw.Qos(messages, 0, false)) }

// ConsumeStream is for package amqpstream. It starts at an offset, or at a named place such as "last".
func (c *Channel) ConsumeStream(stream, tag string, from any, prefetch int) (<-chan amqp.Delivery, error) {
	if err := c.SetPrefetch(prefetch); err != nil {
		return nil, err
	}
	deliveries, err := c.raw.Consume(stream, tag, false, false, false, false, amqp.Table{"x-stream-offset": from})
	return deliveries, explain(err)
}

// Cancel ends a consumer.
func (c *Channel) Cancel(tag string) error { return explain(c.raw.Cancel(tag, false)) }

// EnableConfirms must come before PublishJSON.
func (c *Channel) EnableConfirms() error { return explain(c.raw.Confirm(false)) }

// PublishJSON sends a persistent message, and returns nil when the broker has confirmed it.
func (c *Channel) PublishJSON(ctx context.Context, exchange string, body []byte) error {
	publishing := amqp.Publishing{ContentType: "application/json", DeliveryMode: amqp.Persistent, Body: body}
	confirmation, err := c.raw.PublishWithDeferredConfirmWithContext(ctx, exchange, "", false, false, publishing)
	if err != nil {
		return explain(err)
	}
	if acked, err := confirmation.WaitContext(ctx); !acked {
		return cmp.Or(err, errNacked)
	}
	return nil
}

// table converts a validated table to the library's form.
func table(t wire.Table) amqp.Table { return libraryValue(t.Decoded()).(amqp.Table) }

func libraryValue(decoded any) any {
	switch value := decoded.(type) {
	case wire.Decimal:
		return amqp.Decimal(value)
	case []any:
		for i, element := range value {
			value[i] = libraryValue(element)
		}
	case map[string]any:
		for name, field := range value {
			value[name] = libraryValue(field)
		}
		return amqp.Table(value)
	}
	return decoded
}
