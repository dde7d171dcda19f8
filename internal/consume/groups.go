package consume

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// registerTimeout is how long a consume waits for the log to learn of its
// group. An alarm blocks the log, and only consumers can clear one.
const registerTimeout = 2 * time.Second

var errTooManyGroups = fmt.Errorf("%w: %d groups on one queue", layout.ErrLimit, layout.MaxGroups)

// groupSpec is how one group reads a stream. Queues know one group only.
type groupSpec struct {
	role            role
	name            string
	start           routing.Start
	filter          []string
	matchUnfiltered bool
	// history is where a private consumer starts out.
	history []routing.Generation
	// joined lists the generations that were under way when a new group came.
	joined []string
	// visits marks a command's readers, which have no consumer.
	visits bool
}

func (q *Queue) defaultGroup() groupSpec {
	name, start := q.DefaultGroup()
	return groupSpec{name: name, start: start}
}

func (q *Queue) groupSpec(s *Subscription) (groupSpec, error) {
	l, spec := q.Layout(), groupSpec{name: s.Group}
	if s.Group == "" {
		spec = q.defaultGroup()
	}
	switch {
	case !l.Generation.Traits().Positions:
		return queueGroup(l, spec, s)
	case s.Start != nil && spec.name == "":
		spec = groupSpec{role: forPrivate, name: backend.PrivatePosition + sharded.NewID(), start: *s.Start}
	case s.Start != nil:
		spec.start = *s.Start
	case l.Generation.ID != l.ID && len(l.Groups) == 0:
		// These may be the consumers of the queue that the stream replaced.
		spec.start = routing.Start{}
	}
	return spec.filteredBy(s), nil
}

// queueGroup admits to queues the group that read the stream before them, so
// that its apps need no change.
func queueGroup(l *layout.Layout, spec groupSpec, s *Subscription) (groupSpec, error) {
	former := spec.filteredBy(s)
	if _, known := l.Groups[former.name]; known {
		return former, nil
	}
	if s.Group != "" {
		return spec, layout.ErrNoGroups
	}
	spec.name = l.GroupToJoin(spec.name)
	return spec, nil
}

func (spec groupSpec) filteredBy(s *Subscription) groupSpec {
	if len(s.Filter) > 0 {
		// What a filter skips counts as read, so each filter keeps its own position.
		spec.filter, spec.matchUnfiltered = slices.Sorted(slices.Values(s.Filter)), s.MatchUnfiltered
		digest := sha256.Sum256(fmt.Appendf(nil, "%q %t", spec.filter, spec.matchUnfiltered))
		spec.name += fmt.Sprintf("~%x", digest[:6])
	}
	return spec
}

// readsFromStart reports whether all that these shards ever held was meant for the group.
func (spec groupSpec) readsFromStart(l *layout.Layout, s *backend.Shards) bool {
	attached := slices.ContainsFunc(l.Generations(), func(g *routing.Generation) bool { return g.ID == s.ID && g.Attached })
	return s.HasGroups() && !attached && !slices.Contains(spec.joined, s.ID)
}

// introduce saves where a new group starts, and tells the log of the group,
// before the app hears that it consumes. Readers take a partition with no saved
// position from its first message, so nothing published later can be skipped.
func (q *Queue) introduce(ctx context.Context, spec *groupSpec) error {
	l, log, private := q.Layout(), q.VHost.Log, spec.role == forPrivate
	if _, known := l.Groups[spec.name]; known || !l.Generation.Traits().Positions {
		return nil
	}
	if !private && !hasRoomFor(l, spec.name) {
		return errTooManyGroups
	}
	// What is published before any group has come is meant for the default one.
	awaited := len(l.Groups) == 0 && spec.name == q.DefaultGroupName()
	for _, g := range l.Generations() {
		shards, start := l.ShardsOf(g), spec.start
		if !awaited {
			spec.joined = append(spec.joined, g.ID)
		}
		if private && shards.Streamed() {
			spec.history = append(spec.history, *g)
		} else if !shards.HasGroups() {
			continue
		}
		// An offset, or the last chunk, is a place in the newest generation.
		if g != &l.Generation && (start.Kind == routing.StartOffset || start.Kind == routing.StartLast) {
			start = routing.Start{Kind: routing.StartNext}
		}
		if start.Kind == routing.StartFirst {
			continue
		}
		if err := q.VHost.Positions(shards).Begin(ctx, shards, spec.name, start, false); err != nil {
			return fmt.Errorf("saving where the consumer starts: %w", err)
		}
	}
	if private || log.Blocked() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	// After any other failure, registerGroups keeps trying.
	if err := log.Append(ctx, layout.AddGroup{Queue: q.Name, Group: spec.name}); errors.Is(err, layout.ErrLimit) {
		return err
	}
	return nil
}

// registerGroups has the log remember the groups that read a stream here, so
// that a layout change waits for them. It catches what introduce could not.
func (q *Queue) registerGroups() {
	l := q.Layout()
	for _, g := range q.groups {
		switch _, known := l.Groups[g.spec.name]; {
		case known, !l.HasStream(), g.spec.role == forPrivate:
			g.registering = false
		case !hasRoomFor(l, g.spec.name):
			// Others took the last places first. Reading on, it would skip messages in a change.
			q.evictAll(g)
		case len(g.subscribers) > 0 && !g.registering:
			g.registering = true
			q.VHost.Tell(layout.AddGroup{Queue: q.Name, Group: g.spec.name})
		}
	}
}

// hasRoomFor reports whether the log knows a group, or could still take it.
func hasRoomFor(l *layout.Layout, group string) bool {
	_, known := l.Groups[group]
	return known || len(l.Groups) < layout.MaxGroups || !l.Generation.Traits().Positions
}

// moveOn takes a private consumer past a generation that it has finished. When no stream
// follows, it is cancelled: on a queue it would take messages away from the others.
func (q *Queue) moveOn(g *group) {
	read, ended := 0, 0
	g.eachShard(func(s *source, shard *consumerpool.Shard) {
		if !s.set.Leaving {
			read++
		}
		if !s.set.Leaving && s.state[shard.Index].ended {
			ended++
		}
	})
	if len(g.unread) > 0 && read > 0 && ended == read {
		g.unread = g.unread[1:]
		q.follow(g)
	}
	if len(g.unread) == 0 {
		q.evictAll(g)
	}
}
