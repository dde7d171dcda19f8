package engine

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	upkeepInterval = 250 * time.Millisecond
	// Every member steps in this often, later in a larger pool, in case whoever
	// drives a change has died.
	stepInInterval  = time.Second
	stepInPerMember = 500 * time.Millisecond
	surveyInterval  = 30 * time.Second
	// writerPatience is how long a change waits before asking whether its
	// writers live. Asking costs a line in the broker's log each time.
	writerPatience = 500 * time.Millisecond
	// A survey checks this many writers, so that dead ones do not pile up.
	writersPerSurvey = 8
	proposalLifetime = 10 * time.Minute
)

// keeper does the work that any member may do for the pool. Each step is safe
// to repeat, and to race with another member's.
type keeper struct {
	vhost                        *VHost
	stepInAt, surveyAt, repairAt time.Time
	// waitingSince is when a change's writers were last found alive.
	waitingSince map[string]time.Time
	swaps        map[string]*swapWatch
	realQueues   map[*Queue]*realQueueWatch
	// renewAt leaves gossip the time to show the pool, and spaces the tries after a failure.
	renewAt time.Time
}

func (v *VHost) keepUp() {
	k := &keeper{
		vhost: v, surveyAt: time.Now().Add(stepInInterval), renewAt: time.Now().Add(policyInterval),
		waitingSince: map[string]time.Time{}, swaps: map[string]*swapWatch{}, realQueues: map[*Queue]*realQueueWatch{},
	}
	repeat(v.ctx, v.upkeep, upkeepInterval, k.step)
}

func (k *keeper) step() {
	v, now := k.vhost, time.Now()
	if v.log.Health() != nil {
		return
	}
	// A command touches only what it was asked to, and a dry run nothing.
	stepIn := now.After(k.stepInAt) && !v.engine.command
	if stepIn {
		k.stepInAt = now.Add(stepInInterval + rand.N(time.Duration(v.engine.pool.size())*stepInPerMember))
	}
	for _, q := range v.view.Load().queues {
		if now.After(k.repairAt) && q.damaged.Swap(false) {
			k.try("declare missing shards again", q.repair)
			k.repairAt = time.Now().Add(stepInInterval)
		}
		if !v.engine.command {
			k.watch(q)
		}
		if q.Layout().Swap == nil {
			delete(k.swaps, q.name)
		} else if stepIn || q.driven.Load() {
			k.try("replace an inlet", func(ctx context.Context) error { return k.advanceSwap(ctx, q) })
		}
		if q.Layout().Old == nil {
			delete(k.waitingSince, q.name)
		} else if stepIn || q.driven.Load() {
			k.try("advance a layout change", func(ctx context.Context) error { return k.advance(ctx, q) })
		}
	}
	maps.DeleteFunc(k.realQueues, func(q *Queue, _ *realQueueWatch) bool { return q.ctx.Err() != nil })
	if stepIn {
		k.try("remove old shards", v.SweepDiscarded)
	}
	if now.After(k.surveyAt) && !v.engine.command {
		k.surveyAt = now.Add(surveyInterval)
		k.try("survey the vhost", v.survey)
	}
}

// watch does what every sidecar does for a queue, whoever drives its changes.
func (k *keeper) watch(q *Queue) {
	v, l := k.vhost, q.Layout()
	if q.room.full.Load() {
		k.try("count the shards' messages", q.CountRoom)
	}
	if v.engine.stopping.Load() {
		return
	}
	k.try("follow the consumers that bypass the sidecars", func(ctx context.Context) error { return k.watchRealQueue(ctx, q) })
	if len(l.Kept) > 0 && !v.log.Blocked() {
		k.try("release a drained stream", q.releaseRolled)
	}
	if time.Now().After(k.renewAt) && q.needsNewShards(l) && !v.engine.pool.hasOlderPeers() && !v.log.Blocked() {
		k.try("renew the shards", func(ctx context.Context) error {
			err := q.renew(ctx, l, routing.MarkBare)
			if err != nil {
				k.renewAt = time.Now().Add(surveyInterval)
			}
			return err
		})
	}
}

func (k *keeper) try(what string, step func(context.Context) error) {
	ctx, cancel := context.WithTimeout(k.vhost.ctx, callTimeout)
	defer cancel()
	k.vhost.warn(what, step(ctx))
}

func (k *keeper) advance(ctx context.Context, q *Queue) error {
	v, l := k.vhost, q.Layout()
	old := l.Old
	if old == nil || v.log.Blocked() {
		return nil
	}
	ref := layout.Ref{Queue: q.name, Generation: old.Generation.ID}
	switch old.Next() {
	case layout.StepSwitch:
		if since, waiting := k.waitingSince[q.name]; waiting && time.Since(since) < writerPatience {
			return nil
		} else if k.waitingSince[q.name] = time.Now(); !waiting {
			return nil
		}
		return v.dropDeadWriters(ctx, old.Writers)
	case layout.StepRetire:
		if err := q.deleteTakeOverFront(ctx, l); err != nil {
			return err
		}
		if err := v.log.Append(ctx, layout.Retire{Ref: ref}); err != nil {
			return err
		}
		return v.SweepDiscarded(ctx)
	case layout.StepCut:
		if old.Generation.Backend != routing.Stream {
			if err := v.topology.DeleteExchanges(ctx, old.Generation); err != nil {
				return err
			}
		}
		return v.log.Append(ctx, layout.Cut{Ref: ref})
	}
	q.startMoving()
	if l.Moving() {
		return nil
	}
	return q.finishUnread(ctx, l)
}

// dropDeadWriters removes the writers whose life queue is gone.
func (v *VHost) dropDeadWriters(ctx context.Context, writers []string) error {
	var dead []string
	for _, writer := range writers {
		if writer == v.log.Writer() && v.log.MayPublish() {
			continue
		}
		_, err := v.topology.Count(ctx, []string{controllog.LifeQueue(writer)})
		if errors.Is(err, backend.ErrGone) {
			dead = append(dead, writer)
		} else if err != nil && !wire.HasCode(err, wire.ResourceLocked) {
			return err
		}
	}
	if len(dead) == 0 {
		return nil
	}
	return v.log.Append(ctx, layout.Gone{Writers: dead})
}

// finishUnread lets a change go on past old shards that are empty and have no
// reader, so that it does not need a consumer.
func (q *Queue) finishUnread(ctx context.Context, l *layout.Layout) error {
	old := l.Old
	for group := range old.Rounds {
		read := layout.Read{Ref: layout.Ref{Queue: q.name, Generation: old.Generation.ID}, Group: group, Round: old.Round()}
		var err error
		read.Shards, err = q.emptyShards(ctx, l, group)
		if errors.Is(err, backend.ErrGone) && !isRestored(old) {
			read.Shards, err = q.absentShards(ctx, &old.Generation)
		} else if err == nil && !isStreamed(l, &old.Generation) {
			// On a queue, a count proves nothing: a reader must see its mark.
			q.sweepShards(old.Generation.ID, read.Shards)
			continue
		}
		if err == nil && len(read.Shards) > 0 {
			err = q.vhost.log.Append(ctx, read)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// isRestored reports whether a missing old shard is declared again. After the
// cut, that would reopen the way into a queue.
func isRestored(old *layout.Old) bool {
	return old.Generation.Backend == routing.Stream || !old.Cut && !old.Generation.Backend.Borrowed()
}

// emptyShards lists the unfinished old shards that seem to need no consumer.
func (q *Queue) emptyShards(ctx context.Context, l *layout.Layout, group string) ([]int, error) {
	var empty []int
	unfinished := l.Old.Unfinished(group)
	backlogs, err := q.poll(ctx, l, &l.Old.Generation, group, unfinished)
	for i, b := range backlogs {
		// The real queue's readers may be consumers that bypass the sidecars.
		if b.messages == 0 && (b.readers == 0 || l.Old.Generation.Backend == routing.Plain) {
			empty = append(empty, unfinished[i])
		}
	}
	return empty, err
}

func (q *Queue) absentShards(ctx context.Context, g *routing.Generation) ([]int, error) {
	var absent []int
	for shard, name := range g.ShardNames() {
		if _, err := q.vhost.inspect(ctx, name); errors.Is(err, backend.ErrGone) {
			absent = append(absent, shard)
		} else if err != nil {
			return nil, err
		}
	}
	return absent, nil
}

func (q *Queue) sweepShards(generation string, shards []int) {
	if len(shards) == 0 {
		return
	}
	q.change(func() {
		for _, f := range q.readingFor(q.defaultGroup()).feeds {
			for _, shard := range shards {
				if f.generation.ID == generation && !f.leaving {
					f.unit.Shards[shard].Sweep()
				}
			}
		}
	})
}

// repair declares what somebody has deleted. The log is read first, since it
// may be the pool itself that did.
func (q *Queue) repair(ctx context.Context) error {
	v := q.vhost
	if err := v.log.Sync(ctx); err != nil || q.ctx.Err() != nil {
		return err
	}
	l := q.Layout()
	if g := l.Generation; g.Backend == routing.Classic || g.Backend == routing.Quorum {
		if err := v.topology.RestoreShards(ctx, g, l.Arguments); err != nil {
			return err
		}
	}
	if l.Old != nil && !l.Old.Finished() && isRestored(l.Old) {
		if err := v.declareShards(ctx, &l.Old.Generation, l.Old.Arguments); err != nil {
			return err
		}
	}
	return v.build(ctx, q.name, l.ID, bound(l))
}

// survey does the chores that nothing waits for.
func (v *VHost) survey(ctx context.Context) error {
	current := v.view.Load()
	failures := []error{v.rebindInlets(ctx)}
	for _, q := range current.queues {
		q.reviewSlowPath()
		q.planVisit()
		failures = append(failures, q.addPluginShards(ctx), q.watchRetention(ctx), q.rollOver(ctx))
	}
	if v.log.Blocked() {
		return errors.Join(failures...)
	}
	for _, p := range current.state.Proposals {
		if time.Since(p.At) > proposalLifetime {
			failures = append(failures, v.log.Append(ctx, layout.Abandon{Generation: p.Spec.Generation.ID}))
		}
	}
	for _, key := range orphanNotes(current.state) {
		failures = append(failures, v.note(ctx, key, nil))
	}
	suspects := slices.DeleteFunc(slices.Clone(current.state.Writers), v.engine.pool.knowsWriter)
	rand.Shuffle(len(suspects), func(i, j int) { suspects[i], suspects[j] = suspects[j], suspects[i] })
	return errors.Join(append(failures, v.dropDeadWriters(ctx, suspects[:min(len(suspects), writersPerSurvey)]))...)
}

// addPluginShards follows the sharding plugin, which makes queues when a node
// joins or its policy is raised.
func (q *Queue) addPluginShards(ctx context.Context) error {
	v, spec := q.vhost, q.Layout().Spec
	known := &spec.Inlets
	if spec.Generation.Backend == routing.Plugin {
		known = &spec.Generation.Queues
	}
	if !slices.ContainsFunc(*known, routing.IsPluginShard) || v.engine.management.IfReachable(ctx) == nil {
		return nil
	}
	found, err := v.engine.management.PluginShards(ctx, v.name, q.name)
	found = slices.DeleteFunc(found, func(shard string) bool { return slices.Contains(*known, shard) })
	if err != nil || len(found) == 0 {
		return err
	}
	if *known = slices.Concat(*known, found); spec.Generation.Backend == routing.Plugin {
		spec.Generation.Shards = len(*known)
	}
	if err := spec.Generation.Validate(); err != nil {
		return err
	}
	return v.log.Append(ctx, layout.Amend{Queue: q.name, Spec: &spec})
}
