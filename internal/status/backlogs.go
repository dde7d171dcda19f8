package status

import (
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// shardID names one group's view of a shard in any member's report.
type shardID struct{ vhost, group, generation, shard string }

// TrustOwnPoll lets the first report, which is freshly polled, speak for
// each backlog that it knows. Its figure for a stream counts from the saved
// position, so what the peers' readers have taken comes off it.
func TrustOwnPoll(reports []Report) []Report {
	polled := map[shardID]*ShardReport{}
	editShards(&reports[0], func(id shardID, _ *GenerationReport, shard *ShardReport) {
		if shard.Backlog >= 0 {
			polled[id] = shard
		}
	})
	for i := 1; i < len(reports); i++ {
		editShards(&reports[i], func(id shardID, g *GenerationReport, shard *ShardReport) {
			own := polled[id]
			if own == nil {
				return
			}
			shard.Backlog = -1
			if routing.Backend(g.Backend).Traits().Positions && shard.Role.Reads() {
				own.Backlog = max(0, own.Backlog-int64(shard.Buffered+shard.Unacked))
			}
		})
	}
	return reports
}

// editShards works on copies, since peers' reports are cached and shared.
func editShards(report *Report, edit func(shardID, *GenerationReport, *ShardReport)) {
	report.Queues = slices.Clone(report.Queues)
	for i := range report.Queues {
		q := &report.Queues[i]
		q.Generations, q.Sides = slices.Clone(q.Generations), slices.Clone(q.Sides)
		for _, g := range q.Places() {
			g.Shards = slices.Clone(g.Shards)
			for k := range g.Shards {
				edit(shardID{q.VHost, q.Group, g.ID, g.Shards[k].Name}, g, &g.Shards[k])
			}
		}
	}
}
