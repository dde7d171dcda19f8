package consumerpool

import (
	"slices"
	"time"
)

// When a holder lends, what, and to whom.

const (
	// A shard lends once a message that any consumer could take has waited for lendAfter,
	// or for lendSooner with manyKeys waiting.
	lendAfter  = 100 * time.Millisecond
	lendSooner = 20 * time.Millisecond
	manyKeys   = 64
	// It also lends once a consumer with several keys has held one for bufferedFor. That
	// is longer, since an app that acks in batches looks the same.
	bufferedFor = 500 * time.Millisecond

	// Lending hides whether it is still needed, so it ends a term after the last such wait.
	// The term doubles each time that the waits come straight back.
	firstTerm = 2 * time.Second
	maxTerm   = 32 * firstTerm
	// offerTime is how long after such a wait the shard asks for more borrowers.
	offerTime = 150 * time.Millisecond

	// A key is hot with at least hotKeyDepth messages waiting, if they are one part in hotKeyPart of its shard's.
	hotKeyDepth = 16
	hotKeyPart  = 3
)

// lendingTerm says whether a shard lends keys that no borrower has yet.
type lendingTerm struct {
	on, offered bool
	// stuck says that all that waits is behind keys which apps hold.
	stuck bool
	// behindAt is when a message was last found waiting.
	behindAt time.Time
	length   time.Duration
}

// reviewLending starts and ends the shards' terms. It runs on ticks only, so deliveries pay nothing for it.
func (g *Group) reviewLending(now time.Time) {
	autoAcks := slices.ContainsFunc(g.consumers, func(c *Consumer) bool { return c.AutoAck })
	for _, set := range g.sets {
		for _, shard := range set.Shards {
			s := shard.subscription
			if s == nil {
				continue
			}
			term := &s.lending
			able := g.mayLend && !autoAcks && g.settings.Lending != nil && !set.Source.Shared && s.flowing()
			// A hand-over would have to wait for the borrowers that it had just gained.
			leavesSoon := !s.leaveAt.IsZero() && s.leaveAt.Sub(now).Abs() < longLoan && s.heldFor(now) < shard.patience()
			if able && !leavesSoon && s.isBehind(now) {
				term.extend(now)
			}
			term.stuck = able && s.counts[waiting] > 0 && s.oldestFreeLane() == nil
			since := now.Sub(term.behindAt)
			term.on = able && since < term.length
			if offered := term.on && since < offerTime; offered != term.offered {
				term.offered = offered
				g.host.ClaimChanged()
			}
		}
	}
}

func (t *lendingTerm) extend(now time.Time) {
	switch {
	case t.on:
	case now.Sub(t.behindAt) < t.length+firstTerm:
		t.length = min(2*t.length, maxTerm)
	default:
		t.length = firstTerm
	}
	t.behindAt = now
}

// isBehind reports whether keys of the shard wait for this member's consumers: here, or in
// the buffer of an app with a large prefetch.
func (s *Subscription) isBehind(now time.Time) bool {
	if s.oldest == nil || now.Sub(s.oldest.Arrived()) < lendSooner {
		return false
	}
	if l := s.oldestFreeLane(); l != nil {
		waited := now.Sub(l.head.Since())
		if waited >= lendAfter || waited >= lendSooner && len(s.shard.group().dispatcher.free) >= manyKeys {
			return true
		}
	}
	m := s.oldestUnacked()
	return m != nil && m.lane.holder.lanes > 1 && now.Sub(m.Since()) >= bufferedFor
}

// wantsKeysToLend reports whether other members could work keys that the reader has yet to reach.
func (s *Subscription) wantsKeysToLend() bool { return s.lending.stuck || s.idlestBorrower() != nil }

// isHot reports whether a lane of a shard that lends should go ahead of older ones. Borrowers
// can share the other keys, while every pause of this one makes the whole backlog last longer.
func (l *lane) isHot() bool {
	s := l.head.subscription
	return s.lending.on && l.length >= hotKeyDepth && hotKeyPart*l.length >= s.counts[waiting]
}

// oldestFreeLane returns the first of the shard's lanes that any consumer may take from, or nil.
func (s *Subscription) oldestFreeLane() (oldest *lane) {
	if s.counts[waiting] == 0 {
		return nil
	}
	g := s.shard.group()
	for i, l := range g.dispatcher.free {
		if l.head.subscription != s || l.head == g.trial.message {
			continue
		}
		if i == 0 {
			return l
		}
		if oldest == nil || l.before(oldest) {
			oldest = l
		}
	}
	return oldest
}

// idlestBorrower returns the one with room that holds least, or nil when the shard lends no new keys.
func (s *Subscription) idlestBorrower() (idlest *Borrower) {
	if !s.lending.on {
		return nil
	}
	for _, b := range s.borrowers {
		if b.hasRoom() && (idlest == nil || b.lessLoaded(len(idlest.loans)+idlest.capacity.Busy, idlest.capacity.Consumers)) {
			idlest = b
		}
	}
	return idlest
}

// relief returns the borrower that should get a lane in place of a local consumer
// that has room, or nil. Without that, an app with a large prefetch would take all.
func (g *Group) relief(c *Consumer, l *lane) *Borrower {
	if l.holder != nil || l.head == g.trial.message || l.head.Expiry.AtOnce {
		return nil
	}
	b := l.head.subscription.idlestBorrower()
	if b == nil || b.capacity.Priority < c.Priority || !b.lessLoaded(c.unacked, 1) {
		return nil
	}
	return b
}

// nextLoan picks a borrower and a lane that no local consumer can take from now, or nil.
func (g *Group) nextLoan() (*Consumer, *lane) {
	for _, b := range g.borrowers {
		if s := b.subscription; b == s.borrowers[0] {
			if c, l := s.nextFreeLoan(); l != nil {
				return c, l
			}
		}
	}
	for _, b := range g.borrowers {
		if g.mayLend && b.hasRoom() && len(b.consumer.pinned) > 0 {
			return &b.consumer, b.consumer.pinned[0]
		}
	}
	return nil, nil
}

func (s *Subscription) nextFreeLoan() (*Consumer, *lane) {
	b := s.idlestBorrower()
	if b == nil {
		return nil, nil
	}
	l := s.oldestFreeLane()
	if pinned := b.consumer.pinned; l != nil && len(pinned) > 0 && pinned[0].before(l) {
		l = pinned[0]
	}
	return &b.consumer, l
}
