package inlet

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// deleteGrace leaves time to whoever deleted the real queue to delete its layout
// too, or to declare it again with other arguments.
const deleteGrace = 5 * time.Second

// Exchange is the exchange of an exchange layout, with the inlets that are to get its messages.
type Exchange struct {
	vhost  *sharded.VHost
	layout *layout.Layout
	// Type is the broker's.
	Type   string
	Inlets []string
}

// ExchangeOf has no inlets for a layout that needs no binding of ours.
func ExchangeOf(v *sharded.VHost, l *layout.Layout) *Exchange {
	x := &Exchange{vhost: v, layout: l, Type: l.ExchangeType}
	switch {
	case l.Kind != routing.KindExchange, l.Generation.Traits().RealQueue && !l.AwaitsTakeOver():
	case l.Swap != nil:
		x.Inlets = []string{l.Swap.To}
	default:
		x.Inlets = slices.DeleteFunc(slices.Clone(l.Inlets), routing.IsPluginShard)
	}
	return x
}

// Make declares the internal inlets that are missing, and calls Bind.
func (x *Exchange) Make(ctx context.Context) error {
	for _, name := range x.Inlets {
		if name == x.layout.Name {
			continue
		}
		if err := Declare(ctx, x.vhost, name, &x.layout.Generation); err != nil {
			return err
		}
	}
	return x.Bind(ctx)
}

// Declare makes an internal inlet that is missing, a quorum queue if the shards are.
func Declare(ctx context.Context, v *sharded.VHost, name string, shards *routing.Generation) error {
	arguments := wire.Table{}.Append("x-queue-type", wire.String(string(shards.Traits().InletType())))
	if shards.Traits().CountsDeliveries {
		arguments = arguments.Append("x-delivery-limit", wire.Long(math.MaxInt32))
	}
	return v.Topology.DeclareMissing(ctx, name, true, arguments)
}

// CatchesAll reports whether the inlets have our binding, and not the app's.
func (x *Exchange) CatchesAll() bool {
	return !x.vhost.Log.State().Holds(layout.BoundByApp, x.layout.ID)
}

func (x *Exchange) catchAll(inlet string) rabbit.Binding {
	return rabbit.Binding{Exchange: x.layout.Name, To: inlet, Key: layout.CatchAll(x.Type)}
}

// Bind has the inlets that exist catch all that reaches the exchange, unless the app has bound the queue.
func (x *Exchange) Bind(ctx context.Context) error {
	if len(x.Inlets) == 0 || !x.CatchesAll() {
		return nil
	}
	for _, name := range x.Inlets {
		if err := x.bind(ctx, name); err != nil && !errors.Is(err, rabbit.ErrNoQueue) {
			return err
		}
	}
	if layout.Hashes(x.Type) {
		return nil
	}
	// An app may have bound the queue through another sidecar meanwhile.
	if err := x.vhost.Log.Sync(ctx); err != nil || x.CatchesAll() {
		return err
	}
	return x.Unbind(ctx)
}

// bind takes turns with Switch.Turn on an internal inlet. Otherwise a member that is slow
// could bind one again that a swap has just unbound, and messages would reach two inlets.
func (x *Exchange) bind(ctx context.Context, inlet string) error {
	v := x.vhost
	if !routing.IsReserved(inlet) {
		return v.Topology.Bind(ctx, x.catchAll(inlet))
	}
	return v.Topology.InTurn(ctx, BindingFence(inlet), rabbit.TurnPatience, func(channel *rabbit.Channel) error {
		if err := v.Log.Sync(ctx); err != nil || !reconcile.WantsInlet(v.Log.State(), x.layout.Name, inlet) {
			return err
		}
		return channel.Bind(x.catchAll(inlet))
	})
}

// BindingFence names the exclusive queue of whoever is binding an internal inlet.
func BindingFence(inlet string) string { return backend.Fence(inlet) + ".bind" }

// Unbind removes our binding, unless the app has made the same.
func (x *Exchange) Unbind(ctx context.Context) (err error) {
	if x.vhost.Log.State().Holds(layout.BoundToAll, x.layout.ID) {
		return nil
	}
	for _, name := range x.Inlets {
		err = errors.Join(err, x.vhost.Topology.Unbind(ctx, x.catchAll(name)))
	}
	return err
}

// Rebind covers an exchange that was deleted and declared again behind the sidecars, which
// no failure gives away. Sync the log first: an outdated layout would undo a swap's unbinding.
func Rebind(ctx context.Context, q *sharded.Queue) error {
	l := q.Layout()
	if l.Swap != nil || l.Generation.Traits().External || q.Ctx.Err() != nil {
		return nil
	}
	if err := ExchangeOf(q.VHost, l).Bind(ctx); !wire.HasCode(err, wire.NotFound) {
		return err
	}
	return nil
}

// RestoreRealQueue declares the real queue again, as the app did, if it stays missing for
// a while. Without it, the broker confirms and drops what does not pass a sidecar's hash.
func RestoreRealQueue(ctx context.Context, q *sharded.Queue) error {
	v, l, madeByUs := q.VHost, q.Layout(), q.Holds(layout.MadeQueue)
	missing := func() bool {
		_, err := v.Topology.Inspect(ctx, q.Name)
		return errors.Is(err, rabbit.ErrNoQueue)
	}
	if !l.HasRealQueue() || l.Declared == nil && !madeByUs || l.Unsharded() {
		return nil
	}
	if !missing() {
		return nil
	}
	wait.Sleep(ctx, deleteGrace)
	err := v.Log.Sync(ctx)
	if err != nil || !missing() {
		return nil
	}
	declared := l.Declared
	if madeByUs {
		declared = Undeclared(l)
	}
	if err := v.Topology.DeclareMissing(ctx, q.Name, declared.Durable, declared.Arguments); err != nil {
		return err
	}
	q.Say(slog.LevelWarn, "the queue was deleted behind the sidecar and is declared again; bind it again if it had bindings")
	return Rebind(ctx, q)
}

// Undeclared describes the real queue that a sidecar makes when no app has declared it on the broker.
func Undeclared(l *layout.Layout) *layout.Declaration {
	arguments := layout.Overlay(l.DeclaredArguments(), l.PolicyArguments)
	if kind := l.Generation.Traits().InletType(); arguments.Text("x-queue-type") == "" && kind == routing.QuorumQueue {
		arguments = arguments.With("x-queue-type", wire.String(string(kind)))
	}
	return &layout.Declaration{Durable: true, Arguments: arguments}
}
