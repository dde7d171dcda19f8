package engine

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Route is the way into one generation. Each publish holds it until the broker
// has confirmed, so that a layout change can tell when the old way is clear.
type Route struct {
	// Queue is nil for a name that has no layout yet.
	Queue *Queue
	// Generation is nil when the broker itself routes the publish.
	Generation *routing.Generation

	vhost     *VHost
	made      time.Time
	placement routing.Placement
	names     []string
	published []atomic.Uint64
	keyless   atomic.Uint32

	holds  atomic.Int64
	closed atomic.Bool

	opening sync.Once
	writer  backend.Writer
}

func newRoute(q *Queue, g *routing.Generation) *Route {
	route := &Route{vhost: q.vhost, Queue: q, made: time.Now()}
	if !g.Backend.Borrowed() {
		route.Generation, route.placement, route.names = g, g.Placement(), g.ShardNames()
		route.published = make([]atomic.Uint64, g.Shards)
	}
	return route
}

// Route returns the route of a publish to an exchange or, through the default
// exchange, to a queue; nil when it is none of our business. It calls hasPolicy
// only for a name that has no layout.
func (v *VHost) Route(kind routing.Kind, name []byte, hasPolicy func() bool) *Route {
	current := v.view.Load()
	if q := current.queues[string(name)]; q != nil {
		if l := q.Layout(); l.Kind == kind || kind == routing.KindQueue {
			return q.route.Load()
		}
		return nil
	}
	if hasPolicy() {
		return current.unlaid
	}
	return nil
}

// InletKey returns the routing key that leads from an exchange to the inlet, or
// "" when a publish gets there by its own key.
func (r *Route) InletKey(exchange string) string {
	if r.Queue == nil {
		return ""
	}
	switch l := r.Queue.Layout(); {
	case exchange != "" && l.ExchangeType == amqp.ExchangeDirect && r.vhost.catchesAll(l.ID):
		return catchAll(l.ExchangeType)
	case exchange != "", l.HasRealQueue():
		return ""
	case l.Swap != nil:
		return l.Swap.To
	case len(l.Inlets) > 0:
		return l.Inlets[0]
	default:
		// The sharding plugin's queues are the shards.
		return l.Generation.ShardName(0)
	}
}

// IsStraight reports whether a publish to this exchange can go straight to a shard. A
// shard keeps no record of the exchange, so only the layout's own leads there. And of
// those, only one whose routing the sidecar can do for the broker.
func (r *Route) IsStraight(exchange string) bool {
	if r.Generation == nil {
		return false
	}
	l := r.Queue.Layout()
	return exchange == l.Exchange() && (l.Kind == routing.KindQueue || r.Queue.isHashed(l))
}

// IsHashed reports whether the route is of an exchange whose messages reach this queue
// alone, or of one that has no layout yet and so may turn out to be.
func (r *Route) IsHashed() bool { return r.Queue == nil || r.Queue.isHashed(r.Queue.Layout()) }

// StartClock stamps a publish that can expire, and reports whether it did.
func (r *Route) StartClock(properties *wire.Properties) bool {
	ttl := r.Queue.Settings().TTL
	if ttl == layout.Unlimited && properties[wire.Expiration] == nil || r.Queue.Layout().QueueType() == routing.Stream {
		return false
	}
	now := time.Now()
	r.stamp(properties, origin.ExpiryOf(properties, ttl, now), now)
	return true
}

func (r *Route) stamp(properties *wire.Properties, expiry origin.Expiry, now time.Time) {
	streamed := r.Generation.Backend == routing.Stream
	expiry.Stamp(properties, !streamed && r.Generation.Bare(), now)
	if streamed && expiry.At != 0 {
		r.Queue.visitBy(expiry.At)
	}
}

// Hold claims the route for one publish. After false, call Await and look the
// route up again.
func (r *Route) Hold() bool {
	r.holds.Add(1)
	if r.closed.Load() || !r.vhost.log.MayPublish() {
		r.Release()
		return false
	}
	return true
}

// Await waits until holding a route is worth another try.
func (r *Route) Await(ctx context.Context) error {
	if r.closed.Load() {
		// Its successor is about to show.
		runtime.Gosched()
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return r.vhost.log.Register(ctx)
}

// Release ends a Hold.
func (r *Route) Release() {
	if r.holds.Add(-1) == 0 && r.closed.Load() {
		r.vhost.announce.raise()
	}
}

// Shard places a message and counts it as published.
func (r *Route) Shard(m *wire.Message, properties *wire.Properties) int {
	var shard int
	if key := r.Generation.Key.Of(m, properties); key != "" {
		shard = r.placement.Shard(key)
	} else {
		shard = r.placement.Spread(r.keyless.Add(1))
		r.Queue.counters.keyless.Add(1)
	}
	r.published[shard].Add(1)
	return shard
}

// Exchange names the exchange in front of a classic or quorum shard.
func (r *Route) Exchange(shard int) string { return r.names[shard] }

// Writer publishes to the shards with the sidecar's account. Hold the route first.
func (r *Route) Writer() backend.Writer {
	r.opening.Do(func() {
		v := r.vhost
		if r.Generation.Backend != routing.Stream {
			r.writer = v.publisher.Writer(*r.Generation)
			return
		}
		var wasBlocked atomic.Bool
		r.writer = v.streams.NewWriter(*r.Generation, v.engine.budget.Account(), func(blocked bool) {
			switch {
			case wasBlocked.Swap(blocked) == blocked:
			case blocked:
				v.streamsBlocked.Add(1)
			default:
				v.streamsBlocked.Add(-1)
			}
		})
	})
	return r.writer
}

func (r *Route) closeWriter() {
	r.opening.Do(func() {})
	if r.writer != nil {
		r.writer.Close()
	}
}

func (v *VHost) closeRoute(route *Route) {
	route.closed.Store(true)
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closedRoutes = append(v.closedRoutes, route)
}

// busyRoutes returns the closed routes that are still held, and drops the rest.
func (v *VHost) busyRoutes() []*Route {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.closedRoutes = slices.DeleteFunc(v.closedRoutes, func(route *Route) bool {
		if route.holds.Load() > 0 {
			return false
		}
		v.tasks.Go(route.closeWriter)
		return true
	})
	return slices.Clone(v.closedRoutes)
}

func (v *VHost) hasUnconfirmed() bool {
	current := v.view.Load()
	for _, q := range current.queues {
		if q.route.Load().holds.Load() > 0 {
			return true
		}
	}
	return current.unlaid.holds.Load() > 0 || len(v.busyRoutes()) > 0
}
