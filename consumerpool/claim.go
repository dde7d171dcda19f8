package consumerpool

import (
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// Larger figures count as these, which keeps the arithmetic of Assign within 64 bits.
const (
	maxClaimedConsumers = 1 << 16
	maxLoad             = 1 << 30
)

// Claim is what one member tells the pool about one set.
type Claim struct {
	// Shards is the number of shards in the set.
	Shards int
	// Consumers is the number of app consumers on this member.
	Consumers int
	// Owned lists the shards that the member is assigned and subscribed to,
	// and those that it used to own and has not yet let go.
	Owned []int
	// Active lists the shards on which the broker delivers to the member.
	Active []int
	// Load is messages a second on its Active shards, from a LoadMeter. Figures for shards that it
	// has lately let go belong here too: they count until the new reader has its own.
	Load map[int]uint32
}

// Claims holds a member's claims by set, an opaque key for one generation of one queue.
type Claims map[string]Claim

// Assignment is the assignment of one shard, as one member sees it.
type Assignment struct {
	// Owner is the member that should read the shard, or "" when nobody has consumers.
	Owner string
	// OwnerReady reports that the owner lists the shard in Owned, and OwnerActive that it also does in Active.
	OwnerReady, OwnerActive bool
	// Standby reports that this member should wait behind the owner.
	Standby bool
}

func (c Claim) shardCount() int { return min(max(c.Shards, 0), routing.MaxShards) }

func (c Claim) consumerCount() int { return min(max(c.Consumers, 0), maxClaimedConsumers) }

func (c Claim) hasShard(shard int) bool { return shard >= 0 && shard < c.shardCount() }

// sorted returns the shards that exist, in rising order and once each. It never changes its argument.
func (c Claim) sorted(shards []int) []int {
	for i, shard := range shards {
		if !c.hasShard(shard) || i > 0 && shard <= shards[i-1] {
			valid := slices.DeleteFunc(slices.Clone(shards), func(s int) bool { return !c.hasShard(s) })
			slices.Sort(valid)
			return slices.Compact(valid)
		}
	}
	return shards
}
