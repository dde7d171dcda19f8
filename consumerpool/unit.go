package consumerpool

import "slices"

// Unit is the shards of one generation, which are assigned together.
type Unit struct {
	// Key names the unit in claims.
	Key    string
	Shards []*Shard
	// Source belongs to the host.
	Source any

	group *Group
}

// AddUnit adds a generation. Its shards start behind a closed gate.
func (g *Group) AddUnit(key string, shards int) *Unit {
	unit := &Unit{Key: key, group: g, Shards: make([]*Shard, shards)}
	for i := range unit.Shards {
		unit.Shards[i] = &Shard{Unit: unit, Index: i}
	}
	g.units = append(g.units, unit)
	g.host.ClaimChanged()
	return unit
}

// RemoveUnit forgets a generation at once. To let go in order, first close its
// gates and wait until it is no longer Reading.
func (g *Group) RemoveUnit(unit *Unit) {
	for _, shard := range unit.Shards {
		shard.gateOpen = false
		if s := shard.subscription; s != nil && s.phase < closing {
			s.close()
		}
	}
	g.units = slices.DeleteFunc(g.units, func(other *Unit) bool { return other == unit })
	g.host.ClaimChanged()
}

// Units lists the generations in the order in which they were added.
func (g *Group) Units() []*Unit { return g.units }

// Reading reports whether any shard of the unit has a reader.
func (u *Unit) Reading() bool {
	return slices.ContainsFunc(u.Shards, func(s *Shard) bool { return s.subscription != nil })
}

// Claim is what the member tells its peers about the unit, apart from load.
func (u *Unit) Claim() Claim {
	claim := Claim{Shards: len(u.Shards), Consumers: u.group.weight()}
	for _, shard := range u.Shards {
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

// Seat applies an assignment. Nil says that nobody has consumers.
func (u *Unit) Seat(seats []Seat) {
	for i, shard := range u.Shards {
		var seat Seat
		if i < len(seats) {
			seat = seats[i]
		}
		if seat != shard.seat {
			shard.seat = seat
			shard.touch()
		}
	}
}
