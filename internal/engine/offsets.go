package engine

import (
	"context"
	"errors"
	"maps"
	"slices"

	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

var errResetInChange = errors.New("a layout change is under way; until it ends, a group can only skip to `next`")

// Place is where a group stands in one partition.
type Place struct {
	Partition string
	streambackend.Position
}

// DefaultGroup names the group of consumers that name none.
func (q *Queue) DefaultGroup() string { return q.defaultGroup().name }

func streamsOf(l *layout.Layout) []*routing.Generation {
	return slices.DeleteFunc(l.Generations(), func(g *routing.Generation) bool { return !isStreamed(l, g) })
}

// Groups lists the groups that have read the queue, or the default one before
// any has. It is nil for a queue that has no streams.
func (q *Queue) Groups() []string {
	switch l := q.Layout(); {
	case len(streamsOf(l)) == 0:
		return nil
	case len(l.Groups) > 0:
		return slices.Sorted(maps.Keys(l.Groups))
	}
	return []string{q.DefaultGroup()}
}

// ownStreams lists the streams in which a group's position is its alone to move.
// The app's own stream has one position, which belongs to the usual consumers.
func (q *Queue) ownStreams(l *layout.Layout, group string) []*routing.Generation {
	_, hasRead := l.Groups[group]
	ownsShared := group == q.DefaultGroup() || hasRead && len(l.Groups) == 1
	return slices.DeleteFunc(streamsOf(l), func(g *routing.Generation) bool { return g.Backend != routing.Stream && !ownsShared })
}

func addPlaces(places []Place, g *routing.Generation, positions []streambackend.Position) []Place {
	for shard, position := range positions {
		places = append(places, Place{g.ShardName(shard), position})
	}
	return places
}

// Places returns a group's saved positions, those in an old generation first.
func (q *Queue) Places(ctx context.Context, group string) (places []Place, err error) {
	l := q.Layout()
	for _, g := range q.ownStreams(l, group) {
		positions, err := q.vhost.streams.Positions(ctx, *g, Position(l, g, group))
		if err != nil {
			return nil, err
		}
		places = addPlaces(places, g, positions)
	}
	return places, nil
}

// Reset moves a group, and says where it then stands. The positions are saved
// under a new epoch, which no reader can overwrite, and count from the one
// record that names it. So a reset is made in all partitions or in none.
func (q *Queue) Reset(ctx context.Context, group string, to routing.Start, dryRun bool) (places []Place, err error) {
	l, streams, epoch := q.Layout(), q.vhost.streams, newID()
	skips := to.Kind == routing.StartNext
	if !skips && l.Old != nil && isStreamed(l, &l.Old.Generation) {
		return nil, errResetInChange
	}
	_, hasRead := l.Groups[group]
	for _, g := range q.ownStreams(l, group) {
		positions, err := streams.Preview(ctx, *g, to)
		switch {
		case err != nil, dryRun:
		case g.Backend == routing.Stream:
			err = streams.Begin(ctx, *g, positionIn(group, epoch), to, hasRead && !skips)
		default:
			// The app's own stream has no epochs.
			err = streams.Seek(ctx, *g, "", to, nil)
		}
		if err != nil {
			return nil, err
		}
		places = addPlaces(places, g, positions)
	}
	if dryRun {
		return places, nil
	}
	return places, q.vhost.log.Append(ctx, layout.AddGroup{Queue: q.name, Group: group, Epoch: epoch})
}

// Forget ends the waiting for a group. Should it come back, it may get messages
// again, but it skips none of the current generation.
func (q *Queue) Forget(ctx context.Context, group string) error {
	l := q.Layout()
	if l.Old != nil && l.Old.Generation.Backend == routing.Stream && len(l.Old.Rounds) == 1 && l.Old.Rounds[group] != nil {
		return errors.New("no other group reads the old shards; to give up their messages, reset this one to `next`")
	}
	// Without its epoch, the group would find the position from before its reset.
	if l.Groups[group] != "" && l.Generation.Backend == routing.Stream {
		if err := q.vhost.streams.Seek(ctx, l.Generation, group, routing.Start{}, nil); err != nil {
			return err
		}
	}
	return q.vhost.log.Append(ctx, layout.RemoveGroup{Queue: q.name, Group: group})
}
