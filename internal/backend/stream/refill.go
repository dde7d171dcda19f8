package stream

import (
	"context"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
)

// maxOverdrafts is how many readers of a source may each take one chunk beyond
// the budget. Without that, the unacked messages of one stuck partition could
// spend it all and stop the rest.
const maxOverdrafts = 4

// refill asks for more chunks, from a new feed if the last one broke.
func (r *reader) refill(ctx context.Context) error {
	state, hasRoom := r.feed.state(), r.source.Account.HasRoom()
	holding := r.inChunk() || state.chunks > 0
	empty := !holding && r.ledger.unsettled == 0
	if hasRoom || empty && (state.broken || state.credits == 0) {
		r.repay()
	}
	switch {
	case !state.broken:
		ahead := uint64(r.source.shards.Prefetch)
		if left := r.chunk.End() - r.chunk.Offset; left < ahead && !r.feed.askAhead(ahead-left, empty) {
			r.wakeOnRoom()
		}
	case holding:
	case r.windowFull():
		r.wakeOnAck()
	case hasRoom || empty && r.overdraw():
		return r.replaceFeed(ctx, max(1, state.last.Size))
	default:
		r.wakeOnRoom()
	}
	return nil
}

func (r *reader) overdraw() bool {
	select {
	case r.source.overdrafts <- struct{}{}:
		r.overdrawn = true
	default:
	}
	return r.overdrawn
}

func (r *reader) repay() {
	if r.overdrawn {
		r.overdrawn = false
		<-r.source.overdrafts
	}
}

// replaceFeed subscribes at the reader's place, with room for the first chunk.
func (r *reader) replaceFeed(ctx context.Context, reserved int) error {
	old := r.feed
	r.feed = newFeed(r.source.Account, r.wake, reserved)
	err := r.cancelFeed(old)
	if err == nil {
		r.feed.subscription, err = r.link.subscribe(ctx, streamwire.Request{
			Stream: r.bookmark.stream, From: streamwire.FromOffset(r.ledger.next), Properties: r.source.properties(), Subscriber: r.feed,
		})
	}
	return err
}

func (r *reader) endFeed() error {
	r.dropChunk()
	r.repay()
	return r.cancelFeed(r.feed)
}

func (r *reader) cancelFeed(f *feed) error {
	f.drop()
	if f.subscription == nil || f.subscription == r.place {
		return nil
	}
	return r.link.cancel(f.subscription)
}

// wakeOnRoom waits for acks too, since a reader with nothing unacked may overdraw.
func (r *reader) wakeOnRoom() {
	r.wakeOnAck()
	if r.awaitingRoom.CompareAndSwap(false, true) {
		r.source.pool.spawn(func() {
			if r.source.Account.Wait(r.untilClose.Done()) {
				r.awaitingRoom.Store(false)
				r.wake()
			}
		})
	}
}
