package layout

import (
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// Unfinished lists the shards on which a group has yet to complete this round.
func (o *Old) Unfinished(group string) []int {
	var unfinished []int
	for shard := range o.Generation.Shards {
		if o.Done(group, shard) < max(o.Round(), Drained) {
			unfinished = append(unfinished, shard)
		}
	}
	return unfinished
}

// IsLeaving reports whether a change away from this generation is in this round.
func (l *Layout) IsLeaving(generation string, round int) bool {
	old := l.Leaving(generation)
	return old != nil && old.Round() == round
}

// Olds lists the generations on their way out, the oldest first.
func (l *Layout) Olds() []*Old {
	if l.Old == nil {
		return nil
	}
	return append([]*Old{l.Old}, l.Superseded...)
}

func (l *Layout) setOlds(olds []*Old) {
	l.Old, l.Superseded = nil, nil
	if len(olds) > 0 {
		l.Old = olds[0]
	}
	if len(olds) > 1 {
		l.Superseded = olds[1:]
	}
}

// Leaving returns the generation with this ID if it is on its way out, or nil.
func (l *Layout) Leaving(generation string) *Old {
	for _, old := range l.Olds() {
		if old.Generation.ID == generation {
			return old
		}
	}
	return nil
}

// Previous is the newest generation on its way out, or nil.
func (l *Layout) Previous() *Old {
	if n := len(l.Superseded); n > 0 {
		return l.Superseded[n-1]
	}
	return l.Old
}

// OldStreams lists those of Olds that are streams.
func (l *Layout) OldStreams() []*Old {
	return slices.DeleteFunc(l.Olds(), func(o *Old) bool { return !o.Generation.Traits().Positions })
}

// AwaitedWriters lists the writers that may still have unconfirmed publishes to any old generation.
func (l *Layout) AwaitedWriters() (writers []string) {
	for _, old := range l.Olds() {
		writers = union(old.Writers, writers)
	}
	return writers
}

// MaySupersede reports whether a change to this generation can open before the one under way has ended.
// Nothing marks a place in a queue that is not ours, so its backlog must be gone before it is published
// to again. And a move has put older messages into the real queue than those that it has left behind.
func (l *Layout) MaySupersede(to *routing.Generation) bool {
	reusesExternal := to.Traits().External && l.ReadsExternal()
	return !reusesExternal && !l.Moving() && len(l.Superseded) < MaxSuperseded
}
