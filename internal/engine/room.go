package engine

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// A length limit belongs to the whole queue, and only the real queue can enforce it
// exactly: refuse a publish from any route, or drop and dead-letter its head. So
// under a limit the backlog stays there, and the shards hold a small allowance beside it.

const (
	// allowanceShare is the part of the limit that the shards may hold.
	allowanceShare = 20
	// roomPatience is how long a forwarder waits for room before it lets go of the inlet.
	roomPatience = time.Second
	// usualBodySize stands in until a message has been seen.
	usualBodySize = 1024
)

// room follows how many more messages this sidecar may put into a queue's shards.
type room struct {
	left atomic.Int64
	// full says that the last count left no room.
	full atomic.Bool
	// inletBehind says that the last count found a backlog in the inlet, which a
	// publish must not overtake.
	inletBehind atomic.Bool
	// bodySize is a running mean, since the broker counts messages but not their bytes.
	bodySize atomic.Int64
}

// allowance is how many messages the shards may hold, or layout.Unlimited. A catch-all
// policy may put a limit on the shards that the queue itself does not have.
func (q *Queue) allowance() int64 {
	own, shards := q.Settings(), q.shardPolicies.Load()
	messages := layout.Lower(own.MaxLength, shards.MaxLength)
	if bytes := layout.Lower(own.MaxBytes, shards.MaxBytes); bytes != layout.Unlimited {
		messages = layout.Lower(messages, bytes/cmp.Or(q.room.bodySize.Load(), usualBodySize))
	}
	if messages == layout.Unlimited {
		return layout.Unlimited
	}
	return max(1, messages/allowanceShare)
}

// isTight reports whether the limit is so low that every publish must take the
// inlet, and that messages leave it only for consumers.
func isTight(allowance int64) bool {
	return allowance != layout.Unlimited && allowance < borrowedPrefetch
}

func (r *room) noteSize(body int) {
	const memory = 16
	mean := cmp.Or(r.bodySize.Load(), int64(body))
	r.bodySize.Store(max(1, mean+(int64(body)-mean)/memory))
}

// TakeRoom reports whether a publish of this size may go straight to a shard. After
// false with worthCounting, CountRoom may find more.
func (q *Queue) TakeRoom(body int) (taken, worthCounting bool) {
	allowance := q.allowance()
	if allowance == layout.Unlimited {
		return true, false
	}
	q.room.noteSize(body)
	if isTight(allowance) {
		return false, false
	}
	if !q.room.inletBehind.Load() && q.room.left.Add(-1) >= 0 {
		return true, false
	}
	return false, true
}

// CountRoom asks the broker and the pool what the shards hold. Each member spends only its part of what is left.
func (q *Queue) CountRoom(ctx context.Context) error {
	l, held := q.Layout(), int64(math.MaxInt64)
	peers := q.peerReports(ctx, false)
	// The group that is furthest ahead counts, so that one which nobody uses stops nothing.
	groups := q.Groups()
	if len(groups) == 0 {
		groups = []string{q.DefaultGroup()}
	}
	for _, group := range groups {
		// During a take-over the real queue is an old generation, and counts for itself.
		shards := slices.DeleteFunc(l.Generations(), func(g *routing.Generation) bool { return g.Backend.Borrowed() })
		count, _, err := q.sample(ctx, l, shards, group, peers)
		if err != nil {
			return err
		}
		held = min(held, int64(count))
	}
	allowance := q.allowance()
	left := allowance - held
	if left > 0 && !isTight(allowance) {
		inlets, err := q.vhost.CountInlets(ctx, l.Inlets)
		if err != nil {
			return err
		}
		q.room.inletBehind.Store(inlets.Messages > borrowedPrefetch)
		left = max(1, left/int64(q.vhost.engine.pool.size()))
	}
	q.room.left.Store(left)
	q.room.full.Store(left <= 0 && allowance != layout.Unlimited)
	return nil
}

// awaitRoom says how many of a batch the forwarder may send now. All of it may go
// once the reader is closing, since the broker would count a return against them.
func (f *forwarder) awaitRoom(batch []*consumerpool.Message) int {
	q := f.reading.queue
	for pause := time.Millisecond; ; pause = min(2*pause, tickInterval) {
		q.mu.Lock()
		leaving := batch[0].Leaving()
		q.mu.Unlock()
		if leaving || q.allowance() == layout.Unlimited {
			return len(batch)
		}
		if granted := min(q.room.left.Load(), int64(len(batch))); granted > 0 {
			q.room.left.Add(-granted)
			for _, m := range batch[:granted] {
				q.room.noteSize(len(m.Body))
			}
			f.waitingSince.Store(nil)
			return int(granted)
		}
		ctx, cancel := context.WithTimeout(q.ctx, callTimeout)
		err := q.CountRoom(ctx)
		cancel()
		if err == nil && !q.room.full.Load() {
			continue
		}
		f.waitingSince.CompareAndSwap(nil, new(time.Now()))
		if !wait.Sleep(q.ctx, pause) {
			return 0
		}
	}
}

// rests reports whether this member leaves the inlet alone for now. There, the
// broker's own clock and length limit apply exactly.
func (f *forwarder) rests(now time.Time) bool {
	q := f.reading.queue
	allowance, unattended := q.allowance(), len(q.subscribers) == 0
	if l := q.Layout(); !l.HasRealQueue() {
		return false
	}
	if q.room.full.Load() && allowance != layout.Unlimited {
		since := f.waitingSince.Load()
		if since != nil && now.Sub(*since) > roomPatience || !f.isActive() {
			return true
		}
	}
	// Nothing tells how long a backlog has waited, so moving it would start its TTL again.
	ageUnknown := q.Settings().TTL != layout.Unlimited && !q.inletCaughtUp.Load()
	return unattended && (isTight(allowance) || ageUnknown)
}
