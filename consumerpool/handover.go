package consumerpool

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/status"
)

const (
	// lingerTime is how long readers outlast the pool's last consumer.
	lingerTime = 2 * time.Second
	// ownerHeadStart is how long a standby lets the owner subscribe first.
	ownerHeadStart = time.Second
	// standbyHeadStart lets the other standbys step back before a holder does.
	standbyHeadStart = 200 * time.Millisecond
	// promotionGrace is how long a standby that the broker promoted keeps the
	// shard although the owner seems ready. Gossip needs that long to find it dead.
	promotionGrace = 8 * time.Second
	// leastPatience is how long a hand-over first waits for a message, when apps take no longer as a rule.
	leastPatience = 500 * time.Millisecond

	reopenDelay  = 50 * time.Millisecond
	maxDoublings = 6
)

// Shard is one member's part in one shard. The broker makes the oldest
// subscriber active, so a shard moves to its owner when all other subscribers
// subscribe again. A member that the broker promotes meanwhile dispatches as usual,
// because the broker decides what is safe and gossip only what is balanced.
type Shard struct {
	Set   *ShardSet
	Index int
	// The counters run from the set's start.
	Delivered, Settled, Handovers uint64
	// Lent counts those of the deliveries that other members made.
	Lent uint64
	// Copied counts the messages that have gone to a side queue.
	Copied uint64

	assignment   Assignment
	subscription *Subscription
	touched      bool

	// visitUntil keeps a reader on the shard although no consumer needs one.
	visitUntil time.Time
	// wantedSince is when the member last became a standby without a reader.
	wantedSince     time.Time
	reopenAt        time.Time
	failedOpens     int
	failedHandovers int
	// borrowAt ends the pause after the shard's holder could not be borrowed from.
	borrowAt         time.Time
	failedBorrowings int
}

func (s *Shard) group() *Group { return s.Set.group }

func (s *Shard) touch() {
	if g := s.group(); !s.touched {
		s.touched = true
		g.touched = append(g.touched, s)
	}
}

func (s *Shard) gateOpen() bool {
	return !s.Set.Leaving && (s.Set.Open[s.Index] || s.Set.openHere) && !s.group().dispatcher.rules.Paused
}

// Visit reads the shard for a while although nobody has consumers, or its gate
// is closed. That lets its messages expire, and shows the broker that it is in use.
// A visit is short, since consumers that gossip does not know of may be waiting in line.
func (s *Shard) Visit(until time.Time) {
	s.visitUntil = until
	s.touch()
}

func (s *Shard) visiting(now time.Time) bool {
	return now.Before(s.visitUntil) && !s.group().suspended && (s.assignment.Owner == "" || !s.gateOpen())
}

// Restart replaces the reader as soon as it can be drained.
func (s *Shard) Restart() {
	s.reopenAt = time.Time{}
	if s.subscription != nil {
		s.subscription.outdated = true
	}
	s.touch()
}

// Retry ends the wait that follows a failed reader.
func (s *Shard) Retry() {
	s.reopenAt = time.Time{}
	s.touch()
}

func (s *Shard) isOwner() bool { return s.assignment.Owner == s.group().settings.Self }

func (s *Shard) advance(now time.Time) {
	sub := s.subscription
	if sub == nil {
		if s.shouldOpen(now) {
			s.open()
		}
		return
	}
	if sub.phase >= closing {
		return
	}
	if len(sub.asides) > 0 {
		sub.tendAsides(now)
	}
	sub.flushAcks()
	sub.auditIfDue(now)
	if !sub.flushUntil.IsZero() {
		s.flush(sub, now)
		return
	}
	s.followAssignment(sub, now)
	s.findEnd(sub, now)
	switch {
	case !s.gateOpen() && s.visiting(now):
		sub.setPhase(draining)
	case s.mustLeave(now) && s.staysToLend(sub, now):
		sub.setPhase(subscribed)
	case s.mustLeave(now):
		s.drain(sub, now)
	case s.wantsToLeave(sub, now):
		s.handOver(sub, now)
	case sub.phase == draining:
		sub.giveUpAt = time.Time{}
		sub.setPhase(subscribed)
	}
}

func (s *Shard) shouldOpen(now time.Time) bool {
	if s.visiting(now) {
		return !now.Before(s.reopenAt)
	}
	assigned := s.group().weight() > 0 && (s.isOwner() || s.assignment.Standby || s.Set.openHere)
	if !s.gateOpen() || !assigned {
		s.wantedSince = time.Time{}
		return false
	}
	if s.wantedSince.IsZero() {
		s.wantedSince = now
	}
	ownerFirst := s.assignment.Standby && !s.assignment.OwnerReady && now.Sub(s.wantedSince) < ownerHeadStart
	return !ownerFirst && !now.Before(s.reopenAt)
}

func (s *Shard) open() {
	sub := &Subscription{shard: s, owned: s.isOwner(), keySpec: s.Set.Key.String()}
	sub.audit.cleared = s.group().settings.Lending == nil || s.Set.Source.Shared
	if s.assignment.OwnerReady {
		sub.behind = s.assignment.Owner
	}
	s.subscription = sub
	sub.followSides()
	sub.reader = s.group().host.Open(sub)
}

func (s *Shard) readerEnded(failed bool, now time.Time) {
	s.subscription = nil
	if failed {
		s.reopenAt = now.Add(reopenDelay << min(s.failedOpens, maxDoublings))
		s.failedOpens++
	}
	s.touch()
	s.group().host.ClaimChanged()
}

// followAssignment works out when, if ever, this reader should step behind the owner.
func (s *Shard) followAssignment(sub *Subscription, now time.Time) {
	if s.isOwner() && !sub.owned {
		sub.owned = true
		s.group().host.ClaimChanged()
	}
	leaveIn := func(delay time.Duration) {
		// A shorter delay wins, except over the wait that follows a failed hand-over.
		if at := now.Add(delay); sub.leaveAt.IsZero() || at.Before(sub.leaveAt) && s.failedHandovers == 0 {
			sub.leaveAt = at
		}
	}
	switch {
	case sub.outdated:
		leaveIn(0)
	case s.isOwner():
		sub.behind, sub.leaveAt, s.failedHandovers = "", time.Time{}, 0
	case !s.assignment.OwnerReady:
		sub.behind, sub.leaveAt = "", time.Time{}
	case sub.behind != s.assignment.Owner && (sub.active || sub.owned):
		leaveIn(standbyHeadStart)
	case sub.active:
		leaveIn(promotionGrace)
	case sub.behind != s.assignment.Owner, !s.assignment.Standby:
		leaveIn(0)
	}
}

// mustLeave is true when the member has no app to which it may deliver this shard's messages.
func (s *Shard) mustLeave(now time.Time) bool {
	g := s.group()
	if !s.gateOpen() || g.suspended {
		return true
	}
	lingering := now.Before(g.lingerUntil) && !s.Set.Source.Shared && (s.assignment.Owner == "" || s.isOwner())
	return g.weight() == 0 && !lingering && !s.visiting(now)
}

func (s *Shard) wantsToLeave(sub *Subscription, now time.Time) bool {
	if sub.leaveAt.IsZero() || now.Before(sub.leaveAt) {
		return false
	}
	// Pausing the shard for a message that is overdue would only hold up its other keys.
	return sub.phase == draining || sub.heldFor(now) < s.patience()
}

// patience is how long a hand-over waits for a message. It grows with each try, for an app
// that acks by a timer when its batch does not fill.
func (s *Shard) patience() time.Duration {
	g := s.group()
	return min(g.handling.overdue(leastPatience)<<(2*min(s.failedHandovers, maxDoublings)), g.settings.HandoverTimeout)
}

// handOver drains within a time limit. Order outranks balance: when the acks
// do not come, the shard stays and flows, and the move is tried later.
func (s *Shard) handOver(sub *Subscription, now time.Time) {
	if sub.giveUpAt.IsZero() {
		sub.giveUpAt = now.Add(s.group().settings.HandoverTimeout)
	}
	patience := s.patience()
	if sub.held() == 0 || now.Before(sub.giveUpAt) && sub.heldFor(now) < patience {
		s.drain(sub, now)
		return
	}
	sub.leaveAt, sub.giveUpAt = now.Add(patience<<min(max(2, s.failedHandovers), maxDoublings)), time.Time{}
	s.failedHandovers++
	sub.setPhase(subscribed)
}

// flush closes a reader that was asked to stop, once it has nothing left. If
// its messages cannot be passed on in time, the broker takes them back.
func (s *Shard) flush(sub *Subscription, now time.Time) {
	emptied := sub.end.state == endReached && sub.oldest == nil
	if emptied || !s.group().flushes || !now.Before(sub.flushUntil) {
		s.drain(sub, now)
	}
}

func (s *Shard) drain(sub *Subscription, now time.Time) {
	stopper, canStop := sub.reader.(backend.Stopper)
	switch g := s.group(); {
	case canStop && g.flushes && sub.active && sub.flushUntil.IsZero():
		sub.flushUntil = now.Add(backend.StopTime)
		stopper.Stop()
	case sub.drained(now):
		if sub.awaitsLog(now) {
			return
		}
		if sub.active && s.gateOpen() && s.assignment.Owner != "" && !s.isOwner() {
			s.Handovers++
		}
		s.failedHandovers = 0
		sub.close()
	case sub.phase != draining:
		sub.setPhase(draining)
		if canStop && s.Set.Source.Shared {
			// The acks to come would bring messages that no app here takes, and each would count as a delivery.
			sub.outdated = true
			stopper.Stop()
		}
	}
}

// Holdings is what a member has of a shard at one moment.
type Holdings struct {
	Role              status.Role
	Buffered, Unacked int
	// Oldest is the oldest unsettled message, or nil.
	Oldest *Message
	// HeldSince is when an app got the oldest unacked message, or zero.
	HeldSince time.Time
	// HeldBy is the borrower that has that message, or "".
	HeldBy string
	// Loans counts the loans that are out, by member. They are among Buffered and Unacked too.
	Loans map[string]int
}

// Holdings describes the shard for a status report.
func (s *Shard) Holdings() Holdings {
	sub := s.subscription
	if sub == nil || sub.phase == opening || sub.phase >= closing {
		if s.gateOpen() {
			return Holdings{Role: status.RoleNone}
		}
		return Holdings{Role: status.RoleGated}
	}
	out, taken := sub.lent()
	holdings := Holdings{Role: status.RoleStandby, Buffered: sub.counts[waiting] + out - taken, Unacked: sub.held() - out + taken, Oldest: sub.oldest}
	if m := sub.oldestUnacked(); m != nil {
		holdings.HeldSince = m.Since()
		if b := m.lane.holder.borrower; b != nil {
			holdings.HeldBy = b.Member
		}
	}
	if out > 0 {
		holdings.Loans = map[string]int{}
		for _, b := range sub.borrowers {
			if len(b.loans) > 0 {
				holdings.Loans[b.Member] += len(b.loans)
			}
		}
	}
	switch {
	case sub.phase == draining:
		holdings.Role = status.RoleDraining
	case sub.active:
		holdings.Role = status.RoleActive
	case s.isOwner():
		holdings.Role = status.RoleOwner
	}
	return holdings
}
