package streambackend

import (
	"bytes"
	"context"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/streamwire"
	"github.com/shardproxy/shardproxy/internal/wire"
)

const (
	// One call of the sink takes at most this much, so that the account keeps up.
	maxBatch      = 256
	maxBatchBytes = 256 << 10
	// minSeenStride is the least that the seen mark moves ahead of delivery.
	minSeenStride = 64
)

func (r *reader) windowFull() bool { return r.ledger.unsettled >= r.source.generation.Prefetch }

func (r *reader) inChunk() bool { return r.chunk.Offset < r.chunk.End() }

// deliver hands over one batch, and wakes the reader again if there may be more.
func (r *reader) deliver(ctx context.Context) error {
	r.batch = r.batch[:0]
	for size := 0; r.nextChunk(); {
		// Compressed records can hold far more than their chunk was charged.
		if r.windowFull() || r.chunk.WillInflate() && r.ledger.unsettled > 0 && !r.source.Account.HasRoom() {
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
		stride := uint64(max(r.source.generation.Prefetch, minSeenStride))
		if err := r.bookmark.saveSeen(ctx, end+stride); err != nil {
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
		if r.chunk, ok = r.feed.take(); !ok {
			return false
		}
		r.ledger.enterChunk(r.chunk.Written.UnixMilli())
		if gap := (span{r.ledger.next, r.chunk.First}); gap.to > gap.from && gap.to-gap.from >= r.gap.to-r.gap.from {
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
	if offset < r.ledger.next || r.ledger.ackedBefore(offset) {
		r.ledger.pass(offset + 1)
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
		r.ledger.pass(offset + 1)
		return len(record)
	}
	r.ledger.deliver(offset)
	r.batch = append(r.batch, d)
	return len(record)
}
