package consumerpool

import (
	"cmp"
	"slices"
)

const (
	// quietLoad is the least that counts as a set's usual load, so that a trickle is never uneven.
	quietLoad = 25
	// A shard is hot at hotFactor times the usual load.
	hotFactor = 2
	// Sharing by load goes on while hot shards carry one part in hotPart of the load.
	// It starts only at twice that part and twice hotFactor.
	hotPart = 8
	// A hot shard stays where it is unless that overloads its member by more than one part in hotSlack.
	hotSlack = 4
	// A member's number of other shards may be off by one part in coolSlack, in whole shards.
	coolSlack = 8
)

// shardLoad is the best figure for one shard. While a shard moves, its last reader's figure is used.
type shardLoad struct {
	rate    int64
	current bool
}

func (c *contest) noteLoads(claim Claim, active []int) {
	for shard, rate := range claim.Load {
		if !claim.hasShard(shard) {
			continue
		}
		if c.loads == nil {
			c.loads = map[int]shardLoad{}
		}
		_, current := slices.BinarySearch(active, shard)
		old := c.loads[shard]
		if current && !old.current || current == old.current && int64(rate) >= old.rate {
			c.loads[shard] = shardLoad{rate: min(int64(rate), maxLoad), current: current}
		}
	}
}

// shareByLoad places the hot shards and shares out the others by the room that is left. It does nothing, and
// returns false, unless the load is clearly uneven.
func (c *contest) shareByLoad() bool {
	hot, total := c.hotShards()
	if len(hot) == 0 {
		return false
	}
	claimants := make([][]bid, c.shards)
	for _, b := range c.bids {
		claimants[b.shard] = append(claimants[b.shard], b)
	}
	carried := make([]int64, len(c.bidders))
	for _, shard := range hot {
		owner := c.carrierOf(shard, claimants[shard], carried, total)
		c.owners[shard] = owner
		carried[owner] += c.loads[shard].rate
	}
	c.shareCoolShards(c.shards-len(hot), carried, total)
	return true
}

// hotShards returns the hot shards, hottest first, and the load of the whole set.
func (c *contest) hotShards() (hot []int, total int64) {
	if 2*len(c.loads) <= c.shards {
		return nil, 0
	}
	measured := make([]int, 0, len(c.loads))
	for shard, load := range c.loads {
		measured = append(measured, shard)
		total += load.rate
	}
	slices.SortFunc(measured, func(a, b int) int { return cmp.Or(cmp.Compare(c.loads[b].rate, c.loads[a].rate), a-b) })
	usual := c.loads[measured[len(measured)*3/4]].rate
	total += usual * int64(c.shards-len(measured))
	threshold := hotFactor * max(usual, quietLoad)

	var heat int64
	for _, shard := range measured {
		if rate := c.loads[shard].rate; rate >= threshold {
			hot, heat = append(hot, shard), heat+rate
		}
	}
	uneven := func(times int64) bool {
		return c.loads[measured[0]].rate >= times*threshold && heat*hotPart >= times*total
	}
	if uneven(2) || uneven(1) && c.departsFromCount() {
		return hot, total
	}
	return nil, 0
}

// departsFromCount reports whether a member owns more than the count rule allows. That shows that the shards
// are shared by load already, so a load near the threshold does not switch back and forth between the rules.
func (c *contest) departsFromCount() bool {
	owned := make([]int64, len(c.bidders))
	for _, b := range c.bids {
		if b.strength < claimsOwned {
			break
		}
		if owned[b.bidder]*c.consumers >= int64(c.shards)*c.bidders[b.bidder].consumers {
			return true
		}
		owned[b.bidder]++
	}
	return false
}

// carrierOf picks a hot shard's strongest claimant that can bear it, else the member that it burdens least.
func (c *contest) carrierOf(shard int, claimants []bid, carried []int64, total int64) int {
	// Only products and quotients of floats are used here: they round alike on every processor.
	burden := func(i int) float64 {
		return float64(carried[i]+c.loads[shard].rate) / float64(c.bidders[i].consumers)
	}
	best, least := 0, burden(0)
	for i := range c.bidders {
		if b := burden(i); b < least || b == least && c.bidders[i].affinity(shard) > c.bidders[best].affinity(shard) {
			best, least = i, b
		}
	}
	bearable := max(least, float64(total)/float64(c.consumers)) * (hotSlack + 1) / hotSlack
	for _, b := range claimants {
		if burden(b.bidder) <= bearable {
			return b.bidder
		}
	}
	return best
}

func (c *contest) shareCoolShards(cool int, carried []int64, total int64) {
	rooms := make([]int64, len(c.bidders))
	var allRoom int64
	for i, b := range c.bidders {
		// The share is rounded up so that some room is left even when the cool shards are idle.
		rooms[i] = max(0, total*b.consumers/c.consumers+1-carried[i])
		allRoom += rooms[i]
	}
	c.leftOver = cool
	for i := range c.bidders {
		b := &c.bidders[i]
		share := int64(cool) * rooms[i]
		slack := share / allRoom / coolSlack
		b.least = int(share/allRoom - slack)
		b.most = int((share+allRoom-1)/allRoom + slack)
		c.leftOver -= b.least
	}
}
