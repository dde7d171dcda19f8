package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// registerTimeout is how long a consume waits for the log to learn of its
// group. An alarm blocks the log, and only consumers can clear one.
const registerTimeout = 2 * time.Second

// maxReadings leaves room for the two that are never freed: the forwarder's and
// the usual group's.
const maxReadings = layout.MaxGroups + 2

var errTooManyGroups = fmt.Errorf("%w: %d groups on one queue", layout.ErrLimit, layout.MaxGroups)

// introduce saves where a new group starts, and tells the log of the group,
// before the app hears that it consumes. Readers take a partition with no saved
// position from its first message, so nothing published later can be skipped.
func (q *Queue) introduce(ctx context.Context, spec *groupSpec) error {
	l, log := q.Layout(), q.vhost.log
	if _, known := l.Groups[spec.name]; known || l.Generation.Backend != routing.Stream {
		return nil
	}
	if !spec.private && !hasRoomFor(l, spec.name) {
		return errTooManyGroups
	}
	// What is published before any group has come is meant for the usual one.
	awaited := len(l.Groups) == 0 && spec.name == q.DefaultGroup()
	for _, g := range l.Generations() {
		if !awaited {
			spec.joined = append(spec.joined, g.ID)
		}
		if g.Backend != routing.Stream && (!spec.private || !isStreamed(l, g)) {
			continue
		}
		start := spec.start
		// An offset, or the last chunk, is a place in the newest generation.
		if g != &l.Generation && (start.Kind == routing.StartOffset || start.Kind == routing.StartLast) {
			start = routing.Start{Kind: routing.StartNext}
		}
		if spec.private {
			spec.history = append(spec.history, *g)
		}
		if start.Kind == routing.StartFirst {
			continue
		}
		if err := q.vhost.streams.Begin(ctx, *g, spec.name, start, false); err != nil {
			return fmt.Errorf("saving where the consumer starts: %w", err)
		}
	}
	if !spec.private && !log.Blocked() {
		ctx, cancel := context.WithTimeout(ctx, registerTimeout)
		defer cancel()
		// After any other failure, registerGroups keeps trying.
		err := log.Append(ctx, layout.AddGroup{Queue: q.name, Group: spec.name})
		if errors.Is(err, layout.ErrLimit) {
			return err
		}
	}
	return nil
}

// hasRoomFor reports whether the log knows a group, or could still take it.
func hasRoomFor(l *layout.Layout, group string) bool {
	_, known := l.Groups[group]
	return known || len(l.Groups) < layout.MaxGroups || l.Generation.Backend != routing.Stream
}

// isOwed reports whether all that a generation ever held was meant for the group.
func (s *groupSpec) isOwed(g *routing.Generation) bool {
	return g.Backend == routing.Stream && !g.Attached && !slices.Contains(s.joined, g.ID)
}

// walkTrail returns the one generation that a private reading reads now. No
// layout change waits for it, so it finishes each old stream in its own time.
func (r *reading) walkTrail(l *layout.Layout) []*routing.Generation {
	if last := len(r.trail) - 1; last >= 0 && l.Generation.Backend == routing.Stream && r.trail[last].ID != l.Generation.ID {
		r.trail = append(r.trail, l.Generation)
	}
	r.trail = slices.DeleteFunc(r.trail, func(g routing.Generation) bool {
		kept := slices.ContainsFunc(l.Kept, func(kept routing.Generation) bool { return kept.ID == g.ID })
		return !kept && g.Backend == routing.Stream && g.ID != l.Generation.ID && (l.Old == nil || l.Old.Generation.ID != g.ID)
	})
	if len(r.trail) == 0 {
		return nil
	}
	return []*routing.Generation{&r.trail[0]}
}

func followPrivate(f *feed, l *layout.Layout) {
	id := f.generation.ID
	written := id == l.Generation.ID || l.Old != nil && l.Old.Generation.ID == id && l.Old.Round() == 0
	for _, shard := range f.unit.Shards {
		if shard.SetGate(true); !written {
			shard.WantEnd(layout.Drained)
		}
	}
}

// moveOn takes a private reading past a generation that it has finished. When
// no stream follows, its consumer is cancelled: on a queue it would take
// messages away from the others.
func (r *reading) moveOn() {
	finished := func(f *feed) bool { return !f.leaving && len(f.ended) == f.generation.Shards }
	if len(r.trail) > 0 && slices.ContainsFunc(r.feeds, finished) {
		r.trail = r.trail[1:]
		r.follow(r.queue.Layout())
		r.ClaimChanged()
	}
	if len(r.trail) == 0 {
		r.evictAll()
	}
}

func (r *reading) evictAll() {
	for s := range r.queue.subscribers {
		if s.reading == r {
			s.evict()
		}
	}
}

// isSpent reports whether nothing needs the reading any more. The usual group's
// stays: purges name its messages by their sequence, which must not start over.
func (r *reading) isSpent() bool {
	return r.subscribers == 0 && r.forwarder == nil && r.group.Idle() && r.spec.name != r.queue.DefaultGroup()
}
