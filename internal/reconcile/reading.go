package reconcile

import (
	"slices"
	"strconv"
	"strings"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// Group is what a member knows of the consumers of one group. Queues have one group only.
type Group struct {
	Name string
	// Member is this member's name, and DefaultGroup that of its consumers that name none.
	Member, DefaultGroup string
	// Prefetch adds up that of the group's consumers here.
	Prefetch int
	// Suspended says that this member must give up its shards.
	Suspended bool
	// Sides are the queue's side queues, of all groups.
	Sides []layout.Side
}

// ConsumerPlan says what a member reads for a group of apps' consumers.
func ConsumerPlan(l *layout.Layout, group Group) consumerpool.Plan {
	plan := planFor(l, group)
	for _, old := range l.Olds() {
		if !l.Moving() {
			plan.Duties = append(plan.Duties, oldDuty(l, old, group))
		}
	}
	shards := l.ShardsOf(&l.Generation)
	if shards.Shared {
		// Reading no further ahead than the apps would leaves the rest to other consumers.
		shards.Prefetch = min(max(1, group.Prefetch), routing.MaxPrefetch)
	}
	current := duty(l, shards, l.Generation.Key, group)
	current.Open = l.Gates(group.Name)
	addSides(&current, l, group)
	plan.Duties = append(append(plan.Duties, current), sideDuties(l, group)...)
	return plan
}

func planFor(l *layout.Layout, group Group) consumerpool.Plan {
	return consumerpool.Plan{
		Order: l.Order, Retries: consumerpool.Retries{MaxDeliveries: l.MaxDeliveries, Delay: l.RetryDelay}, Suspended: group.Suspended,
	}
}

// duty has every shard open, and asks for no end.
func duty(l *layout.Layout, shards backend.Shards, key routing.Key, group Group) consumerpool.Duty {
	return consumerpool.Duty{
		Name: ClaimName(l, shards, group), Source: shards, Position: l.Position(&shards, group.Name), Key: key,
		Open: slices.Repeat([]bool{true}, len(shards.Names)), EndRound: make([]int, len(shards.Names)),
	}
}

const sideClaimSuffix = "/side"

// ClaimName is what members call a group's shards in gossip. It changes when they need new readers.
func ClaimName(l *layout.Layout, shards backend.Shards, group Group) string {
	name := shards.ID + "/" + strconv.Itoa(len(shards.Names)) + "/" + group.Name + "/" + l.Position(&shards, group.Name)
	if shards.External {
		// The set of external queues can change within a generation.
		name += "/" + strconv.FormatUint(uint64(routing.Hash(strings.Join(shards.Names, "\n"))), 36)
	}
	if shards.Shared {
		name += "/" + group.Member
	}
	if shards.Side {
		name += sideClaimSuffix
	}
	if shards.External && shards.Prefetch != layout.ExternalPrefetch {
		name += "/" + strconv.Itoa(shards.Prefetch)
	}
	return name
}

// IsInletClaim reports whether a claim's name is that of an inlet.
func IsInletClaim(name string) bool {
	id, _, _ := strings.Cut(name, "/")
	return strings.HasSuffix(id, layout.InletSuffix)
}

// IsBalancedApart reports whether a claim is to have no weight against those on shards. Inlets
// are mostly idle, and shards would change hands each time that a side queue came or went.
func IsBalancedApart(name string) bool {
	return IsInletClaim(name) || strings.HasSuffix(name, sideClaimSuffix)
}

func oldDuty(l *layout.Layout, old *layout.Old, group Group) consumerpool.Duty {
	d := duty(l, l.ShardsOf(&old.Generation), old.Generation.Key, group)
	if old.Finer && !hasSideByKey(&d, group) {
		d.Key = l.Generation.Key
	}
	_, awaited := old.Rounds[old.RoundsFor(group.Name)]
	reads := awaited && (d.Source.HasGroups() || inheritsBacklog(l, group))
	for shard, unblocked := range l.GatesOf(&old.Generation, group.Name) {
		done := old.Done(group.Name, shard)
		// An external queue that is drained becomes an inlet, which the forwarder reads.
		d.Open[shard] = unblocked && reads && (done < layout.Drained || !d.Source.External)
		if done < old.Round() {
			d.EndRound[shard] = old.Round()
		}
	}
	addSides(&d, l, group)
	// A reader knows side queues by one key only, and one that has yet to hear of the finer key may still make some by the old.
	d.SetsAside = d.SetsAside && d.Key.Equal(old.Generation.Key)
	return d
}

// inheritsBacklog reports whether the group gets the backlog of a queue that becomes
// a stream. Any other group would take those messages from the usual consumers.
func inheritsBacklog(l *layout.Layout, group Group) bool {
	_, defaultReads := l.Groups[group.DefaultGroup]
	return group.Name == group.DefaultGroup || !defaultReads || !l.Generation.Traits().Positions
}

// Unread brings up to date the generations that a consumer with no group has yet to read,
// the oldest first. No layout change waits for it, so it finishes each in its own time.
func Unread(l *layout.Layout, unread []routing.Generation) []routing.Generation {
	if last := len(unread) - 1; last >= 0 && l.Generation.Traits().Positions && unread[last].ID != l.Generation.ID {
		unread = append(unread, l.Generation)
	}
	return slices.DeleteFunc(unread, func(g routing.Generation) bool {
		kept := slices.ContainsFunc(l.Kept, func(kept routing.Generation) bool { return kept.ID == g.ID })
		return !kept && g.Traits().Positions && !l.IsLive(g.ID)
	})
}

// PrivatePlan has a consumer with no group read the first of its unread generations.
func PrivatePlan(l *layout.Layout, group Group, unread []routing.Generation) consumerpool.Plan {
	plan := planFor(l, group)
	if len(unread) == 0 {
		return plan
	}
	g := &unread[0]
	d := duty(l, l.ShardsOf(g), g.Key, group)
	d.Position = group.Name
	if stillWritten := g.ID == l.Generation.ID || l.IsLeaving(g.ID, 0); !stillWritten {
		d.EndRound = slices.Repeat([]int{layout.Drained}, g.Shards)
	}
	plan.Duties = []consumerpool.Duty{d}
	return plan
}
