package stream

import (
	"context"
	"errors"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streammsg"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// courier publishes single records over AMQP 0-9-1, each in a transaction. An
// upload that was cut or given up can then never be stored, however late it arrives.
type courier struct {
	connection *rabbit.Connection
	channel    *amqp.Channel
	returned   chan amqp.Return
	closed     chan *amqp.Error
	watching   sync.WaitGroup
}

// dialCourier connects. It calls onBlocked until close returns.
func (c *Backend) dialCourier(ctx context.Context, onBlocked func(bool)) (*courier, error) {
	connection, err := c.options.Dialer.Connect(ctx, c.options.VHost, "large stream messages")
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, connection.Abort)()
	channel, err := connection.Channel()
	if err != nil {
		connection.Shutdown()
		return nil, err
	}
	k := &courier{
		connection: connection, channel: channel,
		returned: channel.NotifyReturn(make(chan amqp.Return, 1)), closed: channel.NotifyClose(make(chan *amqp.Error, 1)),
	}
	alarms := connection.NotifyBlocked(make(chan amqp.Blocking, 1))
	k.watching.Go(func() {
		for alarm := range alarms {
			onBlocked(alarm.Active)
		}
	})
	if err := k.begin(); err != nil {
		k.close()
		return nil, err
	}
	return k, nil
}

// begin waits out an alarm with an empty message. A large one would fill the
// socket, and the library then takes the broker for dead.
func (k *courier) begin() error {
	if err := k.channel.Tx(); err != nil {
		return err
	}
	if err := k.channel.Publish("", "", false, false, amqp.Publishing{}); err != nil {
		return k.explain(err)
	}
	return k.explain(k.channel.TxRollback())
}

// explain finds the broker's reason for a channel that was closed before a call.
func (k *courier) explain(err error) error {
	if errors.Is(err, amqp.ErrClosed) {
		if reason := <-k.closed; reason != nil {
			return reason
		}
	}
	return err
}

// upload returns when the broker holds the whole record, and has not stored it.
func (k *courier) upload(ctx context.Context, stream string, envelope streammsg.Envelope) error {
	defer context.AfterFunc(ctx, k.connection.Abort)()
	err := k.channel.Publish("", stream, true, false, envelope.Publishing(k.connection.Config.FrameSize))
	if err == nil {
		// Any request will do, since the broker answers it after the publish.
		err = k.channel.Tx()
	}
	return k.explain(err)
}

// commit stores the upload. After an error it may be stored or not.
func (k *courier) commit(ctx context.Context) error {
	defer context.AfterFunc(ctx, k.connection.Abort)()
	if err := k.channel.TxCommit(); err != nil {
		return err
	}
	if len(k.returned) > 0 {
		return streamwire.NoSuchStream
	}
	return nil
}

func (k *courier) close() {
	k.connection.Shutdown()
	k.watching.Wait()
}

// isRefusal reports whether the broker will refuse the record again.
func isRefusal(err error) bool {
	refusal, _ := errors.AsType[*amqp.Error](err)
	return refusal != nil && refusal.Server && (refusal.Code == amqp.PreconditionFailed || refusal.Code == amqp.AccessRefused)
}
