package declare

import (
	"context"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// Exchange follows a declare of the layout's exchange, which may be a new one. With
// hashed, the app asked for the sharding plugin's type, whatever the broker has.
func Exchange(ctx context.Context, q *control.Queue, exchangeType string, hashed bool) error {
	// This comes first, or a publish in between would keep its channel to the inlet.
	// During an alarm publishes take the inlet, until a later declare.
	if hashed && !layout.Hashes(exchangeType) && !q.VHost.Log.Blocked() {
		if err := record(ctx, q, layout.HashedExchange); err != nil {
			return err
		}
	}
	if q.Layout().ExchangeType != exchangeType {
		if err := q.Amend(ctx, func(spec *layout.Spec) { spec.ExchangeType = exchangeType }); err != nil && !layout.IsVerdict(err) {
			return err
		}
	}
	exchange := inlet.ExchangeOf(q.VHost, q.Layout())
	exchange.Type = exchangeType
	return exchange.Make(ctx)
}

func record(ctx context.Context, q *control.Queue, fact layout.Fact) error {
	return q.VHost.Record(ctx, fact, q.Layout().ID)
}

// BindInlet makes or removes an app's binding on the internal inlet, which stands in for a
// queue of the logical name.
func BindInlet(ctx context.Context, q *control.Queue, b rabbit.Binding, bind bool) error {
	l := q.Layout()
	isOurs := b.Exchange == q.Name && b.Key == layout.CatchAll(l.ExchangeType) && !q.Holds(layout.BoundByApp)
	if len(l.Inlets) == 0 || !bind && isOurs {
		return nil
	}
	if err := record(ctx, q, layout.InletHasBindings); err != nil {
		return err
	}
	b.To = l.Inlets[len(l.Inlets)-1]
	if l.Swap != nil {
		b.To = l.Swap.To
	}
	if bind {
		return q.VHost.Topology.Bind(ctx, b)
	}
	return q.VHost.Topology.Unbind(ctx, b)
}

// Bound follows an app's binding of the queue. From its first one to the layout's
// own exchange, the queue gets only what the app's bindings match.
func Bound(ctx context.Context, q *control.Queue, b rabbit.Binding) error {
	l := q.Layout()
	if b.Exchange != l.Exchange() || q.VHost.Log.State().IsHashed(l) || slices.ContainsFunc(l.Inlets, routing.IsPluginShard) {
		return nil
	}
	if b.Key == layout.CatchAll(l.ExchangeType) && len(b.Arguments) == 0 {
		if err := record(ctx, q, layout.BoundToAll); err != nil {
			return err
		}
	}
	// A sidecar of the first release would bind our catch-all again, and it is removed only once.
	if q.Holds(layout.BoundByApp) || isSharedWithOlderPeers(ctx, q) {
		return nil
	}
	if err := record(ctx, q, layout.BoundByApp); err != nil {
		return err
	}
	return inlet.ExchangeOf(q.VHost, l).Unbind(ctx)
}

// isSharedWithOlderPeers reports whether the first release made the layout, and still runs in the pool.
func isSharedWithOlderPeers(ctx context.Context, q *control.Queue) bool {
	const gossipPatience, poll = 3 * time.Second, 5 * time.Millisecond
	v := q.Control
	if first := (routing.Generation{ID: q.Layout().ID}); first.Bare() || first.Has(routing.MarkAwaiting) {
		return false
	}
	// An app declares as soon as its sidecar has started, when gossip may not have found the pool yet.
	unheard := func(writer string) bool { return writer != v.Log.Writer() && !v.Peers.KnowsWriter(writer) }
	for time.Since(v.OpenedAt) < gossipPatience && slices.ContainsFunc(v.State().Writers, unheard) && wait.Sleep(ctx, poll) {
	}
	return v.Peers.HasOlderPeers()
}
