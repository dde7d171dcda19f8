package consumerpool

import (
	"cmp"
	"maps"
	"slices"

	"github.com/cespare/xxhash/v2"
)

// MaxStandbys is the most members that wait behind a shard's owner.
const MaxStandbys = 2

// Assign returns an assignment for each shard of each set that self has a claim on. The view holds every living
// member's claims, by name, and members with the same view agree on every owner.
//
// Assign remembers nothing between calls, because the claims already say who has what. Each choice prefers
// the strongest claim, and a fixed hash breaks ties. Acting on the answer only strengthens the claims that
// won and weakens those that lost, so the answer stays the same while the members act on it.
func Assign(self string, view map[string]Claims) map[string][]Assignment {
	contests := gatherContests(view)
	var counted []*contest
	for _, c := range contests {
		if len(c.bidders) > 0 && !c.shareByLoad() {
			counted = append(counted, c)
		}
	}
	shareByCount(counted, len(view))

	assignments := make(map[string][]Assignment, len(view[self]))
	for _, c := range contests {
		if claim, ok := view[self][c.set]; ok {
			c.place()
			assignments[c.set] = c.assignments(self)[:claim.shardCount()]
		}
	}
	return assignments
}

// strength is how strongly a member claims a shard.
type strength uint8

const (
	claimsActive strength = 1 << iota
	claimsOwned
	claimsBoth = claimsActive | claimsOwned
)

const noBidder = -1

// contest holds the members that compete for the shards of one set, and who wins each.
type contest struct {
	set       string
	seed      uint64
	shards    int
	consumers int64
	bidders   []bidder // in name order
	bids      []bid    // strongest first
	loads     map[int]shardLoad
	owners    []int // for each shard, an index into bidders or noBidder
	leftOver  int   // shards left once every bidder has its least
}

// bidder is a member that has consumers for a set.
type bidder struct {
	name        string
	member      int // position among all members
	seed        uint64
	consumers   int64
	least, most int // how many shards place may give it
	taken       int
}

// bid is one bidder's claim on one shard.
type bid struct {
	shard, bidder int
	strength      strength
	affinity      uint64
}

// gatherContests regroups the view by set, in an order that does not depend on map iteration.
func gatherContests(view map[string]Claims) []*contest {
	bySet := map[string]*contest{}
	for member, name := range slices.Sorted(maps.Keys(view)) {
		seed := xxhash.Sum64String(name)
		for set, claim := range view[name] {
			c := bySet[set]
			if c == nil {
				c = &contest{set: set, seed: scramble(xxhash.Sum64String(set))}
				bySet[set] = c
			}
			c.enter(bidder{name: name, member: member, seed: scramble(seed ^ c.seed)}, claim)
		}
	}
	contests := slices.SortedFunc(maps.Values(bySet), func(a, b *contest) int { return cmp.Compare(a.set, b.set) })
	for _, c := range contests {
		c.owners = slices.Repeat([]int{noBidder}, c.shards)
		slices.SortFunc(c.bids, func(a, b bid) int {
			return cmp.Or(cmp.Compare(b.strength, a.strength), cmp.Compare(b.affinity, a.affinity))
		})
	}
	return contests
}

func (c *contest) enter(b bidder, claim Claim) {
	c.shards = max(c.shards, claim.shardCount())
	active := claim.sorted(claim.Active)
	c.noteLoads(claim, active)
	b.consumers = int64(claim.consumerCount())
	if b.consumers == 0 {
		return
	}
	c.consumers += b.consumers
	offer := func(shard int, s strength) {
		c.bids = append(c.bids, bid{shard: shard, bidder: len(c.bidders), strength: s, affinity: b.affinity(shard)})
	}
	owned := claim.sorted(claim.Owned)
	for _, shard := range owned {
		if _, both := slices.BinarySearch(active, shard); both {
			offer(shard, claimsBoth)
		} else {
			offer(shard, claimsOwned)
		}
	}
	for _, shard := range active {
		if _, both := slices.BinarySearch(owned, shard); !both {
			offer(shard, claimsActive)
		}
	}
	c.bidders = append(c.bidders, b)
}

// place gives each shard to its strongest claimant that has room, and the rest by affinity.
func (c *contest) place() {
	for _, b := range c.bids {
		if c.owners[b.shard] == noBidder && c.hasRoom(b.bidder) {
			c.give(b.shard, b.bidder)
		}
	}
	for shard, owner := range c.owners {
		if owner != noBidder {
			continue
		}
		var best uint64
		for i := range c.bidders {
			if affinity := c.bidders[i].affinity(shard); affinity >= best && c.hasRoom(i) {
				owner, best = i, affinity
			}
		}
		if owner != noBidder {
			c.give(shard, owner)
		}
	}
}

func (c *contest) hasRoom(i int) bool {
	b := &c.bidders[i]
	return b.taken < b.least || b.taken < b.most && c.leftOver > 0
}

func (c *contest) give(shard, i int) {
	b := &c.bidders[i]
	if b.taken >= b.least {
		c.leftOver--
	}
	b.taken++
	c.owners[shard] = i
}

func (c *contest) assignments(self string) []Assignment {
	assignments := make([]Assignment, c.shards)
	me := slices.IndexFunc(c.bidders, func(b bidder) bool { return b.name == self })
	for shard, owner := range c.owners {
		if owner != noBidder {
			assignments[shard] = Assignment{Owner: c.bidders[owner].name, Standby: me >= 0 && c.standsBy(me, shard)}
		}
	}
	for _, b := range c.bids {
		if b.strength >= claimsOwned && c.owners[b.shard] == b.bidder {
			assignments[b.shard].OwnerReady, assignments[b.shard].OwnerActive = true, b.strength == claimsBoth
		}
	}
	return assignments
}

// standsBy reports whether a bidder is among those with the most affinity for a shard, its owner aside. They
// are also the first choice for a shard that nobody claims.
func (c *contest) standsBy(me, shard int) bool {
	owner := c.owners[shard]
	if me == owner {
		return false
	}
	mine, ahead := c.bidders[me].affinity(shard), 0
	for i := 0; i < len(c.bidders) && ahead < MaxStandbys; i++ {
		if i != owner && c.bidders[i].affinity(shard) > mine {
			ahead++
		}
	}
	return ahead < MaxStandbys
}

// affinity is a fixed, evenly spread score for a member and a shard of a set.
func (b *bidder) affinity(shard int) uint64 {
	return scramble(b.seed + uint64(shard+1)*0x9e3779b97f4a7c15)
}

// scramble is the SplitMix64 finaliser.
func scramble(x uint64) uint64 {
	x = (x ^ x>>30) * 0xbf58476d1ce4e5b9
	x = (x ^ x>>27) * 0x94d049bb133111eb
	return x ^ x>>31
}

// AssignApart balances the sets that apart picks separately from the others. Otherwise a
// member that forwards many idle inlets would get fewer shards for its consumers.
func AssignApart(self string, view map[string]Claims, apart func(set string) bool) map[string][]Assignment {
	assignments := map[string][]Assignment{}
	for _, wanted := range []bool{false, true} {
		part := map[string]Claims{}
		for member, claims := range view {
			part[member] = maps.Clone(claims)
			maps.DeleteFunc(part[member], func(set string, _ Claim) bool { return apart(set) != wanted })
		}
		maps.Copy(assignments, Assign(self, part))
	}
	return assignments
}
