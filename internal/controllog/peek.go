package controllog

import (
	"context"
	"errors"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
)

// backupsRead is how many of the latest backups are compared, since those of
// several sidecars can arrive out of order.
const backupsRead = 32

// Peek reads the state once, and neither creates nor appends anything. A vhost
// with no log has the backup's state, or else the empty one.
func Peek(ctx context.Context, connection *rabbit.Connection) (*layout.State, error) {
	defer context.AfterFunc(ctx, connection.Abort)()
	var t *tail
	last, err := amqpstream.LastOrEmpty(ctx, connection, Name)
	if err == nil {
		t, err = foldTail(ctx, connection, last.Offset)
	}
	truncated := errors.Is(err, ErrTruncated)
	if err == nil {
		state, err := t.finish()
		if err != nil || state.Founded() {
			return state, err
		}
	} else if !truncated && !holdsNothing(err) {
		return nil, err
	}
	saved, err := readBackup(ctx, connection)
	switch {
	case err != nil:
		return nil, fmt.Errorf("reading %s: %w", BackupName, err)
	case saved == nil && truncated:
		return nil, ErrTruncated
	case saved == nil:
		return &layout.State{}, nil
	case truncated:
		if t, err := foldFrom(ctx, connection, 0, last.Offset, saved.Continue); err == nil {
			return t.finish()
		}
	}
	return saved.State, nil
}

func (t *tail) finish() (*layout.State, error) {
	t.rest.Close()
	if t.fold.Newer {
		return nil, layout.ErrNewer
	}
	return t.fold.State, nil
}

func holdsNothing(err error) bool {
	return errors.Is(err, rabbit.ErrNoQueue) || errors.Is(err, amqpstream.ErrEmpty)
}

// readBackup returns the newest state in the backup, or nil when there is none.
func readBackup(ctx context.Context, connection *rabbit.Connection) (*layout.Fold, error) {
	last, err := amqpstream.LastOrEmpty(ctx, connection, BackupName)
	// An account whose rights name only the log has never written a backup.
	if holdsNothing(err) || errors.Is(err, rabbit.ErrAccessRefused) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	newest, err := newestBackup(ctx, connection, max(0, last.Offset-backupsRead), last.Offset)
	if newest == nil && err == nil {
		return newestBackup(ctx, connection, 0, last.Offset)
	}
	return newest, err
}

func newestBackup(ctx context.Context, connection *rabbit.Connection, from, end int64) (newest *layout.Fold, err error) {
	cursor, err := amqpstream.Open(connection, BackupName, from, backupsRead)
	if err != nil {
		return nil, err
	}
	defer cursor.Close()
	for offset := int64(-1); offset < end; {
		m, err := cursor.Next(ctx)
		if err != nil {
			return nil, err
		}
		offset = m.Offset
		fold, err := layout.FoldOf(m.Body)
		if errors.Is(err, layout.ErrNewer) {
			return nil, err
		}
		if err == nil && (newest == nil || !newest.Supersedes(fold)) {
			newest = fold
		}
	}
	return newest, nil
}
