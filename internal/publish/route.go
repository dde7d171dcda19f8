// Package publish takes a message from its key to its shard. It holds no lock while it
// calls out, and nothing in it blocks unless it takes a context.
package publish

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// movePause is how long publishes wait for a backlog to be moved into the real queue.
const movePause = 30 * time.Second

// Route is the way into one generation. Each publish holds it until the broker
// has confirmed, so that a layout change can tell when the old way is clear.
type Route struct {
	// Queue is nil for a name that has no layout yet.
	Queue *Queue
	// Generation is nil when the broker itself routes the publish.
	Generation *routing.Generation

	// id is that of the generation, also of one that is not ours.
	id        string
	routes    *Routes
	made      time.Time
	placement routing.Placement
	names     []string
	published []atomic.Uint64
	keyless   atomic.Uint32
	keys      keyWatch

	holds  atomic.Int64
	closed atomic.Bool

	opening sync.Once
	writer  backend.Writer
}

// NewRoute is for a route that the caller closes. The queue's current one is Route.
func (q *Queue) NewRoute(g *routing.Generation) *Route {
	route := &Route{routes: q.routes, Queue: q, id: g.ID, made: time.Now()}
	if !g.Traits().External {
		route.Generation, route.placement, route.names = g, g.Placement(), g.ShardNames()
		route.published = make([]atomic.Uint64, g.Shards)
	}
	return route
}

// InletKey returns the routing key that leads from an exchange to the inlet, or
// "" when a publish gets there by its own key.
func (r *Route) InletKey(exchange string) string {
	if r.Queue == nil {
		return ""
	}
	switch l := r.Queue.Layout(); {
	case exchange != "" && l.ExchangeType == wire.Direct && !r.Queue.Holds(layout.BoundByApp):
		return layout.CatchAll(l.ExchangeType)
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

// IsStraight reports whether a publish to this exchange reaches the queue alone, whatever the bindings are.
func (r *Route) IsStraight(exchange string) bool {
	if r.Generation == nil {
		return false
	}
	l := r.Queue.Layout()
	return exchange == l.Exchange() && (l.Kind == routing.KindQueue || r.IsHashed())
}

// IsHashed reports whether the route is of an exchange whose messages reach this queue
// alone, or of one that has no layout yet and so may turn out to be.
func (r *Route) IsHashed() bool {
	return r.Queue == nil || r.routes.vhost.Log.State().IsHashed(r.Queue.Layout())
}

// NeedsWriter reports whether apps cannot reach the shards on their own channels. That loses a
// message's exchange, so with `from` all take the writer, which keeps them in one order.
func (r *Route) NeedsWriter() bool {
	return r.Generation != nil && (!r.Generation.Traits().Exchanges || len(r.Queue.From) > 0)
}

// Pack readies an app's publish for a shard, and starts the clock of one that can expire.
func (r *Route) Pack(m *wire.Message, properties *wire.Properties, forWriter bool) {
	// A stream keeps the exchange and the user by itself.
	wraps := forWriter && !r.Generation.Traits().Positions && (m.Exchange != r.Queue.Layout().Exchange() || properties[wire.UserID] != nil)
	if wraps {
		r.Queue.Carrier().Wrap(m, properties, false)
	}
	if stamped := r.startClock(properties); stamped || wraps {
		m.Properties = properties.Append(nil)
	}
}

// AwaitsRealQueue reports whether a queue still reads the backlog that it took over. That is read
// first, with all that bindings add to it meanwhile, which would overtake an earlier publish to a shard.
func (r *Route) AwaitsRealQueue() bool {
	isRealQueue := func(old *layout.Old) bool { return old.Generation.Traits().RealQueue }
	return slices.ContainsFunc(r.Queue.Layout().Olds(), isRealQueue)
}

// IsKnownToAll reports whether no writer can still publish to a generation before this one.
func (r *Route) IsKnownToAll() bool {
	l := r.Queue.Layout()
	if r.Queue.Ctx.Err() != nil || !l.IsLive(r.id) {
		return true
	}
	for _, old := range l.Olds() {
		if old.Generation.ID == r.id {
			break
		}
		if len(old.Writers) > 0 {
			return false
		}
	}
	return true
}

// AwaitsForwarders reports whether a publish to the real queue should wait, as it has just become an ordinary one.
// A forwarder that has yet to learn of that would put it into old shards, ahead of earlier publishes.
func (r *Route) AwaitsForwarders() bool {
	return r.Queue != nil && r.Generation == nil && r.Queue.Layout().Unsharding() && time.Since(r.made) < movePause && !r.IsKnownToAll()
}

// Paused reports whether a publish should wait for a move of the backlog, which it would get ahead of.
func (r *Route) Paused() bool {
	if r.Queue == nil || r.Generation != nil {
		return false
	}
	l := r.Queue.Layout()
	return l.Unsharding() && time.Since(r.made) < movePause && (l.Moving() || !r.Queue.Attended())
}

// startClock stamps a publish that can expire, and reports whether it did.
func (r *Route) startClock(properties *wire.Properties) bool {
	ttl := r.Queue.Settings().TTL
	if ttl == layout.Unlimited && properties[wire.Expiration] == nil || r.Queue.Layout().QueueType() == routing.StreamQueue {
		return false
	}
	now := time.Now()
	r.stamp(properties, origin.ExpiryOf(properties, ttl, now), now)
	return true
}

func (r *Route) stamp(properties *wire.Properties, expiry origin.Expiry, now time.Time) {
	brokerExpires := r.Generation.Traits().Exchanges
	expiry.Stamp(properties, brokerExpires && r.Generation.Bare(), now)
	if !brokerExpires && expiry.At != 0 {
		r.Queue.VisitBy(expiry.At)
	}
}

// Hold takes the route for one publish. After false, call Await and look the route up again.
func (r *Route) Hold() bool {
	r.holds.Add(1)
	if r.closed.Load() || !r.routes.vhost.Log.MayPublish() {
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
	return r.routes.vhost.Log.Register(ctx)
}

// Release ends a Hold.
func (r *Route) Release() {
	if r.holds.Add(-1) == 0 && r.closed.Load() {
		r.routes.Cleared.Raise()
	}
}

// IsHeld reports whether any publish by this route is unconfirmed.
func (r *Route) IsHeld() bool { return r.holds.Load() > 0 }

// Key returns a message's key, or "".
func (r *Route) Key(m *wire.Message, properties *wire.Properties) string {
	return r.Generation.Key.Of(m, properties)
}

// Shard places a message by its key, and counts it as published.
func (r *Route) Shard(key string) int {
	var shard int
	if key != "" {
		shard = r.placement.Shard(key)
		r.keys.add(key, shard)
	} else {
		shard = r.placement.Spread(r.keyless.Add(1))
		r.Queue.Counters.Keyless.Add(1)
	}
	r.published[shard].Add(1)
	return shard
}

// Exchange names the exchange in front of a shard.
func (r *Route) Exchange(shard int) string { return r.names[shard] }

// Writer publishes to the shards with the sidecar's account. Hold the route first.
func (r *Route) Writer() backend.Writer {
	r.opening.Do(func() {
		v := r.routes.vhost
		r.writer = v.Backend(r.Generation.Backend).NewWriter(r.Generation, v.Budget.Account())
		if resender, resends := r.writer.(backend.Resender); resends {
			resender.AskBeforeSending(r.mayResend)
		}
	})
	return r.writer
}

// Close lets no more publishes hold the route. Its writer goes when the last is confirmed.
func (r *Route) Close() {
	r.closed.Store(true)
	r.routes.mu.Lock()
	defer r.routes.mu.Unlock()
	r.routes.closed = append(r.routes.closed, r)
}

func (r *Route) closeWriter() {
	r.opening.Do(func() {})
	if r.writer != nil {
		r.writer.Close()
	}
}
