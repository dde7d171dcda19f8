package controllog

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
)

const (
	resendDelay = 100 * time.Millisecond
	// verdictPatience is how long a confirmed record may take to be read, before it is looked for.
	verdictPatience = time.Second
)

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
	nonce := newNonce()
	verdict := make(chan error, 1)
	l.mu.Lock()
	l.verdicts[nonce] = verdict
	l.mu.Unlock()
	defer func() {
		l.mu.Lock()
		delete(l.verdicts, nonce)
		l.mu.Unlock()
	}()

	for {
		if err := l.send(ctx, record, nonce); err != nil {
			return err
		}
		if err := l.awaitVerdict(ctx, nonce); err != nil {
			return err
		}
		select {
		case err := <-verdict:
			l.backup.noteOwnRecord()
			l.snapshotAfter(ctx, nonce)
			return err
		default:
			l.appender.unbound.Store(true)
		}
	}
}

func newNonce() string { return rand.Text()[:16] }

// awaitVerdict also returns when the log turns out not to have the record. The
// broker confirms what it routes nowhere, or to an alternate exchange that a
// policy has set, and what it put in a stream that is deleted next.
func (l *Log) awaitVerdict(ctx context.Context, nonce string) error {
	for {
		patience, cancel := context.WithTimeout(ctx, verdictPatience)
		err := l.await(patience, func() bool { return l.verdicts[nonce] == nil })
		cancel()
		if err == nil {
			return nil
		}
		if err := cmp.Or(ctx.Err(), l.ctx.Err()); err != nil {
			return err
		}
		if err := l.Sync(ctx); err == nil || errors.Is(err, layout.ErrNewer) {
			return err
		}
	}
}

// snapshotAfter appends a snapshot if the fold asks it of this record's author.
func (l *Log) snapshotAfter(ctx context.Context, nonce string) {
	l.mu.Lock()
	snapshot, asked := l.fold.Snapshot(nonce)
	l.mu.Unlock()
	if asked {
		// After a failure, the fold asks a later author.
		_ = l.send(ctx, snapshot, "")
	}
}

// send publishes a record until the broker confirms it.
func (l *Log) send(ctx context.Context, record layout.Record, nonce string) error {
	body, err := layout.Encode(record, nonce)
	if err != nil {
		return err
	}
	if len(body) > layout.MaxRecordBytes {
		return fmt.Errorf("%w: a record takes %d bytes of %d", layout.ErrLimit, len(body), layout.MaxRecordBytes)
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
	_, channel, err := l.writer(ctx)
	if err != nil {
		return err
	}
	return publishTo(ctx, channel, Name, body)
}

func publishTo(ctx context.Context, channel *amqp.Channel, exchange string, body []byte) error {
	publishing := amqp.Publishing{ContentType: "application/json", DeliveryMode: amqp.Persistent, Body: body}
	confirmation, err := channel.PublishWithDeferredConfirmWithContext(ctx, exchange, "", false, false, publishing)
	if err != nil {
		return err
	}
	acked, err := confirmation.WaitContext(ctx)
	if err == nil && !acked {
		return errNacked
	}
	return err
}
