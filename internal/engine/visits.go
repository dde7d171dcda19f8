package engine

import (
	"cmp"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	visitTime = time.Second
	// visitGap leaves a shard to consumers that gossip does not know of.
	visitGap = 250 * time.Millisecond
)

// visitBy has the shards read no later than this, in Unix milliseconds, even if
// no consumer wants them. A stream does not expire messages by itself.
func (q *Queue) visitBy(at int64) {
	for {
		due := q.visitDue.Load()
		if due != 0 && due <= at || q.visitDue.CompareAndSwap(due, at) {
			return
		}
	}
}

// planVisit covers expiring messages that other sidecars have published.
func (q *Queue) planVisit() {
	if s := q.Settings(); q.Layout().HasStream() && (s.TTL != layout.Unlimited || s.DeadLetters != nil) {
		q.visitBy(time.Now().UnixMilli())
	}
}

// visit runs under the queue's lock.
func (q *Queue) visit(now time.Time) {
	if expires := q.shardPolicies.Load().Expires; expires != layout.Unlimited {
		// Only a consumer keeps a quorum queue from expiring.
		q.visitBy(q.visitedAt.Add(expires / 3).UnixMilli())
	}
	due := q.visitDue.Load()
	if due == 0 || now.UnixMilli() < due || now.Sub(q.visitedAt) < visitTime+visitGap || q.vhost.engine.command {
		return
	}
	q.visitDue.Store(0)
	q.visitedAt = now
	l, usual := q.Layout(), q.defaultGroup()
	_, known := l.Groups[usual.name]
	// A visit must not read for a group that nobody uses, or choose where one starts.
	if l.HasStream() && !known && (len(l.Groups) > 0 || usual.start.Kind != routing.StartFirst) {
		return
	}
	attended, gates := len(q.subscribers)+q.peerConsumers() > 0, l.Gates(usual.name)
	for _, f := range q.readingFor(usual).feeds {
		for i, shard := range f.unit.Shards {
			gated := f.generation.ID == l.Generation.ID && !gates[i]
			if !f.leaving && !f.generation.Backend.Borrowed() && (gated && !f.streamed || !gated && !attended) {
				shard.Visit(now.Add(visitTime))
			}
		}
	}
}

// refreshReaders replaces readers before the broker's consumer timeout ends them
// over a message that they have only read ahead. That would count as a delivery.
func (r *reading) refreshReaders(now time.Time) {
	q := r.queue
	if q.vhost.topology.LastVersion().AtLeast(4, 3) {
		// Readers set a timeout of their own there.
		return
	}
	for _, f := range r.feeds {
		timeout := q.shardPolicies.Load().ConsumerTimeout
		if f.generation.Backend.Borrowed() {
			timeout = cmp.Or(q.ConsumerTimeout(), usualConsumerTimeout)
		}
		if timeout == layout.Unlimited || f.streamed {
			continue
		}
		for _, shard := range f.unit.Shards {
			if oldest := shard.Holdings().Oldest; oldest != nil && now.Sub(oldest.Arrived()) > timeout/2 {
				shard.Restart()
			}
		}
	}
}
