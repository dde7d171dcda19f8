package simulator

import (
	"math"
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
)

// entry is a message or an end mark in a queue.
type entry struct {
	offset  uint64
	message *message
	// mark names the search for the end that sent it.
	mark   string
	holder *subscription
	// An ack is final at once on a queue, and on a stream when the reader has saved its position.
	acked       bool
	redelivered bool
	// carriesFlag says that it was flagged before it was copied here.
	carriesFlag bool
}

// subscription is the broker's end of a consumer.
type subscription struct {
	// reader is nil for a consumer that bypasses the sidecars.
	reader   *reader
	prefetch int
	// A fenced one waits for an exclusive queue, so it is no consumer until its turn comes.
	fenced bool
	census string
	// A paused one gets no more messages. A cancelled one does not count as a consumer either.
	paused, cancelled bool
	unacked           int
	promoted          bool
	deliver           func([]entry)
}

// queue is a queue or a stream's partition. What a consumer leaves behind goes
// to the next in the original order.
type queue struct {
	world  *world
	name   string
	stream bool
	// cut says that its exchange is deleted.
	cut      bool
	entries  []*entry
	appended uint64
	// line holds those who take turns, of whom the oldest is active. The ordinary consumers share with it.
	line, ordinary []*subscription
}

func (q *queue) append(e entry) {
	e.offset = q.appended
	q.appended++
	q.entries = append(q.entries, &e)
	q.world.judge.stored(e.message)
	q.dispatch()
}

func (q *queue) active() *subscription {
	if len(q.line) == 0 {
		return nil
	}
	return q.line[0]
}

// ready counts the entries before an offset that no consumer has been sent.
func (q *queue) ready(before uint64) (count int) {
	for _, e := range q.entries {
		if e.holder == nil && e.offset < before {
			count++
		}
	}
	return count
}

func (q *queue) consumers() (count int) {
	for _, s := range slices.Concat(q.line, q.ordinary) {
		if !s.cancelled && (!s.fenced || s == q.active()) {
			count++
		}
	}
	return count
}

func (q *queue) dispatch() {
	if s := q.active(); s != nil {
		q.serve(s)
	}
	for _, s := range q.ordinary {
		q.serve(s)
	}
}

func (q *queue) serve(s *subscription) {
	var batch []entry
	for i, e := range q.entries {
		if s.paused || s.unacked == s.prefetch {
			break
		}
		if e.holder != nil {
			continue
		}
		e.holder = s
		s.unacked++
		batch = append(batch, *e)
		if s != q.active() {
			q.world.judge.sharedOut(q.entries[:i+1])
		}
	}
	// A stream and a fence show a reader that its turn has come. A queue only ever delivers.
	if len(batch) > 0 || !s.promoted && (q.stream || s.fenced) {
		s.promoted = true
		s.deliver(batch)
	}
}

func (q *queue) ack(s *subscription, offsets ...uint64) {
	for _, e := range q.entries {
		if e.holder == s && !e.acked && slices.Contains(offsets, e.offset) {
			e.acked = true
			s.unacked--
		}
	}
	if !q.stream {
		q.forgetAcked(s)
	}
	q.dispatch()
}

func (q *queue) forgetAcked(s *subscription) {
	q.entries = slices.DeleteFunc(q.entries, func(e *entry) bool {
		if e.holder == s && e.acked {
			q.world.judge.removed(e.message, q)
		}
		return e.holder == s && e.acked
	})
}

// leave ends a subscription. A queue flags all that it takes back as redelivered,
// and a stream what lies before firstUnseen.
func (q *queue) leave(s *subscription, firstUnseen uint64) {
	for _, e := range q.entries {
		if e.holder == s {
			e.holder, e.acked = nil, false
			e.redelivered = e.redelivered || !q.stream || e.offset < firstUnseen
		}
	}
	isLeaving := func(other *subscription) bool { return other == s }
	q.line, q.ordinary = slices.DeleteFunc(q.line, isLeaving), slices.DeleteFunc(q.ordinary, isLeaving)
	q.dispatch()
}

func (q *queue) destroy() {
	for _, e := range q.entries {
		q.world.judge.removed(e.message, q)
	}
	q.entries = nil
	for _, s := range slices.Concat(q.line, q.ordinary) {
		if s.reader != nil {
			s.reader.end(backend.ErrGone, math.MaxUint64)
		}
	}
}
