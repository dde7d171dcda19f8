package simulator

import (
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// Orders get stuck and come loose again, so that side queues are made, filled and ended under faults.
func TestSideQueuesUnderFaults(t *testing.T) {
	search(t, 20, func(w *world) {
		w.policy.Shards, w.policy.Prefetch = 1+w.IntN(2), pick(w, 3, 8)
		w.useQueue(w.IntN(30))
		w.begin(1 + w.IntN(3))
		w.rough = true
		for w.violation == nil && w.elapsed < 25*second {
			if w.chance(0.4) {
				w.stick(w.IntN(3), w.upTo(10*second))
			}
			w.runFor(w.upTo(pick(w, 300*ms, 3*second)))
			w.disturb(append(reshapings, unshard), false)
		}
		w.stuck = nil
		w.calm()
		w.rest(false, second)
	}, "side queues", "copies", "repeats", "changes")
}

// One order hangs for good, with more waiting than a window holds. Meanwhile sidecars come and go, and the layout changes.
func TestStuckKeyHoldsUpNoOther(t *testing.T) {
	search(t, 6, func(w *world) {
		w.policy.Key, w.policy.Order = byOrder, routing.OrderStrict
		w.useQueue(0)
		w.begin(2)
		w.settle()
		w.stick(0, time.Hour)
		for _, event := range []func(){w.join, w.join, func() { w.issue(pick(w, reshapings[0], reshapings[1], reshapings[5])) }} {
			event()
			w.publishing = true
			w.runFor(8 * second)
			w.awaitOthers()
		}
		w.stuck = nil
		w.calm()
		w.rest(false, second)
	}, "side queues", "copies", "changes")
}

// An order of the backlog hangs, so the real queue cannot be left.
func TestStuckKeyPutsOffATakeOver(t *testing.T) {
	search(t, 4, func(w *world) {
		w.policy.Key, w.policy.Order = byOrder, routing.OrderStrict
		w.useQueue(w.IntN(20))
		w.broker.route(w.judge.newMessage(nil, 0))
		w.stick(0, time.Hour)
		// The model has no receipts, by which a sidecar's publishes follow the backlog through the real queue.
		w.begin(3)
		for _, m := range w.members {
			m.writer.idle = true
		}
		w.runFor(8 * second)
		w.awaitOthers()
		w.stuck = nil
		w.calm()
		w.rest(false, second)
	}, "changes")
}

// awaitOthers ends the traffic, and waits until all orders but the first are done.
func (w *world) awaitOthers() {
	waits := func(m *message) bool { return m.order > 0 && m.copies > 0 && !m.done }
	w.publishing = false
	for giveUpAt := w.elapsed + time.Minute; slices.ContainsFunc(w.judge.messages, waits) && w.violation == nil; w.runFor(second) {
		if w.elapsed > giveUpAt {
			w.fail(othersFlow, "other orders wait for the one that is stuck")
		}
	}
}

// The last consumer leaves while a key is set aside, and the queue is unsharded.
func TestSideQueuesAreMovedInOrder(t *testing.T) {
	search(t, 6, func(w *world) {
		w.policy.Key, w.policy.Prefetch = byOrder, 8
		w.useQueue(0)
		w.begin(2)
		w.settle()
		w.stick(0, time.Hour)
		w.runFor(6*second + w.upTo(4*second))
		for _, m := range w.members {
			for range m.apps {
				m.dropApp(true)
			}
		}
		w.runFor(w.upTo(4 * second))
		w.publishing = false
		w.runFor(second)
		w.issue(unshard)
		w.runFor(time.Minute)
		if !w.log.layout().Unsharded() || len(w.log.fold.State.Sides()) > 0 {
			w.fail(changesFinish, "the move waits for a consumer")
			return
		}
		latest := map[sequence]int{}
		for _, e := range w.broker.queues[queueName].entries {
			if m := e.message; m.order == 0 && !m.done {
				line := sequence{m.publisher, m.order}
				if m.number < latest[line] {
					w.fail(inOrder, "%s was moved behind message %d", m, latest[line])
				}
				latest[line] = m.number
			}
		}
	}, "copies", "moves")
}

// stuckOrders lists those on which every app hangs.
type stuckOrders []int

func (w *world) stick(order int, span time.Duration) {
	w.trace("order %d is stuck for %s", order, span)
	w.stuck = append(w.stuck, order)
	w.after(span, func() {
		w.stuck = slices.DeleteFunc(w.stuck, func(other int) bool { return other == order })
	})
}

func (s stuckOrders) holds(m *message) bool { return slices.Contains(s, m.order) }

func (stuckOrders) settleLater(d *delivery) {
	a := d.app
	a.after(100*ms, func() {
		if !d.settled && a.stuck.holds(d.message) {
			a.stuck.settleLater(d)
		} else {
			a.settle(d, consumerpool.Acked)
		}
	})
}

// noteCramped goes by the model's windows, which never grow.
func (p *pool) noteCramped() {
	for _, set := range p.Sets() {
		for _, shard := range set.Shards {
			if r := p.readers[shard]; r != nil && r.subscription.unacked == r.subscription.prefetch {
				shard.Cramped(p.member.now())
			}
		}
	}
}

func (p *pool) Identify(m *consumerpool.Message) string {
	return p.sources[m].message.identity()
}

func (p *pool) MakeSide(s *consumerpool.Subscription, _ *consumerpool.Message, request consumerpool.SideRequest) {
	m, r := p.member, p.readers[s.Shard()]
	action := reconcile.SetAside(m.layout(), &r.shards, r.sink.(*poolSink).key, "", request)
	m.spawn(func(t *task) {
		_, err := t.act(action)
		s.SideMade(request.Key, err == nil, t.now())
	})
}

func (t *task) makeSide(side layout.Side) error {
	g := &side.Generation
	g.ID = string(routing.MarkBare) + t.newName("side")
	g.Base, g.Prefetch = routing.Stem(queueName)+g.ID, t.policy.Prefetch
	t.judge.tally["side queues"]++
	return t.runWith((*reconcile.SideMaking)(&side), t.act)
}

func (m *member) side(id string) *layout.Side {
	return &m.sides[slices.IndexFunc(m.sides, func(side layout.Side) bool { return side.ID() == id })]
}

func (p *pool) OpenSide(side string) { p.member.tell(layout.SideOpen.Of(side)) }

func (p *pool) CutSide(id string) {
	script := reconcile.CutSide(p.member.side(id))
	p.member.spawn(func(t *task) { t.run(script) })
}

// Copy may store a part of the batch, and may lose the confirms.
func (p *pool) Copy(s *consumerpool.Subscription, side string, batch []*consumerpool.Message) {
	m, key, name := p.member, batch[0].Key, p.member.side(side).Generation.ShardName(0)
	var copies []entry
	for _, pooled := range batch {
		m.judge.forwarded(p.sources[pooled])
		copies = append(copies, entry{message: p.sources[pooled].message, carriesFlag: pooled.Redelivered})
	}
	arriving := len(copies)
	if m.mishap(0.05) {
		arriving = m.IntN(len(copies))
	}
	confirmed := 0
	m.request(&m.fromBroker, func() error {
		if q := m.broker.queues[name]; q != nil && !q.cut {
			for _, e := range copies[:arriving] {
				m.judge.tally["copies"]++
				q.append(e)
			}
			confirmed = arriving
		}
		return nil
	}, func(err error) {
		if err != nil {
			confirmed = 0
		}
		for _, e := range copies[confirmed:] {
			e.message.duplicated = true
		}
		s.Copied(key, confirmed, len(copies)-confirmed, m.now())
	})
}

// findSideEnd carries out reconcile.FindSideEnd.
func (t *task) findSideEnd(side *layout.Side) {
	p := t.openPump(side.Shards(), 0)
	defer p.Close(0)
	p.FindEnd()
	if t.await(pumpPatience, p.hasNews) && p.isEmpty() {
		_ = t.append(layout.SideRead.Of(side.ID()))
	}
}
