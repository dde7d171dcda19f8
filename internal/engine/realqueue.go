package engine

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// An exchange layout starts with an internal inlet, since its app may never declare
// a queue. Once the app uses the name as a queue, a real queue of that name takes
// the inlet's place. Dead letters and publishers with no sidecar can then reach it
// through the default exchange, and broker policies apply to it.

// AnswersDeclares reports whether the broker has the queue that the app believes in.
func (q *Queue) AnswersDeclares() bool {
	l := q.Layout()
	return l.HasRealQueue() && (l.Unsharded() || !q.has(madeQueue))
}

// PlanRealQueue returns the swap that gives the layout a real queue, or nil when
// it has one already or cannot have one now.
func (q *Queue) PlanRealQueue(ctx context.Context) *layout.Swap {
	v := q.vhost
	q.awaitSwap(ctx)
	l := q.Layout()
	fleeting := l.Declared != nil && layout.WhyUnshardable(false, false, l.Declared.Arguments) != ""
	if l.HasRealQueue() || l.Old != nil || l.Swap != nil || len(l.Inlets) != 1 || routing.IsPluginShard(l.Inlets[0]) || fleeting || v.log.Blocked() {
		return nil
	}
	if triedAt := q.realQueueRefusedAt.Load(); triedAt != nil && time.Since(*triedAt) < surveyInterval {
		return nil
	}
	// A sidecar of the first release would move the bindings in a way that repeats messages.
	if q.isSharedWithOlderPeers(ctx) {
		return nil
	}
	bindings, err := q.inletBindings(ctx, l)
	if err == nil {
		err = v.checkMayBind(ctx, q.name)
	}
	if err != nil {
		q.realQueueRefusedAt.Store(new(time.Now()))
		v.raise(problemNoRealQueue, q.name, "the default exchange cannot reach this queue, since no real queue can be made for it: "+err.Error(),
			"set `management`, give the sidecar's account all three permissions on the name, and restart an app")
		return nil
	}
	return &layout.Swap{From: l.Inlets, To: q.name, Bindings: bindings}
}

func (q *Queue) inletBindings(ctx context.Context, l *layout.Layout) ([]layout.Binding, error) {
	v, inlet := q.vhost, l.Inlets[0]
	if first := (routing.Generation{ID: l.ID}); first.Bare() && !q.has(inletHasBindings) {
		return []layout.Binding{{Exchange: q.name, Queue: inlet, Key: catchAll(l.ExchangeType)}}, nil
	}
	client := v.engine.management.IfReachable(ctx)
	if client == nil {
		return nil, errors.New("only the management API lists the inlet's bindings")
	}
	found, err := client.BindingsToQueue(ctx, v.name, inlet)
	var bindings []layout.Binding
	for _, b := range found {
		bindings = append(bindings, layout.Binding{Exchange: b.Source, Queue: inlet, Key: b.RoutingKey, Arguments: b.Arguments})
	}
	return bindings, err
}

// checkMayBind binds a queue to an exchange that does not exist. The broker checks the rights first.
func (v *VHost) checkMayBind(ctx context.Context, queue string) error {
	if existing, err := v.inspect(ctx, queue); err == nil && existing.Name != queue {
		return errors.New("a policy of the sharding plugin has taken the name")
	}
	err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
		return channel.QueueBind(queue, "", routing.Prefix+"checks-the-right-to-bind", false, nil)
	})
	if wire.HasCode(err, wire.NotFound) {
		return nil
	}
	return err
}

// AdoptRealQueue carries out PlanRealQueue's swap, once the real queue exists.
func (q *Queue) AdoptRealQueue(ctx context.Context, swap *layout.Swap) error {
	// A verdict means that another sidecar came first.
	if err := q.SwapInlets(ctx, *swap); err != nil && !layout.IsVerdict(err) {
		return err
	}
	q.vhost.resolve(problemNoRealQueue, q.name)
	q.awaitSwap(ctx)
	return nil
}

// EnsureRealQueue makes the real queue for an app that uses it without declaring it.
func (q *Queue) EnsureRealQueue(ctx context.Context) error {
	swap := q.PlanRealQueue(ctx)
	if swap == nil {
		return nil
	}
	v, l := q.vhost, q.Layout()
	if _, err := v.inspect(ctx, q.name); errors.Is(err, backend.ErrGone) {
		if err := q.set(ctx, madeQueue); err != nil {
			return err
		}
		if err := v.declareMissing(ctx, q.name, true, realQueueArguments(l)); err != nil {
			return err
		}
	}
	return q.AdoptRealQueue(ctx, swap)
}

// realQueueArguments are those of a real queue that no app has declared on the broker.
func realQueueArguments(l *layout.Layout) amqp.Table {
	arguments := l.PolicyArguments
	if l.Declared != nil {
		arguments = layout.Overlay(l.Declared.Arguments, arguments)
	}
	if arguments.Text("x-queue-type") == "" && l.Generation.Backend == routing.Quorum {
		arguments = arguments.With("x-queue-type", wire.String(string(routing.Quorum)))
	}
	return arguments.Decoded()
}

// awaitSwap gives a swap of inlets that have no backlog a moment to finish.
func (q *Queue) awaitSwap(ctx context.Context) {
	const swapTimeout = 5 * time.Second
	if q.Layout().Swap == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, swapTimeout)
	defer cancel()
	q.Drive()
	_ = q.vhost.Await(ctx, func(*layout.State) bool { return q.Layout().Swap == nil })
}
