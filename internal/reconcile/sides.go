package reconcile

import (
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// The life of a side queue. A shard's holder makes and opens it, and its own reader finds its
// end; see consumerpool. Any member takes the steps in between.

const (
	// sidePrefetch is small, since all that a side queue's reader holds is of one key.
	sidePrefetch = 100
	// sidePatience is how long a shard's holder gets to begin its copying, and to end it after a seal.
	sidePatience = 2 * time.Second
	// A side queue that is missing for goneFor was deleted by somebody. A node can deny a new queue for a moment.
	goneFor = 10 * time.Second
)

// The actions about side queues.
type (
	// MakeSide names a side queue's generation, and runs a SideMaking.
	MakeSide struct{ Side layout.Side }
	// FindSideEnd starts a reader on a side queue. It appends SideRead if that reaches the end with no message before it.
	FindSideEnd struct{ Side layout.Side }
)

// SetAside is the action for a holder's request, on a shard that it reads by this key for this group.
func SetAside(l *layout.Layout, shards *backend.Shards, key routing.Key, group string, request consumerpool.SideRequest) MakeSide {
	kind := shards.Backend
	if shards.External {
		kind = l.Generation.Backend
	}
	if !kind.Traits().Exchanges {
		kind = routing.Quorum
	}
	side := layout.Side{
		Queue: l.Name, Layout: l.ID, Generation: routing.Generation{Backend: kind, Shards: 1, Key: key, Prefetch: sidePrefetch},
		Key: request.Key, From: shards.ID, Shard: request.Shard, Ahead: request.Ahead, After: request.After, At: request.At,
	}
	if shards.HasGroups() {
		side.Grouped, side.Group, side.Epoch = true, group, l.Groups[group]
	}
	return MakeSide{side}
}

// SideMaking puts a side queue into the control log and onto the broker.
type SideMaking layout.Side

// Step implements Planner.
func (m *SideMaking) Step(v View, seen Observation) []Action {
	side := (*layout.Side)(m)
	if seen == nil {
		return []Action{Append{side.Announcement()}, MakeShards{Generation: &side.Generation, Arguments: v.Layout.Arguments}, Append{layout.SideMade.Of(side.ID())}}
	}
	if failed, isFailure := seen.(Failed); isFailure {
		if _, unmade := failed.Action.(MakeShards); unmade {
			return []Action{Append{layout.SideRead.Of(side.ID())}}
		}
	}
	return nil
}

// CutSide has the broker refuse whatever is still sent to a sealed side queue, so that its end can be found.
func CutSide(side *layout.Side) Script {
	return Script{CutOff{&side.Generation}, Append{layout.SideCut.Of(side.ID())}}
}

// Sides ends the side queues that have run empty.
type Sides struct {
	// since has when each side queue was first seen sealed, or missing.
	since map[sideWait]time.Time
}

type sideWait struct {
	id   string
	gone bool
}

// Step implements Planner.
func (s *Sides) Step(v View, seen Observation) (actions []Action) {
	if len(v.Sides) == 0 {
		s.since = nil
	}
	counted, isCount := seen.(ShardsCounted)
	for i := range v.Sides {
		switch side := &v.Sides[i]; {
		case v.Blocked:
		case seen == nil:
			actions = append(actions, s.next(v, side)...)
		case isCount && counted.Source.ID == side.ID():
			return s.afterCount(v, side, counted.Backlogs[0])
		}
	}
	return actions
}

func (s *Sides) next(v View, side *layout.Side) []Action {
	switch age := v.Now.Sub(side.At); {
	case side.Stage == layout.SideAnnounced && age > ProposalLifetime:
		return []Action{Append{layout.SideSealed.Of(side.ID())}}
	case side.Stage == layout.SideOpen && age > sidePatience, side.Stage == layout.SideCut:
		return []Action{countAll(v.Layout, &side.Generation, "")}
	case side.Stage == layout.SideSealed && s.waited(sideWait{id: side.ID()}, v.Now) >= sidePatience:
		return CutSide(side)
	}
	return nil
}

func (s *Sides) afterCount(v View, side *layout.Side, backlog backend.Backlog) []Action {
	missing := sideWait{side.ID(), true}
	if !backlog.Gone {
		delete(s.since, missing)
	}
	switch {
	case backlog.Gone && s.waited(missing, v.Now) >= goneFor:
		return []Action{Append{layout.SideRead.Of(side.ID())}, Report{status.PolicyConflict,
			fmt.Sprintf("the side queue %q was deleted on the broker, with any messages that it held", side.Generation.ShardName(0)),
			`keep policies with expires, and people who tidy up, off ^shardproxy\.`}}
	case backlog.Gone, backlog.Messages > 0:
	case side.Stage == layout.SideOpen:
		return []Action{Append{layout.SideSealed.Of(side.ID())}}
	case side.Stage == layout.SideCut && backlog.Readers == 0:
		return []Action{FindSideEnd{*side}}
	}
	return nil
}

func (s *Sides) waited(what sideWait, now time.Time) time.Duration {
	if s.since == nil {
		s.since = map[sideWait]time.Time{}
	}
	if s.since[what].IsZero() {
		s.since[what] = now
	}
	return now.Sub(s.since[what])
}

func sweepSides(state *layout.State) (script Script) {
	for _, side := range state.Sides() {
		if side.Stage == layout.SideRead {
			script = append(script, DeleteShards{&side.Generation}, Append{side.Removal()})
		}
	}
	return script
}

// holdsKeyBack reports whether the current generation's readers can tell the messages that must wait for a side queue.
func holdsKeyBack(l *layout.Layout, key routing.Key) bool {
	return key.Equal(l.Generation.Key) && !l.Generation.Traits().External
}

// gatesSide reports whether a side queue waits to be opened by the holder of a shard.
func gatesSide(sides []layout.Side, read *layout.Read, shard int) bool {
	return slices.ContainsFunc(sides, func(side layout.Side) bool {
		return side.Stage == layout.SideMade && side.From == read.Generation && side.Shard == shard && side.IsFor(read.Group)
	})
}

// awaitsSides reports whether a drained generation must stay for a side queue that the current one cannot take on.
func awaitsSides(l *layout.Layout, old *layout.Old, sides []layout.Side) bool {
	streams := l.OldStreams()
	lastStream := !l.Generation.Traits().Positions && len(streams) > 0 && streams[len(streams)-1] == old
	return slices.ContainsFunc(sides, func(side layout.Side) bool {
		if l.Unsharding() && old == l.Previous() && side.Stage >= layout.SideOpen && side.InUse() {
			// A move puts what waits in the real queue into these shards first, so they must not be cut off yet.
			return true
		}
		return old.Finished() && side.InUse() && (old == l.Previous() && !holdsKeyBack(l, side.Generation.Key) || lastStream && side.Grouped)
	})
}
