package simulator

import (
	"slices"
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	publishInterval = 150 * ms
	orders          = 24
	noKey           = -1
)

// message is about one order. Every key follows from the order, so the messages
// of an order must keep their sequence under any layout.
type message struct {
	publisher     *sidecar
	number, order int

	confirmed, done bool
	// last is the latest delivery to an app.
	last *delivery
}

func keyNamed(header string) routing.Key {
	source, err := routing.ParseKeySource("header:" + header)
	if err != nil {
		panic(err)
	}
	return routing.Key{source}
}

var byBuyer, byRegion = keyNamed("buyer"), keyNamed("region")

func (m *message) keyBy(key routing.Key) string {
	switch {
	case key.Equal(byBuyer):
		return strconv.Itoa(m.order / 3)
	case key.Equal(byRegion):
		return strconv.Itoa(m.order % 7)
	}
	return strconv.Itoa(m.order)
}

// writer is a sidecar's publishing side.
type writer struct {
	name       string
	registered bool
	// unconfirmed holds the generation of each publish on its way.
	unconfirmed []string
	switched    string
	links       map[string]*link
}

// register takes a new name, in place of the one whose life queue is lost.
func (s *sidecar) register() {
	if s.command {
		return
	}
	previous, name := s.writer.name, s.world.name("writer")
	s.log.alive[name] = s
	s.writer.name, s.writer.registered, s.writer.switched = name, false, ""
	s.append(layout.Register{Writer: name, Gone: []string{previous}}, func(error) {
		s.writer.registered = s.writer.name == name
		delete(s.log.alive, previous)
	})
}

func (s *sidecar) route() *routing.Generation {
	if l := s.layout(); l != nil {
		return &l.Generation
	}
	return &plainQueue
}

func (s *sidecar) publishSome() {
	if !s.publishing || !s.writer.registered || s.stopping {
		return
	}
	// Bursts of one order are what a hand-over or a switch can get wrong.
	order, g := s.IntN(orders), s.route()
	for range 1 + s.IntN(2) {
		m := s.judge.newMessage(s, order)
		s.publish(m, g, g.ShardName(g.Placement().Shard(m.keyBy(g.Key))))
	}
}

func (s *sidecar) publish(m *message, g *routing.Generation, name string) {
	w := &s.writer
	if w.links == nil {
		w.links = map[string]*link{}
	}
	if w.links[name] == nil {
		w.links[name] = &link{}
	}
	if s.rough && s.chance(0.02) {
		// The shard's node stalls.
		w.links[name].busyUntil = max(w.links[name].busyUntil, s.elapsed+s.upTo(3*second))
	}
	w.unconfirmed = append(w.unconfirmed, g.ID)
	w.links[name].send(s.world, func() {
		if shard := s.broker.shards[name]; shard != nil && !shard.cut && !s.cutOff {
			m.confirmed = true
			shard.append(&entry{message: m})
		} else if !s.dead {
			s.fail(noLoss, "%s published to %s, which takes no more", s.name, name)
		}
		s.after(s.upTo(4*ms), func() {
			at := slices.Index(w.unconfirmed, g.ID)
			w.unconfirmed = slices.Delete(w.unconfirmed, at, at+1)
			s.announceSwitch()
		})
	})
}

func (s *sidecar) announceSwitch() {
	l, w := s.layout(), &s.writer
	if l == nil || l.Old == nil || !slices.Contains(l.Old.Writers, w.name) {
		return
	}
	if old := l.Old.Generation.ID; w.switched != old && s.parts.hasSwitched(w, old) {
		w.switched = old
		s.append(layout.Switched{Ref: layout.Ref{Queue: queueName, Generation: old}, Writer: w.name}, nil)
	}
}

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
	origin
	app     *app
	pooled  *consumerpool.Message
	settled bool
	// repeat says that an app had already finished with the message.
	repeat bool
}

// app is one consumer.
type app struct {
	*sidecar
	consumer consumerpool.Consumer
	temper   temper
	held     []*delivery
}

func (s *sidecar) addApp() {
	a := &app{sidecar: s, temper: temper(s.IntN(int(tempers)))}
	a.consumer = consumerpool.Consumer{Outlet: a, Prefetch: pick(s.world, 0, 1, 4, 10)}
	s.do(func() {
		s.trace("%s gains an app of temper %d", s.name, a.temper)
		s.apps = append(s.apps, a)
		s.group.Attach(&a.consumer)
	})
}

// dropApp cancels a consumer, which settles what it has unless it crashes.
func (s *sidecar) dropApp(crashes bool) {
	s.do(func() {
		if len(s.apps) == 0 {
			return
		}
		a := s.apps[0]
		s.apps = s.apps[1:]
		s.trace("%s loses an app (crash: %t)", s.name, crashes)
		s.group.Detach(&a.consumer, s.now())
		for outcome := consumerpool.Crashed; crashes && len(a.held) > 0; outcome = consumerpool.Returned {
			a.settle(a.held[0], outcome)
		}
	})
}

func (a *app) Offer(m *consumerpool.Message) bool {
	if a.rough && a.chance(0.02) {
		a.after(a.upTo(100*ms), func() { a.group.Resume(&a.consumer) })
		return false
	}
	d := &delivery{origin: a.read[m], app: a, pooled: m}
	a.held = append(a.held, d)
	a.judge.delivered(d)
	work, outcome := a.upTo(10*ms), consumerpool.Acked
	switch {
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
	a.group.Settle(consumerpool.Settlement{Message: d.pooled, Outcome: outcome}, a.now())
}
