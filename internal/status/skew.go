package status

// Skew is how many times its fair share, by weight, the busiest shard got of
// this member's publishes: 1 is even, and 0 means that there were none.
func (g *GenerationReport) Skew() float64 {
	loads := make([]uint64, len(g.Shards))
	for i, shard := range g.Shards {
		loads[i] = shard.Published
	}
	return skew(loads, g.Weights)
}

func (g *Generation) skew() float64 {
	loads := make([]uint64, len(g.Shards))
	for i, shard := range g.Shards {
		loads[i] = shard.load()
	}
	return skew(loads, g.Weights)
}

// load also counts messages from publishers that are not in the pool.
func (s *Shard) load() uint64 { return max(s.Published, s.Settled+uint64(max(s.Lag, 0))) }

func skew(loads []uint64, weights []int) float64 {
	var total, totalWeight, peak float64
	for i, load := range loads {
		weight := 1.0
		if i < len(weights) {
			weight = float64(max(weights[i], 1))
		}
		total, totalWeight, peak = total+float64(load), totalWeight+weight, max(peak, float64(load)/weight)
	}
	if total == 0 {
		return 0
	}
	return peak * totalWeight / total
}
