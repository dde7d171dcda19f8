package reconcile

import (
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// What side queues add to a group's plan.

// sidesFor picks the side queues that come before later messages in these shards.
func sidesFor(shards *backend.Shards, group Group) []layout.Side {
	return slices.DeleteFunc(slices.Clone(group.Sides), func(side layout.Side) bool {
		return !side.InUse() || shards.HasGroups() && !side.IsFor(group.Name)
	})
}

// addSides comes when the gates are set. It tells a duty's readers which keys are set
// aside, and whether they may set more aside.
func addSides(d *consumerpool.Duty, l *layout.Layout, group Group) {
	source := &d.Source
	_, registered := l.Groups[group.Name]
	// The sharding plugin spreads a key over its queues, and an app's own stream has no place for a group.
	keyed := !source.External || source.RealQueue && !source.Shared && !source.Streamed()
	d.SetsAside = keyed && !l.Generation.Traits().External && (registered || !source.HasGroups())
	d.HandsOnKeys = !source.External && holdsKeyBack(l, d.Key)

	sides := slices.DeleteFunc(sidesFor(source, group), func(side layout.Side) bool {
		_, forced := comesBefore(&side, source, l)
		return forced
	})
	for _, side := range sides {
		earlier, _ := comesBefore(&side, source, l)
		if earlier && l.Old != nil && (source.External || !d.Key.Equal(side.Generation.Key)) {
			// These readers cannot tell which messages must wait for it.
			clear(d.Open)
		}
		// Two holders in a row can each make a side queue for a key, unaware of the other. Neither is then filled further.
		last := !slices.ContainsFunc(sides, func(other layout.Side) bool {
			return other.Key == side.Key && other.ID() != side.ID() && !slices.Contains(side.After, other.ID())
		})
		d.Sides = append(d.Sides, consumerpool.Side{
			ID: side.ID(), Key: side.Key, KeySpec: side.Generation.Key.String(), From: side.From, Shard: side.Shard, Ahead: side.Ahead,
			Gated: side.Stage == layout.SideMade, Sealed: side.Stage == layout.SideSealed,
			Takes: last && side.Stage <= layout.SideOpen && side.Grouped == source.HasGroups(),
		})
	}
}

// sideDuties has the group read its side queues.
func sideDuties(l *layout.Layout, group Group) (duties []consumerpool.Duty) {
	for _, side := range group.Sides {
		ours := side.Grouped && side.Group == group.Name || !side.Grouped && inheritsBacklog(l, group)
		if !side.InUse() || !ours || l.Moving() {
			continue
		}
		d := duty(l, side.Shards(), side.Generation.Key, group)
		if slices.ContainsFunc(l.Olds(), func(old *layout.Old) bool { return old.Finer && old.Generation.Key.Equal(d.Key) }) {
			d.Key = l.Generation.Key
		}
		d.IsSide, d.IsNext = true, side.IsNext(group.Sides)
		d.Open[0] = d.IsNext && side.Stage >= layout.SideOpen
		if side.Stage == layout.SideCut {
			d.EndRound[0] = layout.Drained
		}
		duties = append(duties, d)
	}
	return duties
}

// comesBefore reports whether a side queue is from a generation before that of the
// shards, and whether an operator has given up the order between the two.
func comesBefore(side *layout.Side, shards *backend.Shards, l *layout.Layout) (earlier, forced bool) {
	earlier = !l.IsLive(side.From)
	for _, old := range l.Olds() {
		if old.Generation.ID == shards.ID {
			break
		}
		earlier = earlier || old.Generation.ID == side.From
		forced = forced || earlier && old.Forced
	}
	return earlier, forced
}

// hasSideByKey reports whether old shards must go on being read by their own key, although the new one is finer.
func hasSideByKey(d *consumerpool.Duty, group Group) bool {
	return slices.ContainsFunc(sidesFor(&d.Source, group), func(side layout.Side) bool { return side.Generation.Key.Equal(d.Key) })
}
