package simulator

import (
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	tickInterval    = 100 * ms
	handoverTimeout = 2 * second
	// A sidecar gives up its connections after one silent heartbeat. The broker
	// takes more than two.
	heartbeat      = 2 * second
	brokerPatience = 5 * second
	stopGrace      = 10 * second
)

// origin is what a consumerpool.Message stands for.
type origin struct {
	message *message
	reader  *reader
}

// feed is the source of a unit.
type feed struct {
	generation routing.Generation
	key        routing.Key
}

// sidecar is one process. A command is one that has no apps.
type sidecar struct {
	*world
	name                 string
	command              bool
	dead, frozen, cutOff bool
	stopping             bool
	// postponed holds what reached it while it was frozen.
	postponed []func()

	state   *layout.State
	group   *consumerpool.Group
	readers []*reader
	read    map[*consumerpool.Message]origin
	apps    []*app

	gossip gossip
	writer writer
	// toLog and fromLog also carry the changes of topology.
	toLog, fromLog link
	// answered says that a command knows whether its change has opened.
	answered bool
}

func (w *world) start(command bool) *sidecar {
	s := &sidecar{world: w, name: w.name("sidecar"), command: command, read: map[*consumerpool.Message]origin{}}
	s.group = consumerpool.NewGroup(consumerpool.Settings{Self: s.name, Order: w.order, HandoverTimeout: handoverTimeout}, s)
	s.group.Retries.Delay = w.retryDelay
	w.sidecars = append(w.sidecars, s)
	w.trace("%s starts (command: %t)", s.name, command)
	s.adopt(w.log.fold.State)
	s.every(tickInterval, s.tick)
	s.every(second, s.savePositions)
	if command {
		s.every(250*ms, s.keepUp)
		return s
	}
	s.every(second, s.keepUp)
	s.every(second, s.spread)
	s.every(publishInterval, s.publishSome)
	s.register()
	return s
}

// do runs something in the process, and then lets the group act, as the engine does.
func (s *sidecar) do(work func()) {
	switch {
	case s.dead:
	case s.frozen:
		s.postponed = append(s.postponed, work)
	default:
		work()
		s.group.Advance(s.now())
	}
}

func (s *sidecar) after(delay time.Duration, work func()) {
	s.world.after(delay, func() { s.do(work) })
}

func (s *sidecar) every(interval time.Duration, work func()) {
	var round func()
	round = func() {
		work()
		s.after(interval, round)
	}
	s.after(s.upTo(interval), round)
}

func (s *sidecar) layout() *layout.Layout { return s.state.Layouts[queueName] }

func feedOf(unit *consumerpool.Unit) *feed { return unit.Source.(*feed) }

func (s *sidecar) unitFor(g *routing.Generation) *consumerpool.Unit {
	for _, unit := range s.group.Units() {
		if unit.Key == g.ID {
			return unit
		}
	}
	unit := s.group.AddUnit(g.ID, g.Shards)
	unit.Source = &feed{generation: *g, key: g.Key}
	return unit
}

// adopt follows a new state of the control log.
func (s *sidecar) adopt(state *layout.State) {
	s.state = state
	l := s.layout()
	if l == nil {
		return
	}
	for _, unit := range s.group.Units() {
		for _, shard := range unit.Shards {
			shard.SetGate(false)
		}
	}
	if l.Old != nil {
		s.followOld(l)
	}
	for i, open := range s.parts.gates(l) {
		s.unitFor(&l.Generation).Shards[i].SetGate(open)
	}
	s.announceSwitch()
}

func (s *sidecar) followOld(l *layout.Layout) {
	unit := s.unitFor(&l.Old.Generation)
	f := feedOf(unit)
	rekeyed := l.Old.Finer && !f.key.Equal(l.Generation.Key)
	for i, shard := range unit.Shards {
		duty := l.Old.Duty("", i)
		shard.SetGate(duty.Open)
		shard.WantEnd(duty.Round)
		if rekeyed {
			f.key = l.Generation.Key
			shard.Restart()
		}
	}
}

func (s *sidecar) tick() {
	for _, unit := range s.group.Units() {
		live := slices.ContainsFunc(s.layout().Generations(), func(g *routing.Generation) bool { return g.ID == unit.Key })
		if !live && !unit.Reading() {
			s.group.RemoveUnit(unit)
			break
		}
	}
	s.group.Tick(s.now())
	s.judge.watchPauses(s)
	if s.stopping && len(s.readers) == 0 && len(s.writer.unconfirmed) == 0 {
		s.resign()
	}
}

func (s *sidecar) savePositions() {
	for _, r := range s.readers {
		if r.stream {
			r.savePosition()
		}
	}
}

func (s *sidecar) Open(subscription *consumerpool.Subscription) backend.Reader {
	shard := subscription.Shard()
	f := feedOf(shard.Unit)
	r := &reader{
		world: s.world, sidecar: s, subscription: subscription, key: f.key,
		name: f.generation.ShardName(shard.Index), stream: f.generation.Backend == routing.Stream,
	}
	s.readers = append(s.readers, r)
	r.subscribe()
	return s.parts.reader(r)
}

func (s *sidecar) CameBack(m *consumerpool.Message, outcome consumerpool.Outcome) time.Duration {
	if outcome.Blames() {
		m.Failures++
	}
	return 0
}

func (s *sidecar) Bury(*consumerpool.Message) bool { return false }

func (s *sidecar) Freed(m *consumerpool.Message, _ bool) { delete(s.read, m) }

func (s *sidecar) Emptied(shard *consumerpool.Shard, round int) {
	s.append(layout.Read{Ref: layout.Ref{Queue: queueName, Generation: shard.Unit.Key}, Round: round, Shards: []int{shard.Index}}, nil)
}

// loseReaders breaks the readers' connection. Each end learns of it in its own time.
func (s *sidecar) loseReaders() {
	for _, r := range s.readers {
		r.lost = true
		s.world.after(s.upTo(10*ms), func() { r.end(errLost) })
	}
}

func (s *sidecar) crash() {
	s.trace("%s crashes", s.name)
	s.loseReaders()
	s.exit()
}

func (s *sidecar) exit() {
	s.dead = true
	s.sidecars = slices.DeleteFunc(slices.Clone(s.sidecars), func(other *sidecar) bool { return other == s })
	s.world.after(s.upTo(10*ms), func() {
		s.cutOff = true
		s.loseLife()
	})
}

func (s *sidecar) loseLife() {
	maps.DeleteFunc(s.log.alive, func(_ string, owner *sidecar) bool { return owner == s })
}

// stop is SIGTERM.
func (s *sidecar) stop() {
	s.trace("%s stops", s.name)
	s.do(func() {
		s.stopping = true
		s.group.Suspend(true)
		s.after(stopGrace, s.crash)
	})
}

func (s *sidecar) resign() {
	s.append(layout.Gone{Writers: []string{s.writer.name}}, nil)
	s.exit()
}

func (s *sidecar) freeze(span time.Duration) {
	if s.frozen {
		return
	}
	s.trace("%s freezes for %s", s.name, span)
	s.frozen = true
	if span > brokerPatience {
		s.world.after(brokerPatience, func() {
			s.loseReaders()
			s.loseLife()
		})
	}
	s.world.after(span, func() { s.thaw(span > heartbeat) })
}

func (s *sidecar) thaw(silentTooLong bool) {
	s.trace("%s thaws", s.name)
	s.frozen = false
	if silentTooLong && !s.dead {
		s.loseReaders()
		s.register()
	}
	postponed := s.postponed
	s.postponed = nil
	for _, work := range postponed {
		s.do(work)
	}
}
