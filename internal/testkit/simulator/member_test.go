package simulator

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

const (
	tickInterval = 100 * ms
	// A sidecar gives up its connections after one silent heartbeat. The broker takes more than two.
	heartbeat      = 2 * second
	brokerPatience = 5 * second
	stopGrace      = 10 * second
)

// member is one process that follows the control log: a sidecar, or a command.
type member struct {
	*world
	name                   string
	isCommand, supersedes  bool
	dead, frozen, stopping bool
	// disconnected says that the broker takes no more requests from it.
	disconnected bool
	// postponed holds what reached it while it was frozen.
	postponed []func()

	toBroker, fromBroker, fromLog link
	state                         *layout.State
	sides                         []layout.Side

	readers   []*reader
	consumers *pool
	apps      []*app
	forwarder *forwarder
	writer    writer
	gossip    gossip

	change              reconcile.Change
	swap                reconcile.Swap
	takeOver            reconcile.TakeOver
	endingSides         reconcile.Sides
	findingEnds, moving bool
}

func (w *world) startMember(kind string) *member {
	m := &member{world: w, name: w.newName(kind), state: w.log.fold.State, sides: w.log.fold.State.Sides()}
	m.consumers, m.forwarder = newPool(m, true), newForwarder(m)
	m.writer.links = map[string]*link{}
	w.members = append(w.members, m)
	w.trace("%s starts", m.name)
	return m
}

func (w *world) startSidecar() *member {
	m := w.startMember("sidecar")
	m.follow()
	m.register()
	if l := m.layout(); l == nil || len(l.Groups) == 0 {
		// The pool's one group is known to the log from its first consumer on.
		m.after(second, func() { m.tell(layout.AddGroup{Queue: queueName}) })
	}
	m.every(tickInterval, m.tick)
	m.every(second, m.savePositions)
	m.every(second, m.spread)
	m.every(publishInterval, m.publishSome)
	m.startUpkeep()
	return m
}

// do runs something in the process, and then lets the consumer pools act on it.
func (m *member) do(work func()) {
	switch {
	case m.dead:
	case m.frozen:
		m.postponed = append(m.postponed, work)
	default:
		work()
		m.consumers.Advance(m.now())
		m.forwarder.Advance(m.now())
	}
}

func (m *member) after(delay time.Duration, work func()) {
	m.world.after(delay, func() { m.do(work) })
}

func (m *member) every(interval time.Duration, work func()) {
	var round func()
	round = func() {
		work()
		m.after(interval, round)
	}
	m.after(m.upTo(interval), round)
}

func (m *member) layout() *layout.Layout { return m.state.Layouts[queueName] }

func (m *member) adopt(state *layout.State, sides []layout.Side) {
	previous, previousSides := m.layout(), m.sides
	m.state, m.sides = state, sides
	if m.layout() != previous || len(previousSides)+len(m.sides) > 0 {
		m.follow()
	}
}

// follow brings the readers in line with the product's plans.
func (m *member) follow() {
	l := m.layout()
	if l == nil || m.isCommand {
		return
	}
	group := reconcile.Group{Member: m.name, Suspended: m.stopping, Sides: m.sides}
	for _, a := range m.apps {
		group.Prefetch += a.window()
	}
	m.consumers.Follow(reconcile.ConsumerPlan(l, group))
	pace := reconcile.PaceOf(l, reconcile.Forwarder{Allowance: layout.Unlimited, HasConsumers: len(m.apps) > 0})
	m.forwarder.Follow(reconcile.ForwarderPlan(l, pace, m.stopping))
}

func (m *member) tick() {
	m.consumers.Tick(m.now())
	m.consumers.noteCramped()
	m.forwarder.Tick(m.now())
	m.judge.watchPauses(m)
	if m.stopping && len(m.readers) == 0 && !slices.ContainsFunc(m.consumers.Sets(), (*consumerpool.ShardSet).Reading) && len(m.writer.unconfirmed) == 0 {
		m.tell(layout.Gone{Writers: []string{m.writer.name}})
		m.exit()
	}
}

func (m *member) savePositions() {
	for _, r := range m.readers {
		r.savePosition()
	}
}

func (m *member) loseReaders() {
	for _, r := range m.readers {
		r.lose()
	}
	m.loseRegistrations()
}

// exit ends the process at once, as a crash does.
func (m *member) exit() {
	m.trace("%s is gone", m.name)
	m.dead = true
	m.cutLinks(anyLink)
	m.loseReaders()
	m.members = slices.DeleteFunc(slices.Clone(m.members), func(other *member) bool { return other == m })
	m.world.after(m.upTo(10*ms), func() {
		m.disconnected = true
		m.loseLifeQueue()
	})
}

// stop is SIGTERM.
func (m *member) stop() {
	m.trace("%s stops", m.name)
	m.do(func() {
		m.stopping = true
		m.follow()
		m.after(stopGrace/2, m.consumers.WriteOffLoans)
		m.after(stopGrace, m.exit)
	})
}

func (m *member) freeze(span time.Duration) {
	if m.frozen {
		return
	}
	m.trace("%s freezes for %s", m.name, span)
	m.frozen = true
	if span > linkPatience {
		m.cutLinks(anyLink)
	}
	if span > brokerPatience {
		m.world.after(brokerPatience, func() {
			m.loseReaders()
			m.loseLifeQueue()
		})
	}
	m.world.after(span, func() { m.thaw(span > heartbeat) })
}

func (m *member) thaw(silentTooLong bool) {
	m.trace("%s thaws", m.name)
	m.frozen = false
	if silentTooLong && !m.dead {
		m.loseReaders()
		m.register()
	}
	postponed := m.postponed
	m.postponed = nil
	for _, work := range postponed {
		m.do(work)
	}
}
