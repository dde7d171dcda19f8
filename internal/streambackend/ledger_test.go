package streambackend

import (
	"bytes"
	"slices"
	"testing"
)

func TestAckedNoteFormat(t *testing.T) {
	spans, golden := []span{{301, 310}, {312, 500}}, []byte{1, 0xac, 2, 1, 9, 2, 0xbc, 1}
	if note := encodeAcked(300, spans); !bytes.Equal(note, golden) {
		t.Fatalf("encoded % x", note)
	}
	if position, got, err := decodeAcked(golden); position != 300 || !slices.Equal(got, spans) {
		t.Fatalf("decoded %d, %v, %v", position, got, err)
	}
	for _, bad := range [][]byte{nil, {2, 0}, {1}, golden[:7], golden[:6]} {
		if _, _, err := decodeAcked(bad); err == nil {
			t.Errorf("% x was accepted", bad)
		}
	}
}

func FuzzAckedNote(f *testing.F) {
	f.Add(encodeAcked(3, []span{{5, 9}, {1 << 40, 1 << 63}}))
	f.Fuzz(func(t *testing.T, note []byte) {
		at, spans, _ := decodeAcked(note)
		for _, s := range spans {
			if s.from < at || s.to < s.from {
				t.Fatalf("out of order: %v", spans)
			}
			at = s.to
		}
	})
}

func TestOneUnackedMessageKeepsTheLedgerSmall(t *testing.T) {
	var l ledger
	l.deliver(7)
	for offset := uint64(8); offset < 10_000; offset++ {
		l.deliver(offset)
		l.ack([]uint64{offset, offset, offset + 5})
	}
	if len(l.delivered) > 3 || l.unsettled != 1 || l.position() != 7 || !slices.Equal(l.beyondGap(), []span{{8, 10_000}}) {
		t.Fatalf("%+v", l)
	}
}
