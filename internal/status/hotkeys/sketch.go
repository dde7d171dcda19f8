// Package hotkeys finds the most frequent keys of a flow of messages in fixed memory.
package hotkeys

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/status"
)

const (
	// slots is the size of the table. A key with more than one in slots of the samples is always in it.
	slots = 64
	// maxKeys is the most keys that Top returns.
	maxKeys = 10
	// maxKeyBytes is where a key's text is cut.
	maxKeyBytes = 128
	// Every message is counted while the total is below exactTotal. Beyond it, samples grow further apart
	// with the total, up to maxGap messages.
	exactTotal = 1024
	maxGap     = 256
)

// Sketch is a Space-Saving table over a sample of the messages. It is not safe for concurrent use.
type Sketch struct {
	total  uint64
	gap    uint64 // messages that the next sample stands for
	due    uint64 // the total at which it is taken
	random rand.PCG
	used   int
	hashes [slots]uint64
	counts [slots]uint64
	keys   [slots]entry
}

type entry struct {
	text      string
	shard     int
	inherited uint64 // the part of the count that came from the keys that it replaced
}

// New returns an empty sketch.
func New() *Sketch { return &Sketch{gap: 1, due: 1, random: *rand.NewPCG(1, 1)} }

// Add counts one message. Keys with one hash count as one. The key is copied if it is kept.
func (s *Sketch) Add(hash uint64, key string, shard int) {
	if s.total++; s.total >= s.due {
		s.sample(hash, key, shard)
	}
}

func (s *Sketch) sample(hash uint64, key string, shard int) {
	slot := slices.Index(s.hashes[:s.used], hash)
	if slot < 0 {
		slot = s.used
		if slot < slots {
			s.used++
		} else {
			slot = slices.Index(s.counts[:], slices.Min(s.counts[:]))
		}
		s.hashes[slot] = hash
		s.keys[slot] = entry{text: strings.Clone(key[:min(len(key), maxKeyBytes)]), inherited: s.counts[slot]}
	}
	s.keys[slot].shard = shard
	s.counts[slot] += s.gap
	s.schedule()
}

// schedule picks a random gap, because a fixed one would always miss some keys of a repeating pattern.
func (s *Sketch) schedule() {
	s.gap = 1 + s.random.Uint64()%min(1+s.total/exactTotal*2, maxGap)
	s.due = s.total + s.gap
}

// Decay halves every count, so that old traffic fades.
func (s *Sketch) Decay() {
	s.total /= 2
	for slot := range s.used {
		s.counts[slot] /= 2
		s.keys[slot].inherited /= 2
	}
	s.schedule()
}

// Top returns the heaviest keys, heaviest first, and the count of all messages. Counts are estimates. A key that
// the table cannot tell from the crowd is left out.
func (s *Sketch) Top() (keys []status.HotKey, total uint64) {
	for slot, key := range s.keys[:s.used] {
		if count := s.counts[slot] - key.inherited; count > key.inherited {
			keys = append(keys, status.HotKey{Key: key.text, Shard: key.shard, Count: min(count, s.total)})
		}
	}
	slices.SortFunc(keys, func(a, b status.HotKey) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Key, b.Key)) })
	return keys[:min(len(keys), maxKeys)], s.total
}
