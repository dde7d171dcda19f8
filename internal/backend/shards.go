package backend

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

// Shards are queues or partitions that are read, counted and purged together: those of
// a generation, or those of an inlet. A layout says how they are to be read.
type Shards struct {
	// ID is the generation's or the inlet's. Notes are filed under it.
	ID    string
	Names []string
	// Backend holds the messages. For an app's own stream, that is the stream backend.
	Backend routing.Backend
	// Prefetch is how many messages a reader reads ahead at most.
	Prefetch int
	// Filter gives a message's filter value.
	Filter routing.Key

	// External says that the queues are not ours, so that nothing of ours may be put into them.
	External bool
	// RealQueue says that bindings go on filling the queue, so that it may never run empty.
	RealQueue bool
	// Quorum says that the queues are quorum queues, whoever made them.
	Quorum bool
	// DisconnectedTimeout is how long a quorum queue keeps the messages of a consumer whose node is lost, or 0 for the broker's default.
	DisconnectedTimeout time.Duration
	// DropsReturns says that the delivery limit is 0, so that the queue gives up on whatever a reader hands back.
	DropsReturns bool
	// Bare says that the shards have none of the queue's settings, and dead-letter to the dead queue.
	Bare bool
	// Fenced readers take turns by an exclusive queue, in place of a single active consumer.
	Fenced bool
	// Shared says that every sidecar reads the queue, as ordinary consumers would.
	Shared bool
	// Fronts names each shard's front queue, where a delivery limit calls for them.
	Fronts []string
	// Census, when set, names a queue whose consumers count the sidecars' readers.
	Census string
	// Side says that the queue is a side queue.
	Side bool
	// Final says that nothing more is published, and that a count of 0 will be taken for the end.
	Final bool
	// CarriesOffsets says that the queue holds copies of a stream's messages, each with its offset.
	CarriesOffsets bool
	// Purged is where the last purge of a stream ended.
	Purged Purged
}

// ShardsOf describes a generation's shards as far as the generation alone tells.
func ShardsOf(g *routing.Generation) Shards {
	traits := g.Traits()
	s := Shards{
		ID: g.ID, Names: g.ShardNames(), Backend: g.Backend, Prefetch: g.Prefetch, Filter: g.Stream.Filter,
		External: traits.External, RealQueue: traits.RealQueue, Quorum: g.Backend == routing.Quorum, Fenced: traits.External, Bare: g.Bare(),
	}
	if g.Has(routing.MarkGuarded) {
		s.Fenced = true
		for _, name := range s.Names {
			s.Fronts = append(s.Fronts, name+"-front")
		}
	}
	return s
}

// RealQueueFront names the front queue that the real queue has while a generation takes it over.
func RealQueueFront(queue, generation string) string {
	id, _, _ := strings.Cut(generation, ".")
	return routing.Stem(queue) + id + "-front"
}

// Fence names the exclusive queue by which sidecars take turns at a queue. It must be the same in every release.
func Fence(queue string) string {
	sum := sha256.Sum256([]byte(queue))
	return routing.Prefix + "fence." + hex.EncodeToString(sum[:16])
}

// Streamed reports whether the shards are read by position, so that messages outlast their acks.
func (s *Shards) Streamed() bool { return s.Backend.Traits().Positions }

// HasGroups reports whether each group has a position of its own. An app's own stream has one for all.
func (s *Shards) HasGroups() bool { return s.Streamed() && !s.External }

// All lists the index of every shard.
func (s *Shards) All() []int {
	all := make([]int, len(s.Names))
	for i := range all {
		all[i] = i
	}
	return all
}
