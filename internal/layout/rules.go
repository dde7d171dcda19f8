package layout

import (
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

type layoutRule func(*State, *Layout, Record) error

// These rules get a copy of the layout of r.Queue and of its Old.
var layoutRules = map[Type]layoutRule{
	TypeSwitched: onOld(switched),
	TypeRead:     onOld(read),
	TypeForce:    onOld(force),
	TypeCut:      onOld(cut),
	TypeRetire:   onOld(retire),
	TypeSwap:     beginSwap,
	TypeSeal:     advanceSwap,
	TypeUnseal:   advanceSwap,
	TypeSwapped:  advanceSwap,
	TypeRelease:  release,
	TypeAmend:    amend,
	TypeGroup:    addGroup,
	TypeUngroup:  removeGroup,
	TypeLock:     lock,
	TypeUnlock:   unlock,
	TypePurge:    purge,
	TypeFailures: countFailures,
}

func onOld(rule layoutRule) layoutRule {
	return func(s *State, l *Layout, r Record) error {
		if l.Old == nil || l.Old.Generation.ID != r.Generation {
			return ErrStale
		}
		return rule(s, l, r)
	}
}

func switched(_ *State, l *Layout, r Record) error {
	l.Old.Writers = without(l.Old.Writers, func(writer string) bool { return writer == r.Writer })
	return nil
}

func read(_ *State, l *Layout, r Record) error {
	group := l.Old.RoundsFor(r.Group)
	rounds := slices.Clone(l.Old.Rounds[group])
	if rounds == nil || r.Round < Drained || r.Round > l.Old.Round() {
		return ErrStale
	}
	for _, shard := range r.Shards {
		if shard >= 0 && shard < len(rounds) {
			rounds[shard] = max(rounds[shard], byte(r.Round))
		}
	}
	l.Old.Rounds = with(l.Old.Rounds, group, rounds)
	return nil
}

func force(_ *State, l *Layout, _ Record) error {
	l.Old.Forced = true
	return nil
}

func cut(_ *State, l *Layout, _ Record) error {
	if !l.Old.Reached(Drained) {
		return ErrBusy
	}
	l.Old.Cut = true
	return nil
}

func retire(s *State, l *Layout, _ Record) error {
	if !l.Old.Finished() {
		return ErrBusy
	}
	old := l.Old.Generation
	if l.Old = nil; old.Backend == routing.Stream {
		l.Kept = plus(l.Kept, old)
	} else {
		s.discard(old)
	}
	s.dropNotes(old.ID)
	return nil
}

func release(s *State, l *Layout, r Record) error {
	at := slices.IndexFunc(l.Kept, func(g routing.Generation) bool { return g.ID == r.Generation })
	if at < 0 {
		return ErrStale
	}
	s.discard(l.Kept[at])
	l.Kept = slices.Delete(slices.Clone(l.Kept), at, at+1)
	return nil
}

func amend(_ *State, l *Layout, r Record) error {
	current, amended := l.Generation, r.Spec.Generation
	if current.ID != amended.ID || l.Revision != r.Spec.Revision {
		return ErrStale
	}
	kind := l.Kind
	l.Spec = *r.Spec
	l.Kind, l.Generation = kind, current
	l.Revision++
	// The plugin makes queues when a node joins. Nothing else about placement may change.
	grown := len(amended.Queues) > current.Shards && slices.Equal(amended.Queues[:current.Shards], current.Queues)
	if current.Backend == routing.Plugin && grown && len(current.Weights) == 0 {
		l.Generation.Queues, l.Generation.Shards = amended.Queues, amended.Shards
	}
	return nil
}

func addGroup(_ *State, l *Layout, r Record) error {
	epoch, known := l.Groups[r.Group]
	if !known && len(l.Groups) >= MaxGroups {
		return fmt.Errorf("%w: %d groups on one queue", ErrLimit, MaxGroups)
	}
	if r.Key != "" {
		// A reset may go back to before the last purge.
		epoch, l.Purge = r.Key, nil
	}
	l.Groups = with(l.Groups, r.Group, epoch)
	if !known && l.Old != nil && l.Old.Generation.Backend == routing.Stream {
		l.awaitGroup(r.Group)
	}
	return nil
}

// awaitGroup has a group that arrives during a change read the old stream first.
// It takes the place of the unnamed group, if that was only assumed.
func (l *Layout) awaitGroup(group string) {
	old := l.Old
	if _, awaited := old.Rounds[group]; !awaited {
		old.Rounds = with(old.Rounds, group, make([]byte, old.Generation.Shards))
	}
	if _, known := l.Groups[""]; !known {
		old.Rounds = lacking(old.Rounds, "")
	}
}

func removeGroup(_ *State, l *Layout, r Record) error {
	l.Groups = lacking(l.Groups, r.Group)
	if l.Old != nil && l.Old.Generation.Backend == routing.Stream && len(l.Old.Rounds) > 1 {
		l.Old.Rounds = lacking(l.Old.Rounds, r.Group)
	}
	return nil
}

func lock(_ *State, l *Layout, r Record) error {
	if l.Exclusive != "" && l.Exclusive != r.Writer {
		return ErrLocked
	}
	l.Exclusive = r.Writer
	return nil
}

func unlock(_ *State, l *Layout, r Record) error {
	if l.Exclusive == r.Writer {
		l.Exclusive = ""
	}
	return nil
}

func purge(_ *State, l *Layout, r Record) error {
	if l.ID != r.Generation {
		return ErrStale
	}
	l.Purge = r.Purge
	return nil
}

func countFailures(_ *State, l *Layout, r Record) error {
	failures := l.Failures
	for _, failure := range r.Failures {
		failures = without(failures, func(known Failure) bool { return known.Fingerprint == failure.Fingerprint })
		if failure.Count > 0 {
			failures = append(failures, failure)
		}
	}
	l.Failures = failures[max(0, len(failures)-maxFailures):]
	return nil
}
