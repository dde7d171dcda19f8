// Package settings finds out what the broker would do with a queue of the logical name:
// its type, its arguments and what policies add. It keeps the layouts in line with that.
package settings

import (
	"cmp"
	"context"
	"errors"
	"math"
	"sync"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// From RabbitMQ 4, a quorum queue gives up after this many redeliveries.
const defaultDeliveryLimit = 20

// Reader reads the settings of one vhost. It is safe for concurrent use.
type Reader struct {
	vhost *sharded.VHost

	// consumerTimeout is the broker's own, once learning has found it.
	learning        sync.Once
	consumerTimeout atomic.Int64
	globalQos       recent[bool]
	exchangeTypes   recent[bool]
	claimable       recent[bool]
	deadLetters     recent[*layout.DeadLetters]
	strays          strays
}

// NewReader asks the broker nothing yet.
func NewReader(v *sharded.VHost) *Reader { return &Reader{vhost: v} }

// RealQueue is what the broker says of the queue that has the logical name.
type RealQueue struct {
	// Declared is nil when there is no such queue.
	Declared *layout.Declaration
	// Unshardable is "" for a queue that can be sharded.
	Unshardable layout.Unshardable

	// arguments hold its type and, if withPolicies is set, what its policies add.
	arguments    wire.Table
	withPolicies bool
}

// Unreadable is the refusal for a new queue whose spec is Unknown.
func (r *Reader) Unreadable() error {
	return &sharded.Refusal{
		Summary: "cannot read the broker's policies for this queue, and will not guess them: " +
			"set `management` to the management API, or give the shardproxy policy `arguments` ({} if there are none)",
		Detail: r.vhost.Management.WhyUnreachable(),
	}
}

// Read brings a spec's arguments up to date, and what follows from them. The policy may be
// nil. With neither the management API nor its arguments, Read sets Unknown and keeps the rest.
func (r *Reader) Read(ctx context.Context, name string, policy *routing.Policy, spec *layout.Spec) (RealQueue, error) {
	v, given := r.vhost, policy != nil && policy.Arguments != nil
	if given {
		spec.PolicyArguments = policy.Arguments
	}
	var found RealQueue
	policies, unreadable := r.brokerPolicies(ctx)
	if unreadable == nil {
		found, unreadable = r.askManagement(ctx, policies, name, spec)
	}
	spec.Unknown = unreadable != nil && !given
	if unreadable != nil && v.Management != nil {
		v.Logger.Debug("cannot read a queue's settings", "vhost", v.Name, "queue", name, "cause", unreadable)
	}
	if unreadable != nil && given {
		var err error
		found, err = r.probe(ctx, name, spec.Declared)
		if err != nil {
			return found, err
		}
	}
	return found, r.apply(ctx, found, policy, spec)
}

// brokerPolicies lists the vhost's policies, if the management API can be reached.
func (r *Reader) brokerPolicies(ctx context.Context) ([]management.Policy, error) {
	client := r.vhost.Management.IfReachable(ctx)
	if client == nil {
		return nil, errors.New(r.vhost.Management.WhyUnreachable())
	}
	return client.Policies(ctx, r.vhost.Name)
}

// askManagement also serves a queue that does not exist, for which it goes by the spec.
func (r *Reader) askManagement(ctx context.Context, policies []management.Policy, name string, spec *layout.Spec) (RealQueue, error) {
	queue, err := r.vhost.Management.QueueUnder(ctx, policies, r.vhost.Name, name)
	if err != nil {
		return RealQueue{}, err
	}
	found := RealQueue{withPolicies: true}
	if queue.Exists {
		found.Declared = &layout.Declaration{Durable: queue.Durable, Arguments: queue.Own}
		found.Unshardable = layout.WhyUnshardable(queue.Exclusive, queue.AutoDelete, queue.Own)
	}
	kind, state := queue.Type, r.vhost.Log.State()
	if l := state.Layouts[name]; !queue.Exists || l != nil && state.Holds(layout.MadeQueue, l.ID) {
		// The broker does not have the queue that the app believes in.
		own := spec.DeclaredArguments()
		kind = cmp.Or(own.Text("x-queue-type"), spec.PolicyArguments.Text("x-queue-type"), string(spec.QueueType()), string(routing.ClassicQueue))
		queue.Arguments, err = management.Effective(policies, name, kind, own)
	}
	found.arguments = queue.Arguments.With("x-queue-type", wire.String(kind))
	return found, err
}

// probe learns how a queue was declared with AMQP alone, which shows no policies. The hint may be nil.
func (r *Reader) probe(ctx context.Context, name string, hint *layout.Declaration) (RealQueue, error) {
	existing, err := r.vhost.Topology.Count(ctx, name)
	if err != nil || existing.Name != name {
		return RealQueue{}, err
	}
	hint = cmp.Or(hint, &layout.Declaration{Durable: true})
	found, err := r.vhost.Topology.ProbeDeclaration(ctx, name, rabbit.Declaration{Durable: hint.Durable, Arguments: hint.Arguments})
	if errors.Is(err, rabbit.ErrUnknowable) {
		err = &sharded.Refusal{Summary: err.Error() + ": set `management`, or declare it through the sidecar"}
	}
	return RealQueue{
		Declared: &layout.Declaration{Durable: found.Durable, Arguments: found.Arguments}, arguments: found.Arguments,
		Unshardable: layout.WhyUnshardable(false, found.AutoDelete, found.Arguments),
	}, err
}

// apply lets the broker's word count first, then the app's, then the policy's.
func (r *Reader) apply(ctx context.Context, found RealQueue, policy *routing.Policy, spec *layout.Spec) error {
	version, err := r.vhost.Topology.Version(ctx)
	if err != nil {
		return err
	}
	// A limit that does not follow from the arguments came from a flag or a policy.
	derived := spec.MaxDeliveries == 0 || spec.MaxDeliveries == Deliveries(spec, version)
	fallback := spec.PolicyArguments
	if spec.Unknown {
		// Whoever made the layout may have known more than this member does.
		fallback = spec.Arguments
	}
	if found.withPolicies {
		spec.Arguments = layout.Overlay(found.arguments, fallback)
	} else {
		spec.Arguments = layout.Overlay(spec.DeclaredArguments(), found.arguments, fallback)
	}
	if _, deadLetters := spec.Arguments.Get("x-dead-letter-exchange"); !deadLetters {
		// A broker policy may have the key alone, which a declare may not.
		spec.Arguments = spec.Arguments.Without("x-dead-letter-routing-key")
	}
	switch {
	case policy != nil && policy.MaxDeliveries > 0 && (derived || spec.MaxDeliveries == policy.MaxDeliveries):
		spec.MaxDeliveries = policy.MaxDeliveries
	case derived:
		spec.MaxDeliveries = Deliveries(spec, version)
	}
	return nil
}

// Deliveries is how often the app's own queue would deliver a message, or 0 for no limit.
func Deliveries(spec *layout.Spec, version rabbit.Version) int {
	limit, limited := spec.Arguments.Integer("x-delivery-limit")
	switch {
	case limited:
		return int(max(0, min(limit, math.MaxInt32-1)+1))
	case spec.QueueType() == routing.QuorumQueue && version.AtLeast(4, 0):
		return defaultDeliveryLimit + 1
	}
	return 0
}
