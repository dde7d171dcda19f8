package session

import (
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// A sharded publish must be whole before it can be routed, and in a transaction it
// waits for the commit. All such bytes count against one limit for the whole sidecar.

const (
	// ownBytes is what a connection may hold beside that limit, so that small publishes never wait.
	ownBytes = 32 << 10
	// heldOverhead is what a held publish costs beside its own bytes.
	heldOverhead = 128
	// minHeldLimit leaves room for the broker's default max_message_size, whatever the memory setting.
	minHeldLimit = 17 << 20

	roomPoll = 5 * time.Millisecond
	// A connection that holds some of the limit itself gives up sooner, as it may be in the others' way.
	roomPatience       = time.Minute
	holderRoomPatience = 10 * time.Second
)

// heldLimit is what all connections share.
type heldLimit struct {
	limit int64
	used  atomic.Int64
}

func newHeldLimit(memory int64) *heldLimit { return &heldLimit{limit: max(memory/2, minHeldLimit)} }

func (l *heldLimit) take(bytes int64) bool {
	for {
		used := l.used.Load()
		if used+bytes > l.limit {
			return false
		}
		if l.used.CompareAndSwap(used, used+bytes) {
			return true
		}
	}
}

// held is one connection's part. It is under the connection's lock.
type held struct {
	shared *heldLimit
	bytes  int
}

func beyondOwn(bytes int) int64 { return int64(max(0, bytes-ownBytes)) }

// hold waits for room. The app's input stays unread meanwhile, which slows it down.
func (c *connection) hold(bytes int, ch *channel) error {
	h := &c.held
	for waited := time.Duration(0); ch.isOpen(); waited += roomPoll {
		charged, wanted := beyondOwn(h.bytes), beyondOwn(h.bytes+bytes)
		if wanted == charged || h.shared.take(wanted-charged) {
			h.bytes += bytes
			return nil
		}
		if wanted > h.shared.limit || waited > roomPatience || charged > 0 && waited > holderRoomPatience {
			return wire.Errorf(wire.PreconditionFailed,
				"unfinished and uncommitted publishes exceed shardproxy's limit of %d bytes, which follows its memory setting", h.shared.limit)
		}
		c.await(roomPoll, func() bool { return !ch.isOpen() })
	}
	return errClosed
}

func (c *connection) release(bytes int) {
	h := &c.held
	if freed := beyondOwn(h.bytes) - beyondOwn(h.bytes-bytes); freed > 0 {
		h.shared.used.Add(-freed)
	}
	h.bytes -= bytes
}

// releaseWhenSent keeps a large publish charged until its copy has left for the broker.
func (c *connection) releaseWhenSent(bytes int) {
	if c.broker.queued() > maxPooledBuffer {
		c.flush(&c.broker)
	}
	c.release(bytes)
}
