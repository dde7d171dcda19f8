package publish

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

const (
	// allowanceShare is the part of a length limit that the shards may hold.
	allowanceShare = 20
	// usualBodySize stands in until a message has been seen.
	usualBodySize = 1024
	// recordOverhead is about what a stream stores beside a body, and counts toward a limit in bytes.
	recordOverhead = 256
	// A count that finds room for fewer than scarceRoom publishes is not made again for a publish within recountDelay.
	scarceRoom   = 16
	recountDelay = 250 * time.Millisecond
)

// Room follows how many more messages this sidecar may put into a queue's shards.
//
// A length limit belongs to the whole queue, and only the real queue can enforce it
// exactly: refuse a publish from any route, or drop and dead-letter its head. So
// under a limit the backlog stays there, and the shards hold a small allowance beside it.
type Room struct {
	queue *Queue
	left  atomic.Int64
	full  atomic.Bool
	// inletBehind says that the last count found a backlog in the inlet, which a
	// publish must not overtake.
	inletBehind atomic.Bool
	// recountAt is when a publish may next wait for a count, in Unix milliseconds.
	recountAt atomic.Int64
	// bodySize is a running mean, since the broker counts messages but not their bytes.
	bodySize atomic.Int64
}

// Allowance is how many messages the shards may hold, or layout.Unlimited. A catch-all
// policy may put a limit on the shards that the queue itself does not have.
func (r *Room) Allowance() int64 {
	own, shards := r.queue.Settings(), r.queue.ShardPolicies.Load()
	messages := layout.Lower(own.MaxLength, shards.MaxLength)
	body := cmp.Or(r.bodySize.Load(), usualBodySize)
	if own.MaxBytes != layout.Unlimited {
		messages = layout.Lower(messages, own.MaxBytes/body)
	}
	if shards.MaxBytes != layout.Unlimited {
		messages = layout.Lower(messages, shards.MaxBytes/(body+recordOverhead))
	}
	if messages == layout.Unlimited {
		return layout.Unlimited
	}
	return max(1, messages/allowanceShare)
}

// Full reports whether the last count left no room.
func (r *Room) Full() bool { return r.full.Load() }

func (r *Room) noteSize(body int) {
	const memory = 16
	mean := cmp.Or(r.bodySize.Load(), int64(body))
	r.bodySize.Store(max(1, mean+(int64(body)-mean)/memory))
}

// Take reports whether a publish of this size may go straight to a shard. After
// false with worthCounting, Count may find more room.
func (r *Room) Take(body int) (taken, worthCounting bool) {
	allowance := r.Allowance()
	if allowance == layout.Unlimited {
		return true, false
	}
	r.noteSize(body)
	if reconcile.IsTight(allowance) {
		return false, false
	}
	taken = !r.inletBehind.Load() && r.left.Add(-1) >= 0
	return taken, !taken && time.Now().UnixMilli() >= r.recountAt.Load()
}

// TakeForInlet is Take for a message that the forwarder has in hand.
func (r *Room) TakeForInlet(body int) bool {
	if r.Allowance() == layout.Unlimited {
		return true
	}
	r.noteSize(body)
	return r.left.Add(-1) >= 0
}

// Count asks the broker and the pool what the shards hold. Each member spends only its part of what is left.
func (r *Room) Count(ctx context.Context) error {
	q := r.queue
	held, err := q.InShards(ctx)
	if err != nil {
		return err
	}
	allowance := r.Allowance()
	left := allowance - int64(held)
	if left > 0 && !reconcile.IsTight(allowance) {
		inlets, err := q.VHost.Topology.Count(ctx, q.Layout().Inlets...)
		if err != nil {
			return err
		}
		r.inletBehind.Store(inlets.Messages > layout.ExternalPrefetch)
		left = max(1, left/int64(q.VHost.Peers.Size()))
	}
	r.recountAt.Store(0)
	if left < scarceRoom || r.inletBehind.Load() {
		r.recountAt.Store(time.Now().Add(recountDelay).UnixMilli())
	}
	r.left.Store(left)
	r.full.Store(left <= 0 && allowance != layout.Unlimited)
	return nil
}
