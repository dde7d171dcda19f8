package layout

import (
	"regexp"

	"github.com/shardproxy/shardproxy/routing"
)

// shardName finds the queue and the generation in the name of a shard, or of its front queue.
var shardName = regexp.MustCompile(`(?s)^` + regexp.QuoteMeta(routing.Prefix) + `q\.(.*)\.([a-z0-9]{8})-[0-9]{1,4}(?:-front)?$`)

// Orphan is a shard that no layout owns.
type Orphan struct{ Name, Queue, Generation string }

// Orphans picks them from a list of the broker's queues, which must be older than the state.
func (s *State) Orphans(queues []string) (orphans []Orphan) {
	for _, name := range queues {
		if parts := shardName.FindStringSubmatch(name); parts != nil && !s.Knows(parts[2]) {
			orphans = append(orphans, Orphan{name, parts[1], parts[2]})
		}
	}
	return orphans
}

// Pattern stands for all shards of the orphan's generation.
func (o Orphan) Pattern() string { return routing.Stem(o.Queue) + o.Generation + "-*" }
