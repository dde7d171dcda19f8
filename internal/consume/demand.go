package consume

import (
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
)

// adaptReaders tells each reader what is wanted of it. It needs the lock.
func (r *Readers) adaptReaders(now time.Time) {
	for _, set := range r.pool.Sets() {
		for i, state := range sourceOf(set).state {
			if state.sink == nil {
				continue
			}
			demand := set.Shards[i].Demand()
			demand.Messages = max(demand.Messages, r.depthForErrands(set.Shards[i]))
			if r.spec.role == forForwarder {
				// What the forwarder holds is on its way, and more would escape a length limit.
				demand.Messages = 0
			}
			if adapter, adapts := state.sink.reader.(backend.Adapter); adapts {
				adapter.Adapt(demand)
			}
			if state.sink.isCramped() {
				set.Shards[i].Cramped(now)
			}
		}
	}
}

// isCramped reports whether the reader has come to the end of its window, or near that of its queue's memory.
func (s *sink) isCramped() bool {
	filler, fills := s.reader.(backend.Filler)
	return fills && filler.Full() || s.source.account.Used() > s.source.account.Share()*3/4
}

// delayed counts a shard's messages that have left the broker's count, and have yet to reach the pool. It needs the lock.
func (s *source) delayed(shard *consumerpool.Shard) int {
	sink := s.state[shard.Index].sink
	if sink == nil || s.shards.Streamed() || !shard.HasReader() {
		return 0
	}
	count := int(sink.awaitingNote.Load())
	if delayer, delays := sink.reader.(backend.Delayer); delays {
		count += delayer.Delayed()
	}
	return count
}
