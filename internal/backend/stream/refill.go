package stream

import (
	"context"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
)

// maxOverdrafts is how many readers of a source may each take one chunk beyond
// the budget. Without that, the unacked messages of one stuck partition could
// spend it all and stop the rest.
const maxOverdrafts = 4

// refill asks for more chunks, from a new subscription if a chunk was skipped.
func (r *reader) refill(ctx context.Context) error {
	state, hasRoom := r.ahead.state(), r.source.Account.HasRoom()
	holding := r.inChunk() || state.chunks > 0
	empty := !holding && r.tracker.unsettled.Len() == 0
	if hasRoom || empty && (state.broken || state.credits == 0) {
		r.repay()
	}
	switch {
	case !state.broken:
		ahead := uint64(r.source.shards.Prefetch)
		if left := r.chunk.End() - r.chunk.Offset; left < ahead && !r.ahead.askAhead(ahead-left, empty) {
			r.wakeOnRoom()
		}
	case holding:
	case r.windowFull():
		r.wakeOnAck()
	case hasRoom || empty && r.overdraw():
		return r.resubscribe(ctx, max(1, state.last.Size))
	default:
		r.wakeOnRoom()
	}
	return nil
}

func (r *reader) overdraw() bool {
	r.overdrawn = r.overdrawn || r.source.overdrafts.TryAcquire(1)
	return r.overdrawn
}

func (r *reader) repay() {
	if r.overdrawn {
		r.overdrawn = false
		r.source.overdrafts.Release(1)
	}
}

// resubscribe subscribes at the reader's place, with room for the first chunk.
func (r *reader) resubscribe(ctx context.Context, reserved int) error {
	old := r.ahead
	r.ahead = newReadAhead(r.source.Account, r.wake, reserved)
	if err := r.cancelReadAhead(old); err != nil {
		return err
	}
	// The reader's own link may have no place left.
	l, err := r.link.sibling(ctx)
	if err != nil {
		return err
	}
	r.ahead.link = l
	r.ahead.subscription, err = l.subscribe(ctx, streamwire.Request{
		Stream: r.bookmark.stream, From: streamwire.FromOffset(r.tracker.next), Properties: r.source.properties(),
		Subscriber: r.ahead, Ended: r.streamEnded,
	})
	if err != nil {
		l.release()
	}
	return err
}

func (r *reader) endReadAhead() error {
	r.dropChunk()
	r.repay()
	return r.cancelReadAhead(r.ahead)
}

func (r *reader) cancelReadAhead(f *readAhead) error {
	f.drop()
	if f.subscription == nil || f.subscription == r.place {
		return nil
	}
	defer f.link.release()
	return f.link.cancel(f.subscription)
}

// wakeOnRoom waits for acks too, since a reader with nothing unacked may overdraw.
func (r *reader) wakeOnRoom() {
	r.wakeOnAck()
	if r.awaitingRoom.CompareAndSwap(false, true) {
		r.source.spawn(func() {
			if r.source.Account.Wait(r.untilClose.Done()) {
				r.awaitingRoom.Store(false)
				r.wake()
			}
		})
	}
}
