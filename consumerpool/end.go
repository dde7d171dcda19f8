package consumerpool

import (
	"slices"
	"time"
)

// A reader finds its shard's end for a layout change, and to end a side queue.

const (
	// The real queue's end waits stallTime for a message, if apps take no longer as a rule. The next try comes endPause later.
	stallTime = time.Second
	endPause  = 5 * time.Second
)

// endState is how far a reader is in finding its shard's end.
type endState uint8

const (
	endNotSought endState = iota
	endSought
	// endReached waits for the messages before the end to be settled.
	endReached
)

// endSearch is one reader's part in that.
type endSearch struct {
	state endState
	// asked is the last round that a FindEnd was for, and round that of the one at hand, or 0 for the reader's own.
	asked, round int
	// sequence is that of the last message before the end.
	sequence uint64
	// sealed holds back the real queue's later messages, which are the forwarder's.
	sealed bool
	// toldAt is when the host was told that a sealed end was reached.
	toldAt time.Time
	// settled is the shard's count, which last changed at movedAt.
	settled uint64
	movedAt time.Time
	// givenUp counts the ends that a stuck message has outlasted, and retryAt is when to look for the next.
	givenUp int
	retryAt time.Time
}

// ReachedEnd records the answer to FindEnd.
func (s *Subscription) ReachedEnd() {
	e := &s.end
	e.state, e.sequence, e.movedAt, s.pastReturns = endReached, s.shard.group().sequence, time.Time{}, true
	e.sealed = s.shard.Set.Source.RealQueue && e.round > 0
	s.shard.touch()
}

func (s *Subscription) isPastEnd(m *Message) bool { return s.end.sealed && m.sequence > s.end.sequence }

func (s *Shard) findEnd(sub *Subscription, now time.Time) {
	e := &sub.end
	switch {
	case e.state != endReached:
	case e.round == 0:
		e.state = endNotSought
	case sub.isClearToEnd():
		e.state, e.toldAt = endNotSought, now
		s.group().host.Emptied(s, e.round)
	case e.sealed:
		sub.giveUpStalledEnd(now)
	}
	mayBeActive := sub.active || s.isOwner()
	if e.state != endNotSought || sub.phase != subscribed || !mayBeActive {
		return
	}
	switch round := s.Set.EndRound[s.Index]; {
	case round > e.asked && e.givenUp > 0 && (now.Before(e.retryAt) || sub.heldFor(now) >= s.group().handling.overdue(stallTime)):
		return
	case round > e.asked:
		e.asked, e.round = round, round
	case !s.Set.Source.External && slices.ContainsFunc(sub.asides, sub.expects):
		// What a side queue waits for may have expired, and an empty shard does not tell a reader that it is active.
		e.round = 0
	default:
		return
	}
	e.state = endSought
	sub.reader.FindEnd()
}

// giveUpStalledEnd lets the real queue flow again. Its reader cannot leave while an app holds a message, and
// nothing is forwarded until it has left. So a stuck message puts off the take-over, and holds up no other key.
func (s *Subscription) giveUpStalledEnd(now time.Time) {
	e := &s.end
	if e.movedAt.IsZero() || e.settled != s.shard.Settled {
		e.settled, e.movedAt = s.shard.Settled, now
	}
	if now.Sub(e.movedAt) < s.shard.group().handling.overdue(stallTime) {
		return
	}
	*e = endSearch{givenUp: e.givenUp + 1, retryAt: now.Add(endPause << min(e.givenUp, maxDoublings))}
	s.placeWaiting()
}

// awaitsLog keeps the real queue's reader until the control log has its end. A successor would
// read on past that end, and its apps would hold keys when the record opens the shards.
func (s *Subscription) awaitsLog(now time.Time) bool {
	return s.end.sealed && s.shard.gateOpen() && now.Sub(s.end.toldAt) < s.shard.group().settings.HandoverTimeout
}

// handsOnKeys reports whether the search at hand only opens the next generation, whose readers keep back what is set aside.
func (s *Subscription) handsOnKeys() bool { return s.shard.Set.HandsOnKeys && s.end.round == 1 }

// isHandedOn reports whether the next generation can be read although a message is not settled.
func (s *Subscription) isHandedOn(m *Message) bool {
	return s.handsOnKeys() && (m.Key == 0 && m.state == unacked || m.ahead && s.asideOf(m.Key).isListed())
}

// isClearToEnd reports whether nothing before the shard's end holds up what waits for it.
func (s *Subscription) isClearToEnd() bool {
	for m := s.oldest; m != nil && m.sequence <= s.end.sequence; m = m.newer {
		if !s.isHandedOn(m) {
			return false
		}
	}
	// A key that an earlier reader's borrower holds must not go on in the next generation either.
	for _, keys := range s.audit.holds {
		for _, key := range keys {
			if a := s.asideOf(key); a == nil || !s.handsOnKeys() || !slices.ContainsFunc(a.sides, s.opens) {
				return false
			}
		}
	}
	return s.audit.cleared || !s.active
}
