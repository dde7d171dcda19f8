package consumerpool

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// Plan says what a group is to read, and how.
type Plan struct {
	Duties  []Duty
	Order   routing.Order
	Retries Retries
	// Suspended makes the member give up its shards in order.
	Suspended bool
	// Flushes has a reader that can stop pass on all that it has read before it
	// closes, so that the broker takes nothing back.
	Flushes bool
}

// Duty says how to read one set of shards.
type Duty struct {
	// Name names the set in claims. Under another name, it gets new readers.
	Name   string
	Source backend.Shards
	// Position is the name under which the group's place in a stream is saved.
	Position string
	// Key is what the messages are dispatched by.
	Key routing.Key
	// Open says which shards may be read.
	Open []bool
	// EndRound, where it is above 0, has a shard's reader find its end, once for each round.
	EndRound []int

	// Sides are the side queues for which keys of these shards must wait. With SetsAside, their readers may make more.
	Sides     []Side
	SetsAside bool
	// HandsOnKeys says that the first round need not wait for those keys, since the next generation's readers will.
	HandsOnKeys bool
	// IsSide says that the set is a side queue, and IsNext that no other has older messages of its key.
	IsSide, IsNext bool
}

// Follow brings the group in line with a plan. The sets that the plan no longer
// lists are drained first, and a later Tick drops them.
func (g *Group) Follow(plan Plan) {
	g.retries, g.flushes = plan.Retries, plan.Flushes
	g.setOrder(plan.Order)
	if g.suspended != plan.Suspended {
		g.suspended = plan.Suspended
		g.host.ClaimChanged()
	}
	for _, set := range g.sets {
		set.Leaving = true
	}
	for _, duty := range plan.Duties {
		g.setFor(duty).take(duty)
	}
	g.touchAll()
}

func (g *Group) setFor(duty Duty) *ShardSet {
	if at := slices.IndexFunc(g.sets, func(set *ShardSet) bool { return set.Name == duty.Name }); at >= 0 {
		return g.sets[at]
	}
	set := &ShardSet{Duty: duty, group: g}
	for i := range duty.Open {
		set.Shards = append(set.Shards, &Shard{Set: set, Index: i})
	}
	g.sets = append(g.sets, set)
	g.host.Added(set)
	g.host.ClaimChanged()
	return set
}

func (s *ShardSet) take(duty Duty) {
	if !s.Key.Equal(duty.Key) {
		// New readers make sure that messages are never dispatched by two keys at once.
		for _, shard := range s.Shards {
			shard.Restart()
		}
	}
	// The readers go on with the source that they were opened on.
	duty.Source = s.Source
	s.Duty, s.Leaving = duty, false
	for _, shard := range s.Shards {
		if shard.subscription != nil {
			shard.subscription.followSides()
		}
	}
}

// Abandon closes every reader at once, whatever apps hold.
func (g *Group) Abandon() { g.drop(func(*ShardSet) bool { return true }) }

func (g *Group) drop(unwanted func(*ShardSet) bool) {
	g.sets = slices.DeleteFunc(g.sets, func(set *ShardSet) bool {
		if !unwanted(set) {
			return false
		}
		set.Leaving = true
		for _, shard := range set.Shards {
			if s := shard.subscription; s != nil && s.phase < closing {
				s.close()
			}
		}
		g.abandonLoans(set)
		g.host.Dropped(set)
		g.host.ClaimChanged()
		return true
	})
}
