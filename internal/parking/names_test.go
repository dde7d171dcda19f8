package parking

import (
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
)

func TestHousekeepingLeavesTheTurn(t *testing.T) {
	state := layout.State{Notes: map[string][]byte{turnKey("orders"): []byte("1"), layout.NoteKey("gone", "shape"): {1}}}
	if got := state.OrphanNotes(); !slices.Equal(got, []string{"gone/shape"}) {
		t.Errorf("the orphans are %q, want only the note of the generation that is gone", got)
	}
}
