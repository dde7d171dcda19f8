package simulator

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// temper is how an app treats its messages.
type temper int

const (
	prompt temper = iota
	slow
	// batching acks when its prefetch is full, or after a second.
	batching
	// failing requeues and rejects.
	failing
	// hoarding now and then holds a message for longer than a hand-over waits.
	hoarding
	tempers
)

// delivery is a message in an app's hands.
type delivery struct {
	source
	app    *app
	pooled *consumerpool.Message
	// returned says that the app settled it by giving it back.
	settled, returned bool
}

// lost reports whether the broker has dropped whoever made the delivery. A borrower outlasts the reader that lent.
func (d *delivery) lost() bool {
	if d.loan != nil {
		return d.loan.dropped
	}
	return d.reader.lost
}

// app is one consumer behind a sidecar.
type app struct {
	*member
	consumer consumerpool.Consumer
	temper   temper
	held     []*delivery
}

func (m *member) addApp() {
	a := &app{member: m, temper: temper(m.IntN(int(tempers)))}
	a.consumer = consumerpool.Consumer{Outlet: a, Prefetch: pick(m.world, 0, 1, 4, 10)}
	m.do(func() {
		m.trace("%s gains an app of temper %d", m.name, a.temper)
		m.apps = append(m.apps, a)
		m.consumers.Attach(&a.consumer)
		m.follow()
	})
}

// dropApp cancels a consumer, which settles what it has unless it crashes.
func (m *member) dropApp(crashes bool) {
	m.do(func() {
		if len(m.apps) == 0 {
			return
		}
		a := m.apps[0]
		m.apps = m.apps[1:]
		m.trace("%s loses an app (crash: %t)", m.name, crashes)
		m.consumers.Detach(&a.consumer, m.now())
		m.follow()
		for outcome := consumerpool.Crashed; crashes && len(a.held) > 0; outcome = consumerpool.Returned {
			a.settle(a.held[0], outcome)
		}
	})
}

func (a *app) window() int { return cmp.Or(a.consumer.Prefetch, layout.ExternalPrefetch) }

func (a *app) Offer(m *consumerpool.Message) bool {
	if a.mishap(0.02) {
		a.after(a.upTo(100*ms), func() { a.consumers.Resume(&a.consumer) })
		return false
	}
	d := &delivery{source: a.consumers.sources[m], app: a, pooled: m}
	a.held = append(a.held, d)
	a.judge.delivered(d)
	work, outcome := a.upTo(10*ms), consumerpool.Acked
	switch {
	case a.stuck.holds(d.message):
		a.stuck.settleLater(d)
		return true
	case a.temper == batching:
		a.awaitBatch(d)
		return true
	case !a.rough:
	case a.temper == slow:
		work = a.upTo(500 * ms)
	case a.temper == failing && a.chance(0.3):
		outcome = pick(a.world, consumerpool.Requeued, consumerpool.Requeued, consumerpool.Rejected)
	case a.temper == hoarding && a.chance(0.05):
		work = a.upTo(3 * handoverTimeout)
	}
	a.after(work, func() { a.settle(d, outcome) })
	return true
}

func (a *app) awaitBatch(d *delivery) {
	var wait time.Duration
	if len(a.held) != a.consumer.Prefetch {
		wait = second
	}
	a.after(wait, func() {
		for acks := !d.settled; acks && len(a.held) > 0; {
			a.settle(a.held[0], consumerpool.Acked)
		}
	})
}

func (a *app) settle(d *delivery, outcome consumerpool.Outcome) {
	if d.settled {
		return
	}
	a.held = slices.DeleteFunc(a.held, func(other *delivery) bool { return other == d })
	a.judge.settled(d, outcome)
	a.consumers.Settle(consumerpool.Settlement{Message: d.pooled, Outcome: outcome}, a.now())
}

// addBypasser connects a consumer straight to the real queue, if there is one.
func (w *world) addBypasser() {
	q := w.broker.queues[queueName]
	if q == nil {
		return
	}
	w.trace("a consumer bypasses the sidecars")
	s := &subscription{prefetch: pick(w, 1, 10)}
	s.deliver = func(batch []entry) {
		for _, e := range batch {
			w.after(w.upTo(200*ms), func() {
				if slices.Contains(w.bypassers, s) {
					e.message.done = true
					q.ack(s, e.offset)
				}
			})
		}
	}
	w.bypassers, q.ordinary, w.judge.mayGiveWay = append(w.bypassers, s), append(q.ordinary, s), true
	q.dispatch()
}

func (w *world) dropBypassers() {
	for _, s := range w.bypassers {
		w.trace("a consumer that bypassed the sidecars leaves")
		w.broker.queues[queueName].leave(s, math.MaxUint64)
	}
	w.bypassers = nil
}
