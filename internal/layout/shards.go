package layout

import (
	"maps"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// ExternalPrefetch is the window on queues that are not ours. It is the same for
// consumers and for the forwarder, which take turns on an inlet.
const ExternalPrefetch = 500

// InletSuffix ends the ID of an inlet, which starts with the layout's.
const InletSuffix = ".inlet"

// External describes queues that are not ours as a generation.
func External(id string, kind routing.Backend, key routing.Key, queues []string) routing.Generation {
	return routing.Generation{ID: id, Backend: kind, Shards: len(queues), Key: key, Prefetch: ExternalPrefetch, Queues: queues}
}

// ShardsOf says how one of the layout's generations is to be read.
func (l *Layout) ShardsOf(g *routing.Generation) backend.Shards {
	s := backend.ShardsOf(g)
	s.Purged = l.Purge.of(g.ID)
	if !s.RealQueue {
		return s
	}
	l.describeRealQueue(&s)
	switch {
	case s.Streamed():
	case g.ID == l.Generation.ID:
		s.Shared, s.Fenced = true, false
		if l.AwaitsTakeOver() {
			s.Census = l.Census()
		}
	case s.Quorum && !l.CallsOffTakeOver():
		for _, name := range s.Names {
			s.Fronts = append(s.Fronts, backend.RealQueueFront(name, g.ID))
		}
	}
	return s
}

func (l *Layout) describeRealQueue(s *backend.Shards) {
	s.Quorum = l.QueueType() == routing.QuorumQueue
	if s.Quorum && slices.Equal(s.Names, []string{l.Name}) {
		s.DropsReturns = limit(l.Arguments, "x-delivery-limit") == 0
		s.DisconnectedTimeout = max(0, milliseconds(l.Arguments, "x-consumer-disconnected-timeout"))
	}
	if l.QueueType() == routing.StreamQueue {
		s.Backend = routing.Stream
	}
}

// Census names the queue whose consumers count the sidecars among the real queue's.
func (l *Layout) Census() string { return routing.Stem(l.Name) + l.Generation.ID + "-readers" }

// Inlet is the queues whose messages one sidecar forwards to the shards.
type Inlet struct {
	layout *Layout
	Queues []string
}

// InletOf returns an inlet of these queues, whether or not it is forwarded now.
func (l *Layout) InletOf(queues ...string) *Inlet { return &Inlet{l, queues} }

// ReadsExternal reports whether a live generation is queues that are not ours. Their messages
// are then for consumers, and one that was forwarded would be overtaken by those that stay.
func (l *Layout) ReadsExternal() bool {
	return slices.ContainsFunc(l.Generations(), func(g *routing.Generation) bool { return g.Traits().External })
}

// Inlet is nil while nothing is to be forwarded: when consumers read those queues, or a swap is sealed.
func (l *Layout) Inlet() *Inlet {
	queues := l.Inlets
	if l.Swap != nil {
		queues = l.Swap.forwarded()
	}
	if len(queues) == 0 || l.ReadsExternal() {
		return nil
	}
	return l.InletOf(queues...)
}

// Shards says how the inlet is to be read.
func (i *Inlet) Shards() backend.Shards {
	s := backend.Shards{
		ID: i.layout.ID + InletSuffix, Names: i.Queues, Backend: routing.Plain, Prefetch: ExternalPrefetch,
		External: true, RealQueue: true, Fenced: true, Purged: i.layout.Purge.of(i.layout.ID + InletSuffix),
	}
	i.layout.describeRealQueue(&s)
	return s
}

// Position is the name under which a group's place in these shards is saved.
func (l *Layout) Position(s *backend.Shards, group string) string {
	if !s.HasGroups() {
		return ""
	}
	return PositionIn(group, l.Groups[group])
}

// PositionIn names a group's place in one epoch.
func PositionIn(group, epoch string) string {
	if epoch == "" {
		return group
	}
	return group + "#" + epoch
}

// Owner returns the layout that has a shard of this name, or nil.
func (s *State) Owner(shard string) *Layout {
	if !routing.IsReserved(shard) {
		return nil
	}
	for _, l := range s.Layouts {
		for _, g := range l.Generations() {
			if g.Base != "" && strings.HasPrefix(shard, g.Base+"-") {
				return l
			}
		}
	}
	return nil
}

func (p *Purge) of(id string) backend.Purged {
	if p == nil {
		return backend.Purged{}
	}
	return backend.Purged{Ends: p.Offsets[id], Written: p.Written}
}

// Removed reports whether the purge removed a stream's message. A reader that was
// live during the purge has not seen the saved position move. The purge may be nil.
func (p *Purge) Removed(generation string, shard int, d *backend.Delivery) bool {
	if p == nil || d.Written > p.Written {
		return false
	}
	ends := p.Offsets[generation]
	return shard < len(ends) && d.ID < ends[shard]
}

// StreamGroups lists the groups that have read the queue's streams, or else the default one.
func (l *Layout) StreamGroups(defaultGroup string) []string {
	if len(l.Groups) == 0 || len(l.Streams()) == 0 {
		return []string{defaultGroup}
	}
	return slices.Sorted(maps.Keys(l.Groups))
}

// Streams lists the live generations that are read by position, the old one first.
func (l *Layout) Streams() []*routing.Generation {
	return slices.DeleteFunc(l.Generations(), func(g *routing.Generation) bool { return !new(l.ShardsOf(g)).Streamed() })
}

// StreamsOf lists the streams in which a group's position is its alone to move.
// The app's own stream has one position, which belongs to the usual consumers.
func (l *Layout) StreamsOf(group, defaultGroup string) []*routing.Generation {
	_, hasRead := l.Groups[group]
	isUsual := group == defaultGroup || hasRead && len(l.Groups) == 1
	return slices.DeleteFunc(l.Streams(), func(g *routing.Generation) bool { return g.Traits().External && !isUsual })
}

// PluginQueues lists the sharding plugin's queues, whether they are the shards or inlets.
func (l *Layout) PluginQueues() []string {
	if l.Generation.Traits().Plugin {
		return l.Generation.Queues
	}
	return l.PluginInlets()
}

// PluginInlets lists the sharding plugin's queues among the inlets.
func (l *Layout) PluginInlets() []string {
	return slices.DeleteFunc(slices.Clone(l.Inlets), func(inlet string) bool { return !routing.IsPluginShard(inlet) })
}
