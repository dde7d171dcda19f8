package control

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// cleanUpTimeout is for the actions that follow a failure when the caller has given up.
	cleanUpTimeout = 10 * time.Second
	// pollerMemory is how long a basic.get counts as a sign that an app reads the queue.
	pollerMemory = 5 * time.Second
)

// view is what planners are told. The queue is nil for work on the whole vhost.
func (v *VHost) view(q *Queue) reconcile.View {
	view := reconcile.View{State: v.Log.State(), Now: time.Now()}
	view.Writer, view.Blocked, view.OlderPeers = v.Log.Writer(), v.Log.Blocked(), v.Peers.HasOlderPeers()
	view.Heartbeat = v.Dialer.Heartbeat
	if q == nil {
		return view
	}
	view.Layout = q.Layout()
	view.Sides = q.Sides()
	share := v.Peers.Share(view.Layout)
	view.Consumers, view.PeerConsumers = q.Consumers.Attached(), share.Consumers
	view.ForwardsHere, view.ForwardsElsewhere = q.Forwarder.IsActive(), share.Forwards
	view.Forwarded = q.Counters.Forwarded.Load()
	view.Polled = view.Now.Sub(time.UnixMilli(q.PolledAt.Load())) < pollerMemory
	view.DefaultGroup, view.OnShards = q.DefaultGroupName(), q.ShardPolicies.Load().Settings
	return view
}

// run takes a planner through one round, and returns its first failure. The queue may be nil.
func (v *VHost) run(ctx context.Context, q *Queue, planner reconcile.Planner) error {
	return v.runWith(ctx, q, planner, v.do)
}

// doer carries out one action.
type doer func(context.Context, *Queue, reconcile.Action) (reconcile.Observation, error)

// runWith is run for a planner that has actions of its own.
func (v *VHost) runWith(ctx context.Context, q *Queue, planner reconcile.Planner, do doer) (failure error) {
	for round := reconcile.Start(planner, v.view(q)); round.Next() != nil; {
		seen, err := do(ctx, q, round.Next())
		if err != nil && failure == nil && ctx.Err() != nil {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(v.Ctx, cleanUpTimeout)
			defer cancel()
		}
		failure = cmp.Or(failure, err)
		round.Done(v.view(q), seen, err)
	}
	return failure
}

// try runs a round as background work.
func (q *Queue) try(what string, planner reconcile.Planner) {
	q.VHost.Try(what, func(ctx context.Context) error { return q.Control.run(ctx, q, planner) })
}

// do carries out one action.
func (v *VHost) do(ctx context.Context, q *Queue, action reconcile.Action) (_ reconcile.Observation, err error) {
	switch a := action.(type) {
	case reconcile.Append:
		err = v.Log.Append(ctx, a.Record)
	case reconcile.ReadLog:
		err = v.Log.Sync(ctx)
	case reconcile.Prepare:
		err = v.prepare(ctx, a.Proposal)
	case reconcile.Reshape:
		err = v.Reshape(ctx, v.withCurrentSettings(ctx, a))
	case reconcile.MakeShards:
		err = v.makeShards(ctx, a)
	case reconcile.CutOff:
		err = v.Backend(a.Generation.Backend).Cut(ctx, a.Generation)
	case reconcile.DeleteShards:
		err = v.deleteShards(ctx, a.Generation)
	case reconcile.DeleteFronts:
		err = v.deleteFronts(ctx, a.Queues)
	case reconcile.BindInlets:
		err = inlet.ExchangeOf(v.VHost, q.Layout()).Make(ctx)
	case reconcile.MoveBindings:
		err = inlet.Switch{Queue: q.Queue, Swap: a.Swap}.Turn(ctx)
	case reconcile.RemoveSwitch:
		err = inlet.Switch{Queue: q.Queue, Swap: a.Swap}.Remove(ctx)
	case reconcile.FindEnds:
		q.findingEnds.start(q, func() { q.findEnds(a.Read) })
	case reconcile.MoveBacklog:
		q.moving.start(q, q.moveBacklog)
	case reconcile.MakeSide:
		err = q.makeSide(ctx, a.Side)
	case reconcile.FindSideEnd:
		q.findingSideEnd.start(q, func() { q.findSideEnd(&a.Side) })
	case reconcile.InletCaughtUp:
		q.InletCaughtUp.Store(bool(a))
	case reconcile.Report:
		report(q, a)
	default:
		return v.look(ctx, action)
	}
	return nil, err
}

// look carries out an action that has an answer.
func (v *VHost) look(ctx context.Context, action reconcile.Action) (reconcile.Observation, error) {
	switch a := action.(type) {
	case reconcile.CheckWriters:
		dead, err := v.DeadWriters(ctx, a.Writers)
		return reconcile.DeadWriters(dead), err
	case reconcile.AskWriters:
		silent, err := v.Notices.Silent(ctx, a.Writers, a.Patience)
		return reconcile.SilentWriters(silent), err
	case reconcile.CountShards:
		backlogs, err := v.Backend(a.Source.Backend).Count(ctx, a.Source, a.Position, a.Read.Shards)
		return reconcile.ShardsCounted{CountShards: a, Backlogs: backlogs}, err
	case reconcile.CountInlets:
		sum, err := v.Topology.Count(ctx, a.Swap.From...)
		return reconcile.InletsCounted{CountInlets: a, Messages: sum.Messages, Consumers: sum.Consumers}, err
	case reconcile.ProveEmpty:
		if empty, err := v.Topology.ProveEmpty(ctx, a.Swap.From); !empty {
			return nil, err
		}
		return reconcile.ProvedEmpty(a), nil
	case reconcile.CountRealQueue:
		return v.countRealQueue(ctx, a)
	case reconcile.CountLostNodes:
		return v.countLostNodes(ctx, a)
	case reconcile.CheckFence:
		fenced, err := v.Queues.IsFenced(ctx, a.Queue)
		return reconcile.FenceChecked{CheckFence: a, Fenced: fenced || err != nil}, nil
	}
	return nil, fmt.Errorf("no member can carry out a %T", action)
}

func report(q *Queue, problem reconcile.Report) {
	if problem.Cause == "" {
		q.Resolve(problem.Code)
	} else {
		q.Raise(problem.Code, problem.Cause, problem.Remedy)
	}
}

func (v *VHost) makeShards(ctx context.Context, a reconcile.MakeShards) error {
	if a.InUse {
		return v.Backend(a.Generation.Backend).Repair(ctx, a.Generation, a.Arguments)
	}
	return v.Backend(a.Generation.Backend).Make(ctx, a.Generation, a.Arguments)
}

func (v *VHost) deleteShards(ctx context.Context, g *routing.Generation) error {
	if err := v.deleting.Acquire(ctx, 1); err != nil {
		return err
	}
	defer v.deleting.Release(1)
	return v.Backend(g.Backend).Delete(ctx, g)
}

// deleteFronts looks first, since most take-overs never make one.
func (v *VHost) deleteFronts(ctx context.Context, names []string) error {
	if found, err := v.Topology.Count(ctx, names...); err != nil || found.Name == "" {
		return err
	}
	return v.deleteShards(ctx, new(layout.External("", routing.Plain, nil, names)))
}

func (v *VHost) countRealQueue(ctx context.Context, a reconcile.CountRealQueue) (reconcile.Observation, error) {
	shown, err := v.Topology.Inspect(ctx, a.Queue)
	if err != nil {
		// The queue's reader notices that too, and has it mended.
		return nil, nil
	}
	var census rabbit.Queue
	if a.Census != "" {
		census, err = v.Topology.Count(ctx, a.Census)
	}
	return reconcile.RealQueueCounted{CountRealQueue: a, Messages: shown.Messages, Consumers: shown.Consumers, Sidecars: census.Consumers}, err
}

// countLostNodes also asks about the control log, which has a replica on every node that is older than it. With no
// management API it counts dead fences, which only some brokers keep, and which a leak looks like too.
func (v *VHost) countLostNodes(ctx context.Context, a reconcile.CountLostNodes) (reconcile.Observation, error) {
	counted := reconcile.LostNodesCounted{CountLostNodes: a}
	api := v.Management.IfReachable(ctx)
	if api == nil {
		// A reader of the first release leaves probes in its fence, and an alarm holds them up.
		if !v.Peers.HasOlderPeers() && !v.Blocked() {
			counted.Down = v.Queues.DeadFences(ctx, a.Queue)
		}
		return counted, nil
	}
	ofQueue, err := api.ReplicasDown(ctx, v.Name, a.Queue)
	ofLog, logErr := api.ReplicasDown(ctx, v.Name, controllog.Name)
	counted.Down = max(ofQueue, ofLog)
	return counted, cmp.Or(err, logErr)
}

// Sweep removes from the broker what the control log has given up.
func (v *VHost) Sweep(ctx context.Context) error {
	return v.run(ctx, nil, reconcile.Sweep(v.Log.State()))
}
