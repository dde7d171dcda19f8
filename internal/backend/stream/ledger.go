package stream

import (
	"encoding/binary"
	"errors"
	"slices"
	"sort"
)

const ackedNoteVersion = 1

// span is the offsets from from up to, but not including, to.
type span struct{ from, to uint64 }

// ledger knows which offsets of a partition are settled. It holds only the
// unsettled ones, so a message that is never acked costs nothing more.
type ledger struct {
	// next is the first offset that was neither delivered nor passed over.
	next uint64
	// delivered is in order. Settled entries go when they are half of it.
	delivered []entry
	unsettled int
	// ackedEnd is the offset after the highest that was acked.
	ackedEnd uint64
	// ahead is what earlier readers acked beyond next, in order.
	ahead []span
	// newest is when the latest chunk that they or this reader met was written.
	newest int64
}

type entry struct {
	offset  uint64
	settled bool
}

// enterChunk forgets the earlier readers' acks at a chunk that they cannot have
// met. Any that are left then belong to a partition that was deleted.
func (l *ledger) enterChunk(written int64) {
	if written > l.newest {
		l.newest, l.ahead = written, nil
	}
}

// ackedBefore reports whether an earlier reader acked the offset, which is not
// below one that was asked about before.
func (l *ledger) ackedBefore(offset uint64) bool {
	for len(l.ahead) > 0 && l.ahead[0].to <= offset {
		l.ahead = l.ahead[1:]
	}
	return len(l.ahead) > 0 && l.ahead[0].from <= offset
}

func (l *ledger) deliver(offset uint64) {
	l.delivered = append(l.delivered, entry{offset: offset})
	l.unsettled++
	l.next = offset + 1
}

// pass settles all that was not delivered below the offset.
func (l *ledger) pass(offset uint64) { l.next = max(l.next, offset) }

func (l *ledger) ack(offsets []uint64) {
	at := 0
	for _, offset := range offsets {
		if at >= len(l.delivered) || l.delivered[at].offset != offset {
			at = sort.Search(len(l.delivered), func(i int) bool { return l.delivered[i].offset >= offset })
		}
		if at < len(l.delivered) && l.delivered[at] == (entry{offset: offset}) {
			l.delivered[at].settled = true
			l.unsettled--
			l.ackedEnd = max(l.ackedEnd, offset+1)
			at++
		}
	}
	if l.unsettled <= len(l.delivered)/2 {
		l.delivered = slices.DeleteFunc(l.delivered, func(e entry) bool { return e.settled })
	}
}

// position is the first offset that is not settled.
func (l *ledger) position() uint64 {
	for _, e := range l.delivered {
		if !e.settled {
			return e.offset
		}
	}
	return l.next
}

// beyondGap lists what is settled above the position.
func (l *ledger) beyondGap() []span {
	var spans []span
	from := l.position()
	add := func(s span) {
		if s.from < s.to {
			spans = append(spans, s)
		}
	}
	for _, e := range l.delivered {
		if !e.settled {
			add(span{from, e.offset})
			from = e.offset + 1
		}
	}
	add(span{from, l.next})
	for _, s := range l.ahead {
		add(span{max(s.from, l.next), s.to})
	}
	return spans
}

// ackedNote is what a reader leaves of its ledger to the next.
type ackedNote struct {
	newest   int64
	position uint64
	spans    []span
}

// appliesTo is false when somebody has moved the position back since the note was left.
func (n ackedNote) appliesTo(position, seen uint64) bool {
	return len(n.spans) > 0 && n.position <= position && n.spans[len(n.spans)-1].to <= seen
}

// encode writes a version, the time, the position, and for each span its
// distance from the one before and its length.
func (n ackedNote) encode() []byte {
	position := n.position
	note := binary.AppendUvarint(binary.AppendUvarint([]byte{ackedNoteVersion}, uint64(n.newest)), position)
	for _, s := range n.spans {
		note = binary.AppendUvarint(binary.AppendUvarint(note, s.from-position), s.to-s.from)
		position = s.to
	}
	return note
}

var errAckedNote = errors.New("the note of acked messages is malformed or from a newer version")

func decodeAcked(note []byte) (ackedNote, error) {
	if len(note) == 0 || note[0] != ackedNoteVersion {
		return ackedNote{}, errAckedNote
	}
	newest, size := binary.Uvarint(note[1:])
	if size <= 0 {
		return ackedNote{}, errAckedNote
	}
	var bounds []uint64
	for at, rest := uint64(0), note[1+size:]; len(rest) > 0; {
		step, size := binary.Uvarint(rest)
		if size <= 0 || at+step < at {
			return ackedNote{}, errAckedNote
		}
		at, rest = at+step, rest[size:]
		bounds = append(bounds, at)
	}
	if len(bounds)%2 == 0 {
		return ackedNote{}, errAckedNote
	}
	n := ackedNote{newest: int64(newest), position: bounds[0]}
	for pair := range slices.Chunk(bounds[1:], 2) {
		n.spans = append(n.spans, span{pair[0], pair[1]})
	}
	return n, nil
}
