// Package control follows a vhost's control log. It gives each layout its parts, runs the
// planners of package reconcile, and carries out their actions. Commands need nothing else.
package control

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/bindings"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/settings"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// VHost is the sharded queues of one virtual host. It is safe for concurrent use.
type VHost struct {
	*sharded.VHost
	Settings *settings.Reader
	Bindings *bindings.Watcher
	// OpenedAt is when this member began to follow the log.
	OpenedAt time.Time
	// FirstUses lets one first layout be made at a time.
	FirstUses *semaphore.Weighted

	routes *publish.Routes
	table  atomic.Pointer[table]
	// deleting lets one generation be removed at a time: the broker closes a
	// connection that deletes a quorum queue twice at once.
	deleting *semaphore.Weighted
}

// table is what this member has built on one state of the control log.
type table struct {
	state  *layout.State
	queues map[string]*Queue
	// pending is the route to names that match a policy and have no layout yet.
	pending *publish.Route
}

// Open starts to follow the log. Until Serve, it touches only what it is asked to.
func Open(m *sharded.Member, name string) *VHost {
	v := &VHost{OpenedAt: time.Now(), FirstUses: semaphore.NewWeighted(1), deleting: semaphore.NewWeighted(1)}
	v.VHost = sharded.NewVHost(m, name, v.adopt, v.Replan)
	v.Settings, v.Bindings, v.routes = settings.NewReader(v.VHost), bindings.NewWatcher(v.VHost), publish.NewRoutes(v.VHost)
	v.table.Store(&table{state: &layout.State{}, pending: v.routes.Pending()})
	v.Log.Start()
	v.Tasks.Go(func() { wait.Repeat(v.Ctx, v.routes.Cleared, upkeepInterval, v.reportSwitches) })
	v.Tasks.Go(func() { wait.Repeat(v.Ctx, v.Upkeep, upkeepInterval, v.advanceChanges) })
	return v
}

// Queue returns the sharded queue of a name, or nil.
func (v *VHost) Queue(name string) *Queue { return v.table.Load().queues[name] }

// All lists the sharded queues, in no order.
func (v *VHost) All() []*Queue { return slices.Collect(maps.Values(v.table.Load().queues)) }

// Owner returns the queue that has a shard of this name, or nil.
func (v *VHost) Owner(shard string) *Queue {
	t := v.table.Load()
	if l := t.state.Owner(shard); l != nil {
		return t.queues[l.Name]
	}
	return nil
}

// Route returns the route of a publish to an exchange or, through the default
// exchange, to a queue; nil when it is none of our business. It takes no lock, and calls
// hasPolicy only for a name that has no layout.
func (v *VHost) Route(kind routing.Kind, name []byte, hasPolicy func() bool) *publish.Route {
	t := v.table.Load()
	switch q := t.queues[string(name)]; {
	case q == nil && hasPolicy():
		return t.pending
	case q != nil && (kind == routing.KindQueue || q.Layout().Kind == kind):
		return q.Publishing.Route()
	}
	return nil
}

// adopt builds the table of a new state. The routes that it replaces are closed
// before the table shows, so that nothing is reported as switched too soon.
func (v *VHost) adopt(state *layout.State) {
	previous := v.table.Load()
	next := &table{state: state, queues: make(map[string]*Queue, len(state.Layouts)), pending: previous.pending}
	allSides := state.Sides()
	pauses := state.Pauses()
	for name, l := range state.Layouts {
		q, sides := previous.queues[name], l.SidesAmong(allSides)
		if q == nil || q.Layout().ID != l.ID {
			q, next.pending = newQueue(v, l, sides), v.routes.Pending()
			v.Bindings.Forget(q.From)
		} else if q.Layout() != l || !slices.EqualFunc(q.Sides(), sides, sameStage) {
			q.adopt(l, sides)
		}
		if changed := q.AdoptPauses(pauses[l.ID]); changed {
			q.Consumers.ApplyRules()
		}
		next.queues[name] = q
	}
	if next.pending != previous.pending {
		previous.pending.Close()
	}
	for name, q := range previous.queues {
		if next.queues[name] != q {
			q.end()
		}
	}
	v.table.Store(next)
	v.Peers.Rebalance()
	v.routes.Cleared.Raise()
}

// Replan has the readers follow a change in what Withdrawn says.
func (v *VHost) Replan() {
	for _, q := range v.All() {
		q.replan(q.Layout())
	}
}

// reportSwitches tells the log of each old generation that has confirmed all that this member sent to it.
func (v *VHost) reportSwitches() {
	t := v.table.Load()
	unconfirmed, writer := v.routes.Unconfirmed(), v.Log.Writer()
	for name, l := range t.state.Layouts {
		if l.Old == nil {
			continue
		}
		q := t.queues[name]
		leadsHere := func(r *publish.Route) bool { return r.Queue == nil || r.Queue == q.Publishing }
		member := reconcile.Member{Writer: writer, Unconfirmed: slices.ContainsFunc(unconfirmed, leadsHere)}
		q.try("report that the old shards have confirmed everything", reconcile.Switch(reconcile.View{Layout: l, Member: member}))
	}
}

// Resign sends what the log should still learn, and leaves its list of writers.
func (v *VHost) Resign(ctx context.Context) {
	const patience, poll = 2 * time.Second, 10 * time.Millisecond
	if v.Log.Health() != nil || v.Log.Blocked() {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for len(v.Unsent())+len(v.routes.Unconfirmed()) > 0 && wait.Sleep(ctx, poll) {
	}
	// Without this record, the others find the life queue gone.
	_ = v.Log.Resign(ctx)
}

// Close stops all work in the vhost.
func (v *VHost) Close() {
	v.VHost.Close(func() {
		for _, q := range v.All() {
			q.end()
		}
		v.routes.Close()
	})
}

// DeadQueue passes on what the broker removes from the vhost's shards.
func (v *VHost) DeadQueue() deadletter.DeadQueue {
	return deadletter.DeadQueue{VHost: v.VHost, Queues: func() (queues []*deadletter.Queue) {
		for _, q := range v.All() {
			queues = append(queues, q.DeadLetters)
		}
		return queues
	}}
}
