package controllog

import (
	"context"
	"errors"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
)

// tailRecords is how far back a starting sidecar looks for a snapshot.
const tailRecords = 3 * layout.SnapshotRecords

// ErrTruncated reports a log that cannot be folded from what is left of it.
var ErrTruncated = errors.New("the control log's start is gone, and neither a backup nor a running sidecar can replace it; " +
	"a broker policy may be expiring it")

// tail is a log folded up to some record, and a cursor on the rest.
type tail struct {
	fold     *layout.Fold
	verdicts map[string]error
	rest     *amqpstream.Cursor
}

// note keeps the first verdict on a record that landed twice.
func (t *tail) note(nonce string, verdict error) {
	if _, repeat := t.verdicts[nonce]; !repeat {
		t.verdicts[nonce] = verdict
	}
}

// advance folds one more record.
func (t *tail) advance(ctx context.Context) error {
	m, err := t.rest.Next(ctx)
	if err == nil {
		t.note(t.fold.Apply(layout.Entry{Offset: m.Offset, Data: m.Body}))
	}
	return err
}

// foldTail reads the whole log only when its last records hold no snapshot.
func foldTail(ctx context.Context, connection *rabbit.Connection, end int64) (*tail, error) {
	t, err := foldFrom(ctx, connection, max(0, end-tailRecords), end, layout.Resume)
	if errors.Is(err, ErrTruncated) && end > tailRecords {
		return foldFrom(ctx, connection, 0, end, layout.Resume)
	}
	return t, err
}

// folder is layout.Resume, or a fold's Continue.
type folder func([]layout.Entry, func(nonce string, verdict error)) (*layout.Fold, bool)

func foldFrom(ctx context.Context, connection *rabbit.Connection, from, end int64, fold folder) (*tail, error) {
	cursor, err := amqpstream.Open(connection, Name, from, readPrefetch)
	if err != nil {
		return nil, err
	}
	var run []layout.Entry
	for offset := int64(-1); offset < end; {
		m, err := cursor.Next(ctx)
		if err != nil {
			return nil, err
		}
		run, offset = append(run, layout.Entry{Offset: m.Offset, Data: m.Body}), m.Offset
	}
	t := &tail{verdicts: map[string]error{}, rest: cursor}
	folded, whole := fold(run, t.note)
	if !whole {
		cursor.Close()
		return nil, ErrTruncated
	}
	t.fold = folded
	return t, nil
}
