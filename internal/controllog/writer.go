package controllog

import (
	"context"
	"errors"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// appender is the connection that publishes records.
type appender struct {
	// connecting guards connection and channel.
	connecting *semaphore.Weighted
	connection *rabbit.Connection
	channel    *rabbit.Channel
	blocked    atomic.Bool
	// unbound says that a record did not reach the stream.
	unbound atomic.Bool
}

// writer returns the connection that publishes, and its channel to the log.
func (l *Log) writer(ctx context.Context) (*rabbit.Connection, *rabbit.Channel, error) {
	a := &l.appender
	if err := a.connecting.Acquire(ctx, 1); err != nil {
		return nil, nil, err
	}
	defer a.connecting.Release(1)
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
	if a.channel != nil && errors.Is(a.channel.TakeFailure(), rabbit.ErrNotFound) {
		a.unbound.Store(true)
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
	alarms := connection.Alarms()
	l.tasks.Go(func() {
		for active := range alarms {
			a.blocked.Store(active)
		}
		a.blocked.Store(false)
	})
	channel, err := connection.Channel()
	if err == nil {
		err = channel.EnableConfirms()
	}
	if err != nil {
		return err
	}
	a.channel = channel
	return nil
}

func (a *appender) drop() {
	if a.connection != nil {
		a.connection.Shutdown()
	}
	a.connection, a.channel = nil, nil
}

func (a *appender) close() {
	_ = a.connecting.Acquire(context.Background(), 1)
	defer a.connecting.Release(1)
	a.drop()
}
