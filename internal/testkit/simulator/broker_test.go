package simulator

import (
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// plainQueue is the ordinary queue that a first layout adopts.
var plainQueue = routing.Generation{
	ID: "plain", Backend: routing.Plain, Shards: 1, Key: keyNamed("order"), Prefetch: 20, Queues: []string{queueName},
}

type broker struct {
	world  *world
	shards map[string]*shard
}

func (b *broker) declare(g *routing.Generation) {
	for _, name := range g.ShardNames() {
		if b.shards[name] == nil {
			b.shards[name] = &shard{world: b.world, name: name, stream: g.Backend == routing.Stream, prefetch: g.Prefetch}
		}
	}
}

func (b *broker) deleteExchanges(g *routing.Generation) {
	for _, name := range g.ShardNames() {
		if s := b.shards[name]; s != nil && !s.stream {
			s.cut = true
		}
	}
}

func (b *broker) delete(g *routing.Generation) {
	for _, name := range g.ShardNames() {
		if s := b.shards[name]; s != nil {
			delete(b.shards, name)
			s.entries = nil
			for len(s.line) > 0 {
				s.line[len(s.line)-1].end(errGone)
			}
		}
	}
}

// entry is a message or an end mark in a shard.
type entry struct {
	offset  uint64
	message *message
	mark    *search
	// sent and acked describe the active reader. On a queue an ack is final; on
	// a stream only once the reader has saved its position.
	sent, acked bool
	redelivered bool
}

// shard is a queue or a partition with a single active consumer: the oldest in
// line gets everything, and what it leaves goes to the next in the first order.
type shard struct {
	world    *world
	name     string
	stream   bool
	prefetch int
	cut      bool
	entries  []*entry
	appended uint64
	line     []*reader
}

func (s *shard) append(e *entry) {
	e.offset = s.appended
	s.appended++
	s.entries = append(s.entries, e)
	s.pump()
}

func (s *shard) active() *reader {
	if len(s.line) == 0 {
		return nil
	}
	return s.line[0]
}

func (s *shard) hasReady() bool { return len(s.entries) > 0 && !s.entries[len(s.entries)-1].sent }

func (s *shard) pump() {
	r := s.active()
	if r == nil {
		return
	}
	var batch []entry
	room := s.prefetch
	for _, e := range s.entries {
		if room == 0 {
			break
		}
		if !e.sent {
			e.sent = true
			batch = append(batch, *e)
		}
		if !e.acked {
			room--
		}
	}
	// A stream tells its reader of a promotion. A queue only ever delivers.
	if len(batch) > 0 || s.stream && !r.promoted {
		r.promoted = true
		r.tell(func() { r.deliver(batch) })
	}
	if s.stream && r.seekingEnd && !slices.ContainsFunc(s.entries, func(e *entry) bool { return !e.sent && e.offset < r.endOffset }) {
		r.seekingEnd = false
		r.tell(r.subscription.ReachedEnd)
	}
}

func (s *shard) ack(offsets []uint64) {
	for _, e := range s.entries {
		if e.sent && slices.Contains(offsets, e.offset) {
			e.acked = true
			s.world.judge.settledUpstream(e.message)
		}
	}
	if !s.stream {
		s.forgetAcked()
	}
	s.pump()
}

func (s *shard) forgetAcked() {
	s.entries = slices.DeleteFunc(s.entries, func(e *entry) bool { return e.acked })
}

// leave takes a reader out of the line. What it was sent below firstUnseen
// comes again as redelivered.
func (s *shard) leave(r *reader, firstUnseen uint64) {
	if r == s.active() {
		for _, e := range s.entries {
			e.redelivered = e.redelivered || e.sent && e.offset < firstUnseen
			e.sent, e.acked = false, false
		}
	}
	s.line = slices.DeleteFunc(s.line, func(other *reader) bool { return other == r })
	s.pump()
}
