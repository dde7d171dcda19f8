package engine

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// view is one state of the control log, with what this sidecar built on it.
type view struct {
	state  *layout.State
	queues map[string]*Queue
	// unlaid is the route to names that match a policy and have no layout yet.
	unlaid *Route
}

// VHost is the sharded queues of one virtual host.
type VHost struct {
	engine    *Engine
	name      string
	policies  routing.Policies
	log       *controllog.Log
	topology  *queuebackend.Topology
	publisher *queuebackend.Publisher
	streams   *streambackend.Client
	view      atomic.Pointer[view]
	openedAt  time.Time

	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	// announce and upkeep wake the loops of those names.
	announce, upkeep, policiesDue signal
	// consumerTimeout is the broker's own, once learning has found it.
	learning        sync.Once
	consumerTimeout atomic.Int64

	globalQos        atomic.Pointer[bool]
	otherDeadLetters recent[*layout.DeadLetters]
	claimable        recent[bool]
	// seeding lets one layout be made at a time, and sweeping one be removed: the
	// broker closes a connection that deletes a quorum queue twice at once.
	seeding, sweeping chan struct{}
	// streamsBlocked counts the stream writers that an alarm holds back.
	streamsBlocked atomic.Int32
	// outdated says that the layouts may have changed in ways that this release cannot read.
	outdated atomic.Bool

	// users and leftAt are under the engine's lock.
	users  int
	leftAt time.Time

	mu sync.Mutex
	// closedRoutes may still have unconfirmed publishes.
	closedRoutes []*Route
	unsent       []layout.Record
	// changed is closed and replaced with each view.
	changed       chan struct{}
	exchangeTypes map[string]knownType
}

func openVHost(e *Engine, name string) *VHost {
	v := &VHost{
		engine: e, name: name, openedAt: time.Now(),
		topology:  queuebackend.NewTopology(e.dialer, name),
		publisher: queuebackend.NewPublisher(e.dialer, name, e.budget.Account()),
		streams: streambackend.New(streambackend.Options{
			Dialer: e.dialer, Port: e.config.StreamPort, Addresses: e.config.StreamAddresses, VHost: name, Logger: e.logger,
		}),
		announce: make(signal, 1), upkeep: make(signal, 1), seeding: make(chan struct{}, 1), sweeping: make(chan struct{}, 1),
		policiesDue: make(signal, 1), changed: make(chan struct{}), exchangeTypes: map[string]knownType{},
	}
	v.policies = slices.DeleteFunc(slices.Clone(e.config.Policies), func(p routing.Policy) bool { return !p.AppliesTo(name) })
	v.ctx, v.cancel = context.WithCancel(context.Background())
	v.view.Store(&view{state: &layout.State{}, unlaid: &Route{vhost: v}})
	v.log = controllog.New(controllog.Options{Dialer: e.dialer, VHost: name, Member: e.member, Changed: v.apply, Outdated: v.setOutdated, Logger: e.logger})
	v.log.Start()
	v.tasks.Go(func() { repeat(v.ctx, v.announce, upkeepInterval, v.sendAnnouncements) })
	v.tasks.Go(v.keepUp)
	if !e.command {
		v.tasks.Go(v.followPolicies)
		v.tasks.Go(v.tendDeadQueue)
	}
	return v
}

// Name is the vhost's name.
func (v *VHost) Name() string { return v.name }

// Log is the vhost's control log.
func (v *VHost) Log() *controllog.Log { return v.log }

// Topology declares and counts with the sidecar's account.
func (v *VHost) Topology() *queuebackend.Topology { return v.topology }

// Queue returns the sharded queue of a name, or nil.
func (v *VHost) Queue(name string) *Queue { return v.view.Load().queues[name] }

// Policy returns the policy for a name, or nil.
func (v *VHost) Policy(kind routing.Kind, name string) *routing.Policy {
	return v.policies.Match(v.name, kind, name)
}

// HasPolicies reports whether any policy holds in the vhost.
func (v *VHost) HasPolicies() bool { return len(v.policies) > 0 }

// Blocked reports whether an alarm on the broker holds back what the sidecar
// publishes on an app's behalf.
func (v *VHost) Blocked() bool { return v.log.Blocked() || v.streamsBlocked.Load() > 0 }

// Owner returns the queue that has a shard of this name, or nil.
func (v *VHost) Owner(shard string) *Queue {
	if !strings.HasPrefix(shard, routing.Prefix) {
		return nil
	}
	for _, q := range v.view.Load().queues {
		for _, g := range q.Layout().Generations() {
			if g.Base != "" && strings.HasPrefix(shard, g.Base+"-") {
				return q
			}
		}
	}
	return nil
}

// Await waits until the control log's state meets a condition.
func (v *VHost) Await(ctx context.Context, holds func(*layout.State) bool) error {
	for {
		v.mu.Lock()
		changed := v.changed
		v.mu.Unlock()
		if holds(v.view.Load().state) {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// apply builds the view of a new state. The routes that it replaces are closed
// before the view shows, so nothing can be reported as switched too soon.
func (v *VHost) apply(state *layout.State) {
	previous := v.view.Load()
	next := &view{state: state, queues: make(map[string]*Queue, len(state.Layouts)), unlaid: previous.unlaid}
	for name, l := range state.Layouts {
		q := previous.queues[name]
		if q == nil || q.Layout().ID != l.ID {
			q = newQueue(v, l)
			next.unlaid = &Route{vhost: v}
		} else if q.Layout() != l {
			q.adopt(l)
		}
		next.queues[name] = q
	}
	if next.unlaid != previous.unlaid {
		v.closeRoute(previous.unlaid)
	}
	for name, q := range previous.queues {
		if next.queues[name] != q {
			q.remove()
		}
	}
	v.view.Store(next)

	v.mu.Lock()
	close(v.changed)
	v.changed = make(chan struct{})
	v.mu.Unlock()
	v.engine.pool.dirty.raise()
	v.announce.raise()
	v.upkeep.raise()
}

// warn logs the failure of background work.
func (v *VHost) warn(what string, err error) {
	if err != nil && !layout.IsVerdict(err) && v.ctx.Err() == nil {
		v.engine.logger.Warn("could not "+what+"; it is tried again", "vhost", v.name, "cause", err)
	}
}

// setOutdated hands the shards to the sidecars that can still follow the log.
func (v *VHost) setOutdated(outdated bool) {
	v.outdated.Store(outdated)
	for _, q := range v.view.Load().queues {
		q.change(q.followLayout)
	}
}

func (v *VHost) hasWork() bool { return v.log.Health() == nil && len(v.view.Load().queues) > 0 }

// resign sends what the log should still learn, and leaves its list of writers.
func (v *VHost) resign(ctx context.Context) {
	const resignTimeout = 2 * time.Second
	if v.log.Health() != nil || v.log.Blocked() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, resignTimeout)
	defer cancel()
	for (v.hasUnsent() || v.hasUnconfirmed()) && wait.Sleep(ctx, tickInterval/5) {
	}
	// Without this record, the others find the life queue gone.
	_ = v.log.Resign(ctx)
}

func (v *VHost) close() {
	v.cancel()
	v.log.Close()
	for _, q := range v.view.Load().queues {
		q.remove()
	}
	v.mu.Lock()
	routes := v.closedRoutes
	v.closedRoutes = nil
	v.mu.Unlock()
	for _, route := range routes {
		route.closeWriter()
	}
	v.publisher.Close()
	v.topology.Close()
	v.tasks.Wait()
	v.streams.Close()
}
