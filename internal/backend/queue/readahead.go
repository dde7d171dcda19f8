package queue

import (
	"math"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
)

const (
	// weightMemory is about how many messages the mean weight is taken over.
	weightMemory = 16
	// A window that turns over within busyLap may be what holds the reader back.
	busyLap = 250 * time.Millisecond
	// Before RabbitMQ 4.2, a quorum queue may take back the messages of more consumers than this in any order.
	maxOrderedConsumers = 30
)

// readAhead is the state of a reader's window. The reader's lock guards it, and only the
// reader's own goroutine changes its method and its consumer.
type readAhead struct {
	method resizeMethod
	// consumer is the current consumer's tag. It is "" while the reader has none.
	consumer string
	// serial counts the reader's consumers, and holders those that may have unsettled messages.
	serial, holders int
	priority        int64
	// credit is how much of its prefetch the consumer has left, going by the acks that were sent.
	prefetch, credit int
	// granted is the part of the credit that the broker surely knows of, and granting says that it has yet to answer the last.
	granted   int
	granting  bool
	grantedAt time.Time
	wanted    int

	weight, weighed int
	lap             int
	lapStart        time.Time
	busy            bool
	// expected counts the messages that a wider window will bring at once. The account is charged reserved for them.
	expected, reserved int
}

// Adapt implements backend.Adapter.
func (r *reader) Adapt(demand backend.Demand) {
	r.ownerWaits.Store(demand.OwnerWaits)
	if wasStandby := r.standby.Swap(demand.Standby); wasStandby && !demand.Standby {
		r.wake.Raise()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ahead.wanted = demand.Messages
	r.reviewWindow()
}

func (r *reader) credited() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ahead.granting = false
}

// The methods below need the reader's lock.

func (r *reader) noteArrival(tag uint64, size int) {
	a := &r.ahead
	a.weighed = min(a.weighed+1, weightMemory)
	a.weight += (size + backend.MessageOverhead - a.weight) / a.weighed
	if r.channel.Consumer() != a.consumer {
		return
	}
	if r.window.ownFrom == 0 {
		r.window.ownFrom = tag
	}
	a.credit, a.granted = a.credit-1, a.granted-1
	if a.method == byTopUp && r.settledAt.After(a.grantedAt.Add(-lateDelivery)) {
		// An ack may have cut the credit to this one message, also one that the channel had buffered.
		a.granted = 0
	}
	if a.credit < 0 && a.method == byRejoining {
		// The broker has counted acks that were on their way during a resize on top of the new prefetch.
		a.prefetch, a.credit = a.prefetch+1, 0
	}
	if a.expected > 0 {
		part := a.reserved / a.expected
		a.expected, a.reserved = a.expected-1, a.reserved-part
		r.source.Account.Add(-part)
	}
	a.lap++
	if a.lap >= a.prefetch {
		now := time.Now()
		a.lap, a.lapStart, a.busy = 0, now, now.Sub(a.lapStart) < busyLap
	}
}

// expect charges the account ahead, so that many readers cannot all count on the same room.
func (r *reader) expect(messages int) {
	a := &r.ahead
	reserved := messages * a.weight
	r.source.Account.Add(reserved - a.reserved)
	a.expected, a.reserved = messages, reserved
}

// reviewWindow follows each change in the window or in what is wanted of it.
func (r *reader) reviewWindow() {
	a := &r.ahead
	// Credit that replaced some which is being used would be off by what is on its way.
	spent := a.method == byCredit && a.granted <= 0 || a.method == byTopUp && a.granted <= 0 && !a.granting
	if spent && a.consumer != "" && a.credit > 0 && r.withheld == nil && r.ctx.Err() == nil {
		r.grant()
	}
	if r.returns.state == gathering || r.nextResize() != (resize{}) {
		r.wake.Raise()
	}
}

func (r *reader) grant() {
	a := &r.ahead
	a.granted, a.granting, a.grantedAt = a.credit, true, time.Now()
	r.channel.Credit(a.consumer, a.granted)
}

// resize is a change of the window. The zero value is none.
type resize struct {
	// more is how many messages to add to the window, and down the width to go down to.
	more, down int
}

func (r *reader) nextResize() resize {
	if a := &r.ahead; a.weighed == 0 || a.method == fixed || a.consumer == "" || r.shed > 0 || r.search.sealed || r.search.stop {
		return resize{}
	}
	s := r.sizing()
	if width, due := s.narrower(); due {
		return resize{down: width}
	}
	more := s.wider()
	if more > 0 {
		more = min(more, r.headroom())
	}
	return resize{more: more}
}

func (r *reader) sizing() sizing {
	a, s := &r.ahead, r.source
	share := s.Account.Share()
	return sizing{
		window: r.window.Len() + max(0, a.credit+r.window.freed), prefetch: a.prefetch, replaces: a.method != byRejoining,
		usual: s.shards.Prefetch, wanted: a.wanted, full: a.credit <= 0, busy: a.busy,
		weight: max(1, a.weight), share: share, room: share - s.Account.Used(), readers: int(s.readers.Load()),
	}
}

// headroom is how many messages the window can take on, whatever the memory.
func (r *reader) headroom() int {
	a, window := &r.ahead, r.sizing().window
	switch {
	case a.method == fixed, r.countsConsumers() && a.holders >= maxOrderedConsumers && !r.holdsOnlyOwn():
		return 0
	case r.mayBeQuorum() && r.source.hasOlderPeers():
		// Their readers could not take all that this one hands back. See returns.go.
		return max(0, r.source.shards.Prefetch-window)
	case r.source.shards.Shared:
		return max(0, min(max(r.source.shards.Prefetch, a.wanted), math.MaxUint16)-window)
	case a.method == byRejoining:
		return max(0, math.MaxUint16-window)
	}
	return math.MaxUint16
}

func (r *reader) countsConsumers() bool {
	return r.ahead.method == byPriority && r.source.shards.Quorum && !r.link.conn.Version.AtLeast(4, 2)
}

func (r *reader) holdsOnlyOwn() bool {
	oldest, found := r.window.Oldest()
	return !found || r.window.ownFrom > 0 && oldest >= r.window.ownFrom
}
