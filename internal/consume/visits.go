package consume

import (
	"cmp"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/settings"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// A visit reads shards that no consumer wants, so that their messages expire and the
// broker sees that the shards are in use.
const (
	visitTime = time.Second
	// visitGap leaves a shard to consumers that gossip does not know of.
	visitGap     = 250 * time.Millisecond
	sideVisitGap = 20 * time.Second
)

// PlanVisit covers the expiring messages that other sidecars have published to a stream.
func (q *Queue) PlanVisit() {
	if s := q.Settings(); q.Layout().HasStream() && (s.TTL != layout.Unlimited || s.DeadLetters != nil) {
		q.VisitBy(time.Now().UnixMilli())
	}
}

func (q *Queue) visit(now time.Time) {
	q.visitSides(now)
	if expires := q.ShardPolicies.Load().Expires; expires != layout.Unlimited {
		// Only a consumer keeps a quorum queue from expiring.
		q.VisitBy(q.visitedAt.Add(expires / 3).UnixMilli())
	}
	due := q.VisitDue.Load()
	if due == 0 || now.UnixMilli() < due || now.Sub(q.visitedAt) < visitTime+visitGap {
		return
	}
	q.VisitDue.Store(0)
	q.visitedAt = now
	l, usual := q.Layout(), q.defaultGroup()
	_, known := l.Groups[usual.name]
	// A visit must not read for a group that nobody uses, or choose where one starts.
	if l.HasStream() && !known && (len(l.Groups) > 0 || usual.start.Kind != routing.StartFirst) {
		return
	}
	attended := q.deadLetters.Attended()
	q.groupFor(usual).eachShard(func(s *source, shard *consumerpool.Shard) {
		gated := (s.shards.ID == l.Generation.ID || s.set.IsSide) && !s.set.Open[shard.Index] || q.IsPaused(usual.name)
		if !s.set.Leaving && !s.shards.External && (gated && !s.shards.Streamed() || !gated && !attended) {
			shard.Visit(now.Add(visitTime))
		}
	})
}

// visitSides keeps a side queue that is not read yet from expiring under a policy that this member does not know of.
func (q *Queue) visitSides(now time.Time) {
	if now.Sub(q.sidesVisitedAt) < sideVisitGap {
		return
	}
	q.sidesVisitedAt = now
	for i := 0; i < len(q.groups) && len(q.Sides()) > 0; i++ {
		q.groups[i].eachShard(func(s *source, shard *consumerpool.Shard) {
			if s.set.IsSide && !s.set.Open[0] && !s.set.Leaving {
				shard.Visit(now.Add(visitTime))
			}
		})
	}
}

// refreshReaders replaces readers before the broker's consumer timeout ends them
// over a message that they have only read ahead. That would count as a delivery.
func (q *Queue) refreshReaders(now time.Time) {
	if q.VHost.Topology.LastVersion().AtLeast(4, 3) {
		// Readers set a timeout of their own there.
		return
	}
	onShards, onRealQueue := q.ShardPolicies.Load().ConsumerTimeout, cmp.Or(q.settings.ConsumerTimeout(q.Queue), settings.UsualConsumerTimeout)
	for _, g := range q.groups {
		g.eachShard(func(s *source, shard *consumerpool.Shard) {
			timeout := onShards
			if s.shards.External {
				timeout = onRealQueue
			}
			if timeout == layout.Unlimited || s.shards.Streamed() {
				return
			}
			if oldest := shard.Holdings().Oldest; oldest != nil && now.Sub(oldest.Arrived()) > timeout/2 {
				shard.Restart()
			}
		})
	}
}

// Visitor is the readers with which a command reads the shards that no sidecar does.
// They stand in line and leave notes as a sidecar's do, so that apps notice nothing.
type Visitor struct{ *Readers }

// NewVisitor reads as a group would. With private, it reads a stream from its start, and saves no group's position.
func (q *Queue) NewVisitor(group string, private bool) Visitor {
	spec := groupSpec{name: group, visits: true}
	if private {
		spec.role, spec.name, spec.history = forPrivate, backend.PrivatePosition+sharded.NewID(), []routing.Generation{q.Layout().Generation}
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	return Visitor{q.groupFor(spec).Readers}
}

// Visit reads the shards of these names, and leaves the others. Call it several times a second.
func (v Visitor) Visit(names map[string]bool, now time.Time) {
	v.eachShard(func(_ *source, shard *consumerpool.Shard) {
		var until time.Time
		if names[shardName(shard)] {
			until = now.Add(time.Hour)
		}
		shard.Visit(until)
	})
	v.Tick(now)
}
