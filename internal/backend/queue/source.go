package queue

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend"
)

type source struct {
	*Backend
	backend.SourceOptions
	shards     backend.Shards
	ctx        context.Context
	cancel     context.CancelCauseFunc
	running    sync.WaitGroup
	stallLimit time.Duration
	leakAfter  time.Duration
	// notQuorum is set when an external queue has refused the consumer arguments for a quorum queue.
	notQuorum atomic.Bool

	mu    sync.Mutex
	link  *link
	turns map[int]*turn
}

// NewSource implements backend.Backend. The source reads all its queues over one connection.
func (b *Backend) NewSource(shards backend.Shards, options backend.SourceOptions) backend.Source {
	s := &source{Backend: b, SourceOptions: options, shards: shards, stallLimit: stallLimit, turns: map[int]*turn{}}
	s.leakAfter = leakHeartbeats * b.Dialer.Heartbeat
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

func (s *source) Open(shard int, sink backend.Sink) backend.Reader {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.link == nil || s.link.ctx.Err() != nil {
		fresh := newLink(s.ctx, s.Account, s.stallLimit)
		s.link = fresh
		s.spawn(func() { fresh.serve(s) })
	}
	s.link.readers++
	if s.turns[shard] == nil {
		s.turns[shard] = &turn{taken: semaphore.NewWeighted(1)}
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
	l.readers--
	if l.readers == 0 {
		l.cancel(errUnused)
	}
}

func (s *source) Close() {
	s.mu.Lock()
	s.cancel(ErrClosed)
	s.mu.Unlock()
	s.running.Wait()
}
