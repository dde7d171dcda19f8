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
	role       string
	ctx        context.Context
	cancel     context.CancelCauseFunc
	running    sync.WaitGroup
	stallLimit time.Duration
	probeEvery time.Duration
	// keepsMessages has tests wait for an earlier reader on a broker that needs no such wait.
	keepsMessages time.Duration
	// readers counts those that are open, which share the account.
	readers atomic.Int32
	// notQuorum is set when an external queue has refused the consumer arguments for a quorum queue.
	notQuorum atomic.Bool
	// overflowed is set once a reader has shed messages.
	overflowed atomic.Bool

	mu        sync.Mutex
	histories map[int]*history
}

// history is what a source's readers of one shard leave to the next.
type history struct {
	// turn lets one reader at a time at the fence. It guards released, which is when the fence was last given up.
	turn     *semaphore.Weighted
	released time.Time
	// suspect says that the queue has brought down a connection, or failed to close a reader.
	suspect atomic.Bool
	// longReturns is set by a reader that hands messages back in order, when they did not fit the memory budget.
	longReturns atomic.Pointer[longReturns]
}

// NewSource implements backend.Backend.
func (b *Backend) NewSource(shards backend.Shards, options backend.SourceOptions) backend.Source {
	s := &source{Backend: b, SourceOptions: options, shards: shards, role: inletRole, stallLimit: stallLimit, histories: map[int]*history{}}
	if !shards.External {
		s.role = b.links.nextRole()
	}
	s.probeEvery = probeHeartbeats * b.Dialer.Heartbeat
	s.ctx, s.cancel = context.WithCancelCause(context.Background())
	return s
}

func (s *source) Open(shard int, sink backend.Sink) backend.Reader {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.histories[shard] == nil {
		s.histories[shard] = &history{turn: semaphore.NewWeighted(1)}
	}
	r := newReader(s, shard, s.histories[shard], sink)
	s.readers.Add(1)
	if s.ctx.Err() != nil {
		// What starts after Close ends at once, and is not waited for.
		go r.run()
	} else {
		s.running.Go(r.run)
	}
	return r
}

// channelsPerReader counts the side channel, and the one that guards the fence or joins the census.
func (s *source) channelsPerReader() int {
	if s.shards.Fenced || s.shards.Census != "" {
		return 3
	}
	return 1
}

func (s *source) hasOlderPeers() bool { return s.OlderPeers != nil && s.OlderPeers() }

func (s *source) Close() {
	s.mu.Lock()
	s.cancel(ErrClosed)
	s.mu.Unlock()
	s.running.Wait()
}
