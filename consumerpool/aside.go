package consumerpool

import (
	"slices"
	"time"
)

// A shard's holder steps around a stuck or slow key by moving its waiting messages to a side
// queue, which the pool reads as it reads any shard. Four rules keep the key in order:
//
//  1. A reader learns of every side queue before it dispatches. While a key has one, the
//     reader delivers only the messages that are ahead of it: those that an app had when it was made.
//  2. The key's other messages are copied to it in order, and acked once the broker has confirmed the copies.
//  3. The side queue is not read until the holder has seen all that is ahead of it settled.
//  4. Their acks wait until the control log says so. So a later reader finds all of them in the shard, or
//     knows that they are done, and never takes a message that looks alike for one of them.

const (
	// One batch of copies is on its way at a time, within these limits. One larger message still goes.
	copyBatch, copyBytes = 1024, 2 << 20
	copyPause            = time.Second
	// openPatience is how long a holder waits for the log to open a side queue. Then it reads the
	// queue itself: an alarm blocks the log, and only consumers can end an alarm.
	openPatience = time.Second
)

// Side is a side queue, as the readers of a set of shards must know it.
type Side struct {
	ID string
	// Key is as in Message, and KeySpec says how it is taken.
	Key     uint64
	KeySpec string
	// Gated says that the side queue waits for the messages that Ahead identifies, in one Shard of the set with the ID From.
	Gated bool
	Ahead []string
	From  string
	Shard int
	// Takes says that the key's messages go there, and Sealed that it waits for the last of the copies.
	Takes, Sealed bool
}

// SideRequest asks for a side queue.
type SideRequest struct {
	Key   uint64
	Shard int
	// Ahead is as in Side, and After lists the side queues that the key has already.
	Ahead, After []string
	At           time.Time
}

// Siding carries out a group's decisions about side queues. Its methods never call the group.
type Siding interface {
	// Identify returns what tells a message from others when it comes through another reader.
	Identify(m *Message) string
	// MakeSide answers with Subscription.SideMade, once the plan has the side queue. The sample has its key.
	MakeSide(s *Subscription, sample *Message, request SideRequest)
	// Copy publishes messages to a side queue, in order. It answers with Subscription.Copied.
	Copy(s *Subscription, side string, batch []*Message)
	// OpenSide tells the log, for as long as that takes. CutSide may fail, since any member does it in the end.
	OpenSide(side string)
	CutSide(side string)
}

// aside is what one reader keeps of a key that has a side queue, or is about to.
type aside struct {
	key   uint64
	sides []Side
	// lane has the messages that are not ahead. It is never offered to a consumer.
	lane lane
	// making says that a side queue was asked for.
	making bool
	// copying is the batch on its way, and copyAt ends the pause after one that failed.
	copying []*Message
	copyAt  time.Time

	// ahead counts the unsettled messages that are ahead.
	// acks has the IDs of those that are settled, and acked their identities.
	ahead int
	acks  []uint64
	acked map[string]bool
	// unlisted says that no side queue names them, so that a later reader could not tell them.
	unlisted bool
	// arrived counts, by identity, those that have come back to this reader. With complete, no more can.
	arrived  map[string]int
	complete bool

	// opened and cut list the side queues for which that was asked, the last time at openedAt.
	opened, cut []string
	openedAt    time.Time
}

func (s *Subscription) asideOf(key uint64) *aside {
	for _, a := range s.asides {
		if a.key == key {
			return a
		}
	}
	return nil
}

// followSides must come before a new reader's first message, and after each change of the plan.
func (s *Subscription) followSides() {
	for _, a := range s.asides {
		a.sides = nil
	}
	for _, side := range s.shard.Set.Sides {
		if side.KeySpec != s.keySpec || s.phase >= closing {
			continue
		}
		a := s.asideOf(side.Key)
		if a == nil {
			a = s.keepApart(side.Key)
			s.countDelivered(a, side)
		}
		a.sides = append(a.sides, side)
	}
}

// countDelivered is for a side queue that an earlier reader made after this one had begun to deliver.
func (s *Subscription) countDelivered(a *aside, side Side) {
	for m := range s.ofKey(a.key) {
		if m.ahead {
			s.countArrival(a, side, s.shard.group().settings.Siding.Identify(m))
		}
	}
}

// countArrival reports whether a side queue still waited for a message of this identity.
func (s *Subscription) countArrival(a *aside, side Side, identity string) bool {
	awaited := s.opens(side) && occurrences(side.Ahead, identity) > a.arrived[identity]
	if awaited {
		a.arrived[identity]++
	}
	return awaited
}

// keepApart divides a key's messages into those that are ahead, and those that wait behind them.
func (s *Subscription) keepApart(key uint64) *aside {
	a := &aside{key: key, lane: lane{key: key, holds: 1}, arrived: map[string]int{}, acked: map[string]bool{}}
	s.asides = append(s.asides, a)
	var lastAhead uint64
	for m := range s.ofKey(key) {
		// A copy would lose the count of failures, and the delay.
		if m.state == unacked || m.Failures > 0 || m.RetryAt != 0 {
			lastAhead = m.sequence
		}
	}
	for m := range s.ofKey(key) {
		if m.sequence <= lastAhead {
			m.ahead, a.unlisted = true, true
			a.ahead++
		} else {
			s.shard.group().dispatcher.withdraw(m)
			a.keep(m)
		}
	}
	return a
}

// ofKey yields those of a key's messages that are waiting or unacked, the oldest first.
func (s *Subscription) ofKey(key uint64) func(yield func(*Message) bool) {
	return func(yield func(*Message) bool) {
		for m := s.oldest; m != nil; m = m.newer {
			if m.Key == key && m.state != burying && !yield(m) {
				return
			}
		}
	}
}

func (a *aside) keep(m *Message) {
	m.lane = &a.lane
	a.lane.insert(m)
}

// line puts a message that has arrived where it waits.
func (s *Subscription) line(m *Message) {
	if a := s.asideOf(m.Key); a != nil && !s.recognize(a, m) {
		a.keep(m)
		s.shard.touch()
	} else {
		s.shard.group().dispatcher.add(m)
	}
}

// recognize reports whether a message is one that an earlier reader left ahead of a side queue.
func (s *Subscription) recognize(a *aside, m *Message) bool {
	if !s.expects(a) {
		return false
	}
	identity := s.shard.group().settings.Siding.Identify(m)
	for _, side := range a.sides {
		if s.countArrival(a, side, identity) {
			a.ahead++
			m.ahead = true
			break
		}
	}
	return m.ahead
}

func occurrences(list []string, wanted string) (count int) {
	for _, item := range list {
		if item == wanted {
			count++
		}
	}
	return count
}

// opens reports whether a side queue waits for this shard's holder.
func (s *Subscription) opens(side Side) bool {
	return side.Gated && side.From == s.shard.Set.Source.ID && side.Shard == s.shard.Index
}

// expects reports whether messages that are ahead may yet arrive.
func (s *Subscription) expects(a *aside) bool {
	if a.complete || s.pastReturns {
		return false
	}
	arrived := 0
	for _, count := range a.arrived {
		arrived += count
	}
	// With several side queues, or before the first delivery, only the end of the returns settles it.
	return slices.ContainsFunc(a.sides, s.opens) && (!s.active || len(a.sides) > 1 || arrived < len(a.sides[0].Ahead))
}

// setAside asks for a side queue for the key of a message.
func (s *Subscription) setAside(sample *Message, now time.Time) {
	siding, a := s.shard.group().settings.Siding, s.asideOf(sample.Key)
	if a == nil {
		a = s.keepApart(sample.Key)
		a.complete = true
	}
	a.making = true
	request := SideRequest{Key: a.key, Shard: s.shard.Index, At: now}
	for m := range s.ofKey(a.key) {
		if m.ahead {
			request.Ahead = append(request.Ahead, siding.Identify(m))
		}
	}
	for _, side := range a.sides {
		request.After = append(request.After, side.ID)
	}
	siding.MakeSide(s, sample, request)
}

// SideMade records the answer to Siding.MakeSide. A side queue that was not made may still turn up in a plan.
func (s *Subscription) SideMade(key uint64, made bool, now time.Time) {
	a := s.asideOf(key)
	a.making, a.unlisted = false, a.unlisted && !made
	if !made {
		s.watch = keyWatch{at: now.Add(refusalPause)}
	}
	s.shard.touch()
}

// tendAsides takes the next step for each key that is set aside.
func (s *Subscription) tendAsides(now time.Time) {
	s.asides = slices.DeleteFunc(s.asides, func(a *aside) bool {
		if !a.making && !slices.ContainsFunc(a.sides, s.opens) {
			s.acks, a.acks = append(s.acks, a.acks...), nil
		}
		switch {
		case a.making:
		case len(a.sides) == 0 && a.copying == nil:
			s.rejoin(a)
			return true
		case s.active && s.audit.cleared && s.reader.Fresh():
			// This reader still holds the shard, so any successor reads the log later, and learns of these side queues.
			s.openSides(a, now)
			s.passOn(a, now)
		}
		return false
	})
}

// rejoin ends a key's time apart.
func (s *Subscription) rejoin(a *aside) {
	for m := s.oldest; m != nil; m = m.newer {
		m.ahead = m.ahead && m.Key != a.key
		if m.lane == &a.lane {
			a.lane.remove(m)
			s.shard.group().dispatcher.add(m)
		}
	}
}

func (s *Subscription) openSides(a *aside, now time.Time) {
	if a.ahead > 0 || s.expects(a) || s.isHeldElsewhere(a.key) {
		return
	}
	for _, side := range a.sides {
		if s.opens(side) && !slices.Contains(a.opened, side.ID) {
			a.opened, a.openedAt = append(a.opened, side.ID), now
			s.shard.group().settings.Siding.OpenSide(side.ID)
		}
	}
}

// isHeldElsewhere reports whether the borrower of an earlier reader still has the key.
func (s *Subscription) isHeldElsewhere(key uint64) bool {
	l := s.shard.group().dispatcher.lanes[key]
	return l != nil && l.holds > 0
}

// taker returns the side queue that takes the key's messages, or "".
func (a *aside) taker() string {
	if at := slices.IndexFunc(a.sides, func(side Side) bool { return side.Takes }); at >= 0 {
		return a.sides[at].ID
	}
	return ""
}

// isListed reports whether a later reader could tell the messages that are ahead.
func (a *aside) isListed() bool { return len(a.sides) > 0 && (a.ahead == 0 || !a.unlisted) }

// passOn copies the next batch, or has a sealed side queue cut off so that the key can go on.
func (s *Subscription) passOn(a *aside, now time.Time) {
	if a.lane.head == nil || a.copying != nil {
		return
	}
	siding := s.shard.group().settings.Siding
	for _, side := range a.sides {
		if side.Sealed && !slices.Contains(a.cut, side.ID) {
			a.cut = append(a.cut, side.ID)
			siding.CutSide(side.ID)
		}
	}
	taker := a.taker()
	if taker == "" || !a.isListed() || s.phase != subscribed || now.Before(a.copyAt) {
		return
	}
	for size := 0; a.lane.head != nil && len(a.copying) < copyBatch && size < copyBytes; {
		m := a.lane.head
		a.lane.remove(m)
		m.lane, size = nil, size+m.Size()
		s.move(m, burying)
		// An app may see the copy, whatever becomes of the ack.
		a.copying, s.firstUnseen = append(a.copying, m), max(s.firstUnseen, m.ID+1)
	}
	siding.Copy(s, taker, a.copying)
}

// Copied records the answer to Siding.Copy: how many of the batch the broker has confirmed, and how many more it may have.
func (s *Subscription) Copied(key uint64, confirmed, unknown int, now time.Time) {
	g, a := s.shard.group(), s.asideOf(key)
	for i, m := range a.copying {
		m.Redelivered = m.Redelivered || i < confirmed+unknown
		switch {
		case s.phase >= closing:
			g.finish(m, false)
		case i < confirmed:
			// It is still to be delivered, so it does not count as settled.
			s.acks = append(s.acks, m.ID)
			s.shard.Copied++
			s.move(m, finished)
			g.host.Freed(m, true)
		default:
			s.move(m, waiting)
			s.noteExpiry(m)
			a.keep(m)
			a.copyAt = now.Add(copyPause)
		}
	}
	a.copying = nil
}

// holdAck keeps back the ack of a message that is ahead, if a side queue may name it. The others
// must not fill the reader's window, or it would never come to the end that opens the side queue.
func (s *Subscription) holdAck(m *Message) {
	a, identity := s.asideOf(m.Key), s.shard.group().settings.Siding.Identify(m)
	if a.making || slices.ContainsFunc(a.sides, func(side Side) bool { return slices.Contains(side.Ahead, identity) }) {
		a.acks, a.acked[identity] = append(a.acks, m.ID), true
	} else {
		s.acks = append(s.acks, m.ID)
	}
}

// releaseAcks is for a reader that closes in order. The acks stay back if a message that looks alike goes back to the shard.
func (s *Subscription) releaseAcks() {
	for _, a := range s.asides {
		alike := false
		for m := s.oldest; m != nil && len(a.acks) > 0 && !alike; m = m.newer {
			alike = m.Key == a.key && a.acked[s.shard.group().settings.Siding.Identify(m)]
		}
		if !alike {
			s.acks, a.acks = append(s.acks, a.acks...), nil
		}
	}
}

// reviewSideGates lets this member read a side queue that it has opened, when the log is slow to show that.
func (g *Group) reviewSideGates(now time.Time) {
	for _, set := range g.sets {
		set.openHere = false
		if !set.IsSide || !set.IsNext || set.Open[0] {
			continue
		}
		for s := range g.subscriptions {
			set.openHere = set.openHere || s.phase < closing && slices.ContainsFunc(s.asides, func(a *aside) bool {
				return slices.Contains(a.opened, set.Source.ID) && now.Sub(a.openedAt) >= openPatience
			})
		}
	}
}
