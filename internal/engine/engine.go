// Package engine holds the vhosts that a sidecar works in, and lets time pass for their queues.
package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/observe"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	tickInterval = 50 * time.Millisecond
	// unusedVHostTime is how long a vhost with no apps and no work stays open.
	unusedVHostTime = time.Minute
)

// Engine is safe for concurrent use.
type Engine struct {
	*sharded.Member
	// Hooks must be set before Start.
	Hooks observe.Hooks
	// Connections is kept up to date by whoever serves the apps.
	Connections atomic.Int64

	ctx     context.Context
	cancel  context.CancelFunc
	tasks   sync.WaitGroup
	polling atomic.Bool
	// pulse beats whenever the tick has been through every queue's locks.
	pulse wait.Pulse

	mu     sync.Mutex
	vhosts map[string]*openVHost
	// needed are the vhosts that the configuration names, the home one first.
	needed []*control.VHost
}

type openVHost struct {
	*control.VHost
	users  int
	leftAt time.Time
}

// New returns an engine that has not touched the broker.
func New(cfg *config.Config, logger *slog.Logger) *Engine {
	e := &Engine{Member: sharded.NewMember(cfg, logger), vhosts: map[string]*openVHost{}}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e
}

// Start opens the vhosts that the configuration names. It waits for nothing.
func (e *Engine) Start() {
	needed := []*control.VHost{e.Enter(e.Config.Brokers[0].VHost)}
	for _, policy := range e.Config.Policies {
		if policy.VHost != "" {
			needed = append(needed, e.Enter(policy.VHost))
		}
	}
	e.mu.Lock()
	e.needed = needed
	e.mu.Unlock()
	e.tasks.Go(func() { e.Peers.Balance(e.ctx, e.claimants) })
	e.tasks.Go(func() { wait.Repeat(e.ctx, nil, tickInterval, e.tick) })
}

// Home is the vhost of the broker URL, whose control log forms the pool.
func (e *Engine) Home() *control.VHost {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.needed[0]
}

// Enter opens a vhost for an app connection, which must Leave it.
func (e *Engine) Enter(name string) *control.VHost {
	e.mu.Lock()
	defer e.mu.Unlock()
	v := e.vhosts[name]
	if v == nil {
		v = &openVHost{VHost: control.Open(e.Member, name)}
		v.Serve()
		e.vhosts[name] = v
	}
	v.users++
	return v.VHost
}

// Leave undoes Enter.
func (e *Engine) Leave(name string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.vhosts[name].users--
	e.vhosts[name].leftAt = time.Now()
}

func (e *Engine) openVHosts() []*openVHost {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.vhosts))
}

func (e *Engine) queues() (queues []*control.Queue) {
	for _, v := range e.openVHosts() {
		queues = append(queues, v.All()...)
	}
	return queues
}

func (e *Engine) readers() (readers []*consume.Readers) {
	for _, q := range e.queues() {
		readers = append(readers, q.Readers()...)
	}
	return readers
}

func (e *Engine) claimants() (claimants []peers.Claimant) {
	for _, readers := range e.readers() {
		claimants = append(claimants, readers)
	}
	return claimants
}

func (e *Engine) tick() {
	for _, q := range e.queues() {
		now := time.Now()
		q.Forwarder.Tick(now)
		q.Consumers.Tick(now)
	}
	e.pulse.Beat()
	e.mu.Lock()
	defer e.mu.Unlock()
	for name, v := range e.vhosts {
		if v.users == 0 && time.Since(v.leftAt) > unusedVHostTime && (v.Log.Health() != nil || len(v.State().Layouts) == 0) {
			delete(e.vhosts, name)
			e.tasks.Go(v.Close)
		}
	}
}

// Health is nil once the layouts of the configured vhosts are known.
func (e *Engine) Health() error {
	e.mu.Lock()
	needed := e.needed
	e.mu.Unlock()
	if len(needed) == 0 {
		return errors.New("the sidecar is starting")
	}
	for _, v := range needed {
		if err := v.Log.Health(); err != nil {
			return fmt.Errorf("vhost %q: %w", v.Name, err)
		}
	}
	return nil
}

// Stuck is nil unless some queue's lock has not come free for a long time.
func (e *Engine) Stuck() error {
	if silence := e.pulse.Silence(); silence > wait.StuckAfter {
		return fmt.Errorf("no queue has been served for %s", silence.Round(time.Second))
	}
	return nil
}

// Withdraw ends deliveries and gives up each shard once the apps have settled
// what they hold of it. Publishing goes on.
func (e *Engine) Withdraw() {
	e.Stopping.Store(true)
	for _, v := range e.openVHosts() {
		v.Replan()
	}
}

// Close withdraws, lets the readers finish while ctx lasts, and stops.
func (e *Engine) Close(ctx context.Context) {
	e.Withdraw()
	for _, readers := range e.readers() {
		readers.WriteOffLoans()
	}
	for slices.ContainsFunc(e.readers(), (*consume.Readers).IsReading) && wait.Sleep(ctx, tickInterval/5) {
	}
	var closing sync.WaitGroup
	for _, v := range e.openVHosts() {
		closing.Go(func() { v.Resign(ctx) })
	}
	closing.Wait()
	e.cancel()
	e.tasks.Wait()
	for _, v := range e.openVHosts() {
		closing.Go(v.Close)
	}
	closing.Wait()
}
