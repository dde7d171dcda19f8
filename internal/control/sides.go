package control

import (
	"context"
	"errors"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

var (
	errOlderSidecars = errors.New("sidecars of the first release still run in this vhost, and would not read a side queue")
	errSidePolicy    = errors.New(`a broker policy's expires or length limit would apply to a stream's side queue: keep its pattern off the queues named shardproxy.*`)
)

func sameStage(a, b layout.Side) bool { return a.ID() == b.ID() && a.Stage == b.Stage }

// makeSide carries out reconcile.MakeSide.
func (q *Queue) makeSide(ctx context.Context, side layout.Side) error {
	v, spec := q.Control, q.Layout().Spec
	if v.Blocked() {
		return controllog.ErrBlocked
	}
	older, err := v.HasOlderSidecars(ctx)
	if err != nil {
		return err
	}
	if older {
		return errOlderSidecars
	}
	side.Generation, err = v.NewGeneration(ctx, q.Name, reconcile.Shape{Generation: side.Generation}, routing.MarkBare)
	if err != nil {
		return err
	}
	spec.Generation = side.Generation
	if err := v.Settings.CheckPolicies(ctx, &spec); err != nil {
		return err
	}
	// What a policy does to shards is allowed for, but such a policy does not apply to streams.
	onSide := v.onShards(ctx, q.Name, &side.Generation)
	if side.Grouped && (onSide.Expires != layout.Unlimited || onSide.LimitsLength() && !q.Settings().LimitsLength()) {
		return errSidePolicy
	}
	return q.Run(ctx, (*reconcile.SideMaking)(&side))
}

// findSideEnd carries out reconcile.FindSideEnd. What fails is tried again at the next turn.
func (q *Queue) findSideEnd(side *layout.Side) {
	ctx, cancel := context.WithTimeout(q.Ctx, sharded.CallTimeout)
	defer cancel()
	pumps := q.newPumps(side.Shards(), "")
	defer pumps.close()
	pump := pumps.open(0)
	defer func() { _ = pump.Close() }()
	if pumps.isOver(ctx, pump, 0) {
		q.VHost.Tell(layout.SideRead.Of(side.ID()))
	}
}
