package simulator

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	queueName        = "orders"
	proposalLifetime = 5 * second
)

// controlLog is the stream at the broker, folded once for all who follow it.
type controlLog struct {
	world *world
	fold  *layout.Fold
	// alive holds the writers whose life queue exists.
	alive map[string]*sidecar
}

func newControlLog(w *world) controlLog {
	return controlLog{world: w, fold: &layout.Fold{State: &layout.State{}}, alive: map[string]*sidecar{}}
}

func (c *controlLog) apply(record layout.Record) error {
	w := c.world
	data, err := layout.Encode(record, "")
	if err != nil {
		w.fail(changesFinish, "%v", err)
	}
	before := c.fold.State
	_, verdict := c.fold.Apply(layout.Entry{Offset: c.fold.Next, Data: data})
	w.trace("log: %s (verdict: %v)", data, verdict)
	state := c.fold.State
	w.judge.logged(before, state)
	for _, s := range w.sidecars {
		s.fromLog.send(w, func() { s.do(func() { s.adopt(state) }) })
	}
	return verdict
}

// call has the broker take one step for the sidecar, which then learns the result.
func (s *sidecar) call(step func() error, then func(error)) {
	s.toLog.send(s.world, func() {
		if s.cutOff || s.onStep != nil && !s.onStep(s) {
			return
		}
		err := step()
		if then != nil {
			s.fromLog.send(s.world, func() { s.do(func() { then(err) }) })
		}
	})
}

func (s *sidecar) append(record layout.Record, then func(verdict error)) {
	s.call(func() error {
		verdict := s.log.apply(record)
		if s.rough && s.chance(0.1) {
			// A lost confirm has the record sent again.
			s.call(func() error { return s.log.apply(record) }, nil)
		}
		return verdict
	}, then)
}

func (s *sidecar) alter(change func(*routing.Generation), g routing.Generation, then func()) {
	s.call(func() error { change(&g); return nil }, func(error) { then() })
}

// change proposes a generation, makes its shards and opens it.
func (s *sidecar) change(p layout.Proposal) {
	g := p.Spec.Generation
	p.Queue, p.At = queueName, s.now().UTC()
	s.append(layout.Propose{Proposal: &p}, func(verdict error) {
		if s.answered = verdict != nil; s.answered {
			return
		}
		s.alter(s.broker.declare, g, func() {
			s.append(layout.Open{Generation: g.ID}, func(verdict error) {
				if s.answered = true; verdict != nil {
					s.append(layout.Abandon{Generation: g.ID}, nil)
				}
			})
		})
	})
}

// keepUp is the work that any member does for the pool.
func (s *sidecar) keepUp() {
	l := s.layout()
	if s.answered && (l == nil || l.Old == nil) {
		s.loseReaders()
		s.exit()
		return
	}
	for _, g := range s.state.Discarded {
		s.alter(s.broker.delete, g, func() { s.append(layout.Swept{Generation: g.ID}, nil) })
	}
	for _, p := range s.state.Proposals {
		if s.now().Sub(p.At) > proposalLifetime {
			s.append(layout.Abandon{Generation: p.Spec.Generation.ID}, nil)
		}
	}
	if l != nil && l.Old != nil {
		s.advance(l.Old)
	}
}

func (s *sidecar) advance(old *layout.Old) {
	g := old.Generation
	switch s.parts.next(old) {
	case layout.StepSwitch:
		if dead := slices.DeleteFunc(slices.Clone(old.Writers), func(writer string) bool { return s.log.alive[writer] != nil }); len(dead) > 0 {
			s.append(layout.Gone{Writers: dead}, nil)
		}
	case layout.StepRead:
		s.finishUnread(old)
	case layout.StepCut:
		s.alter(s.broker.deleteExchanges, g, func() { s.append(layout.Cut{Ref: layout.Ref{Queue: queueName, Generation: g.ID}}, nil) })
	case layout.StepRetire:
		s.append(layout.Retire{Ref: layout.Ref{Queue: queueName, Generation: g.ID}}, nil)
	}
}

func (s *sidecar) finishUnread(old *layout.Old) {
	g := &old.Generation
	for _, i := range old.Unfinished("") {
		switch shard := s.broker.shards[g.ShardName(i)]; {
		case shard == nil || len(shard.entries)+len(shard.line) > 0:
		case shard.stream:
			s.append(layout.Read{Ref: layout.Ref{Queue: queueName, Generation: g.ID}, Round: old.Round(), Shards: []int{i}}, nil)
		default:
			s.unitFor(g).Shards[i].Sweep()
		}
	}
}

// reshaping is one kind of layout change.
type reshaping struct {
	name  string
	apply func(*world, *layout.Proposal, *routing.Generation)
}

var reshapings = []reshaping{
	{"more", func(w *world, _ *layout.Proposal, g *routing.Generation) {
		g.Shards = min(8, pick(w, g.Shards+1, g.Shards*2))
	}},
	{"fewer", func(w *world, _ *layout.Proposal, g *routing.Generation) {
		g.Shards = max(1, pick(w, g.Shards-1, g.Shards/2))
	}},
	{"weights", func(w *world, _ *layout.Proposal, g *routing.Generation) {
		g.Backend = routing.Quorum
		for range g.Shards {
			g.Weights = append(g.Weights, 1+w.IntN(3))
		}
	}},
	{"key", func(w *world, _ *layout.Proposal, g *routing.Generation) {
		if g.Key.Equal(byRegion) {
			g.Key = byBuyer
		} else {
			g.Key = byRegion
		}
	}},
	{"finer", func(_ *world, p *layout.Proposal, g *routing.Generation) { g.Key, p.Finer = plainQueue.Key, true }},
	{"backend", func(_ *world, _ *layout.Proposal, g *routing.Generation) {
		if g.Backend == routing.Stream {
			g.Backend = routing.Quorum
		} else {
			g.Backend = routing.Stream
		}
	}},
}

// command runs a change. With no layout yet, that is the adoption of the plain queue.
func (w *world) command(kind reshaping) {
	s := w.start(true)
	p := layout.Proposal{Spec: layout.Spec{Kind: routing.KindQueue, Order: w.order}}
	g := &p.Spec.Generation
	if l := s.layout(); l != nil {
		p.From, *g = l.Generation.ID, l.Generation
		g.Weights = nil
		kind.apply(w, &p, g)
	} else {
		p.Before = &plainQueue
		*g = routing.Generation{
			Backend: pick(w, routing.Classic, routing.Stream), Shards: 2 + w.IntN(4),
			Key: pick(w, plainQueue.Key, byBuyer), Prefetch: pick(w, 3, 20),
		}
	}
	g.ID = w.name("g")
	g.Base = routing.Stem(queueName) + g.ID
	s.change(p)
}
