package engine

import (
	"context"
	"encoding/json"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// Consumers that bypass the sidecars can read only the real queue. So for as long as
// it has any, the queue is an ordinary one, which the sidecars read beside them. The
// pool shards it again when they have left and an app consumes through a sidecar.

const (
	realQueueInterval = 500 * time.Millisecond
	// looksToBeSure in a row rule out a count that caught a reader coming or going.
	looksToBeSure = 2
	// fenceProbeInterval limits the errors that looking at a fence leaves in the broker's log.
	fenceProbeInterval = 10 * time.Second
	shapeNote          = "shape"
)

// wantedShape is what a queue that awaits its take-over is to become.
type wantedShape struct {
	Generation routing.Generation `json:"generation"`
	StreamName string             `json:"stream_name,omitempty"`
}

// rollName names the queue whose consumers count the sidecars among the real queue's.
func rollName(name string, g *routing.Generation) string {
	return routing.Stem(name) + g.ID + "-readers"
}

func awaitingGeneration(name string, key routing.Key) routing.Generation {
	return *borrow(markedID(routing.MarkAwaiting), routing.Plain, key, []string{name})
}

func (v *VHost) saveShape(ctx context.Context, p *layout.Proposal, shape wantedShape) error {
	encoded, err := json.Marshal(shape)
	if err != nil || !p.Spec.Generation.Has(routing.MarkAwaiting) {
		return err
	}
	return v.note(ctx, layout.NoteKey(p.Spec.Generation.ID, shapeNote), encoded)
}

// realQueueWatch is what one keeper has seen of a real queue.
type realQueueWatch struct {
	generation       string
	lookAt, fencedAt time.Time
	agreeingLooks    int
}

func (w *realQueueWatch) agrees(holds bool) bool {
	if w.agreeingLooks++; !holds {
		w.agreeingLooks = 0
	}
	return w.agreeingLooks >= looksToBeSure
}

func (k *keeper) watchRealQueue(ctx context.Context, q *Queue) error {
	l, w := q.Layout(), k.realQueues[q]
	if l.Old != nil || l.Swap != nil || l.Unsharded() || !slices.Equal(l.Inlets, []string{q.name}) || l.QueueType() == routing.Stream {
		return nil
	}
	if w == nil || w.generation != l.Generation.ID {
		w = &realQueueWatch{generation: l.Generation.ID}
		k.realQueues[q] = w
	}
	if time.Now().Before(w.lookAt) {
		return nil
	}
	w.lookAt = time.Now().Add(realQueueInterval)
	if l.AwaitsTakeOver() {
		return q.takeOverIfFree(ctx, l, w)
	}
	return q.giveWayIfBypassed(ctx, l, w)
}

func (q *Queue) takeOverIfFree(ctx context.Context, l *layout.Layout, w *realQueueWatch) error {
	v := q.vhost
	if !q.hasSubscribers() {
		return nil
	}
	all, err := v.CountInlets(ctx, []string{q.name})
	if err != nil {
		return err
	}
	ours, err := v.CountInlets(ctx, []string{rollName(q.name, &l.Generation)})
	if err != nil || !w.agrees(all.Consumers > 0 && all.Consumers <= ours.Consumers) || v.log.Blocked() {
		return err
	}
	shape := wantedShape{Generation: routing.Generation{Backend: backendFor(&routing.Policy{}, &l.Spec), Shards: routing.DefaultShards, Key: l.Generation.Key}}
	if note := v.log.State().Notes[layout.NoteKey(l.Generation.ID, shapeNote)]; note != nil {
		if err := json.Unmarshal(note, &shape); err != nil {
			return err
		}
	}
	spec := l.Spec
	if spec.Generation, err = v.NewGeneration(ctx, q.name, shape.StreamName, shape.Generation); err != nil {
		return err
	}
	// After a refusal, trying again is of use only when somebody has acted.
	w.lookAt = time.Now().Add(policyInterval)
	return v.Change(ctx, layout.Proposal{Queue: q.name, From: l.Generation.ID, Spec: spec})
}

func (q *Queue) giveWayIfBypassed(ctx context.Context, l *layout.Layout, w *realQueueWatch) error {
	v := q.vhost
	here := q.isForwardedHere()
	if !here && q.isForwardedElsewhere() {
		// That member looks for us.
		q.inletCaughtUp.Store(true)
		return nil
	}
	shown, err := v.inspect(ctx, q.name)
	if err != nil {
		// The inlet's reader notices that too, and has it mended.
		return nil
	}
	if shown.Messages == 0 || !here {
		q.inletCaughtUp.Store(shown.Messages == 0)
	}
	others := shown.Consumers
	if others > 0 && (here || q.isFenced(ctx, w)) {
		others--
	}
	if others == 0 {
		v.resolve(problemDirectConsumers, q.name)
	}
	if !w.agrees(others > 0) || v.log.Blocked() {
		return nil
	}
	if l.Generation.Backend == routing.Stream && len(l.Groups) > 1 {
		v.raise(problemDirectConsumers, q.name, "consumers that bypass the sidecars take messages that several groups should each get",
			"point them at a sidecar, or stop them")
		return nil
	}
	shape := wantedShape{Generation: l.Generation}
	if l.Generation.Backend == routing.Stream && !l.Generation.Disposable() {
		shape.StreamName = l.Generation.Base
	}
	p := layout.Proposal{Queue: q.name, From: l.Generation.ID, Spec: l.Spec}
	p.Spec.Generation = awaitingGeneration(q.name, l.Generation.Key)
	return v.change(ctx, p, func(p *layout.Proposal) error { return v.saveShape(ctx, p, shape) })
}

// isFenced reports whether a member that gossip does not know of forwards the inlet.
func (q *Queue) isFenced(ctx context.Context, w *realQueueWatch) bool {
	if time.Since(w.fencedAt) < fenceProbeInterval {
		return true
	}
	fenced, err := q.vhost.topology.IsFenced(ctx, q.name)
	if fenced {
		w.fencedAt = time.Now()
	}
	return fenced || err != nil
}

func (q *Queue) isForwardedHere() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.forwarder != nil && q.forwarder.isActive()
}

func (q *Queue) isForwardedElsewhere() bool {
	prefix := q.Layout().ID + inletSuffix + "/"
	for _, claims := range q.vhost.engine.pool.claims() {
		for key, claim := range claims {
			if len(claim.Active) > 0 && strings.HasPrefix(key, prefix) {
				return true
			}
		}
	}
	return false
}
