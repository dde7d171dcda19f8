package layout

import (
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// editOld is State.edit for a record about the generation that the queue is leaving.
func (r Ref) editOld(s *State, change func(*Layout) error) error {
	return s.edit(r.Queue, func(l *Layout) error {
		if l.Old == nil || l.Old.Generation.ID != r.Generation {
			return ErrStale
		}
		return change(l)
	})
}

func (r Switched) apply(s *State) error {
	return r.editOld(s, func(l *Layout) error {
		l.Old.Writers = without(l.Old.Writers, func(writer string) bool { return writer == r.Writer })
		return nil
	})
}

func (r Read) apply(s *State) error {
	return r.editOld(s, func(l *Layout) error {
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
	})
}

func (r Force) apply(s *State) error {
	return r.editOld(s, func(l *Layout) error {
		l.Old.Forced = true
		return nil
	})
}

func (r Cut) apply(s *State) error {
	return r.editOld(s, func(l *Layout) error {
		if !l.Old.Reached(Drained) {
			return ErrBusy
		}
		l.Old.Cut = true
		return nil
	})
}

func (r Retire) apply(s *State) error {
	return r.editOld(s, func(l *Layout) error {
		if !l.Old.Finished() {
			return ErrBusy
		}
		old := l.Old.Generation
		l.Old = nil
		if old.Traits().Positions {
			l.Kept = plus(l.Kept, old)
		} else {
			s.discard(old)
		}
		s.dropNotes(old.ID)
		return nil
	})
}

func (r Release) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		at := slices.IndexFunc(l.Kept, func(g routing.Generation) bool { return g.ID == r.Generation })
		if at < 0 {
			return ErrStale
		}
		s.discard(l.Kept[at])
		l.Kept = slices.Delete(slices.Clone(l.Kept), at, at+1)
		return nil
	})
}

func (r Amend) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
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
		if current.Traits().Plugin && grown && len(current.Weights) == 0 {
			l.Generation.Queues, l.Generation.Shards = amended.Queues, amended.Shards
		}
		return nil
	})
}

func (r AddGroup) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		epoch, known := l.Groups[r.Group]
		if !known && len(l.Groups) >= MaxGroups {
			return fmt.Errorf("%w: %d groups on one queue", ErrLimit, MaxGroups)
		}
		if r.Epoch != "" {
			// A reset may go back to before the last purge.
			epoch, l.Purge = r.Epoch, nil
		}
		l.Groups = with(l.Groups, r.Group, epoch)
		if !known && l.Old != nil && l.Old.Generation.Traits().Positions {
			l.awaitGroup(r.Group)
		}
		return nil
	})
}

// awaitGroup has a group that arrives during a change read the old stream first.
// A change with no known group waits for the unnamed one, and this group replaces that.
func (l *Layout) awaitGroup(group string) {
	old := l.Old
	if _, awaited := old.Rounds[group]; !awaited {
		old.Rounds = with(old.Rounds, group, make([]byte, old.Generation.Shards))
	}
	if _, known := l.Groups[""]; !known {
		old.Rounds = lacking(old.Rounds, "")
	}
}

func (r RemoveGroup) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		l.Groups = lacking(l.Groups, r.Group)
		if l.Old != nil && l.Old.Generation.Traits().Positions && len(l.Old.Rounds) > 1 {
			l.Old.Rounds = lacking(l.Old.Rounds, r.Group)
		}
		return nil
	})
}

func (r Lock) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		if l.Exclusive != "" && l.Exclusive != r.Writer {
			return ErrLocked
		}
		l.Exclusive = r.Writer
		return nil
	})
}

func (r Unlock) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		if l.Exclusive == r.Writer {
			l.Exclusive = ""
		}
		return nil
	})
}

func (r Purged) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		if l.ID != r.Generation {
			return ErrStale
		}
		l.Purge = r.Purge
		return nil
	})
}

func (r Failed) apply(s *State) error {
	return s.edit(r.Queue, func(l *Layout) error {
		failures := l.Failures
		for _, failure := range r.Failures {
			failures = without(failures, func(known Failure) bool { return known.Fingerprint == failure.Fingerprint })
			if failure.Count > 0 {
				failures = append(failures, failure)
			}
		}
		l.Failures = failures[max(0, len(failures)-maxFailures):]
		return nil
	})
}
