// Package sharded holds what all parts of a sidecar share: the means to reach the
// broker in a vhost, and each sharded queue as the control log describes it.
// It calls none of those parts, and holds no lock that a caller can see.
package sharded

import (
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/loans"
	"github.com/shardproxy/shardproxy/internal/message/wire"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"

	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// CallTimeout bounds one step of background work on the broker.
const CallTimeout = 30 * time.Second

// Member is this process, a sidecar or a command, in all its vhosts.
type Member struct {
	// ID is unique in the pool.
	ID     string
	Config *config.Config
	Logger *slog.Logger
	Dialer *rabbit.Dialer
	Budget *budget.Budget
	// Management is nil when it is turned off.
	Management *management.Client
	Peers      *peers.Pool
	Problems   status.Problems
	// Stopping is set once the sidecar gives up its shards.
	Stopping atomic.Bool
}

// NewMember has not touched the broker.
func NewMember(cfg *config.Config, logger *slog.Logger) *Member {
	id := cfg.Name + "-" + NewID()
	return &Member{
		ID: id, Config: cfg, Logger: logger, Dialer: cfg.Dialer(), Budget: budget.New(cfg.Memory),
		Management: management.New(cfg), Peers: peers.NewPool(id), Problems: status.Problems{Logger: logger},
	}
}

// NewID returns eight random characters from a-z and 2-7.
func NewID() string { return strings.ToLower(rand.Text()[:8]) }

// VHost is one virtual host, as the sidecar's own account reaches it.
type VHost struct {
	*Member
	Name     string
	Log      *controllog.Log
	Topology *rabbit.Topology
	// Queues also serves the queues that are not shards, and publishes to any exchange.
	Queues  *queuebackend.Backend
	Notices *Notices
	Loans   *loans.Registry
	// Ctx ends when the vhost closes, which then waits for the Tasks.
	Ctx   context.Context
	Tasks sync.WaitGroup
	// Upkeep and SettingsDue wake the loops that look after the layouts and their settings.
	Upkeep, SettingsDue wait.Signal

	policies routing.Policies
	streams  *streambackend.Backend
	backends map[routing.Backend]backend.Backend
	cancel   context.CancelFunc
	outbox   outbox
	latest   atomic.Pointer[version]
	// outdated says that the layouts may have changed in ways that this release cannot read.
	outdated atomic.Bool
}

// version is a state of the control log that all parts have been told of.
type version struct {
	state *layout.State
	// replaced is closed when there is a later one.
	replaced chan struct{}
}

// NewVHost calls adopt with each state of the control log, once Log is started.
// It calls withdrawn when the log has changed what Withdrawn says.
func NewVHost(m *Member, name string, adopt func(*layout.State), withdrawn func()) *VHost {
	v := &VHost{Member: m, Name: name, Topology: rabbit.NewTopology(m.Dialer, name), Upkeep: wait.NewSignal(), SettingsDue: wait.NewSignal()}
	v.Ctx, v.cancel = context.WithCancel(context.Background())
	v.policies = slices.DeleteFunc(slices.Clone(m.Config.Policies), func(p routing.Policy) bool { return !p.AppliesTo(name) })
	v.latest.Store(&version{&layout.State{}, make(chan struct{})})
	v.Notices = &Notices{Asked: func(string) {}, vhost: v, sending: semaphore.NewWeighted(maxUnsentAnswers)}
	v.Log = controllog.New(controllog.Options{
		Dialer: m.Dialer, VHost: name, Member: m.ID, Logger: m.Logger, Notified: v.Notices.receive, Replicas: v.logReplicas,
		Outdated: func(outdated bool) {
			v.outdated.Store(outdated)
			withdrawn()
		},
		Changed: func(state *layout.State) {
			adopt(state)
			close(v.latest.Swap(&version{state, make(chan struct{})}).replaced)
			v.Upkeep.Raise()
		},
	})
	v.Queues = &queuebackend.Backend{
		Dialer: m.Dialer, VHost: name, Topology: v.Topology, Logger: m.Logger, Publisher: queuebackend.NewPublisher(m.Dialer, name, m.Budget.Account()),
	}
	v.streams = streambackend.New(streambackend.Options{
		Dialer: m.Dialer, Port: m.Config.StreamPort, Addresses: m.Config.StreamAddresses, VHost: name, Logger: m.Logger, Notes: v.Log,
	})
	v.backends = map[routing.Backend]backend.Backend{
		routing.Classic: v.Queues, routing.Quorum: v.Queues, routing.Plain: v.Queues, routing.Plugin: v.Queues, routing.Stream: v.streams,
	}
	v.Loans = &loans.Registry{Dialer: m.Dialer, VHost: name, Topology: v.Topology, Log: v.Log, Peers: m.Peers, Tell: v.Tell}
	v.outbox.due = wait.NewSignal()
	v.Tasks.Go(v.sendOutbox)
	return v
}

func (v *VHost) logReplicas(ctx context.Context) []string {
	api := v.Management.IfReachable(ctx)
	if api == nil {
		return nil
	}
	addresses, err := api.ReplicaAddresses(ctx, v.Name, controllog.Name, v.Dialer.Endpoints[0])
	v.Warn("find a node that has the control log", err)
	return addresses
}

// Backend returns the implementation of a kind of shard.
func (v *VHost) Backend(kind routing.Backend) backend.Backend { return v.backends[kind] }

// Positions is Backend for shards that are streamed.
func (v *VHost) Positions(s backend.Shards) backend.Positions {
	return v.Backend(s.Backend).(backend.Positions)
}

// Blocked reports whether an alarm on the broker holds back what the sidecar publishes on an app's behalf.
func (v *VHost) Blocked() bool {
	return v.Log.Blocked() || slices.ContainsFunc(slices.Collect(maps.Values(v.backends)), backend.Backend.Blocked)
}

// Withdrawn reports whether this member must leave the vhost's shards to the others.
func (v *VHost) Withdrawn() bool { return v.Stopping.Load() || v.outdated.Load() }

// DeadWriters picks the writers whose life queue is gone.
func (v *VHost) DeadWriters(ctx context.Context, writers []string) (dead []string, err error) {
	for _, writer := range writers {
		if writer == v.Log.Writer() && v.Log.MayPublish() {
			continue
		}
		_, err := v.Topology.Inspect(ctx, controllog.LifeQueue(writer))
		if errors.Is(err, rabbit.ErrNoQueue) {
			dead = append(dead, writer)
		} else if err != nil && !wire.HasCode(err, wire.ResourceLocked) {
			return nil, err
		}
	}
	return dead, nil
}

// Policy returns the policy for a name, or nil.
func (v *VHost) Policy(kind routing.Kind, name string) *routing.Policy {
	return v.policies.Match(v.Name, kind, name)
}

// FromExchanges lists the exchanges that the vhost's policies name under `from`.
func (v *VHost) FromExchanges() (names []string) {
	for _, policy := range v.policies {
		names = append(names, policy.From...)
	}
	return names
}

// HasPolicies reports whether any policy holds in the vhost.
func (v *VHost) HasPolicies() bool { return len(v.policies) > 0 }

// State is the latest that every part of the sidecar has adopted. Log.State can be one ahead.
func (v *VHost) State() *layout.State { return v.latest.Load().state }

// Await waits until State meets a condition.
func (v *VHost) Await(ctx context.Context, holds func(*layout.State) bool) error {
	for {
		latest := v.latest.Load()
		if holds(latest.state) {
			return nil
		}
		select {
		case <-latest.replaced:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Record states a fact of the layout with this ID, unless the log has it already.
func (v *VHost) Record(ctx context.Context, fact layout.Fact, id string) error {
	if v.Log.State().Holds(fact, id) {
		return nil
	}
	return v.Log.Append(ctx, fact.Of(id))
}

// Raise reports a problem of the queue with this name.
func (v *VHost) Raise(code, queue, cause, remedy string) {
	v.Problems.Raise(status.Problem{Code: code, VHost: v.Name, Queue: queue, Cause: cause, Remedy: remedy})
}

// Warn logs the failure of background work, if it is one.
func (v *VHost) Warn(what string, err error) {
	if err != nil && !layout.IsVerdict(err) && v.Ctx.Err() == nil {
		v.Logger.Warn("could not "+what+"; it is tried again", "vhost", v.Name, "cause", err)
	}
}

// Try runs one step of background work, and logs its failure.
func (v *VHost) Try(what string, step func(context.Context) error) {
	ctx, cancel := context.WithTimeout(v.Ctx, CallTimeout)
	defer cancel()
	v.Warn(what, step(ctx))
}

// Close stops following the log, lets closeParts end the queues, and waits for the tasks.
func (v *VHost) Close(closeParts func()) {
	v.cancel()
	v.Log.Close()
	closeParts()
	v.Queues.Publisher.Close()
	v.Topology.Close()
	v.Tasks.Wait()
	v.streams.Close()
}

// Refusal is a reason why a queue gets no shards until somebody acts. An AMQP
// reply has room for 255 bytes, so users' text comes last in its Summary.
type Refusal struct{ Summary, Detail string }

func (r *Refusal) Error() string { return r.Summary }
