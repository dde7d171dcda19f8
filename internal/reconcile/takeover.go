package reconcile

import (
	"encoding/json"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	realQueueInterval = 500 * time.Millisecond
	// While nothing changes, the looks become rarer, up to this much time for each queue of the vhost.
	quietIntervalPerQueue = 200 * time.Millisecond
	// looksToBeSure in a row rule out a count that caught a reader coming or going.
	looksToBeSure = 2
	// fenceCheckInterval limits the errors that looking at a fence leaves in the broker's log.
	fenceCheckInterval = 10 * time.Second
	// lostNodeInterval limits the requests to the management API while a node is down.
	lostNodeInterval = 5 * time.Second
	// takeOverPause follows a try, since after a refusal somebody has to act first.
	takeOverPause = 5 * time.Second
)

// TakeOver follows the consumers that bypass the sidecars. They can read only the real
// queue, so while it has any, the queue is an ordinary one that the sidecars read beside
// them. It is sharded again when they have left and an app consumes through a sidecar.
type TakeOver struct {
	generation       string
	lookAt, fencedAt time.Time
	agreeingLooks    int
	// lostAt is when lost nodes were last counted, and down how many there were.
	lostAt time.Time
	down   int
	// interval is the time to the next look. It starts over when the signs or the count change.
	interval time.Duration
	signs    signs
	counted  RealQueueCounted
}

// signs is what a member can tell of the real queue without asking. A consumer that bypasses
// the sidecars takes messages only while some pass, and then the forwarder gets its share.
type signs struct {
	forwarded                             uint64
	consumes, forwards, forwardsElsewhere bool
}

// lookSoon brings the next look forward to the shortest interval after the last.
func (t *TakeOver) lookSoon() {
	if t.interval > realQueueInterval {
		t.lookAt, t.interval = t.lookAt.Add(realQueueInterval-t.interval), realQueueInterval
	}
}

// Step implements Planner.
func (t *TakeOver) Step(v View, seen Observation) []Action {
	l := v.Layout
	if l.Old != nil || l.Swap != nil || l.Unsharded() || !slices.Equal(l.Inlets, []string{l.Name}) || l.QueueType() == routing.StreamQueue {
		return nil
	}
	if t.generation != l.Generation.ID {
		*t = TakeOver{generation: l.Generation.ID}
	}
	switch seen := seen.(type) {
	case nil:
		return t.look(v)
	case RealQueueCounted:
		if seen != t.counted || t.agreeingLooks > 0 {
			t.counted = seen
			t.lookSoon()
		}
		switch {
		case seen.Generation != t.generation:
		case l.AwaitsTakeOver():
			return t.takeOverIfFree(v, seen)
		default:
			return t.discountForwarder(v, seen)
		}
	case FenceChecked:
		if seen.Fenced {
			t.fencedAt, seen.Consumers = v.Now, seen.Consumers-1
		}
		return t.judge(v, seen.Consumers)
	case LostNodesCounted:
		if seen.Consumers > seen.Down && !l.AwaitsTakeOver() {
			return giveWay(l)
		}
		t.lostAt, t.down = v.Now, seen.Down
	}
	return nil
}

func (t *TakeOver) look(v View) []Action {
	if now := (signs{v.Forwarded, v.Consumers > 0 || v.Polled, v.ForwardsHere, v.ForwardsElsewhere}); now != t.signs {
		t.signs = now
		t.lookSoon()
	}
	if v.Now.Before(t.lookAt) {
		return nil
	}
	t.interval = max(realQueueInterval, min(4*t.interval, time.Duration(len(v.State.Layouts))*quietIntervalPerQueue))
	t.lookAt = v.Now.Add(t.interval)
	switch awaits := v.Layout.AwaitsTakeOver(); {
	case awaits && v.Consumers == 0 && !v.Polled:
		return nil
	case awaits:
		return []Action{CountRealQueue{v.Layout.Name, t.generation, v.Layout.Census()}}
	case !v.ForwardsHere && v.ForwardsElsewhere:
		// The member that forwards the inlet looks for all.
		return []Action{InletCaughtUp(true)}
	}
	return []Action{CountRealQueue{Queue: v.Layout.Name, Generation: t.generation}}
}

func (t *TakeOver) isSure(holds bool) bool {
	t.agreeingLooks++
	if !holds {
		t.agreeingLooks = 0
	}
	return t.agreeingLooks >= looksToBeSure
}

func (t *TakeOver) takeOverIfFree(v View, counted RealQueueCounted) []Action {
	l := v.Layout
	bypassing := counted.Consumers - counted.Sidecars
	if bypassing > 0 && l.QueueType() == routing.QuorumQueue && v.Attended() {
		if v.Now.Sub(t.lostAt) >= lostNodeInterval {
			return []Action{CountLostNodes{l.Name, bypassing}}
		}
		bypassing -= t.down
	}
	// A quorum queue with no leader shows no consumers, so the sidecars' own must show, if they have any.
	sure := t.isSure((counted.Consumers > 0 || v.Consumers == 0) && bypassing <= 0)
	if !sure || v.Blocked {
		return nil
	}
	var shape Shape
	if json.Unmarshal(v.State.Notes[layout.NoteKey(l.Generation.ID, shapeNote)], &shape) != nil {
		shape = Shape{Generation: routing.Generation{Backend: l.QueueType().Backend(), Shards: routing.DefaultShards, Key: l.Generation.Key}}
	}
	t.lookAt, t.interval = v.Now.Add(takeOverPause), 0
	return []Action{Reshape{Proposal: successor(l), Shape: shape, Mark: routing.MarkBare}}
}

func successor(l *layout.Layout) layout.Proposal {
	return layout.Proposal{Queue: l.Name, From: l.Generation.ID, Spec: l.Spec}
}

// discountForwarder works out how many of the real queue's consumers are not a sidecar.
func (t *TakeOver) discountForwarder(v View, counted RealQueueCounted) (actions []Action) {
	if counted.Messages == 0 || !v.ForwardsHere {
		actions = append(actions, InletCaughtUp(counted.Messages == 0))
	}
	if counted.Consumers > 0 && !v.ForwardsHere && v.Now.Sub(t.fencedAt) >= fenceCheckInterval {
		// A member that gossip does not know of may be the forwarder.
		return append(actions, CheckFence{counted.Queue, counted.Consumers})
	}
	return append(actions, t.judge(v, max(0, counted.Consumers-1))...)
}

func (t *TakeOver) judge(v View, bypassing int) []Action {
	switch sure := t.isSure(bypassing > 0); {
	case bypassing == 0:
		return []Action{Report{Code: status.DirectConsumers}}
	case !sure || v.Blocked:
		return nil
	case v.Layout.QueueType() != routing.QuorumQueue || !v.Attended():
		// With no app behind a sidecar, a consumer that was overlooked would never get what is forwarded.
		return giveWay(v.Layout)
	case v.Now.Sub(t.lostAt) < lostNodeInterval:
		return nil
	}
	// A quorum queue counts a forwarder whose node was lost until that node is back.
	return []Action{CountLostNodes{v.Layout.Name, bypassing}}
}

func giveWay(l *layout.Layout) []Action {
	g := l.Generation
	if g.Traits().Positions && len(l.Groups) > 1 {
		return []Action{Report{status.DirectConsumers,
			"consumers that bypass the sidecars take messages that several groups should each get", "point them at a sidecar, or stop them"}}
	}
	later := Shape{Generation: g}
	if g.Traits().Positions && !g.Disposable() {
		later.StreamName = g.Base
	}
	return []Action{awaitTakeOver(successor(l), later)}
}
