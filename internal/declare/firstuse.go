// Package declare follows what apps declare and bind. It gives a name its first layout,
// and keeps that layout in line with later declares.
package declare

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// settleTimeout is how long a declare waits for a change of an empty queue, which normally takes milliseconds.
const settleTimeout = 2 * time.Second

// Use is an app's declare or consume of a name that a policy matches.
type Use struct {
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

func (use Use) wantsSingleActive() bool {
	return use.Declared != nil && use.Declared.Arguments.Flag("x-single-active-consumer")
}

// FirstUse gives the name a layout, unless it has one. It returns nil when the
// name does not exist on the broker, or cannot be sharded.
func FirstUse(ctx context.Context, v *control.VHost, use Use) (*control.Queue, error) {
	if err := v.Log.Sync(ctx); err != nil {
		return nil, err
	}
	if err := v.FirstUses.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer v.FirstUses.Release(1)
	if q := v.Queue(use.Name); q != nil {
		return q, nil
	}
	spec, found, err := survey(ctx, v, use)
	if reason, unshardable := errors.AsType[layout.Unshardable](err); unshardable {
		NotSharded(v, use.Name, reason)
		return nil, nil
	}
	if errors.Is(err, rabbit.ErrNoQueue) || errors.Is(err, rabbit.ErrNoExchange) {
		return nil, nil
	}
	if err == nil {
		use.Policy, err = v.FitPolicy(ctx, *use.Policy)
	}
	if err == nil {
		err = v.Reshape(ctx, reconcile.First(use.Name, use.Policy, spec, found, sharded.NewID()))
	}
	if q := v.Queue(use.Name); q != nil {
		q.Drive()
		awaitSettled(ctx, q)
		return q, nil
	}
	if refusal, refused := errors.AsType[*sharded.Refusal](err); refused {
		v.Raise(status.ShardingRefused, use.Name, refusal.Summary, refusal.Detail)
	}
	return nil, err
}

// NotSharded reports a name that matches a policy and stays an ordinary queue.
func NotSharded(v *control.VHost, name string, reason layout.Unshardable) {
	v.Raise(status.NotSharded, name, reason.Error(), reason.Remedy())
}

// awaitSettled gives a change that has no backlog a moment to finish.
func awaitSettled(ctx context.Context, q *control.Queue) {
	l := q.Layout()
	if l.Old == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	shards := l.ShardsOf(&l.Old.Generation)
	backlogs, err := q.Backlogs(ctx, shards, "")
	inUse := func(b backend.Backlog) bool { return b.Messages > 0 || b.Readers > 0 && !shards.RealQueue }
	if err == nil && !slices.ContainsFunc(backlogs, inUse) {
		_ = q.Await(ctx, func(l *layout.Layout) bool { return l.Old == nil })
	}
}

// survey finds out what the broker has of a name.
func survey(ctx context.Context, v *control.VHost, use Use) (spec layout.Spec, found reconcile.Found, err error) {
	policy := use.Policy
	spec = layout.Spec{Kind: policy.Kind, Order: policy.Order, RetryDelay: policy.RetryDelay, Declared: use.Declared, ExchangeType: use.ExchangeType}
	if policy.Kind == routing.KindExchange && spec.ExchangeType == "" {
		spec.ExchangeType, err = exchangeType(ctx, v, use.Name)
	}
	var queue rabbit.Queue
	if err == nil {
		queue, err = findQueue(ctx, v, use)
	}
	found, isPlugin := reconcile.Found{Queue: queue.Name, Consumers: queue.Consumers, Hashed: use.Hashed}, routing.IsPluginShard(queue.Name)
	if err == nil {
		err = readFirstSettings(ctx, v, use, &spec, isPlugin)
	}
	switch {
	case err != nil:
	case isPlugin:
		found.PluginShards, err = pluginShards(ctx, v, use.Name, queue.Name)
	default:
		found.Orphans, err = findOrphans(ctx, v, use)
	}
	return spec, found, err
}

func exchangeType(ctx context.Context, v *control.VHost, name string) (string, error) {
	if err := v.Topology.CheckExchange(ctx, name); err != nil {
		return "", err
	}
	if client := v.Management.IfReachable(ctx); client != nil {
		exchange, err := client.Exchange(ctx, v.Name, name)
		return exchange.Type, err
	}
	return v.Topology.ExchangeType(ctx, name)
}

// findQueue returns the real queue behind the name: itself, the sharding
// plugin's first shard, or one with no name for an exchange that has neither.
func findQueue(ctx context.Context, v *control.VHost, use Use) (rabbit.Queue, error) {
	queue, err := v.Topology.Inspect(ctx, use.Name)
	switch isExchange := use.Policy.Kind == routing.KindExchange; {
	case wire.HasCode(err, wire.ResourceLocked):
		return queue, layout.IsExclusive
	case errors.Is(err, rabbit.ErrQueueDown):
		// The app must hear that this may pass, and not that its queue is gone.
		return queue, errors.New(err.Error())
	case err != nil && (!isExchange || !errors.Is(err, rabbit.ErrNoQueue)):
		return queue, err
	case queue.Name != use.Name && !isExchange:
		return queue, layout.Unshardable("the sharding plugin shards an exchange of that name, which needs an `exchange` policy")
	case queue.Name != use.Name && use.wantsSingleActive():
		return queue, ErrSingleActive
	}
	return queue, nil
}

// readFirstSettings refuses a queue that cannot be sharded, or whose settings are
// unknown. The sharding plugin's queues stay as they are, so theirs do not matter.
func readFirstSettings(ctx context.Context, v *control.VHost, use Use, spec *layout.Spec, isPlugin bool) error {
	if reason := layout.WhyUnshardable(false, false, spec.DeclaredArguments()); reason != "" && spec.Kind == routing.KindQueue {
		return reason
	}
	found, err := v.Settings.Read(ctx, use.Name, use.Policy, spec)
	switch {
	case err != nil || isPlugin:
		return err
	case spec.Unknown:
		return v.Settings.Unreadable()
	case found.Unshardable != "":
		return found.Unshardable
	}
	spec.Declared = cmp.Or(spec.Declared, found.Declared)
	return nil
}

// pluginShards lists the sharding plugin's queues of an exchange. AMQP alone
// shows only the node of first, the queue that the plugin answered with.
func pluginShards(ctx context.Context, v *control.VHost, name, first string) ([]string, error) {
	if client := v.Management.IfReachable(ctx); client != nil {
		shards, err := client.PluginShards(ctx, v.Name, name)
		if len(shards) == 0 {
			shards = []string{first}
		}
		return shards, err
	}
	v.Raise(status.PluginNodesUnknown, name, "only the plugin's shards on one node were found: any on other nodes are NOT read",
		"set `management`; they are then added without a restart of the apps")
	shards := []string{first}
	for len(shards) < routing.MaxShards {
		next, err := v.Topology.Count(ctx, strings.TrimSuffix(first, "0")+strconv.Itoa(len(shards)))
		if err != nil || next.Name == "" {
			return shards, err
		}
		shards = append(shards, next.Name)
	}
	return shards, nil
}
