package consumerpool

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
)

// The borrower's side of loans. They pass through its dispatcher as its own messages do, but
// the holder decides what follows from each outcome.

// borrowingState is where a Borrowing is in its life.
type borrowingState uint8

const (
	registering borrowingState = iota
	borrowing
	// leaving holds nothing, and waits for the holder to confirm the last results.
	leaving
	// orphaned has no link, and stays registered until its apps have settled what they hold.
	orphaned
	deregistering
)

// Borrowing is this member's dealings with the holder of one shard.
type Borrowing struct {
	Offer
	lender  Lender
	state   borrowingState
	keySpec string
	id      string
	// messages holds the loans.
	messages Subscription
	// usedAt is when it last had a loan, or began.
	usedAt time.Time

	// next is the report that Advance will send, and sent the capacity in the last.
	next       Report
	sent       Capacity
	number     uint64
	takenBytes int
	busyAtTick int
	// resetAt and accusedAt are the numbers of the last reports with Reset and with Accused.
	resetAt, accusedAt uint64
	// unconfirmed lists the results that the holder may not have heard.
	unconfirmed []numberedResult
}

type numberedResult struct {
	Result
	report uint64
}

func (b *Borrowing) group() *Group { return b.Shard.group() }

// Registered records that the holder has admitted this member, and that the broker has it under an ID.
func (b *Borrowing) Registered(id, keySpec string, now time.Time) {
	if b.state == registering {
		b.state, b.id, b.keySpec, b.usedAt = borrowing, id, keySpec, now
		b.Shard.failedBorrowings = 0
	}
}

// Receive acts on a grant.
func (b *Borrowing) Receive(grant Grant, now time.Time) {
	if b.state >= orphaned {
		return
	}
	g := b.group()
	b.unconfirmed = slices.DeleteFunc(b.unconfirmed, func(r numberedResult) bool { return r.report <= grant.Heard })
	if m := g.trial.message; m != nil && m.subscription == &b.messages && grant.Heard >= b.accusedAt {
		g.Accused(m)
	}
	// The holder takes back what it sent before it heard of a reset.
	if grant.Heard >= b.resetAt {
		b.take(grant.Loans, now)
	}
	switch {
	case grant.End && b.messages.held() == 0:
		b.deregister()
	case grant.End:
		b.Cut()
	case grant.Recall:
		b.reset()
	}
}

func (b *Borrowing) take(loans []Loan, now time.Time) {
	g := b.group()
	for _, loan := range loans {
		if g.favourite == nil || g.favourite.messages.oldest == nil {
			g.favourite = b
		}
		m := &Message{
			Delivery: backend.Delivery{Message: loan.Message, ID: loan.ID, Redelivered: loan.Redelivered, Expiry: loan.Expiry},
			Key:      loan.Key, Offset: loan.Offset, Failures: loan.Failures, Strikes: loan.Strikes, Suspect: loan.Suspect,
			serial: loan.Serial, subscription: &b.messages,
		}
		g.settings.Lending.Borrowed(m)
		b.messages.Receive(m, now)
		b.usedAt = now
	}
}

// settle ends the delivery of a loan.
func (b *Borrowing) settle(m *Message, outcome Outcome, now time.Time) {
	g := b.group()
	g.quick, b.usedAt, b.takenBytes = now.Sub(m.Since()) < quickHandling, now, b.takenBytes-m.Size()
	g.dispatcher.release(m, false, 0)
	b.conclude(m, outcome)
	if outcome != Acked && outcome != Rejected {
		// The message must come again before the later ones of its key, which may be here or on their way.
		b.reset()
	}
}

func (b *Borrowing) conclude(m *Message, outcome Outcome) {
	result := resultOf(m, outcome)
	b.next.Results = append(b.next.Results, result)
	b.unconfirmed = append(b.unconfirmed, numberedResult{result, b.number + 1})
	b.group().finish(m, false)
}

// reset gives back the loans that no app has.
func (b *Borrowing) reset() {
	b.messages.dropWaiting()
	b.next.Reset, b.resetAt = true, b.number+1
}

// Cut records that the link has ended, or was never made.
func (b *Borrowing) Cut() {
	switch b.state {
	case registering:
		b.deregister()
	case borrowing, leaving:
		b.state = orphaned
		b.reset()
	case orphaned, deregistering:
	}
}

func (b *Borrowing) deregister() {
	b.messages.dropWaiting()
	b.state = deregistering
	b.lender.Close()
}

// Closed records that the link and the registration are gone.
func (b *Borrowing) Closed(now time.Time) {
	g, shard := b.group(), b.Shard
	g.borrowings = slices.DeleteFunc(g.borrowings, func(other *Borrowing) bool { return other == b })
	if g.favourite == b {
		g.favourite = nil
	}
	if b.id == "" {
		shard.borrowAt = now.Add(borrowAgainDelay << min(shard.failedBorrowings, maxDoublings))
		shard.failedBorrowings++
	}
	g.host.ClaimChanged()
}

// report tells the holder what has changed.
func (b *Borrowing) report(capacity Capacity) {
	r := b.next
	changed := r.Reset || r.Leaving || len(r.Results) > 0 || r.Accused != 0
	// Busy changes with each of this member's own messages, so it waits for a report or a tick.
	b.sent.Busy = capacity.Busy
	if b.state == registering || b.state == deregistering || !changed && (b.state != borrowing || capacity == b.sent) {
		return
	}
	b.number++
	r.Number, r.Capacity, b.next, b.sent = b.number, capacity, Report{}, capacity
	if r.Reset || b.state == orphaned {
		for m := range b.messages.inState(unacked) {
			r.Kept = append(r.Kept, m.serial)
		}
	}
	if b.state != orphaned {
		b.lender.Send(r)
		return
	}
	b.lender.State(b.statement(r))
	if len(r.Kept) == 0 {
		b.deregister()
	}
}

func (b *Borrowing) statement(r Report) Statement {
	r.Reset, r.Results, r.Accused, r.Leaving = true, nil, 0, false
	for _, result := range b.unconfirmed {
		r.Results = append(r.Results, result.Result)
	}
	var keys []uint64
	for m := range b.messages.inState(unacked) {
		if m.Key != 0 {
			keys = append(keys, m.Key)
		}
	}
	slices.Sort(keys)
	return Statement{Borrower: b.id, Keys: slices.Compact(keys), KeySpec: b.keySpec, Report: r}
}
