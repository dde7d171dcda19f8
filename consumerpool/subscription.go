package consumerpool

import (
	"iter"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
)

type phase uint8

const (
	opening phase = iota
	subscribed
	// draining dispatches nothing and waits for the app's acks.
	draining
	closing
	closed
)

// Subscription is one reader's life on a shard, with the messages it holds.
type Subscription struct {
	shard  *Shard
	reader backend.Reader
	phase  phase
	// active is set by the first delivery, since a queue does not tell a single active consumer otherwise.
	active bool
	// owned is set once the member has been the shard's owner.
	owned bool
	// behind is the owner that is known to be ahead of us in the broker's line.
	behind string
	// outdated asks for a new reader once this one is drained.
	outdated bool
	// leaveAt is when to start a hand-over, and giveUpAt when to stop waiting.
	leaveAt, giveUpAt time.Time
	// flushUntil is set once the reader was asked to stop, and says when to give up on that.
	flushUntil time.Time
	// nextExpiry is no later than that of any waiting message, or 0 when none expires.
	nextExpiry int64

	oldest, newest *Message
	counts         [finished]int
	acks           []uint64
	firstUnseen    uint64

	end endSearch
	// pastReturns says that all which earlier readers handed back has come.
	pastReturns bool

	asides    []*aside
	watch     keyWatch
	crampedAt time.Time

	// keySpec says how the messages' keys are taken.
	keySpec   string
	audit     audits
	lending   lendingTerm
	borrowers []*Borrower
	// borrowing is set when the messages are loans from another member. There is no reader then.
	borrowing *Borrowing
}

// Shard returns the shard that is subscribed to.
func (s *Subscription) Shard() *Shard { return s.shard }

// Subscribed records that the reader has its place in the broker's line.
func (s *Subscription) Subscribed() {
	if s.phase == opening {
		s.phase = subscribed
		s.shard.touch()
		s.shard.group().host.ClaimChanged()
	}
}

// Activated records that the broker delivers to this reader.
func (s *Subscription) Activated() {
	s.Subscribed()
	if !s.active {
		s.active = true
		s.shard.failedOpens = 0
		s.shard.touch()
		s.shard.group().host.ClaimChanged()
	}
}

// Receive takes a message from the reader. One that has a Fate goes to the host for burial.
func (s *Subscription) Receive(m *Message, now time.Time) {
	g := s.shard.group()
	m.subscription = s
	if s.phase >= closing {
		g.host.Freed(m, false)
		return
	}
	g.sequence++
	m.sequence, m.since, m.older = g.sequence, now.UnixNano(), s.newest
	m.arrived = m.since
	if s.newest != nil {
		s.newest.newer = m
	} else {
		s.oldest = m
	}
	s.newest = m
	s.counts[waiting]++
	s.pastReturns = s.pastReturns || m.PastReturns
	if m.Fate != 0 {
		g.bury(m, m.Fate)
	} else {
		s.noteExpiry(m)
		s.line(m)
	}
}

// Closed records that the reader has ended, asked to or not.
func (s *Subscription) Closed(failed bool, now time.Time) {
	s.phase = closed
	s.dropWaiting()
	s.endLending()
	s.shard.readerEnded(failed, now)
}

// Holds reports whether any of the reader's messages is with an app, or being buried.
func (s *Subscription) Holds() bool { return s.held() > 0 }

func (s *Subscription) flowing() bool { return s.phase == subscribed && s.audit.cleared }

// held counts the messages that must be settled before a hand-over.
func (s *Subscription) held() int { return s.counts[unacked] + s.counts[burying] }

func (s *Subscription) move(m *Message, to messageState) {
	s.counts[m.state]--
	m.state = to
	if to != unacked {
		s.shard.touch()
	}
	if to != finished {
		s.counts[to]++
		return
	}
	if m.older != nil {
		m.older.newer = m.newer
	} else {
		s.oldest = m.newer
	}
	if m.newer != nil {
		m.newer.older = m.older
	} else {
		s.newest = m.older
	}
	m.older, m.newer = nil, nil
}

// inState yields messages, oldest first. The loop may finish the one it has.
func (s *Subscription) inState(state messageState) iter.Seq[*Message] {
	return func(yield func(*Message) bool) {
		if s == nil || s.counts[state] == 0 {
			return
		}
		for m := s.oldest; m != nil; {
			next := m.newer
			if m.state == state && !yield(m) {
				return
			}
			m = next
		}
	}
}

func (s *Subscription) oldestUnacked() *Message {
	for m := range s.inState(unacked) {
		return m
	}
	return nil
}

// heldFor is how long an app has had the oldest message that it holds, or 0.
func (s *Subscription) heldFor(now time.Time) time.Duration {
	if m := s.oldestUnacked(); m != nil {
		return now.Sub(m.Since())
	}
	return 0
}

// setPhase stops or resumes dispatching.
func (s *Subscription) setPhase(to phase) {
	if s.phase == to {
		return
	}
	s.phase = to
	if to == draining {
		s.recall()
	}
	s.placeWaiting()
}

// placeWaiting must follow each change in whether waiting messages may be delivered.
func (s *Subscription) placeWaiting() {
	for m := range s.inState(waiting) {
		s.shard.group().dispatcher.place(m.lane)
	}
}

func (s *Subscription) dropWaiting() {
	g := s.shard.group()
	for m := range s.inState(waiting) {
		g.dispatcher.withdraw(m)
		g.finish(m, false)
	}
}

func (s *Subscription) flushAcks() {
	if len(s.acks) > 0 {
		s.reader.Ack(s.acks)
		s.acks = s.acks[:0]
	}
}

func (s *Subscription) close() {
	s.releaseAcks()
	s.flushAcks()
	s.phase = closing
	s.dropWaiting()
	s.endLending()
	s.reader.Close(s.firstUnseen)
}
