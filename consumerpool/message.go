package consumerpool

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/support/observe"
)

type messageState uint8

const (
	waiting messageState = iota
	unacked
	// burying is on its way elsewhere: to a dead-letter exchange, to be parked, or to a side queue.
	burying
	finished
)

// Message is a delivery from a shard, from its arrival until it is settled.
type Message struct {
	backend.Delivery
	// Key is a hash of the key's text, and 0 for a message that has no order.
	Key uint64
	// Failures counts the deliveries that ended in a requeue or a crash.
	Failures int
	// RetryAt, in Unix nanoseconds, holds the message and its key back. The host may set it before Receive.
	RetryAt int64
	// Fate, when the host sets it before Receive, has the message buried undelivered.
	Fate Fate
	// Suspect says that the message may have killed the last member that had it, and has it put on
	// trial. Strikes counts the crashes that count against it if it is found guilty. The host may set both before Receive.
	Suspect bool
	Strikes int
	// PastReturns says that all which earlier readers handed back has come before it. The host sets it before Receive.
	PastReturns bool
	// Offset, Returns, Weight and Span belong to the host.
	Offset  uint64
	Returns int
	Weight  int
	Span    observe.Span

	state messageState
	// purged marks a loan that is dropped if it comes back unseen.
	purged bool
	// ahead marks a message that comes before all in its key's side queue.
	ahead bool
	// ruling is what the rules of that edition say of the message.
	ruling   ruling
	edition  uint32
	attempts attempts
	// takenFrom has yet to answer for the message, which was parked while it had it.
	takenFrom *Consumer
	// serial is that of the loan, at a borrower.
	sequence, serial uint64
	// since is when it was read or, once delivered, when that happened.
	since        int64
	arrived      int64
	subscription *Subscription
	lane         *lane
	nextInLane   *Message
	// older and newer link the subscription's unsettled messages.
	older, newer *Message
}

// Shard returns the shard that the message came from.
func (m *Message) Shard() *Shard { return m.subscription.shard }

// Sequence numbers the group's messages in order of arrival, from 1.
func (m *Message) Sequence() uint64 { return m.sequence }

// Since is when the message was last delivered, or else when it was read.
func (m *Message) Since() time.Time { return time.Unix(0, m.since) }

// Arrived is when the message was read.
func (m *Message) Arrived() time.Time { return time.Unix(0, m.arrived) }

// Leaving reports whether the message's reader waits for it in order to close.
func (m *Message) Leaving() bool { return !m.subscription.flushUntil.IsZero() }

// Lost reports whether the broker may have taken the message back from its reader.
func (m *Message) Lost() bool {
	return m.subscription.phase >= closing || !m.subscription.reader.Fresh()
}

// Fate is the reason for which a message is buried.
type Fate uint8

// The fates. The zero value is none.
const (
	// FateRejected is for a message that an app rejected.
	FateRejected Fate = iota + 1
	// FateOutOfTries is for one that has failed too often.
	FateOutOfTries
	// FateExpired is for one whose TTL has passed.
	FateExpired
	// FateUndecodable is for a stream record that is no message.
	FateUndecodable
	// FateCycling is for a dead letter that may have come round in a cycle of expiries.
	FateCycling
	// FateParked is for one that an operator has asked to park.
	FateParked
)

// Outcome is how a delivery ended.
type Outcome uint8

// The outcomes. Members send each other their numbers, so a new one goes at the end.
const (
	// Acked is for a message that the app has handled.
	Acked Outcome = iota
	// Rejected is to be dead-lettered.
	Rejected
	// Requeued failed and is to be tried again.
	Requeued
	// Nacked is Requeued by basic.nack, which newer brokers do not count as a failure.
	Nacked
	// Crashed is the oldest message of a consumer that went away.
	Crashed
	// Returned comes again through no fault of its own.
	Returned
	// Recovered is Returned at the app's request, by basic.recover.
	Recovered
	// Unseen comes again without having reached an app.
	Unseen
	// Expired is for a loan whose TTL passed at the borrower, before an app had it.
	Expired
	// Parked is for a loan that was taken from the borrower's app, and that the holder is to park.
	Parked
)

// Blames reports whether the message itself may be why the delivery did not succeed.
func (o Outcome) Blames() bool { return o == Requeued || o == Nacked || o == Crashed }

// Settlement pairs a delivered message with its outcome.
type Settlement struct {
	Message *Message
	Outcome Outcome
}
