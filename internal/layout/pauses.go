package layout

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"slices"
	"strings"
	"time"
)

// MaxPauses is how many a queue can have at once.
const MaxPauses = 64

const pauseNotes = "pause/"

// Pause stops the deliveries of a queue, or of one of its keys. Each is a note of its own, so
// that two commands cannot undo each other. The notes last as long as the queue does.
type Pause struct {
	Selector
	// Group is nil for all of a stream's groups.
	Group *string   `json:"group,omitempty"`
	Since time.Time `json:"since"`
}

// Covers reports whether the pause holds for a group. Consumers with a filter have its digest after their group's name.
func (p Pause) Covers(group string) bool {
	return p.Group == nil || group == *p.Group || strings.HasPrefix(group, *p.Group+"~")
}

// NoteKey is the same for all pauses of one key and group.
func (p Pause) NoteKey(layoutID string) string {
	// Strings cannot fail to encode. The key goes in as bytes, since it need not be UTF-8.
	subject, _ := json.Marshal([]any{p.Group, []byte(p.Key)})
	digest := sha256.Sum256(subject)
	return LayoutNoteKey(layoutID, pauseNotes+hex.EncodeToString(digest[:12]))
}

// Record is the note that starts the pause.
func (p Pause) Record(layoutID string) Note {
	// Nothing in a pause can fail to encode.
	encoded, _ := json.Marshal(p)
	return Note{Key: p.NoteKey(layoutID), Value: encoded}
}

// Pauses returns those of each layout by its ID, the oldest first.
func (s *State) Pauses() map[string][]Pause {
	pauses := map[string][]Pause{}
	for key, value := range s.Notes {
		owner, name, _ := strings.Cut(key, "/")
		id, ofLayout := strings.CutPrefix(owner, layoutNotes)
		if !ofLayout || !strings.HasPrefix(name, pauseNotes) {
			continue
		}
		var p Pause
		if json.Unmarshal(value, &p) == nil {
			pauses[id] = append(pauses[id], p)
		}
	}
	for id, list := range pauses {
		slices.SortFunc(list, func(a, b Pause) int {
			return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.NoteKey(id), b.NoteKey(id)))
		})
	}
	return pauses
}
