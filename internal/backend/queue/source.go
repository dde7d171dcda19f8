package queue

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/routing"
)

// SourceOptions say which queues a source reads, and how.
type SourceOptions struct {
	Dialer     *rabbit.Dialer
	VHost      string
	Generation routing.Generation
	// Account is waited on before each read. The sinks charge it.
	Account *budget.Account
	// Publisher sends the marks of FindEnd.
	Publisher *Publisher
	// Fenced is for queues that cannot be single-active, and for those with a Front.
	Fenced bool
	// Quorum says that the queues are quorum queues, as far as the caller knows.
	Quorum bool
	// Front is nil unless the queues have a delivery limit that a reader's closing would count against.
	Front *Front
	// Roll, when set, names a queue whose consumers count the readers.
	Roll string
	// Blocked hears why FindEnd cannot go on, and "" when it can again.
	Blocked func(shard int, reason string)
	Logger  *slog.Logger
}

type source struct {
	SourceOptions
	ctx        context.Context
	cancel     context.CancelCauseFunc
	running    sync.WaitGroup
	stallLimit time.Duration
	leakAfter  time.Duration
	// notQuorum is set when a borrowed queue has refused the arguments for one.
	notQuorum atomic.Bool

	mu    sync.Mutex
	link  *link
	turns map[int]*turn
}

// NewSource reads a generation's queues over one connection.
func NewSource(options SourceOptions) backend.Source {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	s := &source{SourceOptions: options, stallLimit: stallLimit, turns: map[int]*turn{}}
	s.leakAfter = leakHeartbeats * options.Dialer.Heartbeat
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

func (s *source) Open(shard int, sink backend.Sink) backend.Reader {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.link == nil || s.link.ctx.Err() != nil {
		fresh := newLink(s.ctx, s.Account, s.stallLimit)
		s.link = fresh
		s.spawn(func() { fresh.serve(&s.SourceOptions) })
	}
	s.link.readers++
	if s.turns[shard] == nil {
		s.turns[shard] = &turn{taken: make(semaphore, 1)}
	}
	r := newReader(s, s.link, shard, s.turns[shard], sink)
	s.spawn(r.run)
	return r
}

// spawn needs the lock. What starts after Close ends at once, and is not waited for.
func (s *source) spawn(work func()) {
	if s.ctx.Err() != nil {
		go work()
		return
	}
	s.running.Go(work)
}

func (s *source) leave(l *link) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.readers--; l.readers == 0 {
		l.cancel(errUnused)
	}
}

func (s *source) Close() {
	s.mu.Lock()
	s.cancel(ErrClosed)
	s.mu.Unlock()
	s.running.Wait()
}
