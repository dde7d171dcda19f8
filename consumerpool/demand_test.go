package consumerpool

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

func TestDemandFollowsWhatAppsHoldAndLack(t *testing.T) {
	shared, guarded := backend.Shards{Shared: true, Prefetch: 50}, backend.Shards{Fronts: []string{"front"}}
	for name, c := range map[string]struct {
		source           backend.Shards
		hasRoom          bool
		unacked, waiting int
		want             int
	}{
		"a full consumer":                          {unacked: 10, waiting: 900, want: 20},
		"a consumer behind held keys":              {hasRoom: true, unacked: 10, waiting: 900, want: 1820},
		"the same, where a hand-over copies":       {source: guarded, hasRoom: true, unacked: 10, waiting: 900, want: 20},
		"a shared queue, within the app's limit":   {source: shared, hasRoom: true, unacked: 49, want: 50},
		"a shared queue, at the app's limit":       {source: shared, unacked: 50, want: 50},
		"a shared queue, and an app with no limit": {source: shared, hasRoom: true, unacked: 50, want: 100},
	} {
		group, sub := &Group{}, &Subscription{phase: subscribed, audit: audits{cleared: true}}
		sub.counts[unacked], sub.counts[waiting] = c.unacked, c.waiting
		if c.hasRoom {
			group.dispatcher.ready.push(&Consumer{})
		}
		shard := Shard{Set: &ShardSet{Duty: Duty{Source: c.source}, group: group}, subscription: sub}
		sub.shard = &shard
		if got := shard.Demand().Messages; got != c.want {
			t.Errorf("%s: %d, want %d", name, got, c.want)
		}
	}
}

func TestAStandbyKnowsWhenTheOwnerWaitsForItsTurn(t *testing.T) {
	owner := func(owned, active []int) Claims {
		return Claims{"set": {Shards: 1, Consumers: 100, Owned: owned, Active: active}}
	}
	for name, c := range map[string]struct {
		owner Claims
		waits bool
	}{
		"not in line yet": {owner(nil, nil), false},
		"in line":         {owner([]int{0}, nil), true},
		"reading":         {owner([]int{0}, []int{0}), false},
	} {
		b := newBench(t, routing.OrderKey, 1)
		b.set.Assign(Assign("self", poolView{"self": {"set": {Shards: 1, Consumers: 1}}, "owner": c.owner})["set"])
		if demand := b.set.Shards[0].Demand(); !demand.Standby || demand.OwnerWaits != c.waits {
			t.Errorf("%s: %+v", name, demand)
		}
	}
}
