package simulator

import (
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// command is something that an operator or an app asks for. It begins a change or a swap.
type command struct {
	name  string
	begin func(*task, *layout.Layout)
}

// issue runs a command in a process of its own, which then helps the pool to finish it.
func (w *world) issue(c command) {
	if w.log.layout() == nil {
		return
	}
	m := w.startMember("command")
	m.isCommand = true
	m.spawn(func(t *task) {
		t.trace("%s asks for %s", t.name, c.name)
		c.begin(t, t.layout())
		for t.isChanging() {
			t.advance()
			t.sleep(t.upTo(400 * ms))
		}
		t.exit()
	})
}

// reshaping is a command that edits the current shape, or the policy's when there are no shards.
func reshaping(name string, edit func(*task, *layout.Proposal, *routing.Generation)) command {
	return command{name, func(t *task, l *layout.Layout) {
		p, g := layout.Proposal{Queue: queueName, From: l.Generation.ID, Spec: l.Spec}, l.Generation
		if g.Traits().External {
			g = routing.Generation{Backend: t.policy.Backend, Shards: t.policy.Shards, Key: g.Key, Prefetch: t.policy.Prefetch}
		}
		g.Weights = nil
		edit(t, &p, &g)
		t.propose(p, g)
	}}
}

// propose opens a generation of this shape. A command that supersedes first waits until it can.
func (t *task) propose(p layout.Proposal, g routing.Generation) {
	p.Spec.Generation = g
	cancels, mark := p.Cancels, routing.MarkBare
	if g.Traits().External {
		t.judge.mayGiveWay, mark = true, ""
	}
	for t.supersedes && !reconcile.Supersede(t.layout(), &p, cancels) {
		t.advance()
		t.sleep(t.upTo(400 * ms))
	}
	t.run(reconcile.Script{reconcile.Reshape{Proposal: p, Shape: reconcile.Shape{Generation: g}, Mark: mark}})
}

// superseding is a command with --supersede.
func superseding(c command) command {
	return command{c.name + " in place of any change", func(t *task, l *layout.Layout) {
		t.supersedes, t.judge.maySupersede = true, true
		c.begin(t, l)
	}}
}

var cancel = superseding(command{"the earlier shape", func(t *task, l *layout.Layout) {
	p := layout.Proposal{Queue: queueName, From: l.Generation.ID, Spec: l.Spec, Cancels: true}
	switch target := reconcile.CancelTarget(l); {
	case target == nil:
		t.run(reconcile.AbandonProposals(t.state, queueName))
	case !target.Traits().External || l.HasRealQueue():
		t.propose(p, *target)
	}
}})

// reshapings must all keep every key's order.
var reshapings = []command{
	reshaping("more shards", func(t *task, _ *layout.Proposal, g *routing.Generation) {
		g.Shards = min(8, pick(t.world, g.Shards+1, g.Shards*2))
	}),
	reshaping("fewer shards", func(t *task, _ *layout.Proposal, g *routing.Generation) {
		g.Shards = max(1, pick(t.world, g.Shards-1, g.Shards/2))
	}),
	reshaping("weights", func(t *task, _ *layout.Proposal, g *routing.Generation) {
		g.Backend = routing.Quorum
		for range g.Shards {
			g.Weights = append(g.Weights, 1+t.IntN(3))
		}
	}),
	reshaping("another key", func(_ *task, _ *layout.Proposal, g *routing.Generation) {
		if g.Key.Equal(byRegion) {
			g.Key = byBuyer
		} else {
			g.Key = byRegion
		}
	}),
	reshaping("a finer key", func(_ *task, p *layout.Proposal, g *routing.Generation) { g.Key, p.Finer = byOrder, true }),
	reshaping("another backend", func(_ *task, _ *layout.Proposal, g *routing.Generation) {
		if g.Backend == routing.Stream {
			g.Backend = routing.Quorum
		} else {
			g.Backend = routing.Stream
		}
	}),
}

var forcedChange = reshaping("a forced change", func(_ *task, p *layout.Proposal, _ *routing.Generation) { p.Forced = true })

var unshard = command{"one ordinary queue", func(t *task, l *layout.Layout) {
	if l.HasRealQueue() && !l.Generation.Traits().External {
		t.propose(layout.Proposal{Queue: queueName, From: l.Generation.ID, Spec: l.Spec}, layout.External("", routing.Plain, l.Generation.Key, []string{queueName}))
	}
}}

// swapInlet gives an exchange a real queue in place of its internal inlet.
var swapInlet = command{"a real queue", func(t *task, l *layout.Layout) {
	if !reconcile.MayGetRealQueue(l) {
		return
	}
	err := t.alter(func() { t.broker.declare(queueName) })
	if err == nil {
		swap := &layout.Swap{ID: t.newName("swap"), From: l.Inlets, To: queueName}
		_ = t.append(layout.BeginSwap{Ref: layout.Ref{Queue: queueName, Generation: l.Generation.ID}, Swap: swap})
	}
}}
