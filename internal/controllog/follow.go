package controllog

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/layout"
)

const (
	// Retention must leave room for several snapshots of the largest state.
	retainedBytes = 16 << 20
	segmentBytes  = 1 << 20

	readPrefetch   = 4096
	catchUpTimeout = 30 * time.Second
	// emptyAfter is how long a log must be silent before it is given a first record.
	emptyAfter = 150 * time.Millisecond

	minRetryDelay = 50 * time.Millisecond
	maxRetryDelay = 2 * time.Second
	secretSize    = 32
)

var (
	errTruncated = errors.New("the control log's start is gone and it holds no snapshot; a broker policy may be expiring it")
	errLost      = errors.New("the connection to the broker was lost")
)

// IsPermanent reports whether somebody must act before the log can be read.
func IsPermanent(err error) bool {
	var refusal *amqp.Error
	if errors.As(err, &refusal) && (refusal.Code == amqp.AccessRefused || refusal.Code == amqp.NotAllowed) {
		return true
	}
	return errors.Is(err, layout.ErrNewer) || errors.Is(err, errTruncated)
}

func (l *Log) follow() {
	delay, logged := minRetryDelay, false
	for {
		err := l.session(func() {
			if logged {
				l.options.Logger.Info("the broker can be reached again", "vhost", l.options.VHost)
			}
			delay, logged = minRetryDelay, false
		})
		l.lease.end()
		l.update(func() { l.connection, l.failure = nil, err })
		if l.ctx.Err() != nil {
			return
		}
		if !logged {
			l.options.Logger.Warn("cannot use the broker with the sidecar's own account; trying again until it works",
				"vhost", l.options.VHost, "cause", err)
			logged = true
		}
		select {
		case <-time.After(delay):
		case <-l.ctx.Done():
			return
		}
		delay = min(2*delay, maxRetryDelay)
	}
}

// session follows the log over one connection. That connection never
// publishes, so an alarm cannot block it.
func (l *Log) session(caughtUp func()) error {
	connection, err := l.options.Dialer.Connect(l.ctx, l.options.VHost, "control")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	l.tasks.Go(func() {
		<-ctx.Done()
		connection.Shutdown()
	})
	starting := time.AfterFunc(catchUpTimeout, cancel)
	defer starting.Stop()

	if err := declare(connection); err != nil {
		return fmt.Errorf("declaring %s: %w", Name, err)
	}
	serve := sync.OnceValue(func() error {
		if err := l.showLife(ctx, connection); err != nil {
			return err
		}
		starting.Stop()
		l.update(func() { l.connection = connection })
		caughtUp()
		return nil
	})
	fold, entries, err := l.catchUp(ctx, connection, serve)
	if err != nil {
		// A stream can be read only through a node that has a replica of it.
		l.options.Dialer.Rotate()
		return fmt.Errorf("reading %s: %w", Name, err)
	}
	if err := serve(); err != nil {
		return err
	}
	for {
		entry, err := entries.next()
		if err != nil {
			return err
		}
		nonce, verdict := fold.Apply(entry)
		l.publish(fold, map[string]error{nonce: verdict})
	}
}

func declare(connection *broker.Connection) error {
	channel, err := connection.Channel()
	if err != nil {
		return err
	}
	defer func() { _ = channel.Close() }()
	arguments := amqp.Table{
		"x-queue-type": "stream", "x-max-length-bytes": int64(retainedBytes),
		"x-stream-max-segment-size-bytes": int64(segmentBytes),
	}
	if _, err := channel.QueueDeclare(Name, true, false, false, false, arguments); err != nil {
		return err
	}
	if err := channel.ExchangeDeclare(Name, amqp.ExchangeFanout, true, false, false, false, nil); err != nil {
		return err
	}
	return channel.QueueBind(Name, "", Name, false, nil)
}

// catchUp folds the log to its end. While an alarm keeps the first record from
// an empty log, it calls serve and goes on waiting.
func (l *Log) catchUp(ctx context.Context, connection *broker.Connection, serve func() error) (*layout.Fold, *cursor, error) {
	search, stop := context.WithCancel(ctx)
	defer stop()
	l.tasks.Go(func() { l.initialise(search) })
	end, err := findEndOrSilence(search, connection, l.silence, l.mayBeEmpty)
	if errors.Is(err, errEmpty) {
		if err = serve(); err == nil {
			end, err = findEnd(search, connection)
		}
	}
	if stop(); err != nil {
		return nil, nil, err
	}
	tail, err := foldTail(connection, end)
	if err != nil {
		return nil, nil, err
	}
	l.publish(tail.fold, tail.verdicts)
	return tail.fold, tail.rest, nil
}

// initialise gives a silent log a record, which alone can tell it from a slow one.
func (l *Log) initialise(ctx context.Context) {
	select {
	case <-ctx.Done():
	case <-time.After(emptyAfter):
		secret := make([]byte, secretSize)
		_, _ = rand.Read(secret)
		_ = l.send(ctx, layout.Record{Type: layout.TypeInit, Secret: secret})
	}
}

func (l *Log) mayBeEmpty() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.fold.Next == 0 && l.Blocked()
}

// publish makes the follower's fold known, then answers the appenders.
func (l *Log) publish(fold *layout.Fold, verdicts map[string]error) {
	l.mu.Lock()
	// After a reconnection, a replica that lags must not take us back in time.
	behind := fold.Next < l.fold.Next && bytes.Equal(fold.State.Secret, l.State().Secret)
	wasNewer := l.fold.Newer
	l.mu.Unlock()
	if behind {
		return
	}
	if fold.Newer {
		l.lease.end()
	}
	// A fold that found no snapshot which it can read does not mean that the queues are gone.
	unread := fold.Newer && len(fold.State.Secret) == 0
	if !unread && l.state.Swap(fold.State) != fold.State {
		l.options.Changed(fold.State)
	}
	l.lease.review(fold.State)
	l.update(func() {
		l.fold = *fold
		for nonce, verdict := range verdicts {
			if waiter := l.verdicts[nonce]; waiter != nil {
				waiter <- verdict
				delete(l.verdicts, nonce)
			}
		}
	})
	if fold.Newer && !wasNewer {
		l.options.Logger.Error("sharded queues are out of service on this sidecar; upgrade it",
			"vhost", l.options.VHost, "cause", layout.ErrNewer)
	}
	if fold.Newer != wasNewer && l.options.Outdated != nil {
		l.options.Outdated(fold.Newer)
	}
}
