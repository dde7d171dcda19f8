package engine

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// A stream with no retention loses nothing that is unread, and frees no disk either.
// So once every group has caught up with one that has grown old or large, the pool
// moves on to a new super stream, and deletes the last when it is drained.

const (
	rollAfter = 7 * 24 * time.Hour
	// rollSegments is the size of a partition that is worth a roll, in its segments.
	rollSegments        = 2
	defaultSegmentBytes = 500_000_000
	// caughtUpWithin tells a group that keeps up from one that is stuck near the end.
	caughtUpWithin = time.Minute
)

// isWorthRolling reports whether a partition is old or large enough.
func isWorthRolling(g *routing.Generation, p streambackend.Position, now time.Time) bool {
	old := p.End > p.First && !p.FirstTime.IsZero() && now.Sub(p.FirstTime) > rollAfter
	return old || p.Bytes >= rollSegments*uint64(cmp.Or(g.Stream.SegmentBytes, defaultSegmentBytes))
}

// hasCaughtUp holds for a group that has read nine tenths, and is moving.
func hasCaughtUp(p streambackend.Position, now time.Time) bool {
	return p.Backlog == 0 || p.Backlog*10 < p.End-p.First && now.Sub(p.NextTime) < caughtUpWithin
}

// rolls reports whether the pool may replace the generation. Others may be reading a
// stream that an operator named, and an app that declared a stream expects its history.
func rolls(l *layout.Layout, g *routing.Generation) bool {
	return g.KeepsAll() && g.Disposable() && l.QueueType() != routing.Stream
}

func (q *Queue) rollOver(ctx context.Context) error {
	v, l := q.vhost, q.Layout()
	g := &l.Generation
	if l.Old != nil || l.Swap != nil || !rolls(l, g) || v.log.Blocked() {
		return nil
	}
	due, behind := false, []string{}
	for _, group := range q.Groups() {
		positions, err := v.streams.Positions(ctx, *g, Position(l, g, group))
		if err != nil {
			return err
		}
		now := time.Now()
		due = due || slices.ContainsFunc(positions, func(p streambackend.Position) bool { return isWorthRolling(g, p, now) })
		if len(l.Groups) == 0 || slices.ContainsFunc(positions, func(p streambackend.Position) bool { return !hasCaughtUp(p, now) }) {
			behind = append(behind, group)
		}
	}
	if due && len(behind) > 0 {
		v.raise(problemDiskGrows, q.name, fmt.Sprintf("the stream's disk cannot be freed until the groups %q have read it", behind),
			"start their consumers, or drop them with `shardproxy offsets forget`")
		return nil
	}
	v.resolve(problemDiskGrows, q.name)
	if !due {
		return nil
	}
	return q.renew(ctx, l, routing.MarkRolled)
}

// releaseRolled gives up the drained streams that a roll has left behind.
func (q *Queue) releaseRolled(ctx context.Context) error {
	l := q.Layout()
	at := slices.IndexFunc(l.Kept, func(g routing.Generation) bool { return rolls(l, &g) })
	if at < 0 || l.Old != nil || !l.Generation.Has(routing.MarkRolled) {
		return nil
	}
	return q.vhost.log.Append(ctx, layout.Release{Ref: layout.Ref{Queue: q.name, Generation: l.Kept[at].ID}})
}
