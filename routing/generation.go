package routing

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/twmb/murmur3"
)

// Limits and defaults of a generation.
const (
	DefaultShards = 8
	MaxShards     = 1024
	MaxWeight     = 100
	MaxPrefetch   = 65535

	// hashSeed is the official stream clients'. Placement depends on it for good.
	hashSeed = 104729
)

// Generation is one set of shards and the rule that places keys on them.
// It is stored in the control log.
type Generation struct {
	// ID is random, so that no name is ever used twice.
	ID      string  `json:"id"`
	Backend Backend `json:"backend"`
	Shards  int     `json:"shards"`
	Weights []int   `json:"weights,omitempty"`
	Key     Key     `json:"key"`
	// Prefetch is the same for every reader: a quorum queue reorders what
	// readers with different windows hand back.
	Prefetch int `json:"prefetch"`
	// Base is the super stream's name, and the start of each shard's name.
	Base string `json:"base,omitempty"`
	// Queues names the shards when they do not follow from Base.
	Queues []string `json:"queues,omitempty"`
	// BindingKeys are those of a super stream that routes by name, not by hash.
	BindingKeys []string `json:"binding_keys,omitempty"`
	// Attached marks a super stream that somebody else made.
	Attached bool           `json:"attached,omitempty"`
	Stream   StreamSettings `json:"stream,omitzero"`
}

// Traits are those of the generation's backend.
func (g *Generation) Traits() Traits { return g.Backend.Traits() }

// DefaultPrefetch keeps the sum of the readers' windows moderate.
func DefaultPrefetch(shards int) int { return min(1000, max(100, 16000/shards)) }

// Validate says why the generation cannot exist.
func (g *Generation) Validate() error {
	switch {
	case g.Shards < 1 || g.Shards > MaxShards:
		return fmt.Errorf("shards must be from 1 to %d, not %d", MaxShards, g.Shards)
	case len(g.Key) == 0:
		return errors.New("a key is needed")
	case g.Prefetch < 1 || g.Prefetch > MaxPrefetch:
		return fmt.Errorf("prefetch must be from 1 to %d, not %d", MaxPrefetch, g.Prefetch)
	case len(g.Weights) > 0 && g.Traits().Positions:
		return errors.New("streams take no weights: other stream clients would place keys differently")
	case len(g.Weights) > 0 && len(g.Weights) != g.Shards:
		return fmt.Errorf("%d weights were given for %d shards", len(g.Weights), g.Shards)
	case len(g.Queues) > 0 && len(g.Queues) != g.Shards:
		return fmt.Errorf("%d queues were named for %d shards", len(g.Queues), g.Shards)
	case len(g.BindingKeys) > g.Shards:
		return fmt.Errorf("%d binding keys were given for %d shards", len(g.BindingKeys), g.Shards)
	}
	for _, weight := range g.Weights {
		if weight < 1 || weight > MaxWeight {
			return fmt.Errorf("a weight must be from 1 to %d, not %d", MaxWeight, weight)
		}
	}
	return nil
}

// Disposable reports whether shardproxy made and named the shards, and so may
// delete them. Others may be reading a super stream that an operator named.
func (g *Generation) Disposable() bool { return strings.HasPrefix(g.Base, Prefix) && !g.Attached }

// ShardName names a shard's queue or stream. A classic or quorum shard has a
// fanout exchange of the same name.
func (g *Generation) ShardName(shard int) string {
	if len(g.Queues) > 0 {
		return g.Queues[shard]
	}
	return g.Base + "-" + strconv.Itoa(shard)
}

// ShardNames lists every shard's name.
func (g *Generation) ShardNames() []string {
	names := make([]string, g.Shards)
	for shard := range names {
		names[shard] = g.ShardName(shard)
	}
	return names
}

// Hash is MurmurHash3 x86-32 of the key's text, as the stream clients have it.
func Hash(key string) uint32 { return murmur3.SeedStringSum32(hashSeed, key) }

// Placement maps keys to the shards of one generation.
type Placement struct {
	// slots holds each shard once for each unit of its weight.
	slots []uint16
	named map[string]int
}

// Placement builds the generation's lookup table.
func (g *Generation) Placement() Placement {
	var p Placement
	for shard := range g.Shards {
		weight := 1
		if len(g.Weights) > 0 {
			weight = g.Weights[shard]
		}
		for range weight {
			p.slots = append(p.slots, uint16(shard))
		}
	}
	if len(g.BindingKeys) > 0 {
		p.named = make(map[string]int, len(g.BindingKeys))
		for shard, key := range g.BindingKeys {
			p.named[key] = shard
		}
	}
	return p
}

// Shard places a key: on the partition bound by that name, else by its hash.
func (p Placement) Shard(key string) int {
	if shard, bound := p.named[key]; bound {
		return shard
	}
	return p.Spread(Hash(key))
}

// Spread places the nth message that has no key.
func (p Placement) Spread(n uint32) int { return int(p.slots[n%uint32(len(p.slots))]) }

// Unblocked reports, for each shard of next, whether every shard of old that
// can hold one of its keys is drained.
func Unblocked(old, next *Generation, drained func(oldShard int) bool) []bool {
	from, to := old.Placement(), next.Placement()
	// Two slots share a hash only when they agree modulo this.
	classes := gcd(len(from.slots), len(to.slots))
	if old.Traits().External || next.Traits().External || !old.Key.Equal(next.Key) || from.named != nil || to.named != nil {
		classes = 1
	}
	blocked := make([]bool, classes)
	for slot, shard := range from.slots {
		blocked[slot%classes] = blocked[slot%classes] || !drained(int(shard))
	}
	open := make([]bool, next.Shards)
	for shard := range open {
		open[shard] = true
	}
	for slot, shard := range to.slots {
		open[shard] = open[shard] && !blocked[slot%classes]
	}
	return open
}

func gcd(a, b int) int {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
