// Package engine runs a sidecar's sharded queues. It carries out what the
// control log and the consumer pool decide, with the sidecar's own account.
//
// Locks are taken in this order: Engine, VHost, Queue, then whatever an Outlet
// takes. No broker is waited for under any of them.
package engine

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/support/observe"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	tickInterval = 50 * time.Millisecond
	// callTimeout bounds one step of background work on the broker.
	callTimeout = 30 * time.Second
	// unusedVHostTime is how long a vhost with no apps and no work stays open.
	unusedVHostTime = time.Minute
)

// Options configures an Engine.
type Options struct {
	Config *config.Config
	Logger *slog.Logger
	// Command marks a short-lived engine, which forwards no inlet.
	Command bool
}

// Engine holds the vhosts that this sidecar works in.
type Engine struct {
	// Hooks must be set before Start.
	Hooks observe.Hooks
	// Connections is kept up to date by whoever serves the apps.
	Connections atomic.Int64

	config     *config.Config
	logger     *slog.Logger
	command    bool
	member     string
	dialer     *rabbit.Dialer
	budget     *budget.Budget
	management *management.Client
	problems   problems
	pool       pool

	ctx      context.Context
	cancel   context.CancelFunc
	tasks    sync.WaitGroup
	stopping atomic.Bool
	polling  atomic.Bool
	// pulse beats whenever the tick has been through every queue's lock.
	pulse wait.Pulse

	mu     sync.Mutex
	vhosts map[string]*VHost
	// needed are the vhosts that the configuration names, the home one first.
	needed []*VHost
}

// New returns an engine that has not touched the broker.
func New(options Options) *Engine {
	cfg := options.Config
	e := &Engine{
		config: cfg, logger: options.Logger, command: options.Command, member: cfg.Name + "-" + newID(),
		dialer: cfg.Dialer(), budget: budget.New(cfg.Memory), management: management.New(cfg),
		problems: problems{logger: options.Logger}, vhosts: map[string]*VHost{},
	}
	e.pool.dirty = make(signal, 1)
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e
}

func newID() string { return strings.ToLower(rand.Text()[:8]) }

func markedID(mark routing.Mark) string { return string(mark) + newID()[len(mark):] }

// signal wakes a loop. Wake-ups that it has not taken yet count as one.
type signal chan struct{}

func (s signal) raise() { wait.Wake(s) }

// repeat runs step at each signal and each interval, until ctx ends.
func repeat(ctx context.Context, wake signal, interval time.Duration, step func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-wake:
		case <-ticker.C:
		}
		step()
	}
}

// Start opens the vhosts that the configuration names. It waits for nothing.
func (e *Engine) Start() {
	needed := []*VHost{e.Enter(e.config.Brokers[0].VHost)}
	for _, policy := range e.config.Policies {
		if policy.VHost != "" && !e.command {
			needed = append(needed, e.Enter(policy.VHost))
		}
	}
	e.mu.Lock()
	e.needed = needed
	e.mu.Unlock()
	e.tasks.Go(e.balance)
	e.tasks.Go(func() { repeat(e.ctx, nil, tickInterval, e.tick) })
}

// Member is this process's unique name.
func (e *Engine) Member() string { return e.member }

// Dialer reaches the broker.
func (e *Engine) Dialer() *rabbit.Dialer { return e.dialer }

// Home is the vhost of the broker URL, whose control log forms the pool.
func (e *Engine) Home() *VHost {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.needed[0]
}

// Enter opens a vhost for an app connection, which must Leave it.
func (e *Engine) Enter(name string) *VHost {
	e.mu.Lock()
	defer e.mu.Unlock()
	v := e.vhosts[name]
	if v == nil {
		v = openVHost(e, name)
		e.vhosts[name] = v
	}
	v.users++
	return v
}

// Leave undoes Enter.
func (e *Engine) Leave(v *VHost) {
	e.mu.Lock()
	defer e.mu.Unlock()
	v.users--
	v.leftAt = time.Now()
}

func (e *Engine) openVHosts() []*VHost {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Collect(maps.Values(e.vhosts))
}

func (e *Engine) queues() []*Queue {
	var queues []*Queue
	for _, v := range e.openVHosts() {
		queues = slices.AppendSeq(queues, maps.Values(v.view.Load().queues))
	}
	return queues
}

func (e *Engine) tick() {
	for _, q := range e.queues() {
		q.tick()
	}
	e.pulse.Beat()
	e.mu.Lock()
	defer e.mu.Unlock()
	for name, v := range e.vhosts {
		if v.users == 0 && time.Since(v.leftAt) > unusedVHostTime && !v.hasWork() {
			delete(e.vhosts, name)
			e.tasks.Go(v.close)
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
		if err := v.log.Health(); err != nil {
			return fmt.Errorf("vhost %q: %w", v.name, err)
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
	e.stopping.Store(true)
	for _, q := range e.queues() {
		q.change(q.followLayout)
	}
}

// Close withdraws, lets the readers finish while ctx lasts, and stops.
func (e *Engine) Close(ctx context.Context) {
	e.Withdraw()
	for slices.ContainsFunc(e.queues(), (*Queue).isReading) && wait.Sleep(ctx, tickInterval/5) {
	}
	var closing sync.WaitGroup
	for _, v := range e.openVHosts() {
		closing.Go(func() { v.resign(ctx) })
	}
	closing.Wait()
	e.cancel()
	e.tasks.Wait()
	for _, v := range e.openVHosts() {
		closing.Go(v.close)
	}
	closing.Wait()
}
