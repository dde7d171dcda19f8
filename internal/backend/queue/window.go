package queue

import (
	"cmp"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// window tracks a channel's unsettled deliveries and builds their acks. An unknown or
// repeated tag is ignored, since the broker would close the channel for it. A delivery
// has its message only in a reader that may have to copy it to the front queue.
type window struct {
	backend.Unsettled[*wire.Message]
	// tags holds the delivery tag of each delivery that has another ID, since it came out of order.
	tags map[uint64]uint64
	// ownFrom is the first delivery tag of the current consumer, or 0 when that has had none.
	// Only the settling of its deliveries lets the broker send more, and freed counts that.
	ownFrom uint64
	freed   int
}

func (w *window) keep(id uint64, m wire.Message) { *w.Find(id) = &m }

func (w *window) takeFreed() (freed int) {
	freed, w.freed = w.freed, 0
	return freed
}

// tagOf is called once for each delivery that is settled.
func (w *window) tagOf(id uint64) uint64 {
	tag := id
	if len(w.tags) > 0 {
		tag = cmp.Or(w.tags[id], id)
		delete(w.tags, id)
	}
	if w.ownFrom > 0 && tag >= w.ownFrom {
		w.freed++
	}
	return tag
}

// ack appends one multiple-ack for the tags that no unsettled one precedes,
// and a single ack for each of the others.
func (w *window) ack(dst []wire.Settle, ids []uint64) []wire.Settle {
	ids = w.Settle(ids)
	oldest, someLeft := w.Oldest()
	inOrder := len(w.tags) == 0
	var prefix uint64
	for _, id := range ids {
		if tag := w.tagOf(id); !someLeft || inOrder && tag < oldest {
			prefix = max(prefix, tag)
		} else {
			dst = append(dst, wire.Settle{Method: wire.BasicAckID, Tag: tag})
		}
	}
	if prefix > 0 {
		dst = append(dst, wire.Settle{Method: wire.BasicAckID, Tag: prefix, Multiple: true})
	}
	return dst
}

func (w *window) reject(dst []wire.Settle, id uint64) []wire.Settle {
	if len(w.Settle([]uint64{id})) == 0 {
		return dst
	}
	return append(dst, wire.Settle{Method: wire.BasicRejectID, Tag: w.tagOf(id)})
}
