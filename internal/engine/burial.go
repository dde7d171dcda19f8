package engine

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	burialRetryDelay = time.Second
	burialBatch      = 1024
)

// Bury implements consumerpool.Host.
func (r *reading) Bury(m *consumerpool.Message) bool {
	q, f := r.queue, feedOf(m.Shard())
	if m.Fate == consumerpool.FateRejected && !f.streamed {
		// The real queue does it best itself. And during an alarm, which only consumers
		// can end, a shard can still pass the message to the dead queue.
		fromRealQueue := f.generation.Backend.Borrowed() && !m.Copied
		if fromRealQueue || q.vhost.publisher.Blocked() && f.generation.Bare() {
			return false
		}
	}
	q.burials = append(q.burials, m)
	if !q.burying {
		q.burying = true
		q.vhost.tasks.Go(q.buryAll)
	}
	return true
}

// nextBurials takes a batch, or ends the burying when there is none.
func (q *Queue) nextBurials() ([]*consumerpool.Message, []deadLetter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	taken := min(len(q.burials), burialBatch)
	batch, letters := slices.Clone(q.burials[:taken]), make([]deadLetter, taken)
	q.burials, q.burying = slices.Delete(q.burials, 0, taken), taken > 0
	for i, m := range batch {
		f := feedOf(m.Shard())
		letters[i] = deadLetter{
			Delivery: m.Delivery, fate: m.Fate, failures: m.Failures,
			key: f.generation.Key, shard: f.generation.ShardName(m.Shard().Index), group: f.reading.spec.name,
		}
	}
	return batch, letters
}

func (q *Queue) buryAll() {
	for batch, letters := q.nextBurials(); len(batch) > 0; batch, letters = q.nextBurials() {
		err := q.deadLetterAll(q.ctx, letters)
		q.change(func() {
			for _, m := range batch {
				r := feedOf(m.Shard()).reading
				if err != nil {
					// The queue is closing and the burial may have failed, so no ack must reach the broker.
					r.dropFeeds(func(*feed) bool { return true })
				}
				r.group.Buried(m)
			}
		})
	}
}

// deadLetterAll tries until each letter has its place, or ctx ends.
func (q *Queue) deadLetterAll(ctx context.Context, letters []deadLetter) error {
	for {
		var err error
		letters, err = q.deadLetter(ctx, letters)
		if err == nil {
			q.vhost.resolve(problemBurial, q.name)
			return nil
		}
		if !wait.Sleep(ctx, burialRetryDelay) {
			return ctx.Err()
		}
		q.vhost.raise(problemBurial, q.name, fmt.Sprintf("cannot dead-letter or park a message: %v", err),
			"it stays in its shard, and is tried again until it works")
	}
}
