package consumerpool

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/observe"
)

type messageState uint8

const (
	waiting messageState = iota
	unacked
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
	// Weight and Span belong to the host.
	Weight int
	Span   observe.Span

	state    messageState
	sequence uint64
	// since is when it was read or, once delivered, when that happened.
	since        int64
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

// Outcome is how a delivery ended.
type Outcome uint8

// The outcomes.
const (
	// Acked is done with.
	Acked Outcome = iota
	// Rejected is to be dead-lettered.
	Rejected
	// Requeued failed and is to be tried again.
	Requeued
	// Crashed is the oldest message of a consumer that went away.
	Crashed
	// Returned comes again through no fault of its own.
	Returned
)

// Settlement pairs a delivered message with its outcome.
type Settlement struct {
	Message *Message
	Outcome Outcome
}
