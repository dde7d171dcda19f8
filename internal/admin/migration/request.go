// Package migration plans layout changes and sees them through: resharding,
// changing the backend, leaving the sharding plugin, and unsharding.
package migration

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// Request is what an operator asks for. A zero field keeps what the queue has.
type Request struct {
	// Backend is routing.Plain to unshard.
	Backend    routing.Backend
	Shards     int
	Weights    []int
	Key        routing.Key
	Prefetch   int
	StreamName string
	MaxAge     time.Duration
	MaxBytes   int64
	Dispatch   Dispatch

	Finer, Force, Finish bool
	// Supersede lets the request replace a change that is under way.
	Supersede bool
	// Cancel asks for the shape that the queue had before that change, and for nothing else.
	Cancel bool
}

// Dispatch holds the settings for which no message has to move.
type Dispatch struct {
	Order         routing.Order
	MaxDeliveries int
	RetryDelay    *time.Duration
}

func (d *Dispatch) applyTo(spec *layout.Spec) {
	spec.Order, spec.MaxDeliveries = cmp.Or(d.Order, spec.Order), cmp.Or(d.MaxDeliveries, spec.MaxDeliveries)
	if d.RetryDelay != nil {
		spec.RetryDelay = *d.RetryDelay
	}
}

// shape is the generation that the request asks for, not yet named.
func (r *Request) shape(l *layout.Layout, policy *routing.Policy) (routing.Generation, error) {
	if r.Cancel {
		return earlierShape(l)
	}
	current := &l.Generation
	g := routing.Generation{Backend: cmp.Or(r.Backend, current.Backend), Key: current.Key}
	if g.Traits().External {
		wantsShards := r.Shards+r.Prefetch > 0 || r.Key != nil || r.setsStream()
		switch {
		case !wantsShards:
			return unsharded(l)
		case current.Traits().Plugin:
			return g, errors.New("the sharding plugin still has the queue; move it with `shardproxy migrate --to`")
		}
		g.Backend = l.QueueType().Backend()
	}
	if r.Key != nil {
		g.Key = r.Key
	}
	g.Shards, g.Weights = r.spread(current, g.Backend)
	g.Prefetch = cmp.Or(r.Prefetch, current.Prefetch)
	if current.Traits().External || current.Prefetch == routing.DefaultPrefetch(current.Shards) {
		g.Prefetch = cmp.Or(r.Prefetch, routing.DefaultPrefetch(g.Shards))
	}
	if !g.Traits().Positions {
		if r.setsStream() {
			return g, fmt.Errorf("--stream-name, --max-age and --max-bytes are for streams, not for %s shards", g.Backend)
		}
		return g, g.Validate()
	}
	g.Stream = current.Stream
	if !current.Traits().Positions && policy != nil {
		g.Stream = policy.Stream
	}
	g.Stream.MaxAge, g.Stream.MaxBytes = cmp.Or(r.MaxAge, g.Stream.MaxAge), cmp.Or(r.MaxBytes, g.Stream.MaxBytes)
	return g, g.Validate()
}

func earlierShape(l *layout.Layout) (routing.Generation, error) {
	switch target := reconcile.CancelTarget(l); {
	case l.Swap != nil:
		return l.Generation, errors.New("an inlet is being replaced, which changes no shard and cannot be cancelled; " +
			"stop the command that began it, and the sidecars go no further")
	case target == nil:
		return l.Generation, nil
	case target.Traits().External:
		return unsharded(l)
	default:
		return *target, nil
	}
}

func (r *Request) setsStream() bool { return r.StreamName != "" || r.MaxAge > 0 || r.MaxBytes > 0 }

func (r *Request) spread(current *routing.Generation, to routing.Backend) (shards int, weights []int) {
	shards = cmp.Or(r.Shards, current.Shards)
	if r.Shards == 0 && current.Traits().RealQueue {
		shards = routing.DefaultShards
	}
	weights = r.Weights
	if weights == nil && shards == current.Shards && !to.Traits().Positions {
		weights = current.Weights
	}
	if len(weights) > 0 && slices.Max(weights) == 1 {
		weights = nil
	}
	return shards, weights
}

// unsharded is the queues that the broker itself would fill.
func unsharded(l *layout.Layout) (routing.Generation, error) {
	g := routing.Generation{Backend: routing.Plain, Key: l.Generation.Key, Queues: []string{l.Name}}
	switch plugins := l.PluginInlets(); {
	case l.Generation.Traits().External:
		return l.Generation, nil
	case len(plugins) == 0:
	case len(plugins) < len(l.Inlets), l.Swap != nil:
		return g, errors.New("the queue is halfway out of the sharding plugin; run `shardproxy migrate --finish` first")
	default:
		g.Backend, g.Queues = routing.Plugin, plugins
	}
	g.Shards = len(g.Queues)
	return g, nil
}

// has reports whether a generation already is what the request asks for.
func (r *Request) has(g, shape *routing.Generation) bool {
	if g.Traits().External {
		// Unsharding a queue that awaits its take-over calls that off.
		return g.Backend == shape.Backend && (!r.Backend.Traits().RealQueue || !g.Has(routing.MarkAwaiting))
	}
	// A change that only went to a super stream of the operator's choice can be cancelled too.
	leavesNamedStream := r.Cancel && !g.Disposable() && g.ID != shape.ID
	return !leavesNamedStream && g.Backend == shape.Backend && g.Shards == shape.Shards && slices.Equal(g.Weights, shape.Weights) &&
		g.Key.Equal(shape.Key) && g.Prefetch == shape.Prefetch && reflect.DeepEqual(g.Stream, shape.Stream) &&
		(r.StreamName == "" || r.StreamName == g.Base)
}

// renews reports whether a request that names nothing should move a queue to bare
// shards. Others enforce settings of their own, or keep only seven days of a stream.
func (r *Request) renews(g *routing.Generation) bool {
	hasOwnRetention := g.Stream.MaxAge > 0 || g.Stream.MaxBytes > 0
	return reflect.DeepEqual(*r, Request{}) && g.Disposable() && !g.Bare() && !hasOwnRetention
}
