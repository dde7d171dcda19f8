package status

import (
	"testing"
)

func TestOwnPollSpeaksForTheBacklog(t *testing.T) {
	report := func(member, backend string, shard ShardReport) Report {
		generation := GenerationReport{ID: "g", Backend: backend, Shards: []ShardReport{shard}}
		return Report{Member: member, Queues: []QueueReport{{Name: "orders", Generations: []GenerationReport{generation}}}}
	}
	for _, c := range []struct {
		backend     string
		polled, lag int64
	}{
		{"classic", 0, 10}, {"classic", 25, 35}, {"classic", -1, 510}, {"stream", 25, 25}, {"stream", 4, 10},
	} {
		peer := report("b", c.backend, ShardReport{Role: RoleActive, Backlog: 500, Buffered: 7, Unacked: 3})
		own := report("a", c.backend, ShardReport{Role: RoleStandby, Backlog: c.polled})
		if lag := Merge(TrustOwnPoll([]Report{own, peer})).Queues[0].Lag; lag != c.lag {
			t.Errorf("%+v: the lag is %d", c, lag)
		}
		if peer.Queues[0].Generations[0].Shards[0].Backlog != 500 {
			t.Error("the peer's cached report was changed")
		}
	}
}
