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

// A group is warned about once its backlog is this near a limit.
const retentionWarningPercent = 80

// Retention warns of a group that a stream's retention is about to overtake. It lasts for one round.
type Retention struct {
	// MaxAge is what a broker policy sets on the shards, or 0.
	MaxAge time.Duration
	warned bool
	left   int
}

// Step implements Planner.
func (r *Retention) Step(v View, seen Observation) (actions []Action) {
	l := v.Layout
	switch seen := seen.(type) {
	case nil:
		for _, group := range l.StreamGroups(v.DefaultGroup) {
			for _, g := range l.StreamsOf(group, v.DefaultGroup) {
				if l.Old != nil || !g.Traits().External {
					actions = append(actions, countAll(l, g, group))
				}
			}
		}
		r.left = len(actions)
	case ShardsCounted:
		r.left--
		maxAge := cmp.Or(r.MaxAge, maxAgeOf(l, seen.Source.ID))
		shard := slices.IndexFunc(seen.Backlogs, func(b backend.Backlog) bool { return isNearRetention(maxAge, b, v.Now) })
		if shard >= 0 && !r.warned {
			r.warned = true
			return []Action{Report{status.RetentionNear,
				fmt.Sprintf("retention will soon remove messages of %q that group %q has not read", seen.Source.Names[shard], seen.Read.Group),
				"add consumers, or raise the stream's max-age and max-length-bytes with a broker policy"}}
		}
	default:
		return nil
	}
	if r.left == 0 && !r.warned {
		return []Action{Report{Code: status.RetentionNear}}
	}
	return actions
}

// maxAgeOf is how long a stream keeps messages, or 0 when no such limit is known.
func maxAgeOf(l *layout.Layout, id string) time.Duration {
	g := &l.Generation
	if old := l.Leaving(id); old != nil {
		g = &old.Generation
	}
	switch {
	case g.Traits().External:
		return StreamSettings(routing.StreamSettings{}, l.Arguments).MaxAge
	case g.Stream.MaxAge == 0 && g.Stream.MaxBytes == 0 && !g.Attached && !g.Bare():
		return routing.UnmarkedMaxAge
	}
	return g.Stream.MaxAge
}

func isNearRetention(maxAge time.Duration, b backend.Backlog, now time.Time) bool {
	if b.Messages == 0 {
		return false
	}
	if maxAge > 0 && now.Sub(b.NextTime) > maxAge/100*retentionWarningPercent {
		return true
	}
	// Once a stream has lost its start, its length shows how much it keeps.
	return b.First > 0 && uint64(b.Messages)*100 > (b.End-b.First)*retentionWarningPercent
}
