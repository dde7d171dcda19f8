package migration

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// stepTimeout bounds what needs only the broker. Draining has no limit: it
	// goes at the apps' pace.
	stepTimeout = time.Minute
	// buildTimeout is for making up to routing.MaxShards replicated queues.
	buildTimeout = 5 * time.Minute

	alarmBlocker = "a memory or disk alarm on the broker blocks the control log"
)

var errSuperseded = errors.New("this change was cancelled or superseded")

// Migrator changes the layout of one queue.
type Migrator struct {
	VHost *control.VHost
	Queue *control.Queue
	// Management may be nil.
	Management *management.Client
	// Pool asks a sidecar what the pool holds. It may be nil.
	Pool func(context.Context) (*status.Pool, error)
	// Out takes the progress: a bar if it is a Terminal, else lines.
	Out      io.Writer
	Terminal bool
}

// Plan asks the broker what it needs to know, and changes nothing.
func (m *Migrator) Plan(ctx context.Context, r Request) (*Plan, error) {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	l := m.Queue.Layout()
	policy := m.VHost.Policy(l.Kind, l.Name)
	shape, err := r.shape(l, policy)
	if err == nil && !shape.Key.Equal(l.Generation.Key) {
		shape.Key, err = m.VHost.FitKey(ctx, shape.Key)
	}
	if err == nil && !l.Generation.Traits().Positions {
		shape.Stream.Filter, err = m.VHost.FitKey(ctx, shape.Stream.Filter)
	}
	if err != nil {
		return nil, err
	}
	f := facts{same: r.has(&l.Generation, &shape), hasManagement: m.Management != nil}
	f.spec, err = m.currentSettings(ctx, l, policy)
	if err != nil {
		return nil, err
	}
	r.Dispatch.applyTo(&f.spec)
	mark := routing.MarkBare
	if shape.Traits().External {
		mark = ""
	}
	f.spec.Generation, err = m.VHost.NewGeneration(ctx, l.Name, reconcile.Shape{Generation: shape, StreamName: r.StreamName}, mark)
	if err != nil {
		return nil, err
	}
	f.capturedBy, err = m.capturedBy(ctx, &f.spec.Generation)
	if err != nil {
		return nil, err
	}
	if r.Finish {
		f.strangers, err = m.strangers(ctx, l)
		if err != nil {
			return nil, err
		}
	}
	f.proposed = len(reconcile.AbandonProposals(m.VHost.Log.State(), l.Name)) > 0
	supersedes := l.Old != nil && !f.same && (r.Supersede || r.Cancel)
	if supersedes {
		f.olderSidecars, err = m.VHost.HasOlderSidecars(ctx)
		if err != nil {
			return nil, err
		}
	}
	f.backlog = m.sample(ctx, supersedes).remaining
	plan, err := decide(l, &r, &f)
	if err != nil {
		return nil, err
	}
	plan.VHost = m.VHost.Name
	return plan, nil
}

// currentSettings reads the broker's policies again, where it can.
func (m *Migrator) currentSettings(ctx context.Context, l *layout.Layout, policy *routing.Policy) (layout.Spec, error) {
	spec := l.Spec
	if policy != nil && policy.MaxDeliveries != l.MaxDeliveries {
		// The layout's limit may have come from a flag or from another file.
		policy = &routing.Policy{Arguments: policy.Arguments}
	}
	if _, err := m.VHost.Settings.Read(ctx, l.Name, policy, &spec); err != nil || spec.Unknown {
		return l.Spec, err
	}
	return spec, nil
}

func (m *Migrator) capturedBy(ctx context.Context, g *routing.Generation) (string, error) {
	if m.Management == nil || g.Traits().External {
		return "", nil
	}
	exchange := g.ShardName(0)
	if g.Traits().Positions {
		exchange = g.Base
	}
	policy, err := m.Management.PluginPolicy(ctx, m.VHost.Name, exchange)
	if policy == nil {
		return "", err
	}
	return policy.Name, nil
}

// Run carries out a plan, and returns when the old shards are drained and gone.
func (m *Migrator) Run(ctx context.Context, p *Plan) error {
	screen := &screen{out: m.Out, terminal: m.Terminal}
	err := m.run(ctx, p, screen)
	screen.clear()
	switch {
	case errors.Is(err, errSuperseded):
		return fmt.Errorf("%w; the queue is going to %s", err, shapeOf(&m.Queue.Layout().Generation))
	case errors.Is(err, layout.ErrStale) && m.Queue.Layout().Generation.ID == p.proposal.From:
		return fmt.Errorf("%w, so this one was not made; run the command again", err)
	case errors.Is(err, layout.ErrStale), errors.Is(err, layout.ErrBusy):
		return fmt.Errorf("%w, so this one was not made; the queue is going to %s", err, shapeOf(&m.Queue.Layout().Generation))
	case err != nil && ctx.Err() != nil:
		return errors.New("interrupted; the sidecars finish the step that has begun, and the same command does the rest")
	}
	return err
}

func (m *Migrator) run(ctx context.Context, p *Plan, screen *screen) error {
	if p.Action == ActionNone && !p.Finish {
		screen.say("Nothing to change.")
		return nil
	}
	if p.Action == ActionAbandon {
		return m.abandon(ctx, p, screen)
	}
	if p.Action == ActionSupersede || p.Action == ActionCancel {
		if err := m.drain(ctx, p.proposal.From, screen, p.mayOpen); err != nil {
			return err
		}
	}
	if m.Queue.Layout().Swap != nil {
		if err := m.awaitSwap(ctx, screen); err != nil {
			return err
		}
		p.swapped(m.Queue.Layout())
	}
	if p.Action.opens() && p.To.Backend.Traits().RealQueue && !m.Queue.Layout().HasRealQueue() {
		if err := m.restoreQueue(ctx, screen); err != nil {
			return err
		}
		p.swapped(m.Queue.Layout())
	}
	if err := m.begin(ctx, p, screen); err != nil {
		return err
	}
	// The point of a cancellation may be that the backlog is stuck.
	over := func(l *layout.Layout) bool {
		return l.Old == nil || p.Action == ActionCancel && len(l.AwaitedWriters()) == 0
	}
	if err := m.drain(ctx, p.proposal.Spec.Generation.ID, screen, over); err != nil {
		return err
	}
	if now := &m.Queue.Layout().Generation; now.ID != p.proposal.Spec.Generation.ID && shapeOf(now).String() != p.To.String() {
		// A whole change has come and gone between two looks.
		return errSuperseded
	}
	if p.Action == ActionCancel && m.Queue.Layout().Old != nil {
		screen.say("Cancelled: %q is published to as %s. The sidecars deliver the earlier shards first, and then remove them.", p.Queue, p.To)
		return nil
	}
	if p.Finish {
		if err := m.finish(ctx, screen); err != nil {
			return err
		}
	}
	if err := within(ctx, buildTimeout, m.VHost.Sweep); err != nil {
		return fmt.Errorf("removing the old shards: %w", err)
	}
	if p.To.Backend.Traits().RealQueue {
		if err := within(ctx, stepTimeout, m.VHost.DeadQueue().Flush); err != nil {
			return fmt.Errorf("passing on the shards' dead letters: %w", err)
		}
	}
	screen.say("Done: %q is %s.", p.Queue, p.To)
	return nil
}

func (m *Migrator) abandon(ctx context.Context, p *Plan, screen *screen) error {
	if err := within(ctx, stepTimeout, func(ctx context.Context) error { return m.VHost.Abandon(ctx, p.Queue) }); err != nil {
		return err
	}
	if m.Queue.Layout().Generation.ID != p.proposal.From {
		return errors.New("the change has just opened; run the command again")
	}
	if err := within(ctx, buildTimeout, m.VHost.Sweep); err != nil {
		return fmt.Errorf("removing its shards: %w", err)
	}
	screen.say("Cancelled: %q stays %s.", p.Queue, p.To)
	return nil
}

func within(ctx context.Context, limit time.Duration, step func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return step(ctx)
}

func (m *Migrator) append(ctx context.Context, record layout.Record) error {
	return within(ctx, stepTimeout, func(ctx context.Context) error { return m.VHost.Log.Append(ctx, record) })
}

// begin names an alarm while it waits, since that holds back the first record.
func (m *Migrator) begin(ctx context.Context, p *Plan, screen *screen) error {
	begun := make(chan error, 1)
	go func() { begun <- m.record(ctx, p) }()
	for tick := time.Tick(pollInterval); ; {
		select {
		case err := <-begun:
			return err
		case <-tick:
			if m.VHost.Log.Blocked() {
				screen.waitingFor([]string{alarmBlocker})
			}
		}
	}
}

func (m *Migrator) record(ctx context.Context, p *Plan) error {
	if p.alsoSets != nil {
		if err := within(ctx, stepTimeout, func(ctx context.Context) error { return m.Queue.Amend(ctx, p.alsoSets.applyTo) }); err != nil {
			return err
		}
	}
	switch p.Action {
	case ActionChange, ActionSupersede, ActionCancel:
		return within(ctx, buildTimeout, func(ctx context.Context) error { return m.VHost.Change(ctx, p.proposal) })
	case ActionAmend:
		return m.append(ctx, layout.Amend{Queue: m.Queue.Name, Spec: &p.proposal.Spec})
	case ActionForce:
		// It is stale when the change has just ended by itself.
		if err := m.append(ctx, layout.Force{Ref: layout.Ref{Queue: m.Queue.Name, Generation: p.proposal.From}}); !errors.Is(err, layout.ErrStale) {
			return err
		}
	}
	return nil
}

// drain shows the progress of the change to a generation, until that has gone far enough.
func (m *Migrator) drain(ctx context.Context, to string, screen *screen, enough func(*layout.Layout) bool) error {
	var meter meter
	var superseded bool
	from := m.Queue.Layout().Old
	err := m.await(ctx, func(l *layout.Layout) bool {
		replaced := l.Generation.ID != to
		// Another change may also have followed this one's end.
		superseded = superseded || replaced && (len(l.Superseded) > 0 || from != nil && from.Generation.ID != to && l.Leaving(from.Generation.ID) != nil)
		return replaced || enough(l)
	}, func(*layout.Layout) { screen.show(meter.observe(m.sample(ctx, false), time.Now())) })
	if err == nil && superseded {
		return errSuperseded
	}
	return err
}

// await drives the queue's work until it is over, and calls meanwhile now and then.
func (m *Migrator) await(ctx context.Context, over func(*layout.Layout) bool, meanwhile func(*layout.Layout)) error {
	for {
		m.Queue.Drive()
		// Running out of time is the usual end of this wait.
		_ = within(ctx, pollInterval, func(ctx context.Context) error {
			return m.Queue.Await(ctx, over)
		})
		l := m.Queue.Layout()
		if err := m.usable(ctx); err != nil || over(l) {
			return err
		}
		meanwhile(l)
	}
}

// usable fails when waiting any longer is of no use.
func (m *Migrator) usable(ctx context.Context) error {
	if health := m.VHost.Log.Health(); errors.Is(health, layout.ErrNewer) {
		return health
	}
	if m.VHost.Queue(m.Queue.Name) != m.Queue {
		return errors.New("the queue has been deleted")
	}
	return ctx.Err()
}

// sample looks at the old generations, through the broker and then through a sidecar.
// It adds the current one if asked to, or if there is no other.
func (m *Migrator) sample(ctx context.Context, withCurrent bool) sample {
	ctx, cancel := context.WithTimeout(ctx, sampleTimeout)
	defer cancel()
	m.Queue.Backlog.Poll(ctx, true)
	var s sample
	reports := m.Queue.Backlog.Report()
	generations := len(reports[0].Generations)
	if !withCurrent {
		generations = max(1, generations-1)
	}
	for _, report := range reports {
		for _, g := range report.Generations[:generations] {
			for _, shard := range g.Shards {
				s.add(shard.Name, shard.Drained, shard.Backlog)
			}
		}
		s.blockers = append(s.blockers, report.Blockers...)
	}
	if health := m.VHost.Log.Health(); health != nil {
		s.blockers = append(s.blockers, "the broker: "+health.Error())
	}
	if m.Pool != nil {
		s = m.askPool(ctx, &reports[0], generations, s)
	}
	slices.Sort(s.blockers)
	s.blockers = slices.Compact(s.blockers)
	return s
}

// askPool improves on the broker's view, which lacks what sidecars and apps hold.
func (m *Migrator) askPool(ctx context.Context, own *status.QueueReport, generations int, fallback sample) sample {
	pool, err := m.Pool(ctx)
	if err != nil {
		return fallback
	}
	var s sample
	for _, q := range pool.Queues {
		if q.VHost != own.VHost || q.Name != own.Name || len(q.Generations) < generations || q.Generations[0].ID != own.Generations[0].ID {
			continue
		}
		for _, g := range q.Generations[:generations] {
			for _, shard := range g.Shards {
				s.add(shard.Name, shard.Drained, shard.Lag)
			}
		}
		if q.Change != nil {
			s.blockers = append(s.blockers, q.Change.Blockers...)
		}
	}
	if s.shards == 0 {
		return fallback
	}
	return s
}
