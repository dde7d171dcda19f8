package layout

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"maps"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// Position orders the states of a vhost, also across deleted logs.
type Position struct {
	// Restores counts the logs before this one.
	Restores int   `json:"restores,omitempty"`
	Offset   int64 `json:"offset"`
}

// Before reports whether p is the older one.
func (p Position) Before(other Position) bool {
	return cmp.Or(cmp.Compare(p.Restores, other.Restores), cmp.Compare(p.Offset, other.Offset)) < 0
}

// Restored says what a log that replaces a deleted one was given.
type Restored struct {
	// Log tells this log from others with the same secret.
	Log string `json:"log"`
	// From is the newest state that was put back.
	From Position `json:"from"`
	// Digests are those of that state's layouts, and show which have changed since.
	Digests []string `json:"digests,omitempty"`
}

func (s *State) position(offset int64) Position {
	if s.Restored == nil {
		return Position{Offset: offset}
	}
	return Position{Restores: s.Restored.From.Restores + 1, Offset: offset}
}

func (s *State) logName() string {
	if s.Restored == nil {
		return ""
	}
	return s.Restored.Log
}

// Founded reports whether the state has its secret. Until then the log may
// stand in the place of a deleted one, and its lack of queues means nothing.
func (s *State) Founded() bool { return len(s.Secret) > 0 }

// SameLog reports whether both states come from one log, so that their offsets compare.
func (s *State) SameLog(other *State) bool {
	return bytes.Equal(s.Secret, other.Secret) && s.logName() == other.logName()
}

// Position is that of the last entry applied.
func (f *Fold) Position() Position { return f.State.position(f.Next - 1) }

// Supersedes reports whether f is a later state of the same history.
func (f *Fold) Supersedes(other *Fold) bool {
	return bytes.Equal(f.State.Secret, other.State.Secret) && other.Position().Before(f.Position())
}

// Covers reports whether the log of f has, or was given, all that known holds.
func (f *Fold) Covers(known *Fold) bool {
	if !known.State.Founded() || f.State.SameLog(known.State) {
		return true
	}
	restored := f.State.Restored
	return restored != nil && bytes.Equal(f.State.Secret, known.State.Secret) && !restored.From.Before(known.Position())
}

// Restoration is the record that gives this fold's state to another log.
func (f *Fold) Restoration() Restore { return Restore{Snapshot: f.Record()} }

// restore merges in what a sidecar knew of a deleted log. Several sidecars may do so, in
// any order. A newer state adds to an older one, and never undoes what was logged since.
//
// Proposals and discarded generations stay behind: the state may be out of
// date, and acting on them would delete shards that have come into use.
func (s *State) restore(r Restore, logName string) (*State, error) {
	given, next := r.State, *s
	restored := &Restored{Log: logName, From: given.position(r.Through), Digests: given.digests()}
	var base []string
	switch {
	case s.Restored == nil:
		next.Secret, next.Restored = given.Secret, restored
	case !bytes.Equal(s.Secret, given.Secret):
		// Another history can only add queues.
	case s.Restored.From.Before(restored.From):
		restored.Log, base = s.Restored.Log, s.Restored.Digests
		next.Restored = restored
	default:
		return s, ErrStale
	}
	next.restoreLayouts(given, base)
	next.Writers = union(given.Writers, s.Writers)
	peers := union(given.Peers, s.Peers)
	next.Peers = peers[max(0, len(peers)-maxPeers):]
	if len(given.Notes) > 0 {
		next.Notes = maps.Clone(given.Notes)
		maps.Copy(next.Notes, s.Notes)
	}
	if err := next.fits(s, r); err != nil {
		return s, err
	}
	return &next, nil
}

// restoreLayouts takes the given layouts that differ from those of the last restore, whose digests
// are base. One that this log has changed since stays, unless the given one is its successor.
func (s *State) restoreLayouts(given *State, base []string) {
	inBase := func(l *Layout) bool {
		_, found := slices.BinarySearch(base, l.digest())
		return found
	}
	layouts := map[string]*Layout{}
	maps.Copy(layouts, s.Layouts)
	for name, l := range given.Layouts {
		current := layouts[name]
		if inBase(l) || current != nil && !inBase(current) && !l.succeeds(current) {
			continue
		}
		layouts[name] = l
		s.Proposals = without(s.Proposals, func(p Proposal) bool { return p.Queue == name })
		s.Discarded = without(s.Discarded, l.uses)
	}
	if len(layouts) > 0 {
		s.Layouts = layouts
	}
}

// succeeds reports whether l is changing away from the other's generation.
func (l *Layout) succeeds(other *Layout) bool {
	return l.ID == other.ID && l.Leaving(other.Generation.ID) != nil
}

func (l *Layout) uses(g routing.Generation) bool {
	isInlet := func(queue string) bool { return slices.Contains(l.Inlets, queue) }
	return slices.ContainsFunc(g.Queues, isInlet) ||
		slices.ContainsFunc(l.Generations(), func(live *routing.Generation) bool { return live.ID == g.ID || sameStream(live, &g) })
}

func (l *Layout) digest() string {
	// A layout that came from a record can be encoded again.
	encoded, _ := json.Marshal(l)
	sum := sha256.Sum256(encoded)
	return hex.EncodeToString(sum[:8])
}

func (s *State) digests() []string {
	var digests []string
	for _, l := range s.Layouts {
		digests = append(digests, l.digest())
	}
	slices.Sort(digests)
	return digests
}

func union(first, then []string) []string {
	return plus(without(first, func(item string) bool { return slices.Contains(then, item) }), then...)
}

// Displaced names the queues of known that s has made anew, on other shards.
func (s *State) Displaced(known *State) []string {
	var names []string
	for name, l := range known.Layouts {
		current := s.Layouts[name]
		if current != nil && current.ID != l.ID && !current.Has(l.Generation.ID) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}
