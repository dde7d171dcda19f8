package controllog

import (
	"context"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// appender is the connection that publishes records.
type appender struct {
	// turn guards connection, channel and closed.
	turn       chan struct{}
	connection *rabbit.Connection
	channel    *amqp.Channel
	closed     chan *amqp.Error
	blocked    atomic.Bool
	// unbound says that a record did not reach the stream.
	unbound atomic.Bool
}

// writer returns the connection that publishes, and its channel to the log.
func (l *Log) writer(ctx context.Context) (*rabbit.Connection, *amqp.Channel, error) {
	a := &l.appender
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
	if a.channel == nil || a.channel.IsClosed() {
		if err := l.connectWriter(ctx); err != nil {
			return nil, nil, err
		}
	}
	if a.unbound.Swap(false) {
		l.options.Logger.Warn("a record did not reach the control log; declaring its stream, exchange and binding again",
			"vhost", l.options.VHost, "name", Name)
		defer context.AfterFunc(ctx, a.connection.Abort)()
		if err := logStream.Declare(a.channel); err != nil {
			a.unbound.Store(true)
			return nil, nil, err
		}
	}
	return a.connection, a.channel, nil
}

func (l *Log) connectWriter(ctx context.Context) error {
	a := &l.appender
	select {
	case reason := <-a.closed:
		if reason != nil && reason.Code == amqp.NotFound {
			a.unbound.Store(true)
		}
	default:
	}
	a.drop()
	if err := l.ctx.Err(); err != nil {
		return err
	}
	connection, err := l.options.Dialer.Connect(ctx, l.options.VHost, "control writer")
	if err != nil {
		return err
	}
	a.connection = connection
	defer context.AfterFunc(ctx, connection.Abort)()
	notices := connection.NotifyBlocked(make(chan amqp.Blocking, 1))
	l.tasks.Go(func() {
		for notice := range notices {
			a.blocked.Store(notice.Active)
		}
		a.blocked.Store(false)
	})
	channel, err := connection.Channel()
	if err == nil {
		err = channel.Confirm(false)
	}
	if err != nil {
		return err
	}
	a.channel, a.closed = channel, channel.NotifyClose(make(chan *amqp.Error, 1))
	return nil
}

func (a *appender) drop() {
	if a.connection != nil {
		a.connection.Shutdown()
	}
	a.connection, a.channel, a.closed = nil, nil, nil
}

func (a *appender) close() {
	a.turn <- struct{}{}
	defer func() { <-a.turn }()
	a.drop()
}
