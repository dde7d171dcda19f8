package queue

import (
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// No mark is sent to a queue that is not ours: an app's consumer, or the queue's
// own TTL or length limit, could carry it off. Counts find the end there.

// bypassPatience is how long the end of the real queue waits for its other
// consumers. It covers sidecars that still read the queue side by side.
const bypassPatience = 10 * time.Second

// These bound the wait for deliveries that are on their way.
const (
	briefQuiet     = 100 * time.Millisecond
	cancelPatience = time.Second
)

func anyCount(rabbit.Queue) bool { return true }

// externalSearch is one search for the end of a queue that is not ours.
type externalSearch struct {
	nonce string
	began time.Time
	// enough is how many deliveries must cover all that the queue held, or 0 while that is unknown.
	enough int
	// stoppedAt is when the reader stopped taking messages.
	stoppedAt time.Time
}

// Stop implements backend.Stopper.
func (r *reader) Stop() {
	r.mu.Lock()
	if r.source.shards.Shared && !r.search.stop {
		// The app's last acks may come before the cancel, and would bring messages that nobody here takes.
		r.cancelDue, r.withheld = true, append([]wire.Settle{}, r.withheld...)
	}
	r.search.stop = true
	r.mu.Unlock()
	r.FindEnd()
}

func (r *reader) isCancelDue() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.cancelDue
}

func (m *marker) probeExternal(now search) {
	shards, b := &m.source.shards, &m.external
	if b.nonce != now.nonce {
		*b = externalSearch{nonce: now.nonce, began: time.Now()}
	}
	shown, err := count(m.channel, m.queue)
	// A quorum queue with no leader shows neither messages nor consumers.
	if err != nil || shown.Consumers == 0 {
		return
	}
	isPlain := shards.RealQueue
	if others := shown.Consumers - 1; others > 0 && (!isPlain || time.Since(b.began) < bypassPatience) {
		m.report(fmt.Sprintf("queue %q has consumers that bypass the sidecars (%d)", m.queue, others))
		return
	}
	m.report("")
	if b.enough == 0 {
		// The count leaves out a window of messages that may be on their way.
		m.mu.Lock()
		b.enough = m.search.received + shown.Messages + m.ahead.prefetch
		m.mu.Unlock()
	}
	// The real queue may never run empty, since bindings go on filling it.
	if shown.Messages == 0 || isPlain && now.received >= b.enough {
		// Under steady traffic it is never quiet, but what was on its way at first arrives meanwhile.
		m.awaitQuiet(briefQuiet, anyCount)
		m.reachEnd(now.nonce, isPlain && !m.source.ReadsPastEnd)
	}
}

func (r *reader) receivedSoFar() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.search.received
}

// awaitQuiet makes round trips until two in a row bring no delivery and pass the check.
// One would not do: the broker answers a count before it passes on what the queue sent meanwhile.
func (r *reader) awaitQuiet(patience time.Duration, settled func(rabbit.Queue) bool) {
	for quiet, began := 0, time.Now(); quiet < 2 && time.Since(began) < patience; quiet++ {
		before := r.receivedSoFar()
		shown, err := count(r.channel, r.queue)
		if err != nil {
			return
		}
		if r.receivedSoFar() != before || !settled(shown) {
			quiet = -1
		}
	}
}

// reachEnd answers a search, unless messages were shed and must come again first.
func (m *marker) reachEnd(nonce string, seal bool) {
	m.mu.Lock()
	if m.search.stop && m.returns.state == gathering {
		// The reader has no consumer left with which to get the rest.
		m.dropReturns()
	}
	reached := m.shed == 0 && m.returns.state != gathering && m.search.arrived(nonce)
	m.search.sealed = reached && seal
	m.mu.Unlock()
	// The reply comes in a later read than the last delivery, so the sink has had that.
	if _, err := count(m.channel, m.queue); err == nil && reached {
		m.tell(backend.Sink.ReachedEnd)
	}
}

// cancel ends the deliveries, if that is safe. A quorum queue takes back those that are on their
// way at that moment, and would deliver them ahead of older ones that the reader hands back later.
// Only a full window rules that out. Otherwise the consumer stays, and all go back together.
func (r *reader) cancel() error {
	defer r.withholdAcks()()
	r.mu.Lock()
	r.cancelDue = false
	r.mu.Unlock()
	if !r.consuming {
		return nil
	}
	r.leaveCensus()
	r.awaitFullWindow()
	if s := &r.source.shards; r.mayBeQuorum() && !s.Shared && !s.DropsReturns && !r.windowIsFull() {
		return nil
	}
	r.consuming = false
	err := r.cancelConsumer(r.ahead.consumer)
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ahead.consumer = ""
	return err
}

func (m *marker) stopTaking(now search) {
	if m.external.stoppedAt.IsZero() {
		m.external.stoppedAt = time.Now()
	}
	if m.cancel() == nil {
		m.reachEnd(now.nonce, true)
	}
}

// resumeIfLate subscribes again when a stopped reader takes long to close. With no
// consumer on the queue, a standby would take the fence for a leaked one.
func (m *marker) resumeIfLate() (waiting bool) {
	if m.consuming || m.external.stoppedAt.IsZero() || !m.source.shards.Fenced {
		return false
	}
	if time.Since(m.external.stoppedAt) < backend.StopTime {
		return true
	}
	if err := m.consume(1); err != nil {
		m.stop(err)
	}
	return false
}
