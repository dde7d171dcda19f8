package controllog

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// Name is the log's stream, and the exchange through which records must come.
// Any user of the default exchange can write to any queue, so what arrives
// that way is ignored.
const Name = routing.Prefix + "control"

// Options says which log to follow.
type Options struct {
	Dialer *rabbit.Dialer
	VHost  string
	// Member is this process's unique name.
	Member string
	// Changed is told each new state, before the Append that caused it returns.
	Changed func(*layout.State)
	// Outdated, if set, is told when a newer release's record stops the fold, and when that ends.
	Outdated func(bool)
	// Notified, if set, gets each message that is sent to this process's life queue. It must not block.
	Notified func(body []byte)
	// Replicas, if set, lists the addresses of the nodes through which the log can be read.
	Replicas func(context.Context) []string
	Logger   *slog.Logger
}

// Log follows one vhost's control log, and appends to it.
type Log struct {
	options Options
	ctx     context.Context
	cancel  context.CancelFunc
	tasks   sync.WaitGroup

	state    atomic.Pointer[layout.State]
	appender appender
	lease    lease
	backup   backup
	syncing  *semaphore.Weighted
	silence  time.Duration

	mu sync.Mutex
	// fold is a copy of the follower's, taken after Changed has returned.
	fold       layout.Fold
	connection *rabbit.Connection
	failure    error
	// standingIn says that an alarm keeps the log empty, and fold is from elsewhere.
	standingIn bool
	verdicts   map[string]chan error
	// progress is closed and replaced whenever any of the above changes.
	progress   chan struct{}
	syncedFrom time.Time
}

// New returns a log that is not followed until Start.
func New(options Options) *Log {
	l := &Log{
		options: options, verdicts: map[string]chan error{}, progress: make(chan struct{}),
		syncing: semaphore.NewWeighted(1), silence: amqpstream.SilentMeansEmpty,
		backup: backup{wake: wait.NewSignal()},
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.appender.connecting, l.lease.registering = semaphore.NewWeighted(1), semaphore.NewWeighted(1)
	l.lease.start = time.Now()
	l.fold.State = &layout.State{}
	l.state.Store(l.fold.State)
	return l
}

// Start follows the log, through any number of reconnections, until Close.
func (l *Log) Start() {
	l.tasks.Go(l.follow)
	l.startBackups()
}

// Close brings the backup up to date, stops following and gives up the sign of life.
func (l *Log) Close() {
	l.backup.flush()
	l.cancel()
	l.appender.close()
	l.tasks.Wait()
}

// State returns the latest state, which is empty until the log has been read.
func (l *Log) State() *layout.State { return l.state.Load() }

// known returns the latest fold, which outlasts the connection and the log itself.
func (l *Log) known() *layout.Fold {
	l.mu.Lock()
	defer l.mu.Unlock()
	fold := l.fold
	return &fold
}

var errNotRead = errors.New("the control log has not been read yet")

// Health is nil while the log is being followed, and says why not otherwise.
func (l *Log) Health() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.health()
}

func (l *Log) health() error {
	switch {
	case l.fold.Newer:
		return layout.ErrNewer
	case l.connection != nil:
		return nil
	case l.failure != nil:
		return l.failure
	}
	return errNotRead
}

// Blocked reports whether an alarm on the broker holds appends back.
func (l *Log) Blocked() bool { return l.appender.blocked.Load() }

// Ready waits until the log is being followed. It gives up at once on a cause
// that waiting does not mend.
func (l *Log) Ready(ctx context.Context) error {
	var health error
	err := l.await(ctx, func() bool {
		health = l.health()
		return health == nil || IsPermanent(health)
	})
	if err != nil {
		return fmt.Errorf("%w: %w", health, err)
	}
	return health
}

// await waits for a condition, which is checked under the lock.
func (l *Log) await(ctx context.Context, holds func() bool) error {
	for {
		l.mu.Lock()
		done, progress := holds(), l.progress
		l.mu.Unlock()
		if done {
			return nil
		}
		select {
		case <-progress:
		case <-ctx.Done():
			return ctx.Err()
		case <-l.ctx.Done():
			return l.ctx.Err()
		}
	}
}

func (l *Log) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	close(l.progress)
	l.progress = make(chan struct{})
}

// Sync waits until State shows all that was appended before the call. It
// appends nothing, so it works during an alarm.
func (l *Log) Sync(ctx context.Context) error {
	asked := time.Now()
	if err := l.Ready(ctx); err != nil {
		return err
	}
	if err := l.syncing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.syncing.Release(1)
	for {
		synced, err := l.syncOnce(ctx, asked)
		if synced || err != nil {
			return err
		}
		if err := l.Ready(ctx); err != nil {
			return err
		}
	}
}

// syncOnce gives up with its connection, since the next may find another log.
func (l *Log) syncOnce(ctx context.Context, asked time.Time) (synced bool, err error) {
	l.mu.Lock()
	connection, served := l.connection, l.syncedFrom.After(asked) || l.standingIn && l.Blocked()
	l.mu.Unlock()
	if served || connection == nil {
		return served, nil
	}
	started := time.Now()
	last, err := amqpstream.Last(ctx, connection, Name)
	sessionIsOver := connection.IsClosed() || errors.Is(err, rabbit.ErrNoQueue) || errors.Is(err, amqpstream.ErrEnded)
	if err != nil && !sessionIsOver {
		return false, err
	}
	found := err == nil
	err = l.await(ctx, func() bool {
		if l.connection != connection {
			return true
		}
		synced = found && !l.standingIn && l.fold.Next > last.Offset
		if synced {
			l.syncedFrom = started
		}
		return synced
	})
	return synced, err
}

// Save implements backend.Notes.
func (l *Log) Save(ctx context.Context, key string, value []byte) error {
	return l.Append(ctx, layout.Note{Key: key, Value: value})
}

// Load implements backend.Notes.
func (l *Log) Load(ctx context.Context, key string) ([]byte, error) {
	err := l.Sync(ctx)
	return l.Peek(key), err
}

// Peek implements backend.Notes.
func (l *Log) Peek(key string) []byte { return l.State().Notes[key] }
