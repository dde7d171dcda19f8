package simulator

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	publishInterval = 200 * ms
	orders          = 24
	noKey           = -1
)

var byOrder, byBuyer, byRegion = keyNamed("order"), keyNamed("buyer"), keyNamed("region")

func keyNamed(header string) routing.Key {
	source, err := routing.ParseKeySource("header:" + header)
	if err != nil {
		panic(err)
	}
	return routing.Key{source}
}

// message is about one order. Every key follows from the order, so the messages
// of an order must keep their sequence under any layout.
type message struct {
	// publisher is nil for one that uses no sidecar.
	publisher     *member
	number, order int
	history
}

func (m *message) String() string { return fmt.Sprintf("message %d of order %d", m.number, m.order) }

func (m *message) keyBy(key routing.Key) string {
	switch {
	case key.Equal(byBuyer):
		return strconv.Itoa(m.order / 3)
	case key.Equal(byRegion):
		return strconv.Itoa(m.order % 7)
	}
	return strconv.Itoa(m.order)
}

func (m *message) hashBy(key routing.Key) uint64 { return uint64(routing.Hash(m.keyBy(key))) + 1 }
func (m *message) identity() string              { return strconv.Itoa(m.number) }

// burst makes a few messages of one order, which is what a hand-over or a change can get wrong.
func (w *world) burst(publisher *member) (messages []*message) {
	order := w.IntN(orders)
	if len(w.stuck) > 0 && w.chance(0.5) {
		order = pick(w, w.stuck...)
	}
	for range 1 + w.IntN(2) {
		messages = append(messages, w.judge.newMessage(publisher, order))
	}
	return messages
}

// publishOutside is a publisher with no sidecar, whose messages all take the inlet.
func (w *world) publishOutside() {
	if w.publishing {
		for _, m := range w.burst(nil) {
			w.broker.route(m)
		}
	}
	w.after(w.upTo(2*publishInterval), w.publishOutside)
}

// writer is a sidecar's publishing side.
type writer struct {
	name    string
	earlier []string
	// An idle one publishes nothing.
	registered, idle bool
	// unconfirmed holds, for each publish on its way, the generation that was current when it left.
	unconfirmed []string
	links       map[string]*link
}

// register takes a new name and a new life queue, as a new connection to the log does.
func (m *member) register() {
	if m.isCommand {
		return
	}
	m.loseLifeQueue()
	w := &m.writer
	if w.name != "" {
		w.earlier = append(w.earlier, w.name)
	}
	w.name, w.registered = layout.WriterName(m.name, m.serial, heartbeat), false
	m.serial++
	m.log.alive[w.name] = true
	name := w.name
	m.send(layout.Register{Writer: name, Gone: slices.Clone(w.earlier)}, func(err error) {
		switch {
		case w.name != name:
		case err != nil:
			m.register()
		default:
			w.earlier, w.registered = nil, true
		}
	})
}

func (m *member) loseLifeQueue() {
	if m.log.alive[m.writer.name] && m.mishap(0.1) {
		m.trace("the life queue of %s leaks", m.writer.name)
		m.judge.tally["leaks"]++
		m.log.leaked[m.writer.name] = true
	}
	delete(m.log.alive, m.writer.name)
}

func (m *member) generationID() string {
	if l := m.layout(); l != nil {
		return l.Generation.ID
	}
	return ""
}

func (m *member) publishSome() {
	if !m.publishing || m.writer.idle || !m.writer.registered || m.stopping {
		return
	}
	l := m.layout()
	if l != nil && l.Unsharding() && len(l.AwaitedWriters()) > 0 {
		// A publish waits until every forwarder knows that the queue is an ordinary one.
		return
	}
	straight := l != nil && !l.Generation.Traits().External && (l.Kind == routing.KindQueue || m.state.IsHashed(l))
	if l != nil && l.Generation.Traits().External && m.view().Unconfirmed {
		// A channel lets its straight publishes arrive before one takes the real queue.
		return
	}
	for _, message := range m.burst(m) {
		if straight {
			m.publishToShard(entry{message: message}, func(bool) {})
		} else {
			m.publish(message, "", func() bool { m.broker.route(message); return true }, func(bool) {})
		}
	}
}

func (m *member) publishToShard(e entry, confirmed func(stored bool)) {
	g, writer := &m.layout().Generation, m.writer.name
	name := g.ShardName(g.Placement().Shard(e.message.keyBy(g.Key)))
	m.publish(e.message, name, func() bool {
		shard := m.broker.queues[name]
		if shard != nil && !shard.cut {
			m.judge.reachesShard(e.message, g, writer)
			shard.append(e)
			return true
		}
		m.judge.tally["refusals"]++
		if m.log.alive[writer] {
			m.fail(noLoss, "%s published to %s, which takes no more", m.name, name)
		}
		return false
	}, confirmed)
}

// publish keeps order on the way to one destination only.
func (m *member) publish(message *message, destination string, arrive func() (stored bool), confirmed func(bool)) {
	w, way := &m.writer, m.linkTo(destination)
	if m.mishap(0.02) {
		way.stall(m.world, m.upTo(3*second))
	}
	generation := m.generationID()
	w.unconfirmed = append(w.unconfirmed, generation)
	way.send(m.world, func() {
		late := m.judge.arrives(message, generation, m)
		stored := arrive()
		m.after(m.upTo(4*ms), func() {
			m.verify(generation, func(inTime bool) {
				if late && stored && inTime {
					m.fail(inOrder, "%s was late, and %s confirmed it", message, m.name)
				}
				at := slices.Index(w.unconfirmed, generation)
				w.unconfirmed = slices.Delete(w.unconfirmed, at, at+1)
				confirmed(stored && inTime)
			})
		})
	})
}

// verify says whether a confirm counts. With no lease, the member first reads the control log to its end.
func (m *member) verify(generation string, then func(inTime bool)) {
	judge := func() { then(generation == "" || m.layout().Awaits(generation, m.name)) }
	if m.writer.registered && m.log.alive[m.writer.name] {
		judge()
	} else {
		m.fromLog.send(m.world, func() { m.do(judge) })
	}
}

func (m *member) linkTo(destination string) *link {
	if m.writer.links[destination] == nil {
		m.writer.links[destination] = &link{}
	}
	return m.writer.links[destination]
}

// slowDown delays what the sidecar publishes to each shard by a random time up to a limit.
func (m *member) slowDown(limit time.Duration) {
	l := m.layout()
	if l == nil {
		return
	}
	for _, name := range l.Generation.ShardNames() {
		m.linkTo(name).stall(m.world, m.upTo(limit+1))
	}
}
