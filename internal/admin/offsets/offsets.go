// Package offsets shows and moves the positions of a stream's groups.
package offsets

import (
	"context"
	"errors"
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// Place is where a group stands in one partition.
type Place struct {
	Partition string
	backend.Backlog
}

// Group is one group of a queue that has streams.
type Group struct {
	Queue *sharded.Queue
	Name  string
}

// collect asks about each stream in which the group has a position, the old one first.
func (g Group) collect(l *layout.Layout, ask func(backend.Shards) ([]backend.Backlog, error)) (places []Place, err error) {
	for _, generation := range l.StreamsOf(g.Name, g.Queue.DefaultGroupName()) {
		shards := l.ShardsOf(generation)
		backlogs, err := ask(shards)
		if err != nil {
			return nil, err
		}
		for shard, b := range backlogs {
			places = append(places, Place{shards.Names[shard], b})
		}
	}
	return places, nil
}

// Places returns the group's saved positions.
func (g Group) Places(ctx context.Context) ([]Place, error) {
	return g.collect(g.Queue.Layout(), func(s backend.Shards) ([]backend.Backlog, error) { return g.Queue.Backlogs(ctx, s, g.Name) })
}

// Reset moves the group, and says where it then stands. The positions are saved
// under a new epoch, which no reader can overwrite, and count from the one
// record that names it. So a reset is made in all partitions or in none.
func (g Group) Reset(ctx context.Context, to routing.Start, dryRun bool) ([]Place, error) {
	v, l, epoch, skips := g.Queue.VHost, g.Queue.Layout(), sharded.NewID(), to.Kind == routing.StartNext
	if !skips && slices.ContainsFunc(l.Streams(), func(stream *routing.Generation) bool { return stream != &l.Generation }) {
		return nil, errors.New("a layout change is under way; until it ends, a group can only skip to `next`")
	}
	_, hasRead := l.Groups[g.Name]
	places, err := g.collect(l, func(s backend.Shards) ([]backend.Backlog, error) {
		backlogs, err := v.Positions(s).Preview(ctx, s, to)
		switch {
		case err != nil, dryRun:
		case s.HasGroups():
			err = v.Positions(s).Begin(ctx, s, layout.PositionIn(g.Name, epoch), to, hasRead && !skips)
		default:
			// The app's own stream has no epochs.
			err = v.Positions(s).Seek(ctx, s, "", to)
		}
		return backlogs, err
	})
	if err != nil || dryRun {
		return places, err
	}
	return places, v.Log.Append(ctx, layout.AddGroup{Queue: l.Name, Group: g.Name, Epoch: epoch})
}

// Forget ends the waiting for the group. Should it come back, it may get messages
// again, but it skips none of the current generation.
func (g Group) Forget(ctx context.Context) error {
	v, l := g.Queue.VHost, g.Queue.Layout()
	if slices.ContainsFunc(l.OldStreams(), func(old *layout.Old) bool { return len(old.Rounds) == 1 && old.Rounds[g.Name] != nil }) {
		return errors.New("no other group reads the old shards; to give up their messages, reset this one to `next`")
	}
	// Without its epoch, the group would find the position from before its reset.
	if s := l.ShardsOf(&l.Generation); l.Groups[g.Name] != "" && s.HasGroups() {
		if err := v.Positions(s).Seek(ctx, s, g.Name, routing.Start{}); err != nil {
			return err
		}
	}
	return v.Log.Append(ctx, layout.RemoveGroup{Queue: l.Name, Group: g.Name})
}
