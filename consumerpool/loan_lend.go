package consumerpool

import (
	"maps"
	"slices"
	"time"
)

// The holder's side of loans: its borrowers, and what they report.

const (
	// maxBytesAhead bounds the loans of one borrower that no app has yet. One larger message still goes.
	maxBytesAhead = 1 << 20
	// strictDepth is how many messages of a key a borrower gets under strict order. It delivers
	// one at a time itself, and the second spares a hot key the wait for the network.
	strictDepth = 2
	// longLoan is how long a holder with no consumers pauses its shard for a loan, before it lends on.
	longLoan = time.Second
)

// Borrower is another member, as the holder of a shard sees it. To the dispatcher it is a
// consumer that is never ready, and that gets its messages from Group.nextLoan.
type Borrower struct {
	// ID is its name on the broker, and Member that in the pool.
	ID, Member string

	subscription *Subscription
	consumer     Consumer
	// send is nil once the link is cut.
	send     func(Grant)
	capacity Capacity

	loans         map[uint64]*Message
	bytes         int
	serial, heard uint64
	accused       uint64
	// next is the grant that Advance will send, if it is due.
	next Grant
	due  bool
}

// Admit takes a borrower, unless this member does not lend the shard now. It
// returns how the loans' keys are taken. The function send must not block.
func (s *Shard) Admit(id, member string, send func(Grant)) (b *Borrower, keySpec string) {
	g, sub := s.group(), s.subscription
	if sub == nil || !sub.flowing() || !g.mayLend || g.settings.Lending == nil || s.Set.Source.Shared {
		return nil, ""
	}
	b = &Borrower{ID: id, Member: member, subscription: sub, send: send, loans: map[uint64]*Message{}}
	b.consumer = Consumer{Outlet: (*loanOutlet)(b), borrower: b}
	sub.borrowers, g.borrowers = append(sub.borrowers, b), append(g.borrowers, b)
	return b, sub.keySpec
}

// loanOutlet is a Borrower as the dispatcher sees it.
type loanOutlet Borrower

func (b *loanOutlet) Offer(m *Message) bool {
	b.serial++
	b.loans[b.serial], b.bytes, b.due = m, b.bytes+m.Size(), true
	b.next.Loans = append(b.next.Loans, Loan{
		Message: m.Message, Serial: b.serial, ID: m.ID, Offset: m.Offset, Key: m.Key, Expiry: m.Expiry,
		Failures: m.Failures, Strikes: m.Strikes, Redelivered: m.Redelivered, Suspect: m.Suspect,
	})
	return true
}

func (b *Borrower) hasRoom() bool {
	return b.send != nil && len(b.loans) < b.capacity.Limit && b.bytes-b.capacity.TakenBytes < maxBytesAhead
}

// lessLoaded compares the borrower with consumers that hold so many messages.
func (b *Borrower) lessLoaded(held, consumers int) bool {
	return (len(b.loans)+b.capacity.Busy)*max(1, consumers) < held*max(1, b.capacity.Consumers)
}

// Receive acts on a report. One that is not newer than the last changes nothing.
func (b *Borrower) Receive(r Report, now time.Time) {
	if b.loans == nil || r.Number <= b.heard {
		return
	}
	b.heard, b.capacity, b.consumer.Priority = r.Number, r.Capacity, r.Priority
	for _, result := range r.Results {
		b.noteResult(result)
		b.settle(result.Serial, result.Outcome, now)
	}
	if r.Reset {
		for _, serial := range b.serials() {
			if _, kept := slices.BinarySearch(r.Kept, serial); !kept {
				b.settle(serial, Unseen, now)
			}
		}
	}
	if r.Accused != 0 {
		b.accused, b.due = r.Accused, true
	}
	if r.Leaving {
		b.dismiss()
	}
}

func (b *Borrower) serials() []uint64 { return slices.Sorted(maps.Keys(b.loans)) }

func (b *Borrower) settle(serial uint64, outcome Outcome, now time.Time) {
	m := b.loans[serial]
	if m == nil {
		return
	}
	delete(b.loans, serial)
	b.bytes -= m.Size()
	shard := b.subscription.shard
	g, purged := shard.group(), m.purged
	m.purged = false
	switch {
	case outcome == Unseen && purged:
		g.dispatcher.release(m, false, 0)
		g.acknowledge(m)
	case outcome == Expired:
		g.dispatcher.release(m, false, 0)
		g.bury(m, FateExpired)
	default:
		if outcome != Unseen {
			shard.Delivered++
			shard.Lent++
		}
		g.Settle(Settlement{m, outcome}, now)
	}
}

// Cut records that the link has ended. The loans stay out until an audit accounts for them.
func (b *Borrower) Cut() {
	b.send = nil
	if len(b.loans) == 0 {
		b.dismiss()
		return
	}
	b.subscription.audit.hurry()
	b.subscription.shard.touch()
}

// dropped takes back the loans of a borrower that the broker no longer has. Any of them may
// have reached an app, and may be what killed the borrower.
func (b *Borrower) dropped(now time.Time) {
	limited := b.subscription.shard.group().retries.MaxDeliveries > 0
	_, onTrial := b.loans[b.accused]
	for i, serial := range b.serials() {
		m, outcome := b.loans[serial], Returned
		m.Suspect = limited
		if serial == b.accused {
			outcome = Crashed
		} else if i == 0 && limited && !onTrial {
			m.Strikes++
		}
		b.settle(serial, outcome, now)
	}
	b.dismiss()
}

// dismiss ends the dealings with a borrower. Loans that are still out go back to the broker with
// their reader, and the next reader finds the borrower registered.
func (b *Borrower) dismiss() {
	s := b.subscription
	g := s.shard.group()
	for _, serial := range b.serials() {
		m := b.loans[serial]
		m.Redelivered = true
		g.dispatcher.release(m, false, 0)
		g.finish(m, false)
	}
	if b.send != nil {
		b.send(Grant{Heard: b.heard, End: true})
	}
	b.send, b.loans = nil, nil
	isThis := func(other *Borrower) bool { return other == b }
	s.borrowers, g.borrowers = slices.DeleteFunc(s.borrowers, isThis), slices.DeleteFunc(g.borrowers, isThis)
}

func (b *Borrower) flush() {
	if b.due && b.send != nil {
		b.next.Heard = b.heard
		b.send(b.next)
	}
	b.next, b.due = Grant{}, false
}

// recall asks for the loans that no app has yet.
func (s *Subscription) recall() {
	for _, b := range s.borrowers {
		if len(b.loans) > 0 {
			b.next.Recall, b.due = true, true
		}
	}
}

// purgeLoans has the doomed loans dropped when they come back with no app having seen them.
func (s *Subscription) purgeLoans(doomed func(*Message) bool) {
	for _, b := range s.borrowers {
		for _, m := range b.loans {
			m.purged = m.purged || doomed(m)
		}
	}
	s.recall()
}

// lent counts the loans that are out, and those of them that apps are known to have.
func (s *Subscription) lent() (out, taken int) {
	for _, b := range s.borrowers {
		out, taken = out+len(b.loans), taken+min(len(b.loans), b.capacity.Taken)
	}
	return out, taken
}

func (s *Subscription) hasLinkedBorrowers() bool {
	return slices.ContainsFunc(s.borrowers, func(b *Borrower) bool { return b.send != nil })
}

// lentFor is how long the oldest unacked message has been out, if it is a loan.
func (s *Subscription) lentFor(now time.Time) time.Duration {
	if m := s.oldestUnacked(); m != nil && m.lane.holder.borrower != nil {
		return now.Sub(m.Since())
	}
	return 0
}

// staysToLend keeps a shard flowing for other members when this one must leave, and
// cannot hand the shard over because an app holds a message for long.
func (s *Shard) staysToLend(sub *Subscription, now time.Time) bool {
	g := s.group()
	if !s.gateOpen() || !g.mayLend || g.settings.Lending == nil || s.Set.Source.Shared || g.writesOff || sub.drained(now) {
		return false
	}
	return sub.heldFor(now) > g.handling.overdue(longLoan) || !g.suspended && sub.hasLinkedBorrowers() && sub.lentFor(now) > longLoan
}

// drained reports whether the reader may close. Loans whose results cannot come in time are
// written off: their messages come again, once the borrower's apps have let go of their keys.
func (s *Subscription) drained(now time.Time) bool {
	g := s.shard.group()
	out, _ := s.lent()
	unreachable := !s.hasLinkedBorrowers() && s.shard.mustLeave(now) && s.lentFor(now) > g.settings.HandoverTimeout
	return s.held() == 0 || s.held() == out && (g.writesOff || unreachable)
}

// Lends reports whether any loan is out.
func (g *Group) Lends() bool {
	return slices.ContainsFunc(g.borrowers, func(b *Borrower) bool { return len(b.loans) > 0 })
}

// WriteOffLoans lets readers close with loans out, for a member that can wait no longer.
func (g *Group) WriteOffLoans() {
	g.writesOff = true
	g.touchAll()
}
