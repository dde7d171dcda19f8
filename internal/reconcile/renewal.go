package reconcile

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// renewalDelay leaves gossip the time to show the pool. renewalPause follows a failure.
	renewalDelay = 5 * time.Second
	renewalPause = 30 * time.Second
	// makingTime is how long a renewal waits for another member's proposal, whose author may have died.
	makingTime = time.Minute

	rollAfter = 7 * 24 * time.Hour
	// rollSegments is the size of a partition that is worth a roll, in its segments.
	rollSegments        = 2
	defaultSegmentBytes = 500_000_000
	// caughtUpWithin tells a group that keeps up from one that is stuck near the end.
	caughtUpWithin = time.Minute
)

// Renewal replaces shards that can drop messages which new ones would keep. It also
// gives up the drained streams that a Rollover has left behind.
type Renewal struct{ notBefore time.Time }

// Step implements Planner.
func (r *Renewal) Step(v View, seen Observation) []Action {
	l, g := v.Layout, &v.Layout.Generation
	if _, failed := seen.(Failed); failed {
		r.notBefore = v.Now.Add(renewalPause)
	} else if r.notBefore.IsZero() {
		r.notBefore = v.Now.Add(renewalDelay)
	}
	if seen != nil || v.Blocked || l.Old != nil || l.Swap != nil {
		return nil
	}
	drained := slices.IndexFunc(l.Kept, func(kept routing.Generation) bool { return rolls(l, &kept) })
	if drained >= 0 && g.Has(routing.MarkRolled) {
		return []Action{Append{layout.Release{Ref: layout.Ref{Queue: l.Name, Generation: l.Kept[drained].ID}}}}
	}
	if v.OlderPeers || !v.Now.After(r.notBefore) || makesShards(v) {
		return nil
	}
	switch fitted, mark := Fit(*g, routing.MarkBare, v.OnShards); {
	case mark == routing.MarkGuarded && !g.Has(mark), l.HasLimitsInShards():
		return renew(l, routing.MarkBare)
	case fitted.Stream.SegmentBytes != g.Stream.SegmentBytes && rolls(l, g):
		return renew(l, routing.MarkRolled)
	}
	return nil
}

// makesShards reports whether some member is making a generation. Every member finds the same queues due at the
// same time, and if each made shards for them, the broker might finish none of those before its maker gave up.
func makesShards(v View) bool {
	return slices.ContainsFunc(v.State.Proposals, func(p layout.Proposal) bool { return v.Now.Sub(p.At) < makingTime })
}

// Fit shapes a new generation to withstand what broker policies set on its shards.
func Fit(g routing.Generation, mark routing.Mark, onShards layout.Settings) (routing.Generation, routing.Mark) {
	if g.Traits().CountsDeliveries && onShards.DeliveryLimit != layout.Unlimited {
		mark = routing.MarkGuarded
	}
	// On a stream, a limit in bytes counts what was read too, and removes whole segments.
	// With small ones it reaches only messages that are far behind the backlog's allowance.
	const segmentsInLimit = 8
	segment := max(1, onShards.MaxBytes/segmentsInLimit)
	if g.Traits().Positions && onShards.MaxBytes != layout.Unlimited && segment < cmp.Or(g.Stream.SegmentBytes, defaultSegmentBytes) {
		g.Stream.SegmentBytes = segment
	}
	return g, mark
}

func renew(l *layout.Layout, mark routing.Mark) []Action {
	return []Action{Reshape{Proposal: successor(l), Shape: Shape{Generation: l.Generation}, Mark: mark}}
}

// Rollover frees a stream's disk. With no retention a stream loses nothing that is
// unread, and never shrinks. So once every group has caught up with one that has grown
// old or large, the pool moves on to a new super stream. It lasts for one round.
type Rollover struct {
	uncounted int
	due       bool
	behind    []string
}

// rolls reports whether the pool may replace the generation. Others may be reading a
// stream that an operator named, and an app that declared a stream expects its history.
func rolls(l *layout.Layout, g *routing.Generation) bool {
	return g.KeepsAll() && g.Disposable() && l.QueueType() != routing.StreamQueue
}

// Step implements Planner.
func (r *Rollover) Step(v View, seen Observation) (actions []Action) {
	l, g := v.Layout, &v.Layout.Generation
	if l.Old != nil || l.Swap != nil || !rolls(l, g) || v.Blocked {
		return nil
	}
	if seen == nil {
		for _, group := range l.StreamGroups(v.DefaultGroup) {
			actions = append(actions, countAll(l, g, group))
		}
		r.uncounted = len(actions)
		return actions
	}
	counted, isCount := seen.(ShardsCounted)
	if !isCount || counted.Source.ID != g.ID {
		return nil
	}
	// A limit in bytes frees the disk by itself.
	r.due = r.due || v.OnShards.MaxBytes == layout.Unlimited && slices.ContainsFunc(counted.Backlogs, func(b backend.Backlog) bool { return isWorthRolling(g, b, v.Now) })
	if len(l.Groups) == 0 || slices.ContainsFunc(counted.Backlogs, func(b backend.Backlog) bool { return !hasCaughtUp(b, v.Now) }) {
		r.behind = append(r.behind, counted.Read.Group)
	}
	r.uncounted--
	switch {
	case r.uncounted > 0:
		return nil
	case !r.due:
		return []Action{Report{Code: status.DiskGrows}}
	case len(r.behind) > 0:
		return []Action{Report{status.DiskGrows, fmt.Sprintf("the stream's disk cannot be freed until the groups %q have read it", r.behind),
			"start their consumers, or drop them with `shardproxy offsets forget`"}}
	}
	return append(renew(l, routing.MarkRolled), Report{Code: status.DiskGrows})
}

func isWorthRolling(g *routing.Generation, b backend.Backlog, now time.Time) bool {
	old := b.End > b.First && !b.FirstTime.IsZero() && now.Sub(b.FirstTime) > rollAfter
	return old || b.Bytes >= rollSegments*uint64(cmp.Or(g.Stream.SegmentBytes, defaultSegmentBytes))
}

// hasCaughtUp holds for a group that has read nine tenths, and is moving.
func hasCaughtUp(b backend.Backlog, now time.Time) bool {
	return b.Messages == 0 || uint64(b.Messages)*10 < b.End-b.First && now.Sub(b.NextTime) < caughtUpWithin
}
