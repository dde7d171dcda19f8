package publish

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// Routes follows a vhost's closed routes until their publishes are confirmed.
type Routes struct {
	// Cleared is raised when a closed route has had its last confirm.
	Cleared wait.Signal

	vhost  *sharded.VHost
	mu     sync.Mutex
	closed []*Route
	// doubts wait for the control log. One goroutine runs while there are any.
	doubts []doubt
}

// NewRoutes has no routes yet.
func NewRoutes(v *sharded.VHost) *Routes { return &Routes{vhost: v, Cleared: wait.NewSignal()} }

// Pending returns a route for the names that match a policy and have no layout yet.
func (r *Routes) Pending() *Route { return &Route{routes: r} }

// Unconfirmed returns the closed routes that are still held, and drops the rest.
func (r *Routes) Unconfirmed() []*Route {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = slices.DeleteFunc(r.closed, func(route *Route) bool {
		if route.IsHeld() {
			return false
		}
		r.vhost.Tasks.Go(route.closeWriter)
		return true
	})
	return slices.Clone(r.closed)
}

// Close fails what the closed routes still have on its way.
func (r *Routes) Close() {
	r.mu.Lock()
	closed := r.closed
	r.closed = nil
	r.mu.Unlock()
	for _, route := range closed {
		route.closeWriter()
	}
}

// Queue is the publishing side of one sharded queue.
type Queue struct {
	*sharded.Queue
	Consumers
	Room Room
	// UngrantedAt is when an app's user was last found to have no grant on the shards, in Unix milliseconds.
	UngrantedAt atomic.Int64

	routes   *Routes
	current  atomic.Pointer[Route]
	previous atomic.Pointer[Route]
	// reviewed belongs to ReviewKeys.
	reviewed *Route
}

// Consumers is what publishing must know of the other side.
type Consumers interface {
	// Attended reports whether any sidecar is known to have a consumer. It takes no lock.
	Attended() bool
	// InShards counts the messages that wait in the shards, for the group that is furthest ahead.
	InShards(ctx context.Context) (int, error)
}

// NewQueue routes to the queue's current generation.
func (r *Routes) NewQueue(shared *sharded.Queue, consumers Consumers) *Queue {
	q := &Queue{Queue: shared, Consumers: consumers, routes: r}
	q.Room.queue = q
	q.current.Store(q.NewRoute(&shared.Layout().Generation))
	return q
}

// Route is the way into the current generation.
func (q *Queue) Route() *Route { return q.current.Load() }

// Switch closes the route, and opens one to the layout's new generation.
func (q *Queue) Switch() {
	g := &q.Layout().Generation
	previous := q.current.Swap(q.NewRoute(g))
	previous.Close()
	q.previous.Store(previous)
	q.Say(slog.LevelInfo, "publishing to a new layout", "backend", g.Backend, "shards", g.Shards, "key", g.Key.String())
}

// Published counts what this member has sent to a shard of the current or the old generation.
func (q *Queue) Published(generation string, shard int) uint64 {
	for _, route := range []*Route{q.current.Load(), q.previous.Load()} {
		if route != nil && route.Generation != nil && route.Generation.ID == generation {
			return route.published[shard].Load()
		}
	}
	return 0
}
