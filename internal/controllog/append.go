package controllog

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	resendDelay = 100 * time.Millisecond
	// verdictPatience is how long a confirmed record may take to be read, before it is looked for.
	verdictPatience = time.Second
)

// ErrBlocked reports an append that an alarm on the broker held back.
var ErrBlocked = errors.New("a memory or disk alarm on the broker blocks the control log")

// While is a record that is sent only for as long as it holds. After that, Append fails with layout.ErrStale.
type While struct {
	layout.Record
	Holds func() bool
}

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

func always() bool { return true }

func newNonce() string { return rand.Text()[:16] }

// awaitVerdict returns when the record has been read, or when the log turns out not to
// have it. A confirm does not prove that it does: the broker also confirms a message that it
// routes nowhere or to a policy's alternate exchange, and the stream may have been deleted since.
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
	holds := always
	if while, conditional := record.(While); conditional {
		record, holds = while.Record, while.Holds
	}
	body, err := layout.Encode(record, nonce)
	if err != nil {
		return err
	}
	if len(body) > layout.MaxRecordBytes {
		return fmt.Errorf("%w: a record takes %d bytes of %d", layout.ErrLimit, len(body), layout.MaxRecordBytes)
	}
	ctx, cancel := wait.Either(ctx, l.ctx)
	defer cancel()
	_, isProposal := record.(layout.Propose)
	for again := false; ; again = true {
		var err error
		if isProposal && again {
			err = l.sendIfMissing(ctx, body, nonce)
		} else {
			err = l.sendOnce(ctx, body, holds)
		}
		switch {
		case err == nil, IsPermanent(err), errors.Is(err, layout.ErrStale):
			return err
		case wait.Sleep(ctx, resendDelay):
		case l.Blocked():
			return ErrBlocked
		default:
			return fmt.Errorf("appending to the control log: %w", err)
		}
	}
}

// sendIfMissing looks for a record whose confirm was lost. A second copy of a proposal would revive
// one that the pool has given up meanwhile, and a slow sweep could then delete shards that are in use.
func (l *Log) sendIfMissing(ctx context.Context, body []byte, nonce string) error {
	if err := l.Sync(ctx); err != nil {
		return err
	}
	l.mu.Lock()
	found := l.verdicts[nonce] == nil
	l.mu.Unlock()
	if found {
		return nil
	}
	return l.sendOnce(ctx, body, always)
}

func (l *Log) sendOnce(ctx context.Context, body []byte, holds func() bool) error {
	if l.Blocked() {
		return ErrBlocked
	}
	_, channel, err := l.writer(ctx)
	if err != nil {
		return err
	}
	// Connecting may have taken long, so the question comes last.
	if !holds() {
		return layout.ErrStale
	}
	return channel.PublishJSON(ctx, Name, body)
}
