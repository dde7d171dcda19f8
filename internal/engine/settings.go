package engine

import (
	"cmp"
	"context"
	"errors"
	"math"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

// From RabbitMQ 4, a quorum queue gives up after this many redeliveries.
const defaultDeliveryLimit = 20

// Refusal is a reason why a queue gets no shards until somebody acts. An AMQP
// reply has room for 255 bytes, so users' text comes last in its Summary.
type Refusal struct{ Summary, Detail string }

func (r *Refusal) Error() string { return r.Summary }

func (v *VHost) unreadableSettings() *Refusal {
	return &Refusal{
		Summary: "cannot read the broker's policies for this queue, and will not guess them: " +
			"set `management` to the management API, or give the shardproxy policy `arguments` ({} if there are none)",
		Detail: v.engine.management.WhyUnreachable(),
	}
}

// realQueue is what the broker says of the queue that has the logical name.
type realQueue struct {
	// declared is nil when there is no such queue.
	declared *layout.Declaration
	// arguments hold its type and, if withPolicies is set, what its policies add.
	arguments    wire.Table
	withPolicies bool
	unshardable  layout.Unshardable
}

// askManagement also serves a queue that does not exist, for which it goes by the spec.
func (v *VHost) askManagement(ctx context.Context, policies []management.Policy, name string, spec *layout.Spec) (realQueue, error) {
	queue, err := v.engine.management.QueueUnder(ctx, policies, v.name, name)
	if err != nil {
		return realQueue{}, err
	}
	found := realQueue{withPolicies: true}
	if queue.Exists {
		found.declared = &layout.Declaration{Durable: queue.Durable, Arguments: queue.Own}
		found.unshardable = layout.WhyUnshardable(queue.Exclusive, queue.AutoDelete, queue.Own)
	}
	kind := queue.Type
	if q := v.Queue(name); !queue.Exists || q != nil && q.has(madeQueue) {
		// The broker does not have the queue that the app believes in.
		var own wire.Table
		if spec.Declared != nil {
			own = spec.Declared.Arguments
		}
		kind = cmp.Or(own.Text("x-queue-type"), spec.PolicyArguments.Text("x-queue-type"), string(spec.QueueType()), string(routing.Classic))
		queue.Arguments, err = management.Effective(policies, name, kind, own)
	}
	found.arguments = queue.Arguments.With("x-queue-type", wire.String(kind))
	return found, err
}

// brokerPolicies lists the vhost's policies, if the management API can be reached.
func (v *VHost) brokerPolicies(ctx context.Context) ([]management.Policy, error) {
	client := v.engine.management.IfReachable(ctx)
	if client == nil {
		return nil, errors.New(v.engine.management.WhyUnreachable())
	}
	return client.Policies(ctx, v.name)
}

// ReadSettings brings a spec's arguments up to date, and what follows from them.
// With neither the management API nor the policy's arguments, it sets Unknown
// and keeps what the spec knew.
func (v *VHost) ReadSettings(ctx context.Context, use FirstUse, spec *layout.Spec) error {
	_, err := v.readSettings(ctx, use, spec)
	return err
}

func (v *VHost) readSettings(ctx context.Context, use FirstUse, spec *layout.Spec) (realQueue, error) {
	given := use.Policy != nil && use.Policy.Arguments != nil
	if given {
		spec.PolicyArguments = use.Policy.Arguments
	}
	var found realQueue
	policies, unreadable := v.brokerPolicies(ctx)
	if unreadable == nil {
		found, unreadable = v.askManagement(ctx, policies, use.Name, spec)
	}
	spec.Unknown = unreadable != nil && !given
	if unreadable != nil && v.engine.management != nil {
		v.engine.logger.Debug("cannot read a queue's settings", "vhost", v.name, "queue", use.Name, "cause", unreadable)
	}
	if unreadable != nil && given {
		var err error
		if found, err = v.probeQueue(ctx, use.Name, spec.Declared); err != nil {
			return found, err
		}
	}
	return found, v.applySettings(ctx, found, use.Policy, spec)
}

// applySettings lets the broker's word count first, then the app's, then the policy's.
func (v *VHost) applySettings(ctx context.Context, found realQueue, policy *routing.Policy, spec *layout.Spec) error {
	version, err := v.topology.Version(ctx)
	if err != nil {
		return err
	}
	// A limit that does not follow from the arguments came from a flag or a policy.
	derived := spec.MaxDeliveries == 0 || spec.MaxDeliveries == deliveriesUnder(spec, version)
	var fromApp wire.Table
	if spec.Declared != nil {
		fromApp = spec.Declared.Arguments
	}
	fallback := spec.PolicyArguments
	if spec.Unknown {
		// Whoever made the layout may have known more than we do.
		fallback = spec.Arguments
	}
	if found.withPolicies {
		spec.Arguments = layout.Overlay(found.arguments, fallback)
	} else {
		spec.Arguments = layout.Overlay(fromApp, found.arguments, fallback)
	}
	if _, deadLetters := spec.Arguments.Get("x-dead-letter-exchange"); !deadLetters {
		// A broker policy may have the key alone, which a declare may not.
		spec.Arguments = spec.Arguments.Without("x-dead-letter-routing-key")
	}
	switch {
	case policy != nil && policy.MaxDeliveries > 0 && (derived || spec.MaxDeliveries == policy.MaxDeliveries):
		spec.MaxDeliveries = policy.MaxDeliveries
	case derived:
		spec.MaxDeliveries = deliveriesUnder(spec, version)
	}
	return nil
}

// deliveriesUnder is how often the app's own queue would deliver a message, or 0 for no limit.
func deliveriesUnder(spec *layout.Spec, version queuebackend.Version) int {
	limit, limited := spec.Arguments.Integer("x-delivery-limit")
	switch {
	case limited:
		return int(max(0, min(limit, math.MaxInt32-1)+1))
	case spec.QueueType() == routing.Quorum && version.AtLeast(4, 0):
		return defaultDeliveryLimit + 1
	}
	return 0
}

// Settings are the queue's own, as the control log has them.
func (q *Queue) Settings() *layout.Settings { return q.settings.Load() }
