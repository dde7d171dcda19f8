package controllog

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// Running sidecars answer a request within answerSpread, so that few do.
	answerSpread   = time.Second
	answerPatience = 4 * time.Second
	answerPoll     = 250 * time.Millisecond
)

// bridge folds a log whose start and snapshots a retention policy has removed. It first tries to
// continue a copy, then asks running sidecars for a snapshot, and only then gives up the gap.
func (l *Log) bridge(ctx context.Context, connection *rabbit.Connection, end int64) (*tail, error) {
	copies, unreadable := l.copies(ctx, connection)
	for _, other := range copies {
		t, err := foldFrom(ctx, connection, 0, end, other.Continue)
		if errors.Is(err, ErrTruncated) {
			continue
		}
		if err == nil && !t.fold.Newer {
			snapshot := t.fold.Record()
			l.tasks.Go(func() { l.sendSnapshot(l.ctx, snapshot) })
		}
		return t, err
	}
	t, err := l.ask(ctx, connection, layout.SnapshotRequest(), "")
	if !errors.Is(err, ErrTruncated) {
		return t, err
	}
	if len(copies) == 0 {
		return nil, cmp.Or(unreadable, err)
	}
	l.options.Logger.Warn("the control log's start is gone, and no running sidecar knows it; starting again from the latest copy",
		"vhost", l.options.VHost, "queues", len(copies[0].State.Layouts))
	afresh := copies[0].Restoration()
	afresh.Afresh = true
	return l.ask(ctx, connection, afresh, newNonce())
}

// ask appends a record, and waits a while for the log to become readable.
func (l *Log) ask(ctx context.Context, connection *rabbit.Connection, record layout.Record, nonce string) (*tail, error) {
	if err := l.send(ctx, record, nonce); err != nil {
		return nil, err
	}
	var t *tail
	err := wait.Retry(ctx, wait.Backoff{First: answerPoll}, answerPatience, func() (bool, error) {
		last, err := amqpstream.Last(ctx, connection, Name)
		if err == nil {
			t, err = foldTail(ctx, connection, last.Offset)
		}
		return errors.Is(err, ErrTruncated), err
	})
	return t, err
}

// answerRequest appends a snapshot, unless another sidecar does so first.
func (l *Log) answerRequest(ctx context.Context) {
	if !wait.Sleep(ctx, rand.N(answerSpread)) {
		return
	}
	if fold := l.known(); fold.Requests > 0 && !fold.Newer {
		l.sendSnapshot(ctx, fold.Record())
	}
}

// sendSnapshot may fail: whoever needs one asks again.
func (l *Log) sendSnapshot(ctx context.Context, snapshot layout.Record) {
	ctx, cancel := context.WithTimeout(ctx, answerPatience)
	defer cancel()
	_ = l.send(ctx, snapshot, "")
}
