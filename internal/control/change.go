package control

import (
	"cmp"
	"context"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// NewGeneration gives a shape its names, and fits it to the broker's policies. It changes nothing.
func (v *VHost) NewGeneration(ctx context.Context, queue string, shape reconcile.Shape, mark routing.Mark) (routing.Generation, error) {
	wanted, id := shape.Generation, sharded.NewID()
	if wanted.Traits().External {
		return layout.External(string(mark)+id[len(mark):], wanted.Backend, wanted.Key, wanted.Queues), nil
	}
	g := routing.Generation{Backend: wanted.Backend, Shards: wanted.Shards, Weights: wanted.Weights, Key: wanted.Key}
	if g.Traits().Positions {
		g.Stream = wanted.Stream
	}
	name := func(mark routing.Mark) error {
		g.ID = string(mark) + id[len(mark):]
		return v.Backend(g.Backend).Name(ctx, &g, queue, shape.StreamName)
	}
	err := name(mark)
	if err == nil && !g.Attached {
		// Which policies match depends on the name, and the name on what they set.
		g, mark = reconcile.Fit(g, mark, v.onShards(ctx, queue, &g))
		err = name(mark)
	}
	g.Prefetch = cmp.Or(wanted.Prefetch, routing.DefaultPrefetch(max(1, g.Shards)))
	return g, cmp.Or(err, g.Validate())
}

// onShards goes by the queue's current shards when the broker's policies cannot be read.
func (v *VHost) onShards(ctx context.Context, queue string, g *routing.Generation) layout.Settings {
	onShards, err := v.Settings.OnShards(ctx, g)
	if err == nil {
		return onShards
	}
	q := v.Queue(queue)
	if q == nil {
		return layout.SettingsOf(nil)
	}
	onShards = q.ShardPolicies.Load().Settings
	if q.Layout().Generation.Has(routing.MarkGuarded) {
		onShards.DeliveryLimit = 0
	}
	return onShards
}

// Reshape names a generation, and then does as Change.
func (v *VHost) Reshape(ctx context.Context, r reconcile.Reshape) (err error) {
	r.Proposal.Spec.Generation, err = v.NewGeneration(ctx, r.Proposal.Queue, r.Shape, r.Mark)
	if err != nil {
		return err
	}
	return v.open(ctx, &reconcile.Opening{Proposal: r.Proposal, Notes: r.Notes})
}

// withCurrentSettings is for a layout whose shards enforce its limits. Its arguments do not follow the broker's policies
// until those shards are replaced, and a policy that came meanwhile would seem to apply to the new shards alone.
func (v *VHost) withCurrentSettings(ctx context.Context, r reconcile.Reshape) reconcile.Reshape {
	l := v.Log.State().Layouts[r.Proposal.Queue]
	if l == nil || l.Generation.ID != r.Proposal.From || !l.HasLimitsInShards() {
		return r
	}
	// When the policies cannot be read, they refuse no shards either.
	current, err := v.Settings.Current(ctx, l)
	if err == nil {
		r.Proposal.Spec = current
	}
	return r
}

// Change proposes a generation, makes its shards and opens it. From then on the
// pool finishes the change, whatever becomes of the caller.
func (v *VHost) Change(ctx context.Context, p layout.Proposal) error {
	return v.open(ctx, &reconcile.Opening{Proposal: p})
}

// Abandon calls off the changes of a queue that have not opened yet.
func (v *VHost) Abandon(ctx context.Context, queue string) error {
	return v.run(ctx, nil, reconcile.AbandonProposals(v.Log.State(), queue))
}

func (v *VHost) open(ctx context.Context, opening *reconcile.Opening) error {
	p := &opening.Proposal
	if err := p.Spec.Generation.Validate(); err != nil {
		return err
	}
	if err := v.Settings.CheckPolicies(ctx, &p.Spec); err != nil {
		return err
	}
	// Some failures on the way do not stop a generation from opening.
	_ = v.run(ctx, nil, opening)
	if q := v.Queue(p.Queue); q != nil && opening.Err == nil {
		q.Drive()
	}
	return opening.Err
}

// prepare makes all that a proposal needs before it opens.
func (v *VHost) prepare(ctx context.Context, p *layout.Proposal) error {
	err := v.build(ctx, p)
	if limit := rabbit.ReachedLimit(err); limit != "" {
		return &sharded.Refusal{
			Summary: fmt.Sprintf("the broker's limit %s leaves no room for this queue's shards and their readers: raise it, or use fewer shards", limit),
			Detail:  err.Error(),
		}
	}
	return err
}

func (v *VHost) build(ctx context.Context, p *layout.Proposal) error {
	g := &p.Spec.Generation
	if err := v.Backend(g.Backend).Make(ctx, g, p.Spec.Arguments); err != nil {
		return fmt.Errorf("making the shards: %w", err)
	}
	if err := v.makeInlet(ctx, p); err != nil {
		return fmt.Errorf("making the inlet: %w", err)
	}
	if g.Traits().External {
		return nil
	}
	channels, queues := v.Backend(g.Backend).Needs(g)
	if p.From == "" {
		// The inlet has a fenced reader, and the sidecar publishes what it forwards and dead-letters.
		const channelsPerQueue = 5
		channels, queues = channels+channelsPerQueue, queues+1
	}
	return v.Topology.CheckRoom(ctx, channels, queues)
}

// makeInlet does nothing where the queue has an inlet in use already.
func (v *VHost) makeInlet(ctx context.Context, p *layout.Proposal) error {
	if p.Spec.Kind != routing.KindExchange {
		return nil
	}
	if err := v.Log.Sync(ctx); err != nil {
		return err
	}
	state := v.Log.State()
	if !reconcile.NeedsInlet(state, p) {
		return nil
	}
	proposed := &layout.Layout{Name: p.Queue, ID: p.Spec.Generation.ID, Spec: p.Spec}
	if l := state.Layouts[p.Queue]; l != nil {
		proposed.ID = l.ID
	}
	return inlet.ExchangeOf(v.VHost, proposed).Make(ctx)
}
