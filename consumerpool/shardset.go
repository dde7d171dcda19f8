package consumerpool

import "slices"

// ShardSet is the shards of one generation or inlet, which are assigned together.
type ShardSet struct {
	Duty
	Shards []*Shard
	// Leaving is set once the plan no longer lists the set.
	Leaving bool
	// Host belongs to the host.
	Host any

	group *Group
	// openHere lets this member read a side queue that the plan does not open yet.
	openHere bool
}

// Sets lists the sets in the order in which they were added.
func (g *Group) Sets() []*ShardSet { return g.sets }

// Reading reports whether any shard of the set has a reader, or is borrowed from.
func (set *ShardSet) Reading() bool {
	return slices.ContainsFunc(set.group.borrowings, func(b *Borrowing) bool { return b.Shard.Set == set }) ||
		slices.ContainsFunc(set.Shards, func(s *Shard) bool { return s.subscription != nil })
}

// Claim is what the member tells its peers about the set, apart from load.
func (set *ShardSet) Claim() Claim {
	claim := Claim{Shards: len(set.Shards), Consumers: set.group.weight()}
	for _, shard := range set.Shards {
		s := shard.subscription
		if s == nil || s.phase == opening {
			continue
		}
		if s.owned {
			claim.Owned = append(claim.Owned, shard.Index)
		}
		if s.active {
			claim.Active = append(claim.Active, shard.Index)
		}
	}
	return claim
}

// Assign applies an assignment. Nil says that nobody has consumers.
func (set *ShardSet) Assign(assignments []Assignment) {
	for i, shard := range set.Shards {
		var assignment Assignment
		if i < len(assignments) {
			assignment = assignments[i]
		}
		if assignment != shard.assignment {
			shard.assignment = assignment
			shard.touch()
		}
	}
}
