package engine

import (
	"context"
	"maps"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/layout"
)

// A trait is a fact about a layout that is kept in a note of the control log.
type trait string

// The traits are all of exchange layouts.
const (
	// hashedExchange says that the fanout exchange stands in for the sharding plugin's type.
	hashedExchange trait = "hashed"
	// boundByApp says that the app's bindings decide what reaches the queue. Until it
	// has any, the inlet catches all that reaches the exchange, as with the sharding plugin.
	boundByApp trait = "bound"
	// boundToAll says that one of those bindings is the same as the one that catches all.
	boundToAll trait = "bound-to-all"
	// inletHasBindings says that the internal inlet was given bindings of the app's.
	inletHasBindings trait = "inlet-bindings"
	// madeQueue says that a sidecar made the real queue, as no app had declared it.
	madeQueue trait = "made"
)

// layoutNotes starts the keys of notes that last as long as their layout does.
const layoutNotes = "layout-"

func layoutNote(id, key string) string { return layout.NoteKey(layoutNotes+id, key) }

func (v *VHost) has(layoutID string, t trait) bool {
	return len(v.log.State().Notes[layoutNote(layoutID, string(t))]) > 0
}

func (q *Queue) has(t trait) bool { return q.vhost.has(q.Layout().ID, t) }

func (v *VHost) note(ctx context.Context, key string, value []byte) error {
	return v.log.Append(ctx, layout.Note{Key: key, Value: value})
}

func (v *VHost) setTrait(ctx context.Context, layoutID string, t trait) error {
	if v.has(layoutID, t) {
		return nil
	}
	return v.note(ctx, layoutNote(layoutID, string(t)), []byte{1})
}

func (q *Queue) set(ctx context.Context, t trait) error {
	return q.vhost.setTrait(ctx, q.Layout().ID, t)
}

// orphanNotes lists the notes of layouts and generations that are gone, or never came to be.
func orphanNotes(state *layout.State) []string {
	live := map[string]bool{}
	for _, l := range state.Layouts {
		live[layoutNotes+l.ID] = true
		for _, g := range l.Generations() {
			live[g.ID] = true
		}
		for _, g := range l.Kept {
			live[g.ID] = true
		}
	}
	for _, p := range state.Proposals {
		live[p.Spec.Generation.ID], live[layoutNotes+p.Spec.Generation.ID] = true, true
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(state.Notes)), func(key string) bool {
		owner, _, _ := strings.Cut(key, "/")
		return live[owner]
	})
}
