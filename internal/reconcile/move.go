package reconcile

import (
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// moveAfter lets the consumers' readers show up before a shard counts as unattended.
const moveAfter = time.Second

// The actions of a Move. Whoever carries them out lets go of what is still held at the end of the round.
type (
	// Pause lets time pass.
	Pause time.Duration
	// HoldShard opens a reader on an old shard. With Patience, it waits that long for its turn.
	HoldShard struct {
		Source   backend.Shards
		Group    string
		Shard    int
		Patience time.Duration
	}
	// ShardAttended is the answer when the turn did not come.
	ShardAttended struct{}
	// MoveShard moves the messages of that shard into the real queue, up to its end, and lets it go.
	MoveShard struct {
		// Key is that of its generation, for dead letters.
		Key routing.Key
		// OneByOne is for a queue with a length limit. When it is full it refuses
		// part of a batch, and the rest would be moved again at each try.
		OneByOne bool
		// Behind has the side queues that wait for this shard. The move stops at a message that must follow one.
		Behind Behind
	}
	// SideIsDue is the answer then, with that one's ID.
	SideIsDue string
	// HoldRealQueue waits for the real queue's fence, and then reads the control log to its end.
	HoldRealQueue struct{ Source backend.Shards }
	// EmptyRealQueue republishes what waits there to the shards of an old generation.
	EmptyRealQueue struct{ To *routing.Generation }
	// ReleaseRealQueue gives up the fence.
	ReleaseRealQueue struct{}
)

// Move takes the messages of the oldest generation into the real queue. It lasts for one round.
//
// On the way back to one ordinary queue, consumers behind sidecars drain the old shards,
// which keeps every key in order. When there are none, any sidecar or the command moves them.
type Move struct {
	// read lists the shards that are left, and backlogs has their counts.
	read     layout.Read
	backlogs []backend.Backlog
	// side is set in a round that moves a side queue. Its messages are older than those of its key in the shards.
	side *layout.Side
}

// Step implements Planner.
func (m *Move) Step(v View, seen Observation) []Action {
	l := v.Layout
	if seen == nil && l.Unsharding() && len(l.AwaitedWriters()) == 0 {
		m.read = layout.Read{Ref: refOf(l, l.Old), Round: l.Old.Round(), Group: slices.Min(slices.Collect(maps.Keys(l.Old.Rounds)))}
	}
	if !l.Unsharding() || !l.IsLeaving(m.read.Generation, m.read.Round) {
		return nil
	}
	switch seen := seen.(type) {
	case nil:
		if !l.Moving() {
			return []Action{Pause(moveAfter)}
		}
		return m.count(v)
	case SideIsDue:
		return []Action{Append{layout.SideOpen.Of(string(seen))}}
	case ShardsCounted:
		if seen.Source.External {
			return m.begin(v, seen.Backlogs[0])
		}
		if !l.Moving() && slices.ContainsFunc(seen.Backlogs, func(b backend.Backlog) bool { return b.Readers > 0 }) {
			return nil
		}
		m.read.Shards, m.backlogs = seen.Read.Shards, seen.Backlogs
		return m.nextShard(l)
	case Succeeded:
		return m.goOn(v, seen.Action)
	}
	return nil
}

func (m *Move) goOn(v View, done Action) []Action {
	l := v.Layout
	switch done := done.(type) {
	case Pause:
		if !v.Attended() {
			return m.count(v)
		}
	case HoldShard:
		if l.Moving() {
			return m.moveShard(v)
		}
		return []Action{CountShards{Source: l.InletOf(l.Name).Shards(), Read: layout.Read{Shards: []int{0}}}}
	case HoldRealQueue:
		if l.Moving() {
			// A rival has begun, and what waits there may be its work.
			return []Action{ReleaseRealQueue{}}
		}
		if m.side == nil && !slices.Contains(l.Old.Unfinished(m.read.Group), m.read.Shards[0]) {
			// A consumer has finished the shard that is held, so nothing keeps the change from ending.
			return nil
		}
		// The record follows while the fence is still held, so that no rival can take what is moved next for new.
		return []Action{EmptyRealQueue{&l.Previous().Generation}}
	case EmptyRealQueue:
		return []Action{force(l), ReleaseRealQueue{}}
	case ReleaseRealQueue:
		return m.moveShard(v)
	case MoveShard:
		var opened []Action
		for _, side := range done.Behind {
			opened = append(opened, Append{layout.SideOpen.Of(side.ID())})
		}
		return append(opened, m.finishShard()...)
	}
	if _, finished := recordOf(done).(layout.Read); finished {
		return m.nextShard(l)
	}
	return nil
}

func (m *Move) count(v View) []Action {
	l := v.Layout
	for i, side := range v.Sides {
		if side.InUse() && side.Stage >= layout.SideOpen && side.IsNext(v.Sides) && side.IsFor(m.read.Group) {
			m.side = &v.Sides[i]
			return []Action{countAll(l, &side.Generation, "")}
		}
	}
	m.read.Shards = l.Old.Unfinished(m.read.Group)
	return []Action{count(l, &l.Old.Generation, m.read)}
}

func (m *Move) nextShard(l *layout.Layout) []Action {
	// An empty shard is finished like any other's, and is no reason to give up on the consumers.
	for len(m.backlogs) > 0 && m.backlogs[0].Messages == 0 && !l.Moving() {
		m.read.Shards, m.backlogs = m.read.Shards[1:], m.backlogs[1:]
	}
	switch {
	case len(m.backlogs) == 0:
		return nil
	case m.backlogs[0].Gone && m.side != nil:
		return nil
	case m.backlogs[0].Gone:
		return m.finishShard()
	}
	hold := HoldShard{Source: l.ShardsOf(&l.Old.Generation), Group: m.read.Group, Shard: m.read.Shards[0]}
	if m.side != nil {
		hold.Source = m.side.Shards()
	}
	if !l.Moving() {
		// Being delivered to proves that no consumer reads the shard. And while it
		// is held, the change cannot end under what begin adds to the old shards.
		hold.Patience = moveAfter
	}
	return []Action{hold}
}

// begin first puts what waits in the real queue behind the old shards' messages,
// as it is newer. With consumers on the real queue there is no such order to keep.
func (m *Move) begin(v View, realQueue backend.Backlog) []Action {
	l := v.Layout
	switch {
	case realQueue.Gone:
		return nil
	case realQueue.Messages == 0, realQueue.Readers > 0, l.Previous().Cut, l.QueueType() == routing.StreamQueue:
		return append([]Action{force(l)}, m.moveShard(v)...)
	}
	return []Action{HoldRealQueue{l.InletOf(l.Name).Shards()}}
}

func force(l *layout.Layout) Action { return Append{layout.Force{Ref: refOf(l, l.Previous())}} }

func (m *Move) moveShard(v View) []Action {
	l := v.Layout
	move := MoveShard{Key: l.Old.Generation.Key, OneByOne: new(layout.SettingsOf(l.Arguments)).LimitsLength()}
	if m.side != nil {
		move.Key = m.side.Generation.Key
		return append(CutSide(m.side), move)
	}
	for _, side := range v.Sides {
		if side.InUse() && side.From == m.read.Generation && side.Shard == m.read.Shards[0] && side.IsFor(m.read.Group) {
			side.Ahead = slices.Clone(side.Ahead)
			move.Behind = append(move.Behind, side)
		}
	}
	return []Action{move}
}

// Behind lists side queues, each with the messages that are still ahead of it.
type Behind []layout.Side

// Passing is told of each message before it is moved. It returns the ID of a side queue that must be moved first, or "".
func (b Behind) Passing(keyBy func(routing.Key) uint64, identity func() string) (due string) {
	for i := range b {
		side := &b[i]
		if keyBy(side.Generation.Key) != side.Key {
			continue
		}
		if at := slices.Index(side.Ahead, identity()); at >= 0 && side.Stage == layout.SideMade {
			side.Ahead = slices.Delete(side.Ahead, at, at+1)
			return ""
		}
		if due == "" || side.Stage == layout.SideMade {
			due = side.ID()
		}
	}
	return due
}

func (m *Move) finishShard() []Action {
	if m.side != nil {
		return []Action{Append{layout.SideRead.Of(m.side.ID())}}
	}
	finished := m.read
	finished.Shards, m.read.Shards, m.backlogs = m.read.Shards[:1], m.read.Shards[1:], m.backlogs[1:]
	return []Action{Append{finished}}
}
