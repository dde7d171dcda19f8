package consumerpool

import (
	"cmp"
	"slices"
)

// A member's share of a set is seldom whole. It gets the whole part, and the shards that are left over go to
// some of the members with a fraction: their shares are rounded up. This file picks them for all sets at once,
// so that each member's total is within one of the sum of its shares too.

const (
	fractionBits = 32
	// The worth of rounding a share up is, in falling order of weight: bringing a member's total within
	// bounds, keeping a shard where it is, and the size of the fraction plus a hash that breaks ties.
	balanceWorth  = int64(1) << 58
	strengthWorth = int64(1) << 42
	tieBits       = 26
)

// rounding is the choice of whether one member's share of one set is rounded up.
type rounding struct {
	bidder      *bidder
	set, member int // nodes of the roundingGraph
	worth       int64
	up          bool
}

// roundingNode is a member or a set.
type roundingNode struct {
	choices     []*rounding
	fractions   int64 // a member's fractions, summed
	ups         int64 // how many of a member's shares are rounded up
	cost        int64 // of the cheapest chain of swaps that ends here
	reachedFrom *rounding
	queued      bool
}

// roundingGraph holds the members, then the sets.
type roundingGraph struct {
	nodes   []roundingNode
	members int
}

// shareByCount sets every bidder's number of shards in proportion to its consumers.
func shareByCount(contests []*contest, members int) {
	g := roundingGraph{nodes: make([]roundingNode, members+len(contests)), members: members}
	for i, c := range contests {
		g.addSet(members+i, c)
	}
	// The search must reach the optimum. A choice that is merely good could be replaced by
	// another once the claims have followed it, and shards would then keep moving.
	for improved := g.unbalanced(); improved; {
		g.findChains()
		improved = false
		for member := range members {
			improved = g.swapInto(member) || improved
		}
	}
	for _, set := range g.nodes[members:] {
		for _, r := range set.choices {
			if r.up {
				r.bidder.least++
			}
		}
	}
}

// addSet hands out the whole shares, and rounds up those that would be best if there were no other set.
func (g *roundingGraph) addSet(set int, c *contest) {
	left := c.shards
	for i := range c.bidders {
		b := &c.bidders[i]
		b.least = int(int64(c.shards) * b.consumers / c.consumers)
		left -= b.least
	}
	strengths := c.marginalStrengths()
	choices := make([]rounding, 0, len(c.bidders))
	for i := range c.bidders {
		b := &c.bidders[i]
		remainder := int64(c.shards) * b.consumers % c.consumers
		if remainder == 0 {
			continue
		}
		fraction := int64(uint64(remainder) << fractionBits / uint64(c.consumers))
		g.nodes[b.member].fractions += fraction
		worth := fraction>>(fractionBits-tieBits-2) + int64(b.seed>>(64-tieBits))
		if strengths[i] != 0 {
			worth += (int64(claimsBoth) + int64(strengths[i])) * strengthWorth
		}
		choices = append(choices, rounding{bidder: b, set: set, member: b.member, worth: worth})
	}
	ranked := make([]*rounding, len(choices))
	for i := range choices {
		ranked[i] = &choices[i]
	}
	slices.SortFunc(ranked, func(a, b *rounding) int { return cmp.Or(cmp.Compare(b.worth, a.worth), a.member-b.member) })
	g.nodes[set].choices = ranked
	for i, r := range ranked {
		member := &g.nodes[r.member]
		member.choices = append(member.choices, r)
		r.up = i < left
		if r.up {
			member.ups++
		}
	}
}

// marginalStrengths returns the strength of each bidder's claim on the shard that it would keep only if its share were rounded up.
func (c *contest) marginalStrengths() []strength {
	strengths, seen := make([]strength, len(c.bidders)), make([]int, len(c.bidders))
	for _, b := range c.bids {
		if seen[b.bidder] == c.bidders[b.bidder].least {
			strengths[b.bidder] = b.strength
		}
		seen[b.bidder]++
	}
	return strengths
}

// costOfUp is what a member's nth rounding up does to its balance: it is needed, allowed or one too many.
func (n *roundingNode) costOfUp(nth int64) int64 {
	lostToTruncation := int64(len(n.choices))
	switch {
	case nth<<fractionBits <= n.fractions+lostToTruncation:
		return -balanceWorth
	case (nth-1)<<fractionBits < n.fractions:
		return 0
	default:
		return balanceWorth
	}
}

func (g *roundingGraph) unbalanced() bool {
	return slices.ContainsFunc(g.nodes[:g.members], func(n roundingNode) bool {
		return n.costOfUp(n.ups) > 0 || n.costOfUp(n.ups+1) < 0
	})
}

// findChains finds, for each member, the cheapest way to pass it a rounding up from another member, through any
// number of sets and members between. These are the shortest paths of a minimum-cost flow, by Bellman-Ford.
func (g *roundingGraph) findChains() {
	queue := make([]int, 0, len(g.nodes))
	for i := range g.nodes {
		n := &g.nodes[i]
		n.cost, n.reachedFrom, n.queued = 4*balanceWorth, nil, i < g.members
		if n.queued {
			n.cost = -n.costOfUp(n.ups)
			queue = append(queue, i)
		}
	}
	for ; len(queue) > 0; queue = queue[1:] {
		from, isMember := &g.nodes[queue[0]], queue[0] < g.members
		from.queued = false
		for _, r := range from.choices {
			if r.up != isMember {
				continue
			}
			next, cost := r.member, from.cost-r.worth
			if isMember {
				next, cost = r.set, from.cost+r.worth
			}
			if to := &g.nodes[next]; cost < to.cost {
				to.cost, to.reachedFrom = cost, r
				if !to.queued {
					to.queued, queue = true, append(queue, next)
				}
			}
		}
	}
}

// swapInto applies the chain that ends at a member, if it is a gain and no other chain has used a part of it.
func (g *roundingGraph) swapInto(member int) bool {
	var chain []*rounding
	taker := &g.nodes[member]
	giver, cost := taker, taker.costOfUp(taker.ups+1)
	for giver.reachedFrom != nil {
		gained := giver.reachedFrom
		lost := g.nodes[gained.set].reachedFrom
		if gained.up || !lost.up {
			return false
		}
		chain = append(chain, gained, lost)
		cost += lost.worth - gained.worth
		giver = &g.nodes[lost.member]
	}
	if giver == taker || cost >= giver.costOfUp(giver.ups) {
		return false
	}
	for _, r := range chain {
		r.up = !r.up
	}
	giver.ups--
	taker.ups++
	return true
}
