package declare

import (
	"context"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// An exchange layout starts with an internal inlet, since its app may never declare
// a queue. Once the app uses the name as a queue, a real queue of that name takes
// the inlet's place. Dead letters and publishers with no sidecar can then reach it
// through the default exchange, and broker policies apply to it.

// BrokerAnswers reports whether the broker has the queue that the app believes in, and so can answer its declares.
func BrokerAnswers(q *control.Queue) bool {
	l := q.Layout()
	return l.HasRealQueue() && (l.Unsharded() || !q.Holds(layout.MadeQueue))
}

// PlanRealQueue returns the swap that gives the layout a real queue, or nil when
// it has one already or cannot have one now.
func PlanRealQueue(ctx context.Context, q *control.Queue) *layout.Swap {
	awaitSwap(ctx, q)
	l := q.Layout()
	switch {
	case !reconcile.MayGetRealQueue(l), q.VHost.Log.Blocked(), time.Since(time.UnixMilli(q.RealQueueRefusedAt.Load())) < control.SurveyInterval:
		return nil
	case isSharedWithOlderPeers(ctx, q):
		// A sidecar of the first release would move the bindings in a way that repeats messages.
		return nil
	}
	bindings, err := inletBindings(ctx, q, l)
	if err == nil {
		err = checkMayBind(ctx, q)
	}
	if err != nil {
		q.RealQueueRefusedAt.Store(time.Now().UnixMilli())
		q.Raise(status.NoRealQueue, "the default exchange cannot reach this queue, since no real queue can be made for it: "+err.Error(),
			"set `management`, give the sidecar's account all three permissions on the name, and restart an app")
		return nil
	}
	return &layout.Swap{From: l.Inlets, To: q.Name, Bindings: bindings}
}

func inletBindings(ctx context.Context, q *control.Queue, l *layout.Layout) ([]layout.Binding, error) {
	if first := (routing.Generation{ID: l.ID}); first.Bare() && !q.Holds(layout.InletHasBindings) {
		return []layout.Binding{{Exchange: q.Name, Queue: l.Inlets[0], Key: layout.CatchAll(l.ExchangeType)}}, nil
	}
	client := q.VHost.Management.IfReachable(ctx)
	if client == nil {
		return nil, errors.New("only the management API lists the inlet's bindings")
	}
	return inlet.Bindings(ctx, client, q.VHost.Name, l.Inlets)
}

func checkMayBind(ctx context.Context, q *control.Queue) error {
	if existing, err := q.VHost.Topology.Inspect(ctx, q.Name); err == nil && existing.Name != q.Name {
		return errors.New("a policy of the sharding plugin has taken the name")
	}
	return q.VHost.Topology.CheckMayBind(ctx, q.Name)
}

// AdoptRealQueue carries out PlanRealQueue's swap, once the real queue exists.
func AdoptRealQueue(ctx context.Context, q *control.Queue, swap *layout.Swap) error {
	// A verdict means that another sidecar came first.
	if err := inlet.BeginSwap(ctx, q.Queue, *swap); err != nil && !layout.IsVerdict(err) {
		return err
	}
	q.Resolve(status.NoRealQueue)
	awaitSwap(ctx, q)
	return nil
}

// EnsureRealQueue makes the real queue for an app that uses it without declaring it.
func EnsureRealQueue(ctx context.Context, q *control.Queue) error {
	swap := PlanRealQueue(ctx, q)
	if swap == nil {
		return nil
	}
	if _, err := q.VHost.Topology.Inspect(ctx, q.Name); errors.Is(err, rabbit.ErrNoQueue) {
		if err := record(ctx, q, layout.MadeQueue); err != nil {
			return err
		}
		if err := q.VHost.Topology.DeclareMissing(ctx, q.Name, true, inlet.Undeclared(q.Layout()).Arguments); err != nil {
			return err
		}
	}
	return AdoptRealQueue(ctx, q, swap)
}

// awaitSwap gives a swap of inlets that have no backlog a moment to finish.
func awaitSwap(ctx context.Context, q *control.Queue) {
	const patience = 5 * time.Second
	if q.Layout().Swap == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	q.Drive()
	_ = q.Await(ctx, func(l *layout.Layout) bool { return l.Swap == nil })
}
