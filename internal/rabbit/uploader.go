package rabbit

import (
	"context"
	"errors"
	"sync"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Uploader publishes single large messages, each in a transaction. An upload that
// was cut off or given up can then never be stored, however late it arrives.
type Uploader struct {
	connection *Connection
	channel    *Channel
	returned   chan amqp.Return
	watching   sync.WaitGroup
}

// NewUploader connects. It tells onAlarm when an alarm starts or ends, until Close returns.
func NewUploader(ctx context.Context, dialer *Dialer, vhost, role string, onAlarm func(active bool)) (*Uploader, error) {
	connection, err := dialer.Connect(ctx, vhost, role)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, connection.Abort)()
	u, alarms := &Uploader{connection: connection}, connection.Alarms()
	u.watching.Go(func() {
		for active := range alarms {
			onAlarm(active)
		}
	})
	if err := u.begin(); err != nil {
		u.Close()
		return nil, err
	}
	return u, nil
}

// begin waits out an alarm with an empty message. A large one would fill the
// socket, and the library then takes the broker for dead.
func (u *Uploader) begin() (err error) {
	u.channel, err = u.connection.Channel()
	if err != nil {
		return err
	}
	raw := u.channel.raw
	u.returned = raw.NotifyReturn(make(chan amqp.Return, 1))
	if err := raw.Tx(); err != nil {
		return explain(err)
	}
	if err := raw.Publish("", "", false, false, amqp.Publishing{}); err != nil {
		return u.explain(err)
	}
	return u.explain(raw.TxRollback())
}

// explain also finds the broker's reason for a channel that was closed before a call.
func (u *Uploader) explain(err error) error {
	if errors.Is(err, amqp.ErrClosed) {
		if reason := <-u.channel.closes; reason != nil {
			err = reason
		}
	}
	return explain(err)
}

// FrameMax is the connection's frame size, or 0 for no limit.
func (u *Uploader) FrameMax() int { return u.connection.raw.Config.FrameSize }

// Upload returns when the broker holds the whole message for a queue, and has not stored it.
// Of the properties, it sends the headers, type, expiration, delivery mode and priority.
func (u *Uploader) Upload(ctx context.Context, queue string, p *wire.Properties, body []byte) error {
	defer context.AfterFunc(ctx, u.connection.Abort)()
	octet := func(property wire.Property) uint8 {
		if len(p[property]) == 0 {
			return 0
		}
		return p[property][0]
	}
	err := u.channel.raw.Publish("", queue, true, false, amqp.Publishing{
		Headers: table(p.Headers()), Type: string(p[wire.Type]), Expiration: string(p[wire.Expiration]),
		DeliveryMode: octet(wire.DeliveryMode), Priority: octet(wire.Priority), Body: body,
	})
	if err == nil {
		// Any request will do, since the broker answers it after the publish.
		err = u.channel.raw.Tx()
	}
	return u.explain(err)
}

// Commit stores the upload, or fails with ErrNoQueue. After any other error it may be stored or not.
func (u *Uploader) Commit(ctx context.Context) error {
	defer context.AfterFunc(ctx, u.connection.Abort)()
	if err := u.channel.raw.TxCommit(); err != nil {
		return explain(err)
	}
	if len(u.returned) > 0 {
		return ErrNoQueue
	}
	return nil
}

// Close drops what was not committed.
func (u *Uploader) Close() {
	u.connection.Shutdown()
	u.watching.Wait()
}
