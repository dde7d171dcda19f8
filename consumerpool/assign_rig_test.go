package consumerpool

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// poolView is everybody's claims, with ways to act on an assignment.
type poolView map[string]Claims

// ownerTable is the owner of each shard, by set.
type ownerTable map[string][]string

func (v poolView) join(name string, consumers, sets, shards int) {
	v[name] = Claims{}
	for u := range sets {
		v[name][fmt.Sprint("q", u)] = Claim{Shards: shards, Consumers: consumers}
	}
}

func evenPool(members, sets, shards int) poolView {
	v := poolView{}
	for m := range members {
		v.join(fmt.Sprint("m", m), 1, sets, shards)
	}
	return v
}

// randomPool has a member m0 that sees every set.
func randomPool(r *rand.Rand) poolView {
	v := evenPool(2+r.IntN(7), 1+r.IntN(6), 0)
	for _, set := range slices.Sorted(maps.Keys(v["m0"])) {
		shards := 1 + r.IntN(1<<r.IntN(7))
		for _, name := range v.names() {
			v[name][set] = Claim{Shards: shards, Consumers: r.IntN(5)}
		}
	}
	return v
}

func (v poolView) names() []string { return slices.Sorted(maps.Keys(v)) }

func (v poolView) ownersSeenBy(name string) ownerTable {
	table := ownerTable{}
	for set, assignments := range Assign(name, v) {
		for _, assignment := range assignments {
			table[set] = append(table[set], assignment.Owner)
		}
	}
	return table
}

func (v poolView) owners() ownerTable { return v.ownersSeenBy("m0") }

// following returns the claims once the table has been carried out.
func (v poolView) following(table ownerTable) poolView {
	next := poolView{}
	for name, claims := range v {
		next[name] = Claims{}
		for set, claim := range claims {
			claim.Owned = table.shardsOf(name, set)
			claim.Active = claim.Owned
			next[name][set] = claim
		}
	}
	return next
}

func (v poolView) settled() poolView { return v.following(v.owners()) }

// withLoad has each reader of q0 report the load of its shards.
func (v poolView) withLoad(load func(shard int) uint32) poolView {
	for _, claims := range v {
		claim := claims["q0"]
		claim.Load = map[int]uint32{}
		for _, shard := range claim.Active {
			claim.Load[shard] = load(shard)
		}
		claims["q0"] = claim
	}
	return v
}

// partWay puts each member's part in each move at a random stage, as a view with any delays might show it.
func (v poolView) partWay(r *rand.Rand, table ownerTable) poolView {
	view := v.following(table)
	for _, name := range v.names() {
		for _, set := range slices.Sorted(maps.Keys(v[name])) {
			claim := v[name][set]
			had := claim.Owned
			claim.Owned, claim.Active = nil, nil
			for shard, owner := range table[set] {
				old, assigned, stage := slices.Contains(had, shard), owner == name, r.IntN(3)
				if old && assigned || (old || assigned) && stage > 0 {
					claim.Owned = append(claim.Owned, shard)
				}
				if old && assigned || (old || assigned) && stage > 1 {
					claim.Active = append(claim.Active, shard)
				}
			}
			view[name][set] = claim
		}
	}
	return view
}

func (o ownerTable) shardsOf(name, set string) (shards []int) {
	for shard, owner := range o[set] {
		if owner == name {
			shards = append(shards, shard)
		}
	}
	return shards
}

func (o ownerTable) movesTo(next ownerTable) (moves int) {
	for set := range o {
		for shard := range o[set] {
			if o[set][shard] != next[set][shard] {
				moves++
			}
		}
	}
	return moves
}

// requireProportion checks each member's share of each set, and of all sets together.
func (v poolView) requireProportion(t *testing.T, table ownerTable) {
	t.Helper()
	excess := map[string]float64{}
	for set, owners := range table {
		consumers := 0
		for _, claims := range v {
			consumers += claims[set].Consumers
		}
		if unowned := len(table.shardsOf("", set)); consumers > 0 && unowned > 0 || consumers == 0 && unowned < len(owners) {
			t.Fatalf("%s has %d consumers and the owners %q", set, consumers, owners)
		}
		for name, claims := range v {
			off := float64(len(table.shardsOf(name, set))) - float64(len(owners)*claims[set].Consumers)/float64(max(consumers, 1))
			if excess[name] += off; off <= -1 || off >= 1 {
				t.Fatalf("%s is %.2f shards off its share of %s", name, off, set)
			}
		}
	}
	for name, off := range excess {
		if off < -0.999999 || off > 0.999999 {
			t.Fatalf("%s is %.2f shards off its share of all sets", name, off)
		}
	}
}

func forAssignSeeds(t *testing.T, seeds uint64, test func(*testing.T, *rand.Rand)) {
	for seed := range seeds {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) { test(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}
