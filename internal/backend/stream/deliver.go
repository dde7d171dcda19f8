package stream

import (
	"bytes"
	"context"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const (
	// One call of the sink takes at most this much, so that the account keeps up.
	maxBatch      = 256
	maxBatchBytes = 256 << 10
	// The seen mark moves ahead of delivery by a stride within these bounds.
	minSeenStride = 64
	maxSeenStride = 1 << 14
)

// stride paces the seen mark. Each move is a round trip that holds delivery up,
// and a crash flags all of it as redelivered, so it is long only at speed.
type stride struct {
	length uint64
	tick   int
}

func (s *stride) next(tick, prefetch int) uint64 {
	if tick-s.tick > 1 {
		s.length = 0
	}
	s.length, s.tick = max(min(2*s.length, maxSeenStride), uint64(prefetch), minSeenStride), tick
	return s.length
}

func (r *reader) windowFull() bool {
	return r.tracker.unsettled.Len() >= max(r.source.shards.Prefetch, int(r.wanted.Load()))
}

func (r *reader) inChunk() bool { return r.chunk.Offset < r.chunk.End() }

// deliver hands over one batch, and wakes the reader again if there may be more.
func (r *reader) deliver(ctx context.Context) error {
	r.batch = r.batch[:0]
	for size := 0; r.nextChunk(); {
		// Compressed records can hold far more than their chunk was charged.
		if r.windowFull() || r.chunk.WillInflate() && r.tracker.unsettled.Len() > 0 && !r.source.Account.HasRoom() {
			r.wakeOnAck()
			break
		}
		if len(r.batch) == maxBatch || size >= maxBatchBytes {
			r.wake()
			break
		}
		size += r.nextRecord()
	}
	if len(r.batch) == 0 {
		return nil
	}
	defer clear(r.batch)
	r.idleTicks = 0
	if end := r.batch[len(r.batch)-1].ID + 1; end > r.bookmark.seen {
		if err := r.bookmark.saveSeen(ctx, end+r.stride.next(r.ticks, r.source.shards.Prefetch)); err != nil {
			return err
		}
	}
	r.sink.Deliver(r.batch)
	return nil
}

// nextChunk reports whether a record is at hand.
func (r *reader) nextChunk() bool {
	for !r.inChunk() {
		r.dropChunk()
		var ok bool
		r.chunk, ok = r.ahead.take()
		if !ok {
			return false
		}
		r.tracker.enterChunk(r.chunk.Written.UnixMilli())
		if gap := (span{r.tracker.next, r.chunk.First}); gap.to > gap.from && gap.to-gap.from >= r.gap.to-r.gap.from {
			r.gap = gap
		}
	}
	return true
}

func (r *reader) dropChunk() {
	if held := r.chunk.Held(); held > 0 {
		r.source.Account.Add(-held)
	}
	r.chunk = streamwire.Chunk{}
}

// nextRecord adds a record to the batch or passes over it, and returns its size.
func (r *reader) nextRecord() int {
	offset, held := r.chunk.Offset, r.chunk.Held()
	record, err := r.chunk.Next()
	if grown := r.chunk.Held() - held; grown != 0 {
		r.source.Account.Add(grown)
	}
	if offset < r.tracker.next || r.tracker.ackedBefore(offset) {
		r.tracker.pass(offset + 1)
		return len(record)
	}
	d := backend.Delivery{ID: offset, Written: r.chunk.Written.UnixMilli(), Redelivered: offset < r.inherited}
	if err == nil {
		d.Message, err = r.decoder.Decode(record)
	}
	if err != nil {
		d.Undecodable = err
		d.Message = wire.Message{RoutingKey: r.bookmark.stream, Properties: bytes.Clone(wire.NoProperties), Body: bytes.Clone(record)}
	} else if !r.source.wants(&d.Message) {
		r.tracker.pass(offset + 1)
		return len(record)
	}
	r.tracker.deliver(offset)
	r.batch = append(r.batch, d)
	return len(record)
}
