package backlog

import (
	"context"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/sharded"
)

const (
	// A queue is busy while busyAsks counts are asked for within as many periods. Its count is then made
	// in the background, once a period. It serves a declare and a get for so many periods.
	busyAsks, periodsForDeclare, periodsForGet = 10, 10, 2
	// A period is at least minPeriod, and so many times as long as the last count took.
	minPeriod, countsInPeriod = 100 * time.Millisecond, 10
	maxPeriod                 = time.Second
	quickSamples              = 2
)

// recent is the last count. It stands in for a new one where apps ask all the time.
type recent struct {
	mu    sync.Mutex
	count Count
	at    time.Time
	took  time.Duration
	// published is what this member had put into the queue when that count began.
	published uint64
	// asks holds the times of the latest ones, the oldest at next.
	asks       [busyAsks]time.Time
	next       int
	refreshing bool
}

func (r *recent) period() time.Duration { return min(max(minPeriod, countsInPeriod*r.took), maxPeriod) }

func (r *recent) noteAsked() (busy bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	now := time.Now()
	busy = now.Sub(r.asks[r.next]) < busyAsks*r.period()
	r.asks[r.next], r.next = now, (r.next+1)%busyAsks
	return busy
}

func (q *Queue) published() uint64 {
	return q.Counters.Straight.Load() + q.Counters.Forwarded.Load() + q.Counters.Bypassed.Load()
}

func (q *Queue) countAndRemember(ctx context.Context, samples int) (Count, error) {
	began, published := time.Now(), q.published()
	count, err := q.countSteadily(ctx, samples, func() []peerShare { return q.askPeers(ctx, false) })
	r := &q.recent
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil && began.After(r.at) {
		r.count, r.at, r.took, r.published = count, began, time.Since(began), published
	}
	return count, err
}

// last returns the last count if the queue is busy, or its messages were on the move, so that a new one would be no better.
func (q *Queue) last(periods time.Duration) (count Count, published uint64, known bool) {
	r := &q.recent
	busy := r.noteAsked()
	r.mu.Lock()
	defer r.mu.Unlock()
	age := time.Since(r.at)
	known = age < periods*r.period() && (busy || r.count.moving)
	if known && age > r.period() && !r.refreshing && q.Ctx.Err() == nil {
		r.refreshing = true
		q.VHost.Tasks.Go(q.refresh)
	}
	return r.count, r.published, known
}

func (q *Queue) refresh() {
	ctx, cancel := context.WithTimeout(q.VHost.Ctx, sharded.CallTimeout)
	defer cancel()
	// After a failure the last count runs out, and the next asker gets the error.
	_, _ = q.countAndRemember(ctx, quickSamples)
	q.recent.mu.Lock()
	defer q.recent.mu.Unlock()
	q.recent.refreshing = false
}

// Estimate is Count for a caller that would rather not wait.
func (q *Queue) Estimate(ctx context.Context) (Count, error) {
	if count, _, known := q.last(periodsForDeclare); known {
		return count, nil
	}
	return q.countAndRemember(ctx, quickSamples)
}

// Unchanged returns the last count of a busy queue, unless this member has published to it since. It never blocks.
func (q *Queue) Unchanged() (count Count, known bool) {
	count, published, known := q.last(periodsForGet)
	return count, known && published == q.published()
}
