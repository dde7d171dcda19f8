package reconcile

import (
	"maps"
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
)

// Switch tells the log that the broker has confirmed all that this member sent to the old shards.
func Switch(v View) (script Script) {
	for _, old := range v.Layout.Olds() {
		if !v.Unconfirmed && slices.Contains(old.Writers, v.Writer) {
			script = append(script, Append{layout.Switched{Ref: refOf(v.Layout, old), Writer: v.Writer}})
		}
	}
	return script
}

func refOf(l *layout.Layout, old *layout.Old) layout.Ref {
	return layout.Ref{Queue: l.Name, Generation: old.Generation.ID}
}

// Change takes a queue from an open generation to the retirement of the old ones.
type Change struct{ writers writerWatch }

// Step implements Planner.
func (c *Change) Step(v View, seen Observation) []Action {
	switch seen := seen.(type) {
	case nil:
		return c.next(v)
	case DeadWriters:
		return c.writers.ask(v, seen)
	case SilentWriters:
		return c.writers.judge(v, seen)
	case ShardsCounted:
		return finishUnread(v, seen)
	case Succeeded:
		if _, retired := recordOf(seen.Action).(layout.Retire); retired {
			return Sweep(v.State)
		}
		if read, isRead := seen.Action.(ReadLog); isRead {
			return mend(v.Layout.Leaving(read.Generation))
		}
	}
	return nil
}

func (c *Change) next(v View) (actions []Action) {
	l := v.Layout
	writers := l.AwaitedWriters()
	if len(writers) == 0 || v.Blocked {
		// Nobody can answer during an alarm.
		c.writers = writerWatch{}
	}
	switch {
	case v.Blocked:
		return nil
	case len(writers) > 0:
		return c.writers.look(v, writers)
	}
	for i, old := range l.Olds() {
		// A queue that is not ours goes on filling until its turn comes, and a move may yet add to the newest shards.
		if i == 0 || !old.Generation.Traits().External && !l.Unsharding() {
			actions = append(actions, leave(v, old)...)
		}
	}
	return actions
}

// leave takes the next step for one old generation, to which no writer publishes any more.
func leave(v View, old *layout.Old) []Action {
	l := v.Layout
	switch {
	case old.Reached(layout.Drained) && awaitsSides(l, old, v.Sides):
		if l.Moving() || l.Unsharding() && !v.Attended() {
			return []Action{MoveBacklog{}}
		}
		return nil
	case old.Finished():
		return append(deleteFront(l, old), Append{layout.Retire{Ref: refOf(l, old)}})
	case !old.Cut && old.Reached(layout.Drained):
		return []Action{CutOff{&old.Generation}, Append{layout.Cut{Ref: refOf(l, old)}}}
	case l.Moving():
		return []Action{MoveBacklog{}}
	}
	var actions []Action
	if l.Unsharding() && !v.Attended() {
		actions = append(actions, MoveBacklog{})
	}
	for _, group := range slices.Sorted(maps.Keys(old.Rounds)) {
		read := layout.Read{Ref: refOf(l, old), Group: group, Round: old.Round(), Shards: old.Unfinished(group)}
		if len(read.Shards) > 0 {
			actions = append(actions, count(l, &old.Generation, read))
		}
	}
	return actions
}

// finishUnread lets a change go on past old shards that are empty and have no
// reader, so that it does not need a consumer.
func finishUnread(v View, counted ShardsCounted) (actions []Action) {
	l, finished, unproved := v.Layout, counted.Read, counted.Read
	if !l.IsLeaving(finished.Generation, finished.Round) {
		return nil
	}
	old := l.Leaving(finished.Generation)
	finished.Shards, unproved.Shards = nil, nil
	for i, shard := range counted.Read.Shards {
		switch backlog := counted.Backlogs[i]; {
		case backlog.Gone && isMadeAgain(old):
			// The others may have finished the change and removed it.
			actions = []Action{ReadLog{old.Generation.ID}}
		case !backlog.Gone && counted.Source.Streamed() && !l.Unsharding() && gatesSide(v.Sides, &finished, shard):
			// Finishing the shard would open the side queue, and only its holder knows whether a borrower still has the key.
		case backlog.Gone, backlog.Messages == 0 && counted.Source.Streamed(), l.CallsOffTakeOver() && !v.Attended():
			finished.Shards = append(finished.Shards, shard)
		case backlog.Messages == 0 && (backlog.Readers == 0 || counted.Source.RealQueue && !v.Attended()):
			// On a queue a count proves nothing, so a reader must find the end. The real
			// queue's readers may be consumers that bypass the sidecars.
			unproved.Shards = append(unproved.Shards, shard)
		}
	}
	if len(finished.Shards) > 0 {
		actions = append(actions, Append{finished})
	}
	if len(unproved.Shards) > 0 {
		actions = append(actions, FindEnds{unproved})
	}
	return actions
}

// isMadeAgain reports whether an old shard that somebody deleted is declared again.
// After the cut, that would reopen the way into a queue.
func isMadeAgain(old *layout.Old) bool {
	traits := old.Generation.Traits()
	return traits.Positions || !old.Cut && !traits.External
}

func mend(old *layout.Old) []Action {
	if old == nil || !isMadeAgain(old) {
		return nil
	}
	return []Action{makeAgain(old)}
}

func makeAgain(old *layout.Old) Action {
	return MakeShards{Generation: &old.Generation, Arguments: old.Arguments}
}

// DeleteRealQueueFront removes the front queue that the real queue had during its take-over.
func DeleteRealQueueFront(l *layout.Layout) (script Script) {
	for _, old := range l.Olds() {
		script = append(script, deleteFront(l, old)...)
	}
	return script
}

func deleteFront(l *layout.Layout, old *layout.Old) []Action {
	if shards := l.ShardsOf(&old.Generation); shards.External && shards.Fronts != nil {
		return []Action{DeleteFronts{shards.Fronts}}
	}
	return nil
}
