package read

import (
	"encoding/hex"
	"maps"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/origin"
)

// Notes wait in the control log while sidecars are upgraded.
func TestGoldenNoteOfSeenMessages(t *testing.T) {
	for stored, seen := range map[string]Note{
		"02": {},
		"02" + "0011223344556677" + "00000000000000000000000000000000" + "ffeeddccbbaa9988" + "00000001000000020000000000000003": {
			"ffeeddccbbaa9988": {Failures: 1, Returns: 2, RetryAt: 3}, "0011223344556677": {},
		},
	} {
		note := encodeSeen(seen)
		if got := decodeSeen(note); hex.EncodeToString(note) != stored || got == nil || !maps.Equal(got, seen) {
			t.Errorf("%v is stored as %x, and read as %v", seen, note, got)
		}
	}
	for _, unreadable := range [][]byte{nil, {1}, {3}, {2, 0}} {
		if got := decodeSeen(unreadable); got != nil {
			t.Errorf("%x would clear flags", unreadable)
		}
	}
}

func FuzzNoteOfSeenMessages(f *testing.F) {
	for _, note := range [][]byte{nil, {unseenNoteVersion}, {unseenNoteVersion, 0}, encodeSeen(Note{"0011223344556677": {Failures: 1, RetryAt: -1}})} {
		f.Add(note)
	}
	f.Fuzz(func(t *testing.T, note []byte) {
		seen := decodeSeen(note)
		if seen == nil {
			return
		}
		// A message that is missing from the note loses its flag.
		for entry := range slices.Chunk(note[1:], seenEntrySize) {
			if _, listed := seen[hex.EncodeToString(entry[:origin.FingerprintSize])]; !listed {
				t.Errorf("%x is not read from %x", entry, note)
			}
		}
		if again := decodeSeen(encodeSeen(seen)); again == nil || !maps.Equal(again, seen) {
			t.Errorf("%v is passed on as %v", seen, again)
		}
	})
}
