package consume

import (
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/deadletter"
)

const burialBatch = 1024

func (h *host) Bury(m *consumerpool.Message) bool {
	shards, v := sourceOf(m.Shard().Set).shards, h.queue.VHost
	if m.Fate == consumerpool.FateRejected && !shards.Streamed() {
		// The real queue does it best itself. And during an alarm, which only consumers
		// can end, a shard can still pass the message to the dead queue.
		fromRealQueue := shards.External && !m.Copied
		if fromRealQueue || v.Queues.Blocked() && shards.Bare {
			return false
		}
	}
	h.burials = append(h.burials, m)
	if len(h.burials) == 1 {
		v.Tasks.Go((*Readers)(h).buryAll)
	}
	return true
}

// buryAll runs for as long as there are burials.
func (r *Readers) buryAll() {
	for more := true; more; {
		letters := r.nextLetters()
		err := r.deadLetters.Send(r.queue.Ctx, letters)
		r.Do(func(pool *consumerpool.Group) {
			if err != nil {
				// The queue is closing and the burial may have failed, so no ack must reach the broker.
				pool.Abandon()
			}
			for _, m := range r.burials[:len(letters)] {
				r.countParked(m, err)
				pool.Buried(m)
			}
			r.burials = slices.Delete(r.burials, 0, len(letters))
			more = len(r.burials) > 0
		})
	}
}

func (r *Readers) nextLetters() (letters []deadletter.Letter) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, m := range r.burials[:min(len(r.burials), burialBatch)] {
		set := m.Shard().Set
		letters = append(letters, deadletter.Letter{
			Delivery: m.Delivery, Fate: m.Fate, Failures: m.Failures, Key: set.Key, Shard: set.Source.Names[m.Shard().Index], Group: r.spec.name,
		})
	}
	return letters
}
