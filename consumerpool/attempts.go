package consumerpool

import (
	"iter"
	"time"
)

// attempts is what a member has seen of a message's deliveries.
type attempts struct {
	// firstAt is when the first began, in Unix nanoseconds.
	firstAt int64
	// consumer has the latest.
	consumer *Consumer
	count    int32
}

func (a *attempts) begin(to *Consumer, now time.Time) {
	if a.count == 0 {
		a.firstAt = now.UnixNano()
	}
	a.count++
	// Until a borrower names another consumer, the one that it named last is the best that is known.
	if a.consumer == nil || to.borrower == nil || a.consumer.borrower != to.borrower {
		a.consumer = to
	}
}

// end forgets a delivery that reached no app.
func (a *attempts) end(outcome Outcome) {
	if outcome == Unseen {
		a.count--
	}
}

// noteResult keeps what a borrower's result says beside its outcome.
func (b *Borrower) noteResult(result Result) {
	m := b.loans[result.Serial]
	if m == nil {
		return
	}
	if result.Consumer != "" {
		m.attempts.consumer = &Consumer{Name: result.Consumer, borrower: b}
	}
	if result.Outcome == Parked {
		// The borrower may have heard of the rule first, and the message must not go out again meanwhile.
		m.Fate, b.subscription.shard.group().dispatcher.rules.parkingDue = FateParked, true
	}
}

// resultOf names the consumer only where the message may come again, so that acks stay small.
func resultOf(m *Message, outcome Outcome) Result {
	result := Result{Serial: m.serial, Outcome: outcome}
	if outcome != Acked && m.attempts.count > 0 {
		result.Consumer = m.attempts.consumer.Name
	}
	return result
}

// Standing is how a message has fared so far.
type Standing struct {
	// Deliveries includes the one under way, and the failures that earlier readers have passed on.
	Deliveries int
	// FirstDelivered is zero until this member has delivered the message.
	FirstDelivered time.Time
	// Consumer names the one that had it last, and Borrower that one's member, if it is another.
	Consumer, Borrower string
	// Unacked says that it is with a consumer or a borrower now, and Borrowed that it is another member's.
	Unacked, Borrowed bool
	// BehindSide says that it comes after what its key's side queue holds.
	BehindSide bool
}

// Standing describes a message that Unsettled has yielded.
func (m *Message) Standing() Standing {
	s := Standing{
		Deliveries: max(m.Failures, m.Returns), Unacked: m.state == unacked, Borrowed: m.subscription.borrowing != nil, BehindSide: m.isBehindSide(),
	}
	if s.Unacked {
		s.Deliveries++
	}
	if a := &m.attempts; a.count > 0 {
		s.Deliveries, s.FirstDelivered, s.Consumer = max(s.Deliveries, int(a.count)), time.Unix(0, a.firstAt), a.consumer.Name
		if b := a.consumer.borrower; b != nil {
			s.Borrower = b.Member
		}
	}
	return s
}

// Unsettled yields the messages that are still to be delivered or settled, each shard's oldest first, and then the loans.
func (g *Group) Unsettled() iter.Seq[*Message] {
	return func(yield func(*Message) bool) {
		for s := range g.subscriptions {
			for m := s.oldest; m != nil && s.phase < closing; m = m.newer {
				// A message with no fate that is being buried is on its way to a side queue.
				if (m.state != burying || m.Fate == 0) && !yield(m) {
					return
				}
			}
		}
	}
}
