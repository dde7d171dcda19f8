package reconcile

import (
	"errors"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

func TestRenewal(t *testing.T) {
	limitsDeliveries := func(v *View) { v.OnShards.DeliveryLimit = 20 }
	keepsStream := func(v *View) { v.Layout.Kept = []routing.Generation{generation("0old", routing.Stream)} }
	hasTTL := func(v *View) { v.Layout.Arguments = number("x-message-ttl", 1000) }
	rivalSince := func(at time.Time) func(*View) {
		return func(v *View) { hasTTL(v); v.State.Proposals = []layout.Proposal{{At: at}} }
	}
	for name, c := range map[string]struct {
		id   string
		kind routing.Backend
		edit func(*View)
		want string
	}{
		"sound shards":               {"0a", routing.Quorum, func(*View) {}, ""},
		"a delivery limit on shards": {"0a", routing.Quorum, limitsDeliveries, "reshape with mark 0"},
		"shards that withstand it":   {"1a", routing.Quorum, limitsDeliveries, ""},
		"shards with their own TTL":  {"a", routing.Classic, hasTTL, "reshape with mark 0"},
		"bare shards under a TTL":    {"0a", routing.Classic, hasTTL, ""},
		"a byte limit on a stream":   {"0a", routing.Stream, func(v *View) { v.OnShards.MaxBytes = 8000 }, "reshape with mark 9"},
		"a stream left by a roll":    {"9a", routing.Stream, keepsStream, "layout.Release"},
		"a stream left by a command": {"0a", routing.Stream, keepsStream, ""},
		"another member's proposal":  {"a", routing.Classic, rivalSince(start), ""},
		"a dead member's proposal":   {"a", routing.Classic, rivalSince(start.Add(-makingTime)), "reshape with mark 0"},
		"older peers":                {"a", routing.Classic, func(v *View) { hasTTL(v); v.OlderPeers = true }, ""},
		"an alarm":                   {"a", routing.Classic, func(v *View) { hasTTL(v); v.Blocked = true }, ""},
		"during a change":            {"a", routing.Classic, func(v *View) { hasTTL(v); v.Layout.Old = &layout.Old{} }, ""},
		"during a swap":              {"a", routing.Classic, func(v *View) { hasTTL(v); v.Layout.Swap = &layout.Swap{} }, ""},
	} {
		v, renewal := viewOf(sharded(c.id, c.kind)), &Renewal{}
		c.edit(&v)
		round(renewal, v, nil)
		v.Now = start.Add(renewalDelay + time.Second)
		expect(t, name, round(renewal, v, nil), c.want)
	}
}

func TestRenewalWaitsAtFirstAndAfterAFailure(t *testing.T) {
	v, renewal := viewOf(sharded("0a", routing.Quorum)), &Renewal{}
	v.OnShards.DeliveryLimit = 20
	refuse := func(Action) (Observation, error) { return nil, errors.New("refused") }
	for _, c := range []struct {
		later time.Duration
		tries bool
	}{{0, false}, {renewalDelay, false}, {time.Second, true}, {renewalPause, false}, {time.Second, true}} {
		v.Now = v.Now.Add(c.later)
		expect(t, v.Now.Sub(start).String(), round(renewal, v, refuse) != "", c.tries)
	}
}

func TestFit(t *testing.T) {
	for name, c := range map[string]struct {
		kind              routing.Backend
		policy            string
		value, ownSegment int64
		mark              routing.Mark
		segment           int64
	}{
		"quorum with no limit":        {routing.Quorum, "x-other", 0, 0, routing.MarkBare, 0},
		"quorum counts deliveries":    {routing.Quorum, "x-delivery-limit", 20, 0, routing.MarkGuarded, 0},
		"classic does not":            {routing.Classic, "x-delivery-limit", 20, 0, routing.MarkBare, 0},
		"a stream under a byte limit": {routing.Stream, "x-max-length-bytes", 8000, 0, routing.MarkBare, 1000},
		"segments that are smaller":   {routing.Stream, "x-max-length-bytes", 8000, 500, routing.MarkBare, 500},
		"a limit of many segments":    {routing.Stream, "x-max-length-bytes", 1 << 40, 0, routing.MarkBare, 0},
		"a limit of nothing":          {routing.Stream, "x-max-length-bytes", 0, 0, routing.MarkBare, 1},
		"queues have no segments":     {routing.Quorum, "x-max-length-bytes", 8000, 0, routing.MarkBare, 0},
	} {
		g := generation("0a", c.kind)
		g.Stream.SegmentBytes = c.ownSegment
		fitted, mark := Fit(g, routing.MarkBare, layout.SettingsOf(number(c.policy, c.value)))
		expect(t, name, mark, c.mark)
		expect(t, name, fitted.Stream.SegmentBytes, c.segment)
	}
}

// counting answers each count with the group's backlog for one shard, and an empty one for the other.
func counting(backlogs map[string]backend.Backlog) func(Action) (Observation, error) {
	return func(action Action) (Observation, error) {
		if count, isCount := action.(CountShards); isCount {
			return ShardsCounted{count, []backend.Backlog{{}, backlogs[count.Read.Group]}}, nil
		}
		return nil, nil
	}
}

func TestRollover(t *testing.T) {
	const counts = "count 0a for audit, count 0a for shop, "
	rolled, stays, waits := counts+"reshape with mark 9, resolve "+status.DiskGrows, counts+"resolve "+status.DiskGrows, counts+"raise "+status.DiskGrows
	young, large := backend.Position{End: 100, FirstTime: start}, backend.Position{End: 100, Bytes: rollSegments * defaultSegmentBytes}
	old := backend.Position{End: 100, FirstTime: start.Add(-rollAfter - time.Hour), NextTime: start}
	stuck := old
	stuck.NextTime = start.Add(-caughtUpWithin)
	for name, c := range map[string]struct {
		at     backend.Position
		unread int64
		edit   func(*View)
		want   string
	}{
		"young and small":        {young, 0, nil, stays},
		"old":                    {old, 0, nil, rolled},
		"large":                  {large, 0, nil, rolled},
		"a group near the end":   {old, 9, nil, rolled},
		"a group far behind":     {old, 10, nil, waits},
		"a group that is stuck":  {stuck, 1, nil, waits},
		"no group has read it":   {old, 0, func(v *View) { v.Layout.Groups = nil }, "count 0a for all, raise " + status.DiskGrows},
		"a byte limit frees it":  {old, 0, func(v *View) { v.OnShards.MaxBytes = 1000 }, stays},
		"it has retention":       {old, 0, func(v *View) { v.Layout.Generation.Stream.MaxAge = time.Hour }, ""},
		"an operator named it":   {old, 0, func(v *View) { v.Layout.Generation.Base = "shop-orders" }, ""},
		"the app wants a stream": {old, 0, func(v *View) { v.Layout.Arguments = queueType(routing.StreamQueue) }, ""},
	} {
		v := viewOf(sharded("0a", routing.Stream))
		v.Layout.Groups = map[string]string{"audit": "", "shop": ""}
		if c.edit != nil {
			c.edit(&v)
		}
		backlog := backend.Backlog{Messages: c.unread, Position: c.at}
		expect(t, name, round(&Rollover{}, v, counting(map[string]backend.Backlog{"audit": backlog, "": backlog})), c.want)
	}
}
