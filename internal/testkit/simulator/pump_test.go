package simulator

import (
	"errors"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

// pumpPatience keeps a shard that another reader has from holding up a job for good.
const pumpPatience = 5 * second

// pump reads one shard for a job of the member's own, with no consumer behind it.
type pump struct {
	*reader
	unread             []entry
	active, reachedEnd bool
}

func (m *member) openPump(shards backend.Shards, shard int) *pump {
	p := &pump{}
	p.reader = m.openReader(shards, shard, p)
	return p
}

func (*pump) Subscribed()             {}
func (*pump) closed(error)            {}
func (p *pump) ReachedEnd()           { p.reachedEnd = true }
func (p *pump) deliver(batch []entry) { p.active, p.unread = true, append(p.unread, batch...) }
func (p *pump) hasNews() bool         { return p.reachedEnd || len(p.unread) > 0 || p.finished }
func (p *pump) isEmpty() bool         { return p.reachedEnd && len(p.unread) == 0 }

// findEnds carries out reconcile.FindEnds.
func (t *task) findEnds(wanted layout.Read) {
	l := t.layout()
	isOver := func() bool { return !t.layout().IsLeaving(wanted.Generation, wanted.Round) }
	if isOver() {
		return
	}
	searching := len(wanted.Shards)
	for _, shard := range wanted.Shards {
		t.spawn(func(t *task) {
			p, found := t.openPump(l.ShardsOf(&l.Leaving(wanted.Generation).Generation), shard), wanted
			p.FindEnd()
			found.Shards = []int{shard}
			t.await(pumpPatience, func() bool { return p.hasNews() || isOver() })
			if p.isEmpty() && (p.Fresh() || !p.shards.RealQueue) {
				t.judge.toldEnd(p.reader)
				// What fails is tried again at the change's next turn.
				_ = t.append(found)
			}
			p.Close(0)
			searching--
		})
	}
	t.await(2*pumpPatience, func() bool { return searching == 0 })
}

// mover carries out the actions of a reconcile.Move.
type mover struct {
	*task
	shard, realQueue *pump
}

// moveBacklog carries out reconcile.MoveBacklog.
func (t *task) moveBacklog() {
	m := &mover{task: t}
	_ = t.runWith(&reconcile.Move{}, m.act)
	for _, p := range []*pump{m.realQueue, m.shard} {
		if p != nil {
			p.Close(0)
		}
	}
}

func (m *mover) act(action reconcile.Action) (_ reconcile.Observation, err error) {
	switch a := action.(type) {
	case reconcile.Pause:
		m.sleep(time.Duration(a))
	case reconcile.HoldShard:
		m.shard = m.openPump(a.Source, a.Shard)
		if a.Patience > 0 && !m.await(a.Patience, func() bool { return m.shard.active }) {
			return reconcile.ShardAttended{}, nil
		}
	case reconcile.MoveShard:
		m.judge.tally["moves"]++
		var due string
		err = m.move(m.shard, func(moved *message) string {
			due = a.Behind.Passing(moved.hashBy, moved.identity)
			if due != "" {
				return ""
			}
			return queueName
		})
		m.shard.Close(0)
		if errors.Is(err, errStopped) {
			return reconcile.SideIsDue(due), nil
		}
	case reconcile.HoldRealQueue:
		// The reader's first news comes behind the control log's.
		m.realQueue = m.openPump(a.Source, 0)
		if !m.await(pumpPatience, func() bool { return m.realQueue.active }) {
			err = errNoAnswer
		}
	case reconcile.EmptyRealQueue:
		m.judge.tally["emptied real queues"]++
		err = m.move(m.realQueue, func(moved *message) string { return a.To.ShardName(a.To.Placement().Shard(moved.keyBy(a.To.Key))) })
	case reconcile.ReleaseRealQueue:
		m.realQueue.Close(0)
	default:
		return m.task.act(action)
	}
	return nil, err
}

var errStopped = errors.New("a message has no destination yet")

// move republishes what a pump reads, up to its end or a message with no destination, for as long as the queue is being unsharded.
func (m *mover) move(p *pump, destination func(*message) string) error {
	p.FindEnd()
	for m.await(pumpPatience, p.hasNews) && len(p.unread) > 0 && p.Fresh() && m.layout().Unsharding() {
		batch, refused := p.unread, false
		p.unread = nil
		var destinations []string
		for i := 0; i < len(batch) && !slices.Contains(destinations, ""); i++ {
			destinations = append(destinations, destination(batch[i].message))
		}
		stop := slices.Index(destinations, "")
		if stop >= 0 {
			batch = batch[:stop]
		}
		err := m.alter(func() {
			for i, e := range batch {
				// A move that fails is made again, so moved messages are not checked for repeats.
				e.message.duplicated = true
				to := m.broker.queues[destinations[i]]
				refused = refused || to == nil || to.cut
				if !refused {
					to.append(entry{message: e.message, redelivered: e.redelivered})
				}
			}
		})
		if err != nil || refused {
			return errNoAnswer
		}
		for _, e := range batch {
			p.Ack([]uint64{e.offset})
		}
		if stop >= 0 {
			return errStopped
		}
	}
	if !p.isEmpty() {
		return errNoAnswer
	}
	return nil
}
