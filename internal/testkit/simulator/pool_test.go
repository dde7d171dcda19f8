package simulator

import (
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

const handoverTimeout = 2 * second

// source is what a consumerpool.Message stands for.
type source struct {
	message *message
	reader  *reader
	offset  uint64
	// loan is nil unless the message was borrowed.
	loan *loanLink
}

// pool is the consumerpool.Host of a real group, for a member's apps or for its forwarder.
type pool struct {
	*consumerpool.Group
	member  *member
	sources map[*consumerpool.Message]source
	// readers has each shard's latest, and arriving stands for the loans of the grant at hand.
	readers  map[*consumerpool.Shard]*reader
	arriving []source
}

func newPool(m *member, lends bool) *pool {
	p := &pool{member: m, sources: map[*consumerpool.Message]source{}, readers: map[*consumerpool.Shard]*reader{}}
	settings := consumerpool.Settings{Self: m.name, HandoverTimeout: handoverTimeout}
	if lends {
		settings.Lending, settings.Siding = p, p
	}
	p.Group = consumerpool.NewGroup(settings, p)
	return p
}

func (*pool) Added(*consumerpool.ShardSet)            {}
func (*pool) Dropped(*consumerpool.ShardSet)          {}
func (*pool) Bury(*consumerpool.Message) bool         { return false }
func (p *pool) Freed(m *consumerpool.Message, _ bool) { delete(p.sources, m) }
func (p *pool) ClaimChanged()                         { p.member.rebalance() }

func (p *pool) Accuse(m *consumerpool.Message) {
	p.member.after(p.member.upTo(5*ms), func() { p.Accused(m) })
}

func (*pool) CameBack(m *consumerpool.Message, outcome consumerpool.Outcome) time.Duration {
	if outcome.Blames() {
		m.Failures++
	}
	return 0
}

func (p *pool) Emptied(shard *consumerpool.Shard, round int) {
	if shard.Set.IsSide {
		p.member.tell(layout.SideRead.Of(shard.Set.Source.ID))
		return
	}
	ref := layout.Ref{Queue: queueName, Generation: shard.Set.Source.ID}
	r := p.readers[shard]
	p.member.judge.toldEnd(r)
	p.member.tellWhile(layout.Read{Ref: ref, Round: round, Shards: []int{shard.Index}}, func() bool { return !r.shards.RealQueue || r.Fresh() && !r.closing })
}

func (p *pool) Open(subscription *consumerpool.Subscription) backend.Reader {
	shard := subscription.Shard()
	s := &poolSink{Subscription: subscription, pool: p}
	if p == p.member.consumers && !shard.Set.Source.Shared {
		s.key = shard.Set.Key
	}
	s.reader = p.member.openReader(shard.Set.Source, shard.Index, s)
	p.readers[shard] = s.reader
	if shard.Set.Source.External {
		return stoppingReader{s.reader}
	}
	return s.reader
}

// poolSink passes one reader's events to its subscription.
type poolSink struct {
	*consumerpool.Subscription
	pool   *pool
	reader *reader
	// key is nil where messages are dispatched without one.
	key routing.Key
}

func (s *poolSink) deliver(batch []entry) {
	s.Activated()
	for _, e := range batch {
		m := &consumerpool.Message{Delivery: backend.Delivery{ID: e.offset, Redelivered: e.redelivered || e.carriesFlag}, Offset: e.offset, PastReturns: !e.redelivered}
		if s.key != nil && e.message.order != noKey {
			m.Key = e.message.hashBy(s.key)
		}
		s.pool.sources[m] = source{message: e.message, reader: s.reader, offset: e.offset}
		s.reader.messages[e.offset] = e.message
		s.Receive(m, s.pool.member.now())
	}
}

func (s *poolSink) closed(err error) { s.Closed(err != nil, s.pool.member.now()) }
