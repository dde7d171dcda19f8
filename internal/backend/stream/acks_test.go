package stream

import (
	"bytes"
	"reflect"
	"slices"
	"testing"
)

func TestAckedNoteFormat(t *testing.T) {
	want, golden := ackedNote{1000, 300, []span{{301, 310}, {312, 500}}}, []byte{1, 0xe8, 7, 0xac, 2, 1, 9, 2, 0xbc, 1}
	if note := want.encode(); !bytes.Equal(note, golden) {
		t.Fatalf("encoded % x", note)
	}
	if got, err := decodeAcked(golden); !reflect.DeepEqual(got, want) {
		t.Fatalf("decoded %v, %v", got, err)
	}
	for _, bad := range [][]byte{nil, {2, 0}, {1}, golden[:9], golden[:8], golden[:3]} {
		if _, err := decodeAcked(bad); err == nil {
			t.Errorf("% x was accepted", bad)
		}
	}
}

func FuzzAckedNote(f *testing.F) {
	f.Add(ackedNote{1000, 3, []span{{5, 9}, {1 << 40, 1 << 63}}}.encode())
	f.Fuzz(func(t *testing.T, note []byte) {
		n, _ := decodeAcked(note)
		at, spans := n.position, n.spans
		for _, s := range spans {
			if s.from < at || s.to < s.from {
				t.Fatalf("out of order: %v", spans)
			}
			at = s.to
		}
	})
}

func TestAcksBeyondOneUnackedMessageMakeOneSpan(t *testing.T) {
	var l ackTracker
	l.deliver(7)
	for offset := uint64(8); offset < 10_000; offset++ {
		l.deliver(offset)
		l.ack([]uint64{offset, offset, offset + 5})
	}
	if l.unsettled.Len() != 1 || l.position() != 7 || !slices.Equal(l.beyondGap(), []span{{8, 10_000}}) {
		t.Fatalf("%+v", l)
	}
}
