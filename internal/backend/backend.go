// Package backend is all that the rest of a sidecar knows of a kind of shard. Its
// subpackages implement Backend, and routing.Traits lists how they differ.
package backend

import (
	"context"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/routing"
)

var (
	// ErrGone reports that a shard does not exist on the broker.
	ErrGone = errors.New("the shard does not exist")
	// ErrUnroutable reports a message that reached no queue.
	ErrUnroutable = errors.New("the message reached no queue")
	// ErrNacked reports a message that a queue refused, as a full one may.
	ErrNacked = errors.New("the broker refused the message")
)

// Backend covers the whole life of one kind of shard, in one vhost. It is safe for
// concurrent use, and every call is safe to repeat, also beside another sidecar's.
type Backend interface {
	// Name gives a generation that has its ID the Base of its shards' names. With a
	// name of the user's choice it takes that, and attaches to shards that have it already.
	Name(ctx context.Context, g *routing.Generation, queue, chosen string) error
	// Needs says how many more channels and queues a sidecar takes to read and write a generation.
	Needs(g *routing.Generation) (channels, queues int)
	// Make declares the shards that are missing. The arguments are those of the app's queue.
	Make(ctx context.Context, g *routing.Generation, arguments wire.Table) error
	// Repair is Make for shards that are being published to.
	Repair(ctx context.Context, g *routing.Generation, arguments wire.Table) error
	// Cut makes sure that nothing more can be published to the shards, where the backend can.
	Cut(ctx context.Context, g *routing.Generation) error
	// Delete removes the shards with their messages.
	Delete(ctx context.Context, g *routing.Generation) error

	// Count asks about some of the shards, for the group that saves its place under position.
	Count(ctx context.Context, s Shards, position string, which []int) ([]Backlog, error)
	// Purge removes the waiting messages, or moves these positions past them.
	Purge(ctx context.Context, s Shards, positions []string) (Purged, error)

	// NewSource and NewWriter connect when they are first used.
	NewSource(s Shards, options SourceOptions) Source
	NewWriter(g *routing.Generation, account *budget.Account) Writer
	// Blocked reports whether an alarm on the broker holds back a writer.
	Blocked() bool
}

// Positions is a Backend whose traits include Positions.
type Positions interface {
	// Begin saves where a group starts, in the partitions where it has no position.
	// With replays, all that they hold once it reads them comes as redelivered.
	Begin(ctx context.Context, s Shards, position string, at routing.Start, replays bool) error
	// Seek overwrites a group's positions. None of its readers may be active.
	Seek(ctx context.Context, s Shards, position string, to routing.Start) error
	// Preview describes each partition as a group would find it that began at a place.
	Preview(ctx context.Context, s Shards, at routing.Start) ([]Backlog, error)
}

// PrivatePosition starts the position of a consumer that has no group. Retention may erase those.
const PrivatePosition = "shardproxy-private-"

// Backlog is what the broker says of one shard.
type Backlog struct {
	// Messages are those that are ready on a queue, and those that are not acked on a
	// stream. A large count on a stream includes the offsets that saved positions took.
	Messages int64
	// Readers is known only for a queue.
	Readers int
	// Gone says that the shard does not exist.
	Gone bool
	Position
}

// Position is where a group stands in one partition.
type Position struct {
	// First is the oldest offset, and End the one after the newest message.
	First, End uint64
	// Next is the first offset that is not acked. It is First for a new group,
	// and below First when retention overtook the group.
	Next  uint64
	Saved bool
	// Bytes estimates the partition's size from its first and last chunks.
	Bytes uint64
	// These say when the oldest message, the one at Next and the newest were written.
	// They are zero when there is no such message.
	FirstTime, NextTime, LastTime time.Time
}

// Purged says where a purge of streams ended, so that live readers can drop what lies before.
type Purged struct {
	// Ends holds each partition's first survivor. It is nil for queues.
	Ends []uint64
	// Written is when the newest purged message was stored, in the broker's Unix milliseconds.
	Written int64
}

// SourceOptions say who reads. A backend ignores those that it has no use for.
type SourceOptions struct {
	// Account is waited on before each read. The sinks charge it.
	Account *budget.Account
	// Blocked hears why FindEnd cannot go on, and "" when it can again.
	Blocked func(shard int, reason string)

	// Position is the name under which the group's place is saved. With none saved, it reads everything.
	Position string
	// Filter lists the filter values to deliver; none means every message.
	Filter []string
	// MatchUnfiltered adds the messages that have no filter value.
	MatchUnfiltered bool
	// FromStart says that the group was to read the partitions from their very start,
	// so that retention can overtake it before it has saved a position.
	FromStart bool
	// Overtaken is told when retention removed what was not read. It must not block.
	Overtaken func(shard int)

	// ReadsPastEnd has a reader of the real queue go on delivering after ReachedEnd, for a sink that holds back what follows.
	ReadsPastEnd bool
	// OlderPeers says whether readers with a fixed window may follow these. It may be nil.
	OlderPeers func() bool
	// WantsFront says whether a reader that closes now should use its front queue.
	WantsFront func() bool
	// Repack makes the copy of a message for a front queue, as the next reader must get it.
	Repack func(shard int, d Delivery) wire.Message
}
