package queue

import (
	"cmp"
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// window tracks a channel's unsettled deliveries and words their acks. An
// unknown or repeated tag is ignored, since it would close the channel.
type window struct {
	// slots is in tag order. Settled slots linger until they are half of it.
	slots     []slot
	unsettled int
	fresh     []uint64
}

type slot struct {
	tag     uint64
	settled bool
	// message is kept only by a reader that may have to copy it to the front queue.
	message *wire.Message
}

func (w *window) add(tag uint64) {
	w.slots = append(w.slots, slot{tag: tag})
	w.unsettled++
}

// keep remembers the message of the latest delivery.
func (w *window) keep(m wire.Message) { w.slots[len(w.slots)-1].message = &m }

func (w *window) settle(tag uint64) bool {
	i, found := slices.BinarySearchFunc(w.slots, tag, func(s slot, tag uint64) int { return cmp.Compare(s.tag, tag) })
	if !found || w.slots[i].settled {
		return false
	}
	w.slots[i].settled, w.slots[i].message = true, nil
	w.unsettled--
	return true
}

// ack appends one multiple-ack for the tags that no unsettled one precedes,
// and a single ack for each of the others.
func (w *window) ack(dst []wire.Settle, tags []uint64) []wire.Settle {
	w.fresh = w.fresh[:0]
	for _, tag := range tags {
		if w.settle(tag) {
			w.fresh = append(w.fresh, tag)
		}
	}
	w.trim()
	var prefix uint64
	for _, tag := range w.fresh {
		if len(w.slots) == 0 || tag < w.slots[0].tag {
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
	if !w.settle(tag) {
		return dst
	}
	w.trim()
	return append(dst, wire.Settle{Method: wire.BasicRejectID, Tag: tag})
}

func (w *window) trim() {
	for len(w.slots) > 0 && w.slots[0].settled {
		w.slots = w.slots[1:]
	}
	if len(w.slots) > 2*w.unsettled {
		w.slots = slices.DeleteFunc(w.slots, func(s slot) bool { return s.settled })
	}
}
