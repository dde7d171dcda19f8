package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// settleTimeout is how long a first use waits for an empty queue to be taken
// over, which normally takes milliseconds.
const settleTimeout = 2 * time.Second

// FirstUse is an app's declare or consume of a name that a policy matches.
type FirstUse struct {
	Name   string
	Policy *routing.Policy
	// Declared is the app's queue.declare, when that is the use.
	Declared *layout.Declaration
	// ExchangeType is the type of the exchange, when the app just declared it.
	ExchangeType string
	// Hashed says that the app asked for the sharding plugin's type of exchange.
	Hashed bool
}

// ErrSingleActive refuses a declare that shards cannot honour, where an ordinary
// queue in their place would not be bound to the exchange.
var ErrSingleActive = errors.New("the queue of a sharded exchange cannot have a single active consumer")

func (use FirstUse) wantsSingleActive() bool {
	return use.Declared != nil && use.Declared.Arguments.Flag(singleActiveArgument)
}

// Ensure gives the name a layout, unless it has one. It returns nil when the
// name does not exist on the broker, or cannot be sharded.
func (v *VHost) Ensure(ctx context.Context, use FirstUse) (*Queue, error) {
	if err := v.log.Sync(ctx); err != nil {
		return nil, err
	}
	select {
	case v.seeding <- struct{}{}:
		defer func() { <-v.seeding }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if q := v.Queue(use.Name); q != nil {
		return q, nil
	}
	proposal, shape, err := v.firstProposal(ctx, use)
	if reason := layout.Unshardable(""); errors.As(err, &reason) {
		v.NotSharded(use.Name, reason)
		return nil, nil
	}
	if errors.Is(err, backend.ErrGone) {
		return nil, nil
	}
	if err == nil {
		err = v.change(ctx, *proposal, func(p *layout.Proposal) error { return v.annotateFirst(ctx, p, use, shape) })
	}
	q := v.Queue(use.Name)
	if q == nil {
		v.reportRefusal(use.Name, err)
		return nil, err
	}
	q.Drive()
	q.awaitSettled(ctx)
	return q, nil
}

func (v *VHost) annotateFirst(ctx context.Context, p *layout.Proposal, use FirstUse, shape wantedShape) error {
	id, spec := p.Spec.Generation.ID, &p.Spec
	var err error
	switch {
	case spec.Kind != routing.KindExchange, hashes(spec.ExchangeType):
	case use.Hashed:
		err = v.setTrait(ctx, id, hashedExchange)
	case slices.Contains(spec.Inlets, p.Queue):
		// The queue was there before us, with the bindings that its app wanted.
		err = v.setTrait(ctx, id, boundByApp)
	}
	return cmp.Or(err, v.saveShape(ctx, p, shape))
}

func (v *VHost) reportRefusal(name string, err error) {
	if refusal, refused := errors.AsType[*Refusal](err); refused {
		v.raise(problemRefused, name, refusal.Summary, refusal.Detail)
	}
}

// NotSharded reports a name that matches a policy and stays an ordinary queue.
func (v *VHost) NotSharded(name string, reason layout.Unshardable) {
	v.raise(problemNotSharded, name, reason.Error(), reason.Remedy())
}

// awaitSettled gives a change that has no backlog a moment to finish.
func (q *Queue) awaitSettled(ctx context.Context) {
	l := q.Layout()
	if l.Old == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	if empty, err := q.emptyShards(ctx, l, ""); err != nil || len(empty) < l.Old.Generation.Shards {
		return
	}
	_ = q.vhost.Await(ctx, func(state *layout.State) bool {
		current := state.Layouts[q.name]
		return current == nil || current.Old == nil
	})
}

// firstProposal also returns the shape of the shards, for a proposal that must wait to make them.
func (v *VHost) firstProposal(ctx context.Context, use FirstUse) (*layout.Proposal, wantedShape, error) {
	policy := use.Policy
	proposal := &layout.Proposal{Queue: use.Name, Spec: layout.Spec{
		Kind: policy.Kind, Order: policy.Order, RetryDelay: policy.RetryDelay, Declared: use.Declared, ExchangeType: use.ExchangeType,
	}}
	spec := &proposal.Spec
	inlet, err := v.findInlet(ctx, use, spec)
	if err == nil && inlet.Name != use.Name && use.wantsSingleActive() {
		err = ErrSingleActive
	}
	if err == nil {
		err = v.readFirstSettings(ctx, use, spec, routing.IsPluginShard(inlet.Name))
	}
	if err != nil {
		return nil, wantedShape{}, err
	}
	shape := wantedShape{StreamName: policy.StreamName, Generation: routing.Generation{
		Backend: backendFor(policy, spec), Shards: policy.Shards, Weights: policy.Weights, Key: policy.Key,
		Prefetch: policy.Prefetch, Stream: streamSettings(policy.Stream, spec.Arguments),
	}}
	if routing.IsPluginShard(inlet.Name) {
		shards, err := v.pluginShards(ctx, use.Name, inlet.Name)
		spec.Generation = *borrow(newID(), routing.Plugin, policy.Key, shards)
		return proposal, shape, err
	}
	spec.Inlets = []string{cmp.Or(inlet.Name, InletName(use.Name))}
	if proposal.Before, err = v.findOrphans(ctx, use); err != nil {
		return nil, shape, err
	}
	// A consumer of a stream takes nothing from the others.
	if inlet.Consumers > 0 && spec.QueueType() != routing.Stream {
		spec.Generation = awaitingGeneration(use.Name, policy.Key)
		return proposal, shape, nil
	}
	if proposal.Before == nil {
		proposal.Before = borrow(newID()+".before", routing.Plain, policy.Key, spec.Inlets)
	}
	spec.Generation, err = v.NewGeneration(ctx, use.Name, shape.StreamName, shape.Generation)
	return proposal, shape, err
}

// readFirstSettings refuses a queue that cannot be sharded, or whose settings are
// unknown. The sharding plugin's queues stay as they are, so theirs do not matter.
func (v *VHost) readFirstSettings(ctx context.Context, use FirstUse, spec *layout.Spec, plugin bool) error {
	if use.Declared != nil && use.Policy.Kind == routing.KindQueue {
		if reason := layout.WhyUnshardable(false, false, use.Declared.Arguments); reason != "" {
			return reason
		}
	}
	found, err := v.readSettings(ctx, use, spec)
	switch {
	case err != nil || plugin:
		return err
	case spec.Unknown:
		return v.unreadableSettings()
	case found.unshardable != "":
		return found.unshardable
	}
	spec.Declared = cmp.Or(spec.Declared, found.declared)
	return nil
}

// InletName makes a name for the internal inlet of an exchange layout.
func InletName(name string) string { return routing.Stem(name) + newID() + "-inlet" }

func backendFor(policy *routing.Policy, spec *layout.Spec) routing.Backend {
	switch declared := spec.QueueType(); {
	case policy.Backend != "":
		return policy.Backend
	case declared == routing.Quorum, declared == routing.Stream && len(policy.Weights) == 0:
		return declared
	}
	return routing.Classic
}

// findInlet returns the real queue behind the name: itself, the sharding
// plugin's first shard, or one with no name for an exchange that has neither.
func (v *VHost) findInlet(ctx context.Context, use FirstUse, spec *layout.Spec) (amqp.Queue, error) {
	isExchange := use.Policy.Kind == routing.KindExchange
	if isExchange {
		if err := v.checkExchange(ctx, use.Name, spec); err != nil {
			return amqp.Queue{}, err
		}
	}
	queue, err := v.inspect(ctx, use.Name)
	switch {
	case wire.HasCode(err, wire.ResourceLocked):
		return queue, layout.IsExclusive
	case isExchange && errors.Is(err, backend.ErrGone):
		return amqp.Queue{}, nil
	case err == nil && queue.Name != use.Name && !isExchange:
		return queue, layout.Unshardable("the sharding plugin shards an exchange of that name, which needs an `exchange` policy")
	}
	return queue, err
}

// Redeclare follows an app's declare of a queue that has a layout. The app's
// arguments are new to the layout when something else came first, or when the
// real queue was deleted and declared again behind our back.
func (q *Queue) Redeclare(ctx context.Context, use FirstUse) error {
	if !q.AnswersDeclares() && use.wantsSingleActive() {
		return ErrSingleActive
	}
	q.change(func() {
		for _, r := range q.readings {
			for _, f := range r.feeds {
				for _, shard := range f.unit.Shards {
					shard.Retry()
				}
			}
		}
	})
	for {
		l := q.Layout()
		if l.Declared != nil && layout.Inequivalent(l.Declared.Arguments, use.Declared.Arguments) == "" {
			return nil
		}
		err := q.adoptDeclaration(ctx, l, use)
		if errors.Is(err, layout.ErrBusy) {
			q.vhost.raise(problemUnknownSettings, q.name, "the app's queue arguments cannot reach the shards while a layout change is under way",
				"they are applied at the first declare after it")
			return nil
		}
		if !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
}

func (q *Queue) adoptDeclaration(ctx context.Context, l *layout.Layout, use FirstUse) error {
	v, spec := q.vhost, l.Spec
	spec.Declared = use.Declared
	if l.Declared != nil {
		// The queue was made anew, so what the last one had says nothing about it.
		spec.Arguments = nil
	}
	if err := v.ReadSettings(ctx, use, &spec); err != nil {
		return err
	}
	shape := l.Generation
	if use.Policy != nil && l.Generation.ID == l.ID && !shape.Backend.Borrowed() {
		shape.Backend = backendFor(use.Policy, &spec)
	}
	if shape.Backend == l.Generation.Backend && !l.NeedsShardsFor(spec.Arguments) {
		return v.log.Append(ctx, layout.Amend{Queue: q.name, Spec: &spec})
	}
	shape.ID = ""
	var err error
	if spec.Generation, err = v.NewGeneration(ctx, q.name, "", shape); err != nil {
		return fmt.Errorf("applying the queue's arguments: %w", err)
	}
	q.awaitSettled(ctx)
	if err := v.Change(ctx, layout.Proposal{Queue: q.name, From: l.Generation.ID, Spec: spec}); err != nil {
		return err
	}
	q.awaitSettled(ctx)
	return nil
}
