package layout

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Fact is something about a layout that is kept in a note, where every release can pass it on.
type Fact string

// The facts.
const (
	// HashedExchange says that the fanout exchange stands in for the sharding plugin's type.
	HashedExchange Fact = "hashed"
	// BoundByApp says that the app's bindings decide what reaches the queue. Until it has
	// any, the inlet catches all that reaches the exchange, as with the sharding plugin.
	BoundByApp Fact = "bound"
	// BoundToAll says that one of those bindings is the same as the one that catches all.
	BoundToAll Fact = "bound-to-all"
	// InletHasBindings says that the internal inlet was given bindings of the app's.
	InletHasBindings Fact = "inlet-bindings"
	// MadeQueue says that a sidecar made the real queue, as no app had declared it.
	MadeQueue Fact = "made"
)

// layoutNotes starts the keys of notes that last as long as their layout does.
const layoutNotes = "layout-"

// LayoutNoteKey files a note under a layout's ID.
func LayoutNoteKey(id, key string) string { return layoutNotes + id + "/" + key }

// Of is the record that states the fact of the layout with this ID.
func (f Fact) Of(id string) Note { return Note{Key: LayoutNoteKey(id, string(f)), Value: []byte{1}} }

// Holds reports whether a fact is stated of the layout with this ID.
func (s *State) Holds(f Fact, id string) bool { return len(s.Notes[LayoutNoteKey(id, string(f))]) > 0 }

// A writer that routes by bindings lists their exchanges in a note, so that it is told when they change.
const writerNotes, routedNote = "writer-", "/routes"

// RoutedNote is the record in which a writer lists those exchanges.
func RoutedNote(writer string, exchanges []string) Note {
	// A list of strings cannot fail to encode.
	encoded, _ := json.Marshal(exchanges)
	return Note{Key: writerNotes + writer + routedNote, Value: encoded}
}

// Routed returns what a writer has listed.
func (s *State) Routed(writer string) (exchanges []string) {
	_ = json.Unmarshal(s.Notes[writerNotes+writer+routedNote], &exchanges)
	return exchanges
}

// HasRouters reports whether any writer routes by bindings.
func (s *State) HasRouters() bool {
	return slices.ContainsFunc(s.Writers, func(writer string) bool { return s.Notes[writerNotes+writer+routedNote] != nil })
}

// KeylessKey names the note in which a writer says that most of what it sends to a generation has no key.
func KeylessKey(writer, generation string) string {
	return writerNotes + writer + "/keyless/" + generation
}

// IsMostlyKeyless reports whether any writer says so.
func (s *State) IsMostlyKeyless(generation string) bool {
	return slices.ContainsFunc(s.Writers, func(writer string) bool { return s.Notes[KeylessKey(writer, generation)] != nil })
}

// Hashes reports whether an exchange of this type gives each message to one queue, whatever the bindings say.
func Hashes(exchangeType string) bool {
	return exchangeType == routing.ModulusHash || exchangeType == "x-consistent-hash" || exchangeType == "x-random"
}

// IsHashed reports whether publishes to a layout's exchange may skip the broker's routing.
func (s *State) IsHashed(l *Layout) bool {
	return Hashes(l.ExchangeType) || l.ExchangeType == wire.Fanout && s.Holds(HashedExchange, l.ID)
}

// CatchAll is the binding key that takes the most from a type of exchange.
func CatchAll(exchangeType string) string {
	if exchangeType == "x-consistent-hash" {
		return "1"
	}
	return "#"
}

// ParkedNotes owns the notes about parked messages, which outlive their queue's layout.
const ParkedNotes = "parked"

// OrphanNotes lists the notes of layouts, generations and writers that are gone, or never came to be.
func (s *State) OrphanNotes() []string {
	live := map[string]bool{ParkedNotes: true, sideNotes: true}
	for _, side := range s.Sides() {
		live[side.ID()] = true
	}
	for _, l := range s.Layouts {
		live[layoutNotes+l.ID] = true
		for _, g := range l.Generations() {
			live[g.ID] = true
		}
		for _, g := range l.Kept {
			live[g.ID] = true
		}
	}
	for _, writer := range s.Writers {
		live[writerNotes+writer] = true
	}
	for _, p := range s.Proposals {
		live[p.Spec.Generation.ID], live[layoutNotes+p.Spec.Generation.ID] = true, true
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.Notes)), func(key string) bool {
		owner, _, _ := strings.Cut(key, "/")
		return live[owner]
	})
}
