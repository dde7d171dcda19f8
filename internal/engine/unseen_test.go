package engine

import (
	"encoding/hex"
	"maps"
	"testing"
)

// Notes wait in the control log while sidecars are upgraded.
func TestGoldenNoteOfSeenMessages(t *testing.T) {
	for stored, seen := range map[string]map[string]bool{
		"01":                                 {},
		"010011223344556677ffeeddccbbaa9988": {"ffeeddccbbaa9988": true, "0011223344556677": true},
	} {
		note := encodeSeen(seen)
		if got := decodeSeen(note); hex.EncodeToString(note) != stored || got == nil || !maps.Equal(got, seen) {
			t.Errorf("%v is stored as %x, and read as %v", seen, note, got)
		}
	}
	for _, unreadable := range [][]byte{nil, {2}, {1, 0}} {
		if got := decodeSeen(unreadable); got != nil {
			t.Errorf("%x would clear flags", unreadable)
		}
	}
}
