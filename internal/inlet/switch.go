package inlet

import (
	"cmp"
	"context"
	"errors"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// Switch moves a swap's bindings. AMQP cannot do that in one step: unbinding first loses
// messages, and binding first repeats them. So the bindings pass through an exchange that
// leads to the old inlet, and whose alternate exchange leads to the new one. Removing its
// one binding turns all traffic at once. In the steps before and after, both ways lead to
// the same queue, which takes a message only once.
type Switch struct {
	Queue *sharded.Queue
	Swap  *layout.Swap
}

func (s Switch) name() string      { return routing.Stem(s.Queue.Name) + s.Swap.ID + "-switch" }
func (s Switch) alternate() string { return s.name() + "-next" }

// isNeeded is false for the sharding plugin's queues, whose exchange gives each message to only one binding.
func (s Switch) isNeeded() bool {
	return len(s.Swap.From) == 1 && len(s.Swap.Bindings) > 0 && !routing.IsPluginShard(s.Swap.From[0])
}

// BeginSwap starts to replace inlets. From then on the pool finishes the swap,
// whatever becomes of the caller. The queue that takes over must exist.
func BeginSwap(ctx context.Context, q *sharded.Queue, swap layout.Swap) error {
	swap.ID = sharded.NewID()
	s := Switch{q, &swap}
	// The switch is made before the swap is in the log, so that no member can turn it back.
	if err := s.declare(ctx); err != nil {
		return errors.Join(err, s.Remove(ctx))
	}
	err := q.VHost.Log.Append(ctx, layout.BeginSwap{Ref: layout.Ref{Queue: q.Name, Generation: q.Layout().Generation.ID}, Swap: &swap})
	if layout.IsVerdict(err) {
		// A switch that stays behind has no traffic, so this failure does not matter.
		_ = s.Remove(ctx)
	}
	return err
}

func (s Switch) declare(ctx context.Context) error {
	if !s.isNeeded() {
		return nil
	}
	topology := s.Queue.VHost.Topology
	if err := topology.DeclareFanout(ctx, rabbit.Fanout{Name: s.alternate(), Queue: s.Swap.To}); err != nil {
		return err
	}
	return topology.DeclareFanout(ctx, rabbit.Fanout{Name: s.name(), Queue: s.Swap.From[0], Alternate: s.alternate(), Internal: true})
}

// Remove deletes the switch's exchanges.
func (s Switch) Remove(ctx context.Context) error {
	if !s.isNeeded() {
		return nil
	}
	return s.Queue.VHost.Topology.DeleteExchanges(ctx, s.name(), s.alternate())
}

// Turn moves the bindings. It is safe to repeat, also beside another member.
func (s Switch) Turn(ctx context.Context) error {
	v := s.Queue.VHost
	if err := s.awaitBinders(ctx); err != nil {
		return err
	}
	// A member that was paused must not bring back bindings that apps have since removed.
	if err := v.Log.Sync(ctx); err != nil {
		return err
	}
	if now := s.Queue.Layout().Swap; now == nil || now.ID != s.Swap.ID {
		return nil
	}
	oldInlet, newInlet, theSwitch := rabbit.Binding{}, rabbit.Binding{To: s.Swap.To}, rabbit.Binding{To: s.name(), ToExchange: true}
	err := rabbit.ErrNoExchange
	if s.isNeeded() {
		err = v.Topology.CheckExchange(ctx, s.name())
	}
	if errors.Is(err, rabbit.ErrNoExchange) {
		// If one is needed, the first release began this swap, or another member is ending it.
		return s.move(ctx, oldInlet, newInlet)
	}
	if err == nil {
		err = s.move(ctx, oldInlet, theSwitch)
	}
	if err == nil {
		err = v.Topology.Unbind(ctx, rabbit.Binding{Exchange: s.name(), To: s.Swap.From[0]})
	}
	if err == nil {
		err = s.move(ctx, theSwitch, newInlet)
	}
	return err
}

// awaitBinders lets those finish who are binding an old inlet. Any who come later find the swap in the log.
func (s Switch) awaitBinders(ctx context.Context) (err error) {
	for _, old := range s.Swap.From {
		if err == nil && routing.IsReserved(old) {
			err = s.Queue.VHost.Topology.InTurn(ctx, BindingFence(old), rabbit.TurnPatience, func(*rabbit.Channel) error { return nil })
		}
	}
	return err
}

// move gives each of the swap's bindings another destination. One with no name is the binding's own.
func (s Switch) move(ctx context.Context, from, to rabbit.Binding) error {
	topology := s.Queue.VHost.Topology
	for _, b := range s.Swap.Bindings {
		leadingTo := func(end rabbit.Binding) rabbit.Binding {
			return rabbit.Binding{Exchange: b.Exchange, Key: b.Key, Arguments: b.Arguments, To: cmp.Or(end.To, b.Queue), ToExchange: end.ToExchange}
		}
		err := topology.Bind(ctx, leadingTo(to))
		if err == nil {
			err = topology.Unbind(ctx, leadingTo(from))
		}
		// A binding goes with its exchange.
		if err != nil && !errors.Is(topology.CheckExchange(ctx, b.Exchange), rabbit.ErrNoExchange) {
			return err
		}
	}
	return nil
}

// Bindings lists those of some inlets, for a swap.
func Bindings(ctx context.Context, client *management.Client, vhost string, inlets []string) (bindings []layout.Binding, err error) {
	for _, queue := range inlets {
		found, err := client.BindingsToQueue(ctx, vhost, queue)
		if err != nil {
			return nil, err
		}
		for _, b := range found {
			bindings = append(bindings, layout.Binding{Exchange: b.Source, Queue: queue, Key: b.RoutingKey, Arguments: b.Arguments})
		}
	}
	return bindings, nil
}
