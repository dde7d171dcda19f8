package consumerpool

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// disturb makes one member join, leave or change its consumers.
func (v poolView) disturb(r *rand.Rand) {
	name := fmt.Sprint("m", 1+r.IntN(9))
	if r.IntN(3) == 0 {
		delete(v, name)
		return
	}
	claims := Claims{}
	for _, set := range slices.Sorted(maps.Keys(v["m0"])) {
		claim := v[name][set]
		claim.Shards, claim.Consumers = v["m0"][set].Shards, r.IntN(5)
		claims[set] = claim
	}
	v[name] = claims
}

func TestAssignIsProportionalAgreedAndSteadyThroughMoves(t *testing.T) {
	forAssignSeeds(t, 150, func(t *testing.T, r *rand.Rand) {
		v := randomPool(r)
		for range 5 {
			table := v.owners()
			v.requireProportion(t, table)
			for _, name := range v.names() {
				if moves := table.movesTo(v.partWay(r, table).ownersSeenBy(name)); moves > 0 {
					t.Fatalf("part of the way there, %s sees %d other owners", name, moves)
				}
			}
			v = v.following(table)
			v.disturb(r)
		}
	})
}

func TestAssignSettlesWhenMembersActOnStaleViews(t *testing.T) {
	forAssignSeeds(t, 60, func(t *testing.T, r *rand.Rand) {
		history := []poolView{randomPool(r).settled()}
		for step, quiet := 0, 0; step < 6 || quiet < 4; step++ {
			if step > 60 {
				t.Fatal("still moving")
			}
			now, next := history[len(history)-1], poolView{}
			quiet++
			for _, name := range now.names() {
				view := poolView{}
				for _, peer := range now.names() {
					view[peer] = history[max(0, len(history)-1-r.IntN(4))][peer]
				}
				view[name] = now[name]
				next[name] = view.following(view.ownersSeenBy(name))[name]
				if !slices.Equal(EncodeClaims(next[name]), EncodeClaims(now[name])) {
					quiet = 0
				}
			}
			if step < 5 {
				next.disturb(r)
				quiet = 0
			}
			history = append(history, next)
		}
		last := history[len(history)-1]
		last.requireProportion(t, last.owners())
		for name, claims := range last.settled() {
			if !slices.Equal(EncodeClaims(claims), EncodeClaims(last[name])) {
				t.Fatalf("%s stopped short of the assignment", name)
			}
		}
	})
}

func TestAssignMovesFewShards(t *testing.T) {
	for _, c := range []struct{ members, sets, shards int }{{3, 1, 8}, {10, 1, 1024}, {300, 1, 1024}, {1, 1000, 1}, {10, 1000, 1}, {7, 100, 4}} {
		v := evenPool(c.members, c.sets, c.shards).settled()
		before := v.owners()
		v.join("new", 1, c.sets, c.shards)
		joined := v.owners()
		v.requireProportion(t, joined)
		fewest := c.sets * c.shards / (c.members + 1)
		if moves := before.movesTo(joined); moves > fewest+1 {
			t.Errorf("%+v: a join moved %d shards, and %d would do", c, moves, fewest)
		}
		v = v.settled()
		delete(v, "new")
		v.requireProportion(t, v.owners())
		if moves := joined.movesTo(v.owners()); moves > fewest+1 {
			t.Errorf("%+v: a leave moved %d shards, and %d would do", c, moves, fewest)
		}
	}
}

func TestAssignPrefersThePromotedStandby(t *testing.T) {
	for _, promoted := range []string{"m0", "m1", "m2"} {
		v := evenPool(4, 1, 4).settled()
		orphan, claim := v["m3"]["q0"].Owned[0], v[promoted]["q0"]
		delete(v, "m3")
		claim.Active = append(claim.Active, orphan)
		v[promoted]["q0"] = claim
		if assignment := Assign("m0", v)["q0"][orphan]; assignment.Owner != promoted || assignment.OwnerReady {
			t.Errorf("%s was promoted and has not claimed the shard, but the assignment is %+v", promoted, assignment)
		}
	}
}

func TestAssignHealsASplitWithoutMovingReaders(t *testing.T) {
	forAssignSeeds(t, 50, func(t *testing.T, r *rand.Rand) {
		v := randomPool(r).settled()
		before, halves := v.owners(), []poolView{{}, {}}
		for i, name := range v.names() {
			halves[i%2][name] = v[name]
		}
		for _, half := range halves {
			for name, claims := range half.following(half.ownersSeenBy(half.names()[0])) {
				for set, claim := range claims {
					claim.Active = v[name][set].Active
					claim.Owned = append(claim.Owned, claim.Active...)
					v[name][set] = claim
				}
			}
		}
		if moves := before.movesTo(v.owners()); moves > 0 {
			t.Fatalf("healing moved %d shards", moves)
		}
	})
}

func (v poolView) standbys() map[int][]string {
	standbys := map[int][]string{}
	for _, name := range v.names() {
		for shard, assignment := range Assign(name, v)["q0"] {
			if assignment.Standby {
				standbys[shard] = append(standbys[shard], name)
			}
		}
	}
	return standbys
}

func TestAssignStandbysAreFewSpreadAndSteady(t *testing.T) {
	v := evenPool(8, 1, 1024)
	v.join("idle", 0, 1, 1024)
	v = v.settled()
	owners, before, heirs := v.owners()["q0"], v.standbys(), map[string]int{}
	v.join("new", 1, 1, 1024)
	nextOwners, after := v.owners()["q0"], v.standbys()
	for shard, owner := range owners {
		if s := before[shard]; len(s) != MaxStandbys || slices.Contains(s, owner) || slices.Contains(s, "idle") {
			t.Fatalf("shard %d of %s has the standbys %v", shard, owner, s)
		}
		for _, name := range after[shard] {
			if nextOwners[shard] == owner && name != "new" && !slices.Contains(before[shard], name) {
				t.Fatalf("a join made %s a standby for shard %d", name, shard)
			}
		}
		for _, name := range before[shard] {
			if owner == "m0" {
				heirs[name]++
			}
		}
	}
	if n := slices.Sorted(maps.Values(heirs)); len(n) != 7 || n[0] < 18 || n[6] > 55 {
		t.Errorf("the 256 standby places behind m0 fall as %v", heirs)
	}
}

func TestAssignIgnoresImpossibleClaims(t *testing.T) {
	assignments := Assign("a", poolView{
		"a": {"q": {Shards: 2, Consumers: 1, Owned: []int{1, 1, -1, 0, 9}, Load: map[int]uint32{7: 1}}},
		"b": {"q": {Shards: 1 << 30, Consumers: -1, Owned: []int{0}}},
	})
	if want := (Assignment{Owner: "a", OwnerReady: true}); !slices.Equal(assignments["q"], []Assignment{want, want}) {
		t.Errorf("got %+v", assignments)
	}
}

func TestAssignWeighsUnevenLoadWithoutFlapping(t *testing.T) {
	forAssignSeeds(t, 100, func(t *testing.T, r *rand.Rand) {
		v := evenPool(3+r.IntN(4), 1, 16+r.IntN(16)).settled()
		hot := v["m0"]["q0"].Owned[:2]
		noisy := func(shard int) uint32 {
			if slices.Contains(hot, shard) {
				return 5000 + r.Uint32N(500)
			}
			return 100 + r.Uint32N(20)
		}
		table := v.withLoad(noisy).owners()
		first, second := table["q0"][hot[0]], table["q0"][hot[1]]
		if first == second || len(table.shardsOf(first, "q0")) > 1 || len(table.shardsOf("", "q0")) > 0 {
			t.Fatalf("shards %v are hot, and the owners are %q", hot, table["q0"])
		}
		for range 10 {
			if table.movesTo(v.partWay(r, table).owners()) > 0 {
				t.Fatal("the answer changed during the move")
			}
			if table.movesTo(v.following(table).withLoad(noisy).owners()) > 0 {
				t.Fatal("noise moved a shard")
			}
		}
		v = v.following(table).withLoad(func(int) uint32 { return 1000 + r.Uint32N(900) })
		v.requireProportion(t, v.owners())
	})
}

func TestAssignKeepsItsRuleNearTheMark(t *testing.T) {
	v := evenPool(2, 1, 8).settled()
	for _, step := range []struct {
		load    uint32
		weighed bool
	}{{390, false}, {450, true}, {350, true}, {450, true}, {150, false}, {390, false}} {
		v = v.withLoad(func(shard int) uint32 { return max(100, step.load*uint32(max(0, 1-shard))) }).settled()
		if shards := len(v["m0"]["q0"].Owned); (shards != 4) != step.weighed {
			t.Fatalf("at %+v a member has %d of 8 shards", step, shards)
		}
	}
}

func BenchmarkAssign(b *testing.B) {
	for _, c := range []struct{ members, sets, shards int }{{1000, 1, 1024}, {10, 1000, 4}, {100, 1000, 1}} {
		cold := evenPool(c.members, c.sets, c.shards)
		joined := cold.settled()
		joined.join("new", 1, c.sets, c.shards)
		for name, v := range map[string]poolView{"cold": cold, "settled": cold.settled(), "join": joined} {
			b.Run(fmt.Sprintf("%+v/%s", c, name), func(b *testing.B) {
				for b.Loop() {
					Assign("m0", v)
				}
			})
		}
	}
}

func TestAssignLeavesNobodyIdleBesideAHotShard(t *testing.T) {
	for _, hot := range []uint32{80, 200, 5000} {
		v := evenPool(4, 1, 4).following(ownerTable{"q0": {"m0", "m1", "m2", "m0"}})
		table := v.withLoad(func(shard int) uint32 { return []uint32{40, hot, 40, 35}[shard] }).owners()
		for _, name := range v.names() {
			if len(table.shardsOf(name, "q0")) != 1 {
				t.Fatalf("with a load of %d on the second shard, the owners are %q", hot, table["q0"])
			}
		}
	}
}
