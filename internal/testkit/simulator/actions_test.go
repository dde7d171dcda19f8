package simulator

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// view is what planners are told.
func (m *member) view() reconcile.View {
	v := reconcile.View{State: m.state, Layout: m.layout(), Sides: m.sides, Now: m.now()}
	generation := m.generationID()
	v.Heartbeat = heartbeat
	v.Writer, v.Consumers, v.ForwardsHere = m.writer.name, len(m.apps), m.forwarder.isActive()
	v.Unconfirmed = slices.ContainsFunc(m.writer.unconfirmed, func(id string) bool { return id != generation })
	v.PeerConsumers, v.ForwardsElsewhere = m.gossip.share(generation)
	return v
}

// run takes one of the product's planners through a round. The world moves on during each action.
// run is for rounds that are tried again later, whatever comes of this one.
func (t *task) run(planner reconcile.Planner) { _ = t.runWith(planner, t.act) }

func (t *task) runWith(planner reconcile.Planner, act func(reconcile.Action) (reconcile.Observation, error)) (failure error) {
	for round := reconcile.Start(planner, t.view()); round.Next() != nil; {
		seen, err := act(round.Next())
		round.Done(t.view(), seen, err)
		failure = cmp.Or(failure, err)
	}
	return failure
}

// act carries out one action against the model, as package control does against RabbitMQ.
func (t *task) act(action reconcile.Action) (_ reconcile.Observation, err error) {
	b := &t.broker
	switch a := action.(type) {
	case reconcile.Append:
		before := t.layout()
		err = t.append(a.Record)
		if gone, drops := a.Record.(layout.Gone); drops && err == nil && before != nil {
			t.judge.dropped(before, gone.Writers)
		}
	case reconcile.Reshape:
		err = t.reshape(a)
	case reconcile.Prepare:
		err = t.prepare(a.Proposal)
	case reconcile.ReadLog:
		err = t.wait(func(then func(error)) { t.request(&t.fromLog, func() error { return nil }, then) })
	case reconcile.MakeShards:
		err = t.alter(func() { b.makeShards(a.Generation) })
	case reconcile.CutOff:
		err = t.alter(func() { b.cut(a.Generation) })
	case reconcile.DeleteShards:
		err = t.alter(func() { b.delete(a.Generation.ShardNames()) })
	case reconcile.BindInlets:
		inlets := t.layout().Inlets
		err = t.alter(func() { b.bindInlets(inlets) })
	case reconcile.MoveBindings:
		err = t.alter(func() { b.moveBindings(a.Swap) })
	case reconcile.RemoveSwitch:
		err = t.alter(func() {})
	case reconcile.FindEnds:
		t.spawnOnce(&t.findingEnds, func(t *task) { t.findEnds(a.Read) })
	case reconcile.MoveBacklog:
		t.spawnOnce(&t.moving, (*task).moveBacklog)
	case reconcile.MakeSide:
		err = t.makeSide(a.Side)
	case reconcile.FindSideEnd:
		t.findSideEnd(&a.Side)
	case reconcile.Report, reconcile.InletCaughtUp:
	default:
		return t.observe(action)
	}
	return nil, err
}

// observe carries out an action that has an answer.
func (t *task) observe(action reconcile.Action) (reconcile.Observation, error) {
	b := &t.broker
	switch a := action.(type) {
	case reconcile.CheckWriters:
		var dead []string
		err := t.look(func() {
			dead = slices.DeleteFunc(slices.Clone(a.Writers), func(writer string) bool { return t.log.alive[writer] || t.log.leaked[writer] })
		})
		return reconcile.DeadWriters(dead), err
	case reconcile.AskWriters:
		var silent []string
		err := t.look(func() {
			silent = slices.DeleteFunc(slices.Clone(a.Writers), func(writer string) bool { return t.log.alive[writer] })
		})
		return reconcile.SilentWriters(silent), err
	case reconcile.CountShards:
		var backlogs []backend.Backlog
		err := t.look(func() { backlogs = b.countShards(a.Source, a.Read.Shards) })
		return reconcile.ShardsCounted{CountShards: a, Backlogs: backlogs}, err
	case reconcile.CountInlets:
		seen := reconcile.InletsCounted{CountInlets: a}
		err := t.look(func() { seen.Messages, seen.Consumers = b.sum(a.Swap.From...) })
		return seen, err
	case reconcile.ProveEmpty:
		var messages int
		err := t.look(func() { messages, _ = b.sum(a.Swap.From...) })
		if messages > 0 {
			return nil, err
		}
		return reconcile.ProvedEmpty(a), err
	case reconcile.CountRealQueue:
		seen := reconcile.RealQueueCounted{CountRealQueue: a}
		err := t.look(func() { seen.Messages, seen.Consumers = b.sum(a.Queue) })
		if err == nil && a.Census != "" {
			err = t.look(func() { seen.Sidecars = b.census(a.Queue, a.Census) })
		}
		return seen, err
	case reconcile.CountLostNodes:
		return reconcile.LostNodesCounted{CountLostNodes: a}, t.look(func() {})
	case reconcile.CheckFence:
		var fenced bool
		err := t.look(func() { fenced = b.isFenced(a.Queue) })
		return reconcile.FenceChecked{CheckFence: a, Fenced: fenced || err != nil}, nil
	}
	panic(fmt.Sprintf("the simulator cannot carry out a %T", action))
}

// reshape names a generation, and has the product open it.
func (t *task) reshape(r reconcile.Reshape) error {
	g := r.Shape.Generation
	g.ID = string(r.Mark) + t.newName("g")
	if !g.Traits().External {
		g.Base, g.Prefetch = routing.Stem(queueName)+g.ID, cmp.Or(g.Prefetch, routing.DefaultPrefetch(g.Shards))
	}
	r.Proposal.Spec.Generation = g
	opening := &reconcile.Opening{Proposal: r.Proposal, Notes: r.Notes}
	t.run(opening)
	return opening.Err
}

func (t *task) prepare(p *layout.Proposal) error {
	spec := p.Spec
	err := t.alter(func() { t.broker.makeShards(&spec.Generation) })
	if err != nil || spec.Kind != routing.KindExchange {
		return err
	}
	var needed bool
	if err := t.look(func() { needed = reconcile.NeedsInlet(t.log.fold.State, p) }); err != nil || !needed {
		return err
	}
	return t.alter(func() { t.broker.bindInlets(spec.Inlets) })
}
