package layout

import (
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// editOld is State.edit for a record about a generation that the queue is leaving.
func (r Ref) editOld(s *State, change func(*Layout, *Old) error) error {
	return s.edit(r.Queue, func(l *Layout) error {
		old := l.Leaving(r.Generation)
		if old == nil {
			return ErrStale
		}
		return change(l, old)
	})
}

func (r Switched) apply(s *State) error {
	return r.editOld(s, func(_ *Layout, old *Old) error {
		old.Writers = without(old.Writers, func(writer string) bool { return writer == r.Writer })
		return nil
	})
}

func (r Read) apply(s *State) error {
	return r.editOld(s, func(_ *Layout, old *Old) error {
		group := old.RoundsFor(r.Group)
		rounds := slices.Clone(old.Rounds[group])
		if rounds == nil || r.Round < Drained || r.Round > old.Round() {
			return ErrStale
		}
		for _, shard := range r.Shards {
			if shard >= 0 && shard < len(rounds) {
				rounds[shard] = max(rounds[shard], byte(r.Round))
			}
		}
		old.Rounds = with(old.Rounds, group, rounds)
		return nil
	})
}

// A Force that was meant for a change which has been superseded since must not give up the next one's order.
func (r Force) apply(s *State) error {
	return r.editOld(s, func(l *Layout, named *Old) error {
		if named != l.Previous() {
			return ErrStale
		}
		for _, old := range l.Olds() {
			old.Forced = true
		}
		return nil
	})
}

func (r Cut) apply(s *State) error {
	return r.editOld(s, func(_ *Layout, old *Old) error {
		if !old.Reached(Drained) {
			return ErrBusy
		}
		old.Cut = true
		return nil
	})
}

func (r Retire) apply(s *State) error {
	return r.editOld(s, func(l *Layout, retired *Old) error {
		if !retired.Finished() {
			return ErrBusy
		}
		l.setOlds(without(l.Olds(), func(old *Old) bool { return old == retired }))
		if g := retired.Generation; g.Traits().Positions {
			l.Kept = plus(l.Kept, g)
		} else {
			s.discard(g)
		}
		s.dropNotes(r.Generation)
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
		for _, old := range l.OldStreams() {
			if !known {
				l.awaitGroup(old, r.Group)
			}
		}
		return nil
	})
}

// awaitGroup has a group that arrives during a change read the old stream first.
// A change with no known group waits for the unnamed one, and this group replaces that.
func (l *Layout) awaitGroup(old *Old, group string) {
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
		for _, old := range l.OldStreams() {
			if len(old.Rounds) > 1 {
				old.Rounds = lacking(old.Rounds, r.Group)
			}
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
