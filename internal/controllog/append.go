package controllog

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/layout"
)

const resendDelay = 100 * time.Millisecond

var (
	// ErrBlocked reports an append that an alarm on the broker held back.
	ErrBlocked = errors.New("a memory or disk alarm on the broker blocks the control log")
	errNacked  = errors.New("the broker did not take the record")
)

// Append adds a record, waits until State shows it, and returns the fold's
// verdict on it. After any other error the record may still take effect.
func (l *Log) Append(ctx context.Context, record layout.Record) error {
	if err := l.Ready(ctx); err != nil {
		return err
	}
	record.Nonce = rand.Text()[:16]
	verdict := make(chan error, 1)
	l.mu.Lock()
	l.verdicts[record.Nonce] = verdict
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		delete(l.verdicts, record.Nonce)
		l.mu.Unlock()
	}()

	if err := l.send(ctx, record); err != nil {
		return err
	}
	select {
	case err := <-verdict:
		l.snapshotAfter(ctx, record.Nonce)
		return err
	case <-ctx.Done():
		return ctx.Err()
	case <-l.ctx.Done():
		return l.ctx.Err()
	}
}

// snapshotAfter appends a snapshot if the fold asks it of this record's author.
func (l *Log) snapshotAfter(ctx context.Context, nonce string) {
	l.mu.Lock()
	snapshot, asked := l.fold.Snapshot(nonce)
	l.mu.Unlock()
	if asked {
		// After a failure, the fold asks a later author.
		_ = l.send(ctx, snapshot)
	}
}

// send publishes a record until the broker confirms it.
func (l *Log) send(ctx context.Context, record layout.Record) error {
	body, err := record.Encode()
	if err != nil {
		return err
	}
	if len(body) > layout.MaxRecordBytes {
		return fmt.Errorf("%w: a %s record takes %d bytes of %d", layout.ErrLimit, record.Type, len(body), layout.MaxRecordBytes)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.ctx, cancel)()
	for {
		if err = l.sendOnce(ctx, body); err == nil || IsPermanent(err) {
			return err
		}
		select {
		case <-time.After(resendDelay):
		case <-ctx.Done():
			if l.Blocked() {
				return ErrBlocked
			}
			return fmt.Errorf("appending to the control log: %w", err)
		}
	}
}

func (l *Log) sendOnce(ctx context.Context, body []byte) error {
	if l.Blocked() {
		return ErrBlocked
	}
	channel, err := l.appendChannel(ctx)
	if err != nil {
		return err
	}
	publishing := amqp.Publishing{ContentType: "application/json", DeliveryMode: amqp.Persistent, Body: body}
	confirmation, err := channel.PublishWithDeferredConfirmWithContext(ctx, Name, "", false, false, publishing)
	if err != nil {
		return err
	}
	acked, err := confirmation.WaitContext(ctx)
	if err == nil && !acked {
		return errNacked
	}
	return err
}

// appender is the connection that publishes records.
type appender struct {
	// turn guards connection and channel.
	turn       chan struct{}
	connection *broker.Connection
	channel    *amqp.Channel
	blocked    atomic.Bool
}

func (l *Log) appendChannel(ctx context.Context) (*amqp.Channel, error) {
	a := &l.appender
	select {
	case a.turn <- struct{}{}:
		defer func() { <-a.turn }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if a.channel != nil && !a.channel.IsClosed() {
		return a.channel, nil
	}
	a.drop()
	if err := l.ctx.Err(); err != nil {
		return nil, err
	}
	connection, err := l.options.Dialer.Connect(ctx, l.options.VHost, "control writer")
	if err != nil {
		return nil, err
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
		return nil, err
	}
	a.channel = channel
	return channel, nil
}

func (a *appender) drop() {
	if a.connection != nil {
		a.connection.Shutdown()
	}
	a.connection, a.channel = nil, nil
}

func (a *appender) close() {
	a.turn <- struct{}{}
	defer func() { <-a.turn }()
	a.drop()
}
