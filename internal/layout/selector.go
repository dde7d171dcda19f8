package layout

import (
	"slices"

	"github.com/cespare/xxhash/v2"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// MaxKeyBytes is the longest key that an operator can name.
const MaxKeyBytes = 1024

// Selector picks the messages of one key. With no key, it picks all.
type Selector struct {
	Key string `json:"key,omitempty"`
	// Sources are the queue's at the time, so that the same messages are meant after its key has changed.
	Sources []routing.Key `json:"sources,omitempty"`
}

// Select returns the selector of a key, which may be "".
func (l *Layout) Select(key string) Selector {
	s := Selector{Key: key}
	for _, g := range l.Generations() {
		if key != "" && !slices.ContainsFunc(s.Sources, g.Key.Equal) {
			s.Sources = append(s.Sources, g.Key)
		}
	}
	return s
}

// Place returns, by generation, the one shard that holds a selector's messages. It lacks those where any shard may.
func (l *Layout) Place(s Selector) map[string]int {
	shards := map[string]int{}
	for _, g := range l.Generations() {
		if len(s.Sources) == 1 && s.Sources[0].Equal(g.Key) && !g.Traits().External {
			shards[g.ID] = g.Placement().Shard(s.Key)
		}
	}
	return shards
}

// MayBeIn reports whether a side queue can hold messages that the selector picks.
func (s Selector) MayBeIn(side *Side) bool {
	byItsKey := len(s.Sources) == 1 && s.Sources[0].Equal(side.Generation.Key)
	return !byItsKey || KeyHash(s.Key) == side.Key
}

// AnyOf returns a test for the messages that any of the selectors picks. It reads each source once, however many keys there are.
func AnyOf(selectors ...Selector) func(*wire.Message) bool {
	var sources []routing.Key
	var keys []map[string]bool
	for _, s := range selectors {
		if s.Key == "" {
			return func(*wire.Message) bool { return true }
		}
		for _, source := range s.Sources {
			at := slices.IndexFunc(sources, source.Equal)
			if at < 0 {
				at, sources, keys = len(sources), append(sources, source), append(keys, map[string]bool{})
			}
			keys[at][s.Key] = true
		}
	}
	return func(m *wire.Message) bool {
		properties := m.Parsed()
		for i, source := range sources {
			if keys[i][source.Of(m, properties)] {
				return true
			}
		}
		return false
	}
}

// KeyHash is what stands for a key among the members of a pool. It is never 0, which is for no key.
func KeyHash(key string) uint64 { return xxhash.Sum64String(key) | 1 }
