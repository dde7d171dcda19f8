package status

import (
	"slices"
	"strconv"
	"strings"

	"github.com/shardproxy/shardproxy/routing"
)

// Inflow counts what has reached a queue's shards in about the last minute, by each way.
type Inflow struct {
	Straight uint64 `json:"straight"`
	ViaInlet uint64 `json:"via_inlet"`
	// Exchanges are those that the inlet's messages were published to, and From those that the policy names.
	Exchanges []string `json:"exchanges,omitempty"`
	From      []string `json:"from,omitempty"`
	// Remedy is the line of the policy that lets those messages skip the inlet. Only a pool's picture has it.
	Remedy string `json:"remedy,omitempty"`
}

// InletShare is from 0 to 1.
func (i *Inflow) InletShare() float64 {
	return float64(i.ViaInlet) / float64(max(1, i.Straight+i.ViaInlet))
}

func mergeInflows(parts []part) (sum Inflow) {
	for _, p := range parts {
		sum.Straight, sum.ViaInlet = sum.Straight+p.Inflow.Straight, sum.ViaInlet+p.Inflow.ViaInlet
		sum.Exchanges, sum.From = union(sum.Exchanges, p.Inflow.Exchanges), union(sum.From, p.Inflow.From)
	}
	if parts[0].Kind == string(routing.KindQueue) {
		sum.Remedy = FromLine(sum.From, sum.Exchanges)
	}
	return sum
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// FromLine is the line of a policy that names more exchanges, or "" when it has them all.
func FromLine(named, more []string) string {
	all := union(named, more)
	if len(all) == len(union(named, nil)) {
		return ""
	}
	for i, name := range all {
		all[i] = strconv.Quote(name)
	}
	return "from: [" + strings.Join(all, ", ") + "]"
}
