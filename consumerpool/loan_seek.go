package consumerpool

import (
	"cmp"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/shardproxy/shardproxy/routing"
)

// When a member borrows, from whom, and how much.

const (
	// maxBorrowings is the most holders that a group asks for loans at once.
	maxBorrowings = 4
	// idleTime is how long a consumer must have had nothing before its member borrows.
	idleTime = 40 * time.Millisecond
	// A borrowing that has had no loan ends after borrowLinger, or after borrowYield to make room for another.
	borrowLinger = 3 * time.Second
	borrowYield  = 200 * time.Millisecond
	// borrowAgainDelay is the first pause after a holder could not be reached.
	borrowAgainDelay = 250 * time.Millisecond

	// Consumers that take less than quickHandling for a message get their next one ahead
	// of time. A loan that has waited for giveBackAfter all the same goes back.
	quickHandling = 50 * time.Millisecond
	giveBackAfter = 100 * time.Millisecond
)

// appetite sums up the consumers that may borrow.
type appetite struct {
	consumers, prefetch, unacked, priority int
	idle, room                             bool
}

func (g *Group) appetite() (a appetite) {
	for _, c := range g.consumers {
		if c.Pulls || c.AutoAck || g.suspended {
			continue
		}
		if a.consumers == 0 || c.Priority > a.priority {
			a.priority = c.Priority
		}
		a.consumers, a.prefetch, a.unacked = a.consumers+1, a.prefetch+cmp.Or(c.Prefetch, routing.MaxPrefetch), a.unacked+c.unacked
		a.room, a.idle = a.room || c.hasRoom(), a.idle || c.hasRoom() && c.unacked == 0
	}
	return a
}

// hasIdleConsumer looks for one that has had no message since an earlier call, idleTime ago or more.
func (g *Group) hasIdleConsumer(now time.Time) (found bool) {
	for _, c := range g.consumers {
		idle := c.hasRoom() && c.unacked == 0 && !c.Pulls && !c.AutoAck
		if !idle || c.turn != c.idleTurn {
			c.idleTurn, c.idleSince = c.turn, now
		}
		found = found || idle && now.Sub(c.idleSince) >= idleTime
	}
	return found
}

func (g *Group) seekLoans(now time.Time) {
	if g.settings.Lending != nil && !g.suspended && g.hasIdleConsumer(now) {
		g.takeOffer(now)
	}
}

// takeOffer starts one more borrowing, if it can. Members start from different
// places in the list of offers, so that they spread over the holders.
func (g *Group) takeOffer(now time.Time) {
	g.offerTakenAt = now
	start := scramble(xxhash.Sum64String(g.settings.Self)) >> 1
	for range g.offers {
		g.offersTried++
		offer := g.offers[(start+g.offersTried)%uint64(len(g.offers))]
		known := slices.ContainsFunc(g.borrowings, func(b *Borrowing) bool { return b.Offer == offer && b.state <= leaving })
		if known || offer.Shard.Set.Leaving || now.Before(offer.Shard.borrowAt) {
			continue
		}
		if g.makeRoomToBorrow(now) {
			b := &Borrowing{Offer: offer, usedAt: now}
			b.messages = Subscription{shard: offer.Shard, phase: subscribed, audit: audits{cleared: true}, borrowing: b}
			g.borrowings = append(g.borrowings, b)
			b.lender = g.settings.Lending.Borrow(b)
		}
		return
	}
}

// makeRoomToBorrow ends an unused borrowing if there are too many. One that only waits
// for an app to settle what it holds does not count.
func (g *Group) makeRoomToBorrow(now time.Time) bool {
	var open []*Borrowing
	for _, b := range g.borrowings {
		if b.state == registering || b.state == borrowing && b.messages.oldest == nil {
			open = append(open, b)
		}
	}
	if len(open) < maxBorrowings {
		return true
	}
	at := slices.IndexFunc(open, func(b *Borrowing) bool { return b.state == borrowing && now.Sub(b.usedAt) >= borrowYield })
	if at >= 0 {
		open[at].leave()
	}
	return at >= 0
}

func (b *Borrowing) leave() {
	b.reset()
	b.state, b.next.Leaving = leaving, true
}

// reviewBorrowings is for the passing of time.
func (g *Group) reviewBorrowings(now time.Time) {
	for _, b := range g.borrowings {
		switch {
		case b.state != borrowing:
		case b.messages.oldest == nil && now.Sub(b.usedAt) >= borrowLinger && !slices.Contains(g.offers, b.Offer):
			b.leave()
		case b.keepsLoansWaiting(now) && !g.trial.holdsUp(now):
			g.quick = false
			b.reset()
		case b.sent.Limit > 0 && b.sent.Busy != b.busyAtTick:
			// No capacity has a negative limit, so this makes a report due.
			b.busyAtTick, b.sent.Limit = b.sent.Busy, -1
		}
	}
	g.seekLoans(now)
}

// keepsLoansWaiting reports whether a loan waits here that a consumer elsewhere could take.
func (b *Borrowing) keepsLoansWaiting(now time.Time) bool {
	for m := range b.messages.inState(waiting) {
		if m.lane.unacked == 0 && now.Sub(m.Since()) >= giveBackAfter {
			return true
		}
	}
	return false
}

// wanted reports whether loans may be delivered.
func (b *Borrowing) wanted(a appetite) bool {
	return a.consumers > 0 && !b.Shard.Set.Leaving && b.lender.Fresh()
}

// dropUnwantedLoans must come before each dispatch.
func (g *Group) dropUnwantedLoans() {
	a := g.appetite()
	for _, b := range g.borrowings {
		switch {
		case b.state != borrowing || b.wanted(a):
		case b.messages.held() == 0:
			b.leave()
		case b.messages.counts[waiting] > 0:
			b.reset()
		}
	}
}

// reportToLenders must follow each dispatch. A member's own shards come first: while their
// messages wait, it borrows only for a consumer that could not take them.
func (g *Group) reportToLenders(now time.Time) {
	a, ownWait := g.appetite(), g.hasOwnWaiting()
	ranDry := a.idle && g.favourite != nil && g.favourite.sent.Limit > a.prefetch && now.Sub(g.favourite.usedAt) < idleTime
	if ranDry && now.Sub(g.offerTakenAt) >= idleTime {
		// Its holder has let a consumer run out although it could send ahead, so another is asked at once.
		g.takeOffer(now)
	}
	hungry := a.idle || a.room && (!ownWait || !g.dispatcher.strict)
	for _, b := range g.borrowings {
		taken := b.messages.counts[unacked]
		capacity := Capacity{Taken: taken, TakenBytes: b.takenBytes, Consumers: a.consumers, Busy: max(0, a.unacked-taken), Priority: a.priority}
		ahead := g.quick && !ownWait && b == g.favourite
		if b.state == borrowing && (hungry || ahead) && b.wanted(a) && g.settings.Lending.HasRoom(b.Shard.Set) {
			capacity.Limit = a.prefetch
			if ahead {
				capacity.Limit += a.consumers
			}
			if a.idle {
				// Loans that a cancelled consumer holds, or that wait for their key, must not use up an idle one's room.
				capacity.Limit = max(capacity.Limit, min(b.messages.counts[waiting], a.prefetch)+taken+1)
			}
		}
		b.report(capacity)
	}
}

func (g *Group) hasOwnWaiting() bool {
	for _, set := range g.sets {
		for _, shard := range set.Shards {
			if s := shard.subscription; s != nil && s.flowing() && s.counts[waiting] > 0 {
				return true
			}
		}
	}
	return false
}

// abandonLoans gives up the loans of a set at once, whatever apps hold.
func (g *Group) abandonLoans(set *ShardSet) {
	for _, b := range g.borrowings {
		if b.Shard.Set == set && b.state != deregistering {
			b.deregister()
		}
	}
}
