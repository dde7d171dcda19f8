package queue

import (
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// window tracks a channel's unsettled deliveries and builds their acks. An unknown or
// repeated tag is ignored, since the broker would close the channel for it. A delivery
// has its message only in a reader that may have to copy it to the front queue.
type window struct {
	backend.Unsettled[*wire.Message]
}

// ack appends one multiple-ack for the tags that no unsettled one precedes,
// and a single ack for each of the others.
func (w *window) ack(dst []wire.Settle, tags []uint64) []wire.Settle {
	tags = w.Settle(tags)
	oldest, someLeft := w.Oldest()
	var prefix uint64
	for _, tag := range tags {
		if !someLeft || tag < oldest {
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

func (w *window) reject(dst []wire.Settle, tag uint64) []wire.Settle {
	if len(w.Settle([]uint64{tag})) == 0 {
		return dst
	}
	return append(dst, wire.Settle{Method: wire.BasicRejectID, Tag: tag})
}
