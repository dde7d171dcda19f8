package simulator

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// pumpPatience keeps a shard that another reader has from holding up a job for good.
const pumpPatience = 5 * second

// pump reads one shard for a job of the member's own, with no consumer behind it.
type pump struct {
	*reader
	unread     []entry
	reachedEnd bool
}

func (m *member) openPump(shards backend.Shards, shard int) *pump {
	p := &pump{}
	p.reader = m.openReader(shards, shard, p)
	p.FindEnd()
	return p
}

func (*pump) Subscribed()             {}
func (*pump) closed(error)            {}
func (p *pump) ReachedEnd()           { p.reachedEnd = true }
func (p *pump) deliver(batch []entry) { p.unread = append(p.unread, batch...) }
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
			p, found := t.openPump(l.ShardsOf(&l.Old.Generation), shard), wanted
			found.Shards = []int{shard}
			t.await(pumpPatience, func() bool { return p.hasNews() || isOver() })
			if p.isEmpty() {
				// What fails is tried again at the change's next turn.
				_ = t.append(found)
			}
			p.Close(0)
			searching--
		})
	}
	t.await(2*pumpPatience, func() bool { return searching == 0 })
}

// moveBacklog carries out reconcile.MoveBacklog.
func (t *task) moveBacklog() {
	// The pause lets the consumers' readers show up.
	t.sleep(second)
	l := t.layout()
	if !l.Unsharding() || l.Old.Round() == 0 {
		return
	}
	shards, unfinished := l.ShardsOf(&l.Old.Generation), l.Old.Unfinished("")
	ref := layout.Ref{Queue: queueName, Generation: shards.ID}
	var backlogs []backend.Backlog
	err := t.look(func() { backlogs = t.broker.countShards(shards, unfinished) })
	if err != nil {
		return
	}
	if !l.Moving() {
		attended := slices.ContainsFunc(backlogs, func(b backend.Backlog) bool { return b.Readers > 0 })
		if !attended && slices.ContainsFunc(backlogs, func(b backend.Backlog) bool { return b.Messages > 0 }) {
			_ = t.append(layout.Force{Ref: ref})
		}
		return
	}
	for i, shard := range unfinished {
		moved := backlogs[i].Gone || t.moveShard(t.openPump(shards, shard))
		if moved {
			_ = t.append(layout.Read{Ref: ref, Round: l.Old.Round(), Shards: []int{shard}})
		}
	}
}

func (t *task) moveShard(p *pump) bool {
	defer p.Close(0)
	for t.await(pumpPatience, p.hasNews) && len(p.unread) > 0 && p.Fresh() {
		batch := p.unread
		p.unread = nil
		err := t.alter(func() {
			for _, e := range batch {
				// A move that fails is made again, so moved messages are not checked for repeats.
				e.message.duplicated = true
				t.broker.queues[queueName].append(entry{message: e.message, redelivered: e.redelivered})
			}
		})
		if err != nil {
			return false
		}
		for _, e := range batch {
			p.Ack([]uint64{e.offset})
		}
	}
	return p.isEmpty()
}
