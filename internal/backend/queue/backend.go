package queue

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/routing"
)

// Backend serves classic and quorum shards, and the queues of others that sidecars read.
type Backend struct {
	Dialer    *rabbit.Dialer
	VHost     string
	Topology  *rabbit.Topology
	Publisher *Publisher
	Logger    *slog.Logger

	links    linkPool
	standbys standbys
	// fences holds the names of the queues whose fence a reader here has, or is trying.
	// An exclusive queue does not keep out its own connection.
	fences sync.Map
	// deleteWaits has, for each fence of a Delete, since when a rival has held it.
	deleteWaits sync.Map
	// upgraded caches the answer of isUpgraded, once the broker has given it.
	upgraded struct {
		sync.Mutex
		answer *bool
	}

	// turnPatience replaces rabbit.TurnPatience in tests.
	turnPatience time.Duration
}

// Name implements backend.Backend. Only a super stream can have a name of the user's choice.
func (*Backend) Name(_ context.Context, g *routing.Generation, queue, _ string) error {
	g.Base = routing.Stem(queue) + g.ID
	return nil
}

// Needs implements backend.Backend.
func (*Backend) Needs(g *routing.Generation) (channels, queues int) {
	if g.Has(routing.MarkGuarded) {
		// Each reader has a fence, and one more channel to hold it.
		return 2 * g.Shards, g.Shards
	}
	return g.Shards, 0
}

// Cut implements backend.Backend.
func (b *Backend) Cut(ctx context.Context, g *routing.Generation) error {
	if g.Traits().External {
		return nil
	}
	return b.Topology.DeleteExchanges(ctx, g.ShardNames()...)
}

// Count implements backend.Backend. A shard's front queue counts as part of it.
func (b *Backend) Count(ctx context.Context, s backend.Shards, _ string, which []int) ([]backend.Backlog, error) {
	var names []string
	for _, set := range [][]string{s.Names, s.Fronts} {
		for i := 0; i < len(which) && set != nil; i++ {
			names = append(names, set[which[i]])
		}
	}
	queues, err := b.Topology.InspectAll(ctx, names)
	backlogs := make([]backend.Backlog, len(which))
	for i, shown := range queues {
		backlog := &backlogs[i%len(which)]
		backlog.Messages, backlog.Readers = backlog.Messages+int64(shown.Messages), max(backlog.Readers, shown.Consumers)
		backlog.Gone = queues[i%len(which)].Name == ""
	}
	return backlogs, err
}

// Purge implements backend.Backend.
func (b *Backend) Purge(ctx context.Context, s backend.Shards, _ []string) (backend.Purged, error) {
	return backend.Purged{}, b.Topology.Purge(ctx, slices.Concat(s.Names, s.Fronts))
}

// NewWriter implements backend.Backend. All writers share the publisher's account.
func (b *Backend) NewWriter(g *routing.Generation, _ *budget.Account) backend.Writer {
	return &writer{sender: sender{publisher: b.Publisher}, exchanges: g.ShardNames()}
}

// Blocked implements backend.Backend.
func (b *Backend) Blocked() bool { return b.Publisher.Blocked() }

func (b *Backend) logger() *slog.Logger { return cmp.Or(b.Logger, slog.Default()) }
