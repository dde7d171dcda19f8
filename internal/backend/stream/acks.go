package stream

import (
	"encoding/binary"
	"errors"
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
)

const ackedNoteVersion = 1

// span is the offsets from from up to, but not including, to.
type span struct{ from, to uint64 }

// ackTracker knows which offsets of a partition are settled. It holds only the
// unsettled ones, so a message that is never acked costs nothing more.
type ackTracker struct {
	// next is the first offset that was neither delivered nor passed over.
	next      uint64
	unsettled backend.Unsettled[struct{}]
	// ackedEnd is the offset after the highest that was acked, and acks counts them all.
	ackedEnd uint64
	acks     int
	// ahead is what earlier readers acked beyond next, in order.
	ahead []span
	// newest is when the latest chunk that they or this reader met was written.
	newest int64
}

// enterChunk forgets the earlier readers' acks at a chunk that is newer than any that they
// read. Acks that lie further on must be for a partition that was deleted and made again.
func (t *ackTracker) enterChunk(written int64) {
	if written > t.newest {
		t.newest, t.ahead = written, nil
	}
}

// ackedBefore reports whether an earlier reader acked the offset, which is not
// below one that was asked about before.
func (t *ackTracker) ackedBefore(offset uint64) bool {
	for len(t.ahead) > 0 && t.ahead[0].to <= offset {
		t.ahead = t.ahead[1:]
	}
	return len(t.ahead) > 0 && t.ahead[0].from <= offset
}

func (t *ackTracker) deliver(offset uint64) {
	t.unsettled.Add(offset)
	t.next = offset + 1
}

// pass settles all that was not delivered below the offset.
func (t *ackTracker) pass(offset uint64) { t.next = max(t.next, offset) }

func (t *ackTracker) ack(offsets []uint64) {
	if acked := t.unsettled.Settle(offsets); len(acked) > 0 {
		t.ackedEnd, t.acks = max(t.ackedEnd, slices.Max(acked)+1), t.acks+len(acked)
	}
}

// position is the first offset that is not settled.
func (t *ackTracker) position() uint64 {
	if oldest, found := t.unsettled.Oldest(); found {
		return oldest
	}
	return t.next
}

// beyondGap lists what is settled above the position.
func (t *ackTracker) beyondGap() []span {
	var spans []span
	from := t.position()
	add := func(s span) {
		if s.from < s.to {
			spans = append(spans, s)
		}
	}
	for offset := range t.unsettled.All() {
		add(span{from, offset})
		from = offset + 1
	}
	add(span{from, t.next})
	for _, s := range t.ahead {
		add(span{max(s.from, t.next), s.to})
	}
	return spans
}

// ackedBelow is beyondGap up to the seen mark, above which there is only what a filter passed over.
func (t *ackTracker) ackedBelow(seen uint64) []span {
	spans := slices.DeleteFunc(t.beyondGap(), func(s span) bool { return s.from >= seen })
	if len(spans) > 0 {
		last := &spans[len(spans)-1]
		last.to = min(last.to, seen)
	}
	return spans
}

// ackedNote is what a reader leaves of its acks to the next.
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
