package layout

import (
	"cmp"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// sideNotes owns the notes that announce side queues. Their stages are filed under their own IDs.
const sideNotes = "sides"

// Side is a side queue: it holds the waiting messages of one stuck or slow key, so that the
// keys behind them can be read. It is a generation of one shard, and is stored as JSON in a note.
type Side struct {
	Queue  string `json:"queue"`
	Layout string `json:"layout"`
	// Generation's Key is how the key is taken from a message.
	Generation routing.Generation `json:"generation"`
	// Key is the key's hash, and KeyText the start of its text.
	Key     uint64 `json:"key,string"`
	KeyText string `json:"key_text"`
	// From and Shard name the shard whose holder made it.
	From  string `json:"from"`
	Shard int    `json:"shard"`
	// Grouped says that this was a partition, read for Group at its positions of Epoch.
	Grouped bool   `json:"grouped,omitempty"`
	Group   string `json:"group,omitempty"`
	Epoch   string `json:"epoch,omitempty"`
	// Ahead identifies the key's messages that stayed in that shard, because an app had them.
	Ahead []string `json:"ahead,omitempty"`
	// After lists the side queues that hold older messages of the key.
	After []string  `json:"after,omitempty"`
	At    time.Time `json:"at"`

	Stage Stage `json:"-"`
}

// Stage is how far a side queue has come. Each has a note of its own, and the
// highest counts, so a record that comes late or twice sets nothing back.
type Stage uint8

// The stages, in their order.
const (
	// SideAnnounced may not exist on the broker yet, and nobody uses it.
	SideAnnounced Stage = iota
	// SideMade takes the key's messages. It is not read until those that are ahead of it are settled.
	SideMade
	// SideOpen is read, and still takes messages.
	SideOpen
	// SideSealed has run empty, so the key's next messages wait in their shard.
	SideSealed
	// SideCut has no exchange, so it refuses whoever has not heard of that.
	SideCut
	// SideRead has been read to its end, and is to be deleted.
	SideRead
)

var stageNotes = [...]string{SideMade: "made", SideOpen: "open", SideSealed: "sealed", SideCut: "cut", SideRead: "read"}

// Of is the record that takes the side queue with this ID to the stage.
func (s Stage) Of(id string) Note { return Note{Key: NoteKey(id, stageNotes[s]), Value: []byte{1}} }

// ID is that of the side queue's generation.
func (s *Side) ID() string { return s.Generation.ID }

// Shards says how the side queue is to be read.
func (s *Side) Shards() backend.Shards {
	shards := backend.ShardsOf(&s.Generation)
	shards.Side, shards.CarriesOffsets = true, s.Grouped
	return shards
}

// InUse reports whether the side queue may hold messages that are still to be delivered.
func (s *Side) InUse() bool { return s.Stage > SideAnnounced && s.Stage < SideRead }

// IsFor reports whether the side queue holds messages for a group. That of a queue is for all.
func (s *Side) IsFor(group string) bool { return !s.Grouped || s.Group == group }

// IsNext reports whether none of the others has older messages of the key.
func (s *Side) IsNext(sides []Side) bool {
	return !slices.ContainsFunc(sides, func(earlier Side) bool { return earlier.InUse() && slices.Contains(s.After, earlier.ID()) })
}

// Announcement is the record that comes before the side queue is made, so that it is never left behind.
func (s *Side) Announcement() Note {
	// Nothing in it can fail to encode.
	encoded, _ := json.Marshal(s)
	return Note{Key: s.Removal().Key, Value: encoded}
}

// Removal is the record that follows the side queue's deletion.
func (s *Side) Removal() Note { return Note{Key: NoteKey(sideNotes, s.ID())} }

// Sides lists the side queues of every layout, the oldest first.
func (s *State) Sides() (sides []Side) {
	for key, note := range s.Notes {
		var side Side
		if !strings.HasPrefix(key, sideNotes+"/") || json.Unmarshal(note, &side) != nil {
			continue
		}
		for stage := SideMade; stage <= SideRead; stage++ {
			if s.Notes[stage.Of(side.ID()).Key] != nil {
				side.Stage = stage
			}
		}
		if l := s.Layouts[side.Queue]; l != nil && l.ID == side.Layout {
			side.Stage = max(side.Stage, l.impliedStage(&side))
		}
		sides = append(sides, side)
	}
	slices.SortFunc(sides, func(a, b Side) int { return cmp.Or(a.At.Compare(b.At), cmp.Compare(a.ID(), b.ID())) })
	return sides
}

// SidesAmong picks the layout's own side queues.
func (l *Layout) SidesAmong(sides []Side) []Side {
	return without(sides, func(side Side) bool { return side.Layout != l.ID })
}

// impliedStage is how far the layout has taken a side queue without a record of its own.
func (l *Layout) impliedStage(side *Side) Stage {
	epoch, known := l.Groups[side.Group]
	if side.Grouped && l.HasStream() && (!known || epoch != side.Epoch) {
		// The group's positions were reset or forgotten, and what it had set aside goes with them.
		return SideRead
	}
	if side.Stage == SideMade && !l.mayStillHold(side) {
		return SideOpen
	}
	return side.Stage
}

// mayStillHold reports whether the shard that a side queue came from can have messages that are ahead of it.
func (l *Layout) mayStillHold(side *Side) bool {
	old := l.Leaving(side.From)
	if old == nil || uint(side.Shard) >= uint(old.Generation.Shards) {
		return l.Generation.ID == side.From
	}
	done := old.Done(side.Group, side.Shard)
	return done < Drained || done < Emptied && !old.Generation.Traits().External
}

// discardSides goes with the deletion of a layout.
func (s *State) discardSides(l *Layout) {
	for _, side := range l.SidesAmong(s.Sides()) {
		s.discard(side.Generation)
		s.dropNotes(side.ID())
		s.Notes = lacking(s.Notes, side.Removal().Key)
	}
}
