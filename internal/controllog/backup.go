package controllog

import (
	"context"
	"maps"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// BackupName is a stream of snapshots, and its exchange. It is read when the log is gone.
const BackupName = Name + ".backup"

const (
	// The pause after a backup grows with the state, so that a run of declares
	// writes about 1 MB a second at most.
	backupPause        = 100 * time.Millisecond
	backupPausePerByte = time.Microsecond
	// reviewInterval is about how long a sidecar leaves the backup to a record's
	// author, who may have died, or be of a release that writes none.
	reviewInterval = 10 * time.Second
	reviewTimeout  = time.Second
	// trustedFor is how long it takes to notice a backup that was deleted or expired.
	trustedFor   = 5 * time.Minute
	flushTimeout = 2 * time.Second
)

// Retention never removes the segment that is being written, so a large one withstands a policy's.
var backupStream = amqpstream.Stream{Name: BackupName, RetainedBytes: 4 * layout.MaxRecordBytes, SegmentBytes: 2 * layout.MaxRecordBytes}

// backup is the background task that writes it. Nothing waits for it but Close.
type backup struct {
	wake wait.Signal
	// behind says that this sidecar has appended a record which the backup lacks.
	behind atomic.Bool
	stop   context.CancelFunc
	done   chan struct{}

	// These belong to the task. saved is the last state that the backup was known to have.
	saved   *layout.State
	savedAt time.Time
	failing bool
}

func (b *backup) noteOwnRecord() {
	b.behind.Store(true)
	b.wake.Raise()
}

func (b *backup) flush() {
	if b.stop == nil {
		return
	}
	b.stop()
	select {
	case <-b.done:
	case <-time.After(flushTimeout):
	}
}

func (l *Log) startBackups() {
	b := &l.backup
	running, stop := context.WithCancel(l.ctx)
	b.stop, b.done = stop, make(chan struct{})
	l.tasks.Go(func() {
		defer close(b.done)
		for running.Err() == nil {
			select {
			case <-b.wake:
			case <-time.After(reviewInterval/2 + rand.N(reviewInterval)):
			case <-running.Done():
				continue
			}
			wait.Sleep(running, l.backUp())
		}
		l.backUp()
	})
}

// backUp writes the state if that is due, and returns how long to pause.
func (l *Log) backUp() time.Duration {
	b := &l.backup
	if l.Health() != nil && !b.behind.Load() || l.Blocked() {
		return 0
	}
	behind := b.behind.Swap(false)
	fold := l.known()
	if !fold.State.Founded() || fold.Newer {
		return 0
	}
	unchanged := time.Since(b.savedAt) < trustedFor && maps.Equal(b.saved.Layouts, fold.State.Layouts)
	if !behind && unchanged {
		return 0
	}
	if !behind && l.isBackedUp(fold) {
		b.saved, b.savedAt = fold.State, time.Now()
		return 0
	}
	size, err := l.writeBackup(fold)
	if err == nil {
		b.saved, b.savedAt, b.failing = fold.State, time.Now(), false
		return backupPause + time.Duration(size)*backupPausePerByte
	}
	if !b.failing && l.ctx.Err() == nil {
		l.options.Logger.Warn("cannot back up the control log; trying again until it works", "vhost", l.options.VHost, "cause", err)
	}
	// One failure may be a lost connection. More are a limit, or a missing right.
	pause := backupPause
	if b.failing {
		pause = reviewInterval
	}
	b.failing = true
	b.noteOwnRecord()
	return pause
}

// isBackedUp reports false when it cannot tell, which costs only another backup.
func (l *Log) isBackedUp(fold *layout.Fold) bool {
	ctx, cancel := context.WithTimeout(l.ctx, reviewTimeout)
	defer cancel()
	// RabbitMQ 3.13 can close a connection that reads a stream while a rival
	// declares it, so this stays off the one that holds the lease.
	connection, _, err := l.writer(ctx)
	if err != nil {
		return false
	}
	last, err := amqpstream.Last(ctx, connection, BackupName)
	if err != nil {
		return false
	}
	saved, err := layout.FoldOf(last.Body)
	return err == nil && saved.State.SameLog(fold.State) && saved.Next >= fold.Next
}

// writeBackup uses a channel of its own, so that a refusal disturbs no append.
func (l *Log) writeBackup(fold *layout.Fold) (size int, err error) {
	body, err := layout.Encode(fold.Record(), "")
	if err != nil {
		return 0, err
	}
	ctx, cancel := context.WithTimeout(l.ctx, catchUpTimeout)
	defer cancel()
	connection, _, err := l.writer(ctx)
	if err != nil {
		return 0, err
	}
	return len(body), connection.Do(func(channel *rabbit.Channel) error {
		if err := backupStream.Declare(channel); err != nil {
			return err
		}
		if err := channel.EnableConfirms(); err != nil {
			return err
		}
		return channel.PublishJSON(ctx, BackupName, body)
	})
}
