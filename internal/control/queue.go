package control

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backlog"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
)

// Queue holds the parts of one sharded queue. Each has a lock of its own, or none.
type Queue struct {
	*sharded.Queue
	Publishing  *publish.Queue
	DeadLetters *deadletter.Queue
	Consumers   *consume.Queue
	Forwarder   *inlet.Forwarder
	Backlog     *backlog.Queue
	// Control is the queue's vhost.
	Control *VHost

	// PolledAt is when an app last asked for a message with basic.get, and
	// RealQueueRefusedAt when no real queue could be made. Both are in Unix milliseconds.
	PolledAt, RealQueueRefusedAt atomic.Int64

	// driven has this member advance the queue's changes at each turn, and stepIn at the next one.
	driven, stepIn atomic.Bool
	// These run in the background, one of each kind at a time.
	findingEnds, findingSideEnd, moving, restoring job
	// These belong to the loop that advances changes.
	change   reconcile.Change
	swap     reconcile.Swap
	sides    reconcile.Sides
	repairAt time.Time
	// These belong to the loop that Serve starts.
	takeOver reconcile.TakeOver
	renewal  reconcile.Renewal
	reviewed *layout.Layout
}

func newQueue(v *VHost, l *layout.Layout, sides []layout.Side) *Queue {
	q := &Queue{Queue: sharded.NewQueue(v.VHost, l, sides), Control: v}
	q.Run = func(ctx context.Context, planner reconcile.Planner) error { return v.run(ctx, q, planner) }
	q.Backlog = &backlog.Queue{Queue: q.Queue}
	q.Publishing = v.routes.NewQueue(q.Queue, q.Backlog)
	q.DeadLetters = deadletter.NewQueue(q.Publishing, v.Settings)
	q.Consumers = consume.NewQueue(q.DeadLetters, v.Settings)
	q.Forwarder = inlet.NewForwarder(q.DeadLetters, q.Consumers)
	q.Backlog.Publishing, q.Backlog.Consumers, q.Backlog.Forwarder = q.Publishing, q.Consumers, q.Forwarder
	q.Resolve(status.NotSharded)
	q.Resolve(status.ShardingRefused)
	return q
}

func (q *Queue) adopt(next *layout.Layout, sides []layout.Side) {
	previous := q.Layout()
	q.Adopt(next, sides)
	if previous.Generation.ID != next.Generation.ID {
		q.Publishing.Switch()
		if previous.Unsharded() {
			q.Control.Bindings.Forget(q.From)
		}
	}
	if previous.Old != nil && next.Old == nil {
		q.driven.Store(false)
	}
	q.replan(previous)
}

func (q *Queue) replan(previous *layout.Layout) {
	q.Consumers.Follow(previous)
	q.Forwarder.Follow(previous)
}

// end stops all work on a queue that is deleted, or whose vhost closes.
func (q *Queue) end() {
	q.End()
	q.Publishing.Route().Close()
	q.Consumers.Close()
	q.Forwarder.Close()
}

// Readers lists the forwarder's, and those of each group.
func (q *Queue) Readers() []*consume.Readers {
	return append(q.Consumers.Readers(), q.Forwarder.Readers)
}

// Drive has this member advance the queue's change or swap, without waiting to see whether another does.
func (q *Queue) Drive() {
	q.driven.Store(true)
	q.VHost.Upkeep.Raise()
}

// Await waits until the layout meets a condition, or the queue has ended.
func (q *Queue) Await(ctx context.Context, holds func(*layout.Layout) bool) error {
	return q.VHost.Await(ctx, func(*layout.State) bool { return q.Ctx.Err() != nil || holds(q.Layout()) })
}

// Amend edits the latest spec, and does so again when another record came first.
func (q *Queue) Amend(ctx context.Context, edit func(*layout.Spec)) error {
	for q.Ctx.Err() == nil {
		spec := q.Layout().Spec
		edit(&spec)
		if err := q.VHost.Log.Append(ctx, layout.Amend{Queue: q.Name, Spec: &spec}); !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
	return layout.ErrNoQueue
}

// Delete removes the layout, and with it the shards and their messages.
func (q *Queue) Delete(ctx context.Context) error {
	l := q.Layout()
	script := append(reconcile.DeleteRealQueueFront(l), reconcile.Append{Record: layout.Delete{Ref: layout.Ref{Queue: q.Name, Generation: l.ID}}})
	if err := q.Control.run(ctx, q, script); err != nil && !errors.Is(err, layout.ErrNoQueue) {
		return err
	}
	// Whatever this leaves is swept by the pool.
	_ = q.Control.Sweep(ctx)
	return nil
}

// job is work in the background of which one instance runs at a time.
type job struct{ running atomic.Bool }

func (j *job) start(q *Queue, work func()) {
	if j.running.CompareAndSwap(false, true) {
		q.VHost.Tasks.Go(func() {
			defer j.running.Store(false)
			work()
		})
	}
}
