// Package layout is the control log's meaning: its records, and the pure fold
// that turns them into the state that every sidecar of a vhost agrees on.
//
// A State and all that it points to never change once Apply has returned them.
package layout

import (
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Spec is what a layout change may set.
type Spec struct {
	Kind       routing.Kind       `json:"kind"`
	Generation routing.Generation `json:"generation"`

	Order routing.Order `json:"order"`
	// MaxDeliveries is 0 for no limit.
	MaxDeliveries int           `json:"max_deliveries,omitempty"`
	RetryDelay    time.Duration `json:"retry_delay,omitempty"`

	// Arguments are the queue's own merged with its broker policies, as last read.
	// Unknown says that nothing told us them, so some may be missing.
	Arguments wire.Table `json:"arguments,omitempty"`
	Unknown   bool       `json:"unknown,omitempty"`
	// PolicyArguments are those that a policy gave, kept for whoever lacks its file.
	PolicyArguments wire.Table `json:"policy_arguments,omitempty"`
	// Declared is the app's own queue.declare, once one has been seen.
	Declared *Declaration `json:"declared,omitempty"`

	// Inlets are the real queues whose messages are forwarded to the shards.
	Inlets []string `json:"inlets,omitempty"`
	// ExchangeType is what the broker has for an exchange layout, when known.
	ExchangeType string `json:"exchange_type,omitempty"`

	// Revision counts amendments and swaps. A record whose Spec was copied before
	// the latest would undo it, and is stale.
	Revision int `json:"revision,omitempty"`
}

// Declaration is a queue as an app declared it.
type Declaration struct {
	Durable   bool       `json:"durable,omitempty"`
	Arguments wire.Table `json:"arguments,omitempty"`
}

// QueueType is the type of queue that the app believes it has, or "".
func (s *Spec) QueueType() routing.QueueType {
	return routing.QueueType(s.Arguments.Text("x-queue-type"))
}

// DeclaredArguments are those of the app's own declare, or nil when none has been seen.
func (s *Spec) DeclaredArguments() wire.Table {
	if s.Declared == nil {
		return nil
	}
	return s.Declared.Arguments
}

// Layout is one sharded queue.
type Layout struct {
	Name string `json:"name"`
	// ID tells the queue from an earlier one of the same name.
	ID string `json:"id"`
	Spec
	// Old is the generation being left, or the oldest of several.
	Old *Old `json:"old,omitempty"`
	// Superseded lists those that came after Old and were replaced before it was retired, the oldest first.
	Superseded []*Old `json:"superseded,omitempty"`
	// Swap is the replacement of inlets that is under way.
	Swap *Swap `json:"swap,omitempty"`
	// Kept lists the super streams of earlier generations, which go only on request.
	Kept []routing.Generation `json:"kept,omitempty"`

	// Groups holds the groups that have read the stream, each with the epoch of
	// its saved positions. Resetting them starts a new epoch.
	Groups map[string]string `json:"groups,omitempty"`
	// Exclusive is the writer that has an exclusive consumer.
	Exclusive string `json:"exclusive,omitempty"`
	Purge     *Purge `json:"purge,omitempty"`
	// Failures carries the counts of failing messages from reader to reader.
	Failures []Failure `json:"failures,omitempty"`

	// size is its share of a snapshot, in bytes.
	size int
}

// Purge says which messages a queue.purge removed from readers' hands.
type Purge struct {
	// Through is, for each member, the last message that it had read.
	Through map[string]uint64 `json:"through,omitempty"`
	// Offsets is, for each stream generation, each partition's first survivor.
	Offsets map[string][]uint64 `json:"offsets,omitempty"`
	// Written is when the newest purged stream message was stored, in the broker's
	// Unix milliseconds. A partition that is made again starts its offsets over.
	Written int64 `json:"written,omitempty"`
}

// Failure counts the failed deliveries of the message with this fingerprint.
type Failure struct {
	Fingerprint string `json:"fingerprint"`
	Count       int    `json:"count"`
}

// Rounds of reading an old shard to its end.
const (
	// Drained ends the first round. It opens the gate, so consumers may read the new shards of its keys.
	Drained = 1
	// Emptied ends the second, which starts when nothing can be published to the shard. It may then be deleted.
	Emptied = 2
)

// Old is a generation on its way out.
type Old struct {
	Generation routing.Generation `json:"generation"`
	Arguments  wire.Table         `json:"arguments,omitempty"`
	// Finer says that no new key spans two old keys, so the new one can dispatch
	// this generation's backlog.
	Finer bool `json:"finer,omitempty"`
	// Forced lets consumers read the new shards at once, at the cost of order.
	Forced bool `json:"forced,omitempty"`
	// Writers may still have unconfirmed publishes to it.
	Writers []string `json:"writers,omitempty"`
	// Rounds holds, for each group that must finish, each shard's last full round.
	Rounds map[string][]byte `json:"rounds"`
	// Cut says that nothing can be published to it any more.
	Cut bool `json:"cut,omitempty"`
	// Cancelled says that the change which made it was cancelled.
	Cancelled bool `json:"cancelled,omitempty"`
}

// RoundsFor names the entry of Rounds that a group's readers fill. Only a
// stream is read by each group for itself.
func (o *Old) RoundsFor(group string) string {
	if o.Generation.Traits().Positions {
		return group
	}
	return ""
}

// Done is the last round that a group has completed on a shard. The change
// does not wait for a group that the log does not know.
func (o *Old) Done(group string, shard int) int {
	rounds, needed := o.Rounds[o.RoundsFor(group)]
	if !needed {
		return Emptied
	}
	return int(rounds[shard])
}

// Round is the round that readers should work on now, or 0.
func (o *Old) Round() int {
	switch {
	case len(o.Writers) > 0:
		return 0
	case o.Cut:
		return Emptied
	}
	return Drained
}

// Reached reports whether every group has completed the round on every shard.
func (o *Old) Reached(round int) bool {
	for _, rounds := range o.Rounds {
		if int(slices.Min(rounds)) < round {
			return false
		}
	}
	return true
}

// Finished reports whether the generation can be retired. External queues live
// on as inlets, so nothing that arrives in them later is lost.
func (o *Old) Finished() bool {
	return o.Reached(Emptied) || o.Generation.Traits().External && o.Reached(Drained)
}

// Gates reports which shards of the current generation a group may read.
func (l *Layout) Gates(group string) []bool { return l.GatesOf(&l.Generation, group) }

// GatesOf is Gates for any live generation. A shard waits for all that came before its own.
func (l *Layout) GatesOf(g *routing.Generation, group string) []bool {
	open := slices.Repeat([]bool{true}, g.Shards)
	for _, old := range l.Olds() {
		if old.Generation.ID == g.ID {
			break
		}
		if old.Forced {
			continue
		}
		for shard, unblocked := range old.unblocks(g, group) {
			open[shard] = open[shard] && unblocked
		}
	}
	return open
}

func (o *Old) unblocks(next *routing.Generation, group string) []bool {
	awaited := []string{o.RoundsFor(group)}
	if !next.Traits().Positions {
		// Queues have one set of consumers, whichever group read the backlog.
		awaited = slices.Collect(maps.Keys(o.Rounds))
	}
	needed := byte(Drained)
	if next.Traits().RealQueue && !o.Generation.Traits().External {
		// Until the cut, a move can put the real queue's oldest messages into shards that were drained.
		needed = Emptied
	}
	return routing.Unblocked(&o.Generation, next, func(shard int) bool {
		return !slices.ContainsFunc(awaited, func(group string) bool {
			// A group that the log has yet to learn of has read nothing.
			rounds := o.Rounds[group]
			return rounds == nil || rounds[shard] < needed
		})
	})
}

// HasStream reports whether any live generation is a stream.
func (l *Layout) HasStream() bool { return l.Generation.Traits().Positions || len(l.OldStreams()) > 0 }

// GroupToJoin is the group as which a new consumer reads while a stream becomes queues.
// It will share the queues with that group, so it shares the backlog too.
func (l *Layout) GroupToJoin(group string) string {
	streams := l.OldStreams()
	if l.Generation.Traits().Positions || len(streams) == 0 || streams[0].Rounds[group] != nil || len(streams[0].Rounds) == 0 {
		return group
	}
	return slices.Min(slices.Collect(maps.Keys(streams[0].Rounds)))
}

// Generations lists the live generations, the oldest first.
func (l *Layout) Generations() []*routing.Generation {
	generations := make([]*routing.Generation, 0, 2)
	for _, old := range l.Olds() {
		generations = append(generations, &old.Generation)
	}
	return append(generations, &l.Generation)
}

// IsLive reports whether a generation is the current one, or on its way out.
func (l *Layout) IsLive(generation string) bool {
	return l.Generation.ID == generation || l.Leaving(generation) != nil
}

// Has reports whether a generation is, or as far as is known was, the queue's.
func (l *Layout) Has(generation string) bool {
	is := func(g routing.Generation) bool { return g.ID == generation }
	return l.ID == generation || l.IsLive(generation) || slices.ContainsFunc(l.Kept, is)
}

// Unsharded reports whether the queue is an ordinary one again.
func (l *Layout) Unsharded() bool {
	return l.Generation.Traits().RealQueue && l.Old == nil && !l.AwaitsTakeOver()
}

// AwaitsTakeOver reports whether the queue is an ordinary one only for as long
// as it has consumers that bypass the sidecars.
func (l *Layout) AwaitsTakeOver() bool { return l.Generation.Has(routing.MarkAwaiting) }

// Unsharding reports whether shards are being left for the real queue.
func (l *Layout) Unsharding() bool {
	return l.Generation.Traits().RealQueue && l.Old != nil && !l.Old.Generation.Traits().External
}

// CallsOffTakeOver reports whether a change leads from the real queue straight to the real queue, so that no message has to move.
func (l *Layout) CallsOffTakeOver() bool {
	return l.Generation.Traits().RealQueue && len(l.Olds()) == 1 && l.Old.Generation.Traits().RealQueue
}

// Moving reports whether the old shards' messages are being moved into the real
// queue, in place of being delivered from the shards.
func (l *Layout) Moving() bool { return l.Unsharding() && l.Old.Forced }

// HasRealQueue reports whether the broker has a queue of the logical name, and
// so can answer the app's calls about it.
func (l *Layout) HasRealQueue() bool {
	return l.Kind == routing.KindQueue || l.Generation.Traits().RealQueue || slices.Contains(l.Inlets, l.Name)
}

// Exchange is the exchange through which apps publish to the queue.
func (l *Layout) Exchange() string {
	if l.Kind == routing.KindExchange {
		return l.Name
	}
	return ""
}

// ParkingQueue takes the messages that are out of tries and have nowhere to go.
// It outlives the layout, so that deleting a queue loses none of them.
func ParkingQueue(name string) string { return routing.Stem(name) + "parked" }
