// Package traffic sends keyed, numbered messages with an ordinary client, and
// judges what comes back. It shares no code with the product.
package traffic

import (
	"fmt"
	"sync"
	"time"
)

// noticeTime is how long a consumer may take to learn that its connection is gone.
const noticeTime = 2 * time.Second

// T is the part of testing.TB that this package needs.
type T interface {
	Helper()
	Cleanup(func())
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
}

// Message is the JSON body of each publish. Seq counts a publisher's messages.
type Message struct {
	Key       string `json:"key"`
	Publisher int    `json:"publisher"`
	Seq       int    `json:"seq"`
}

func (m Message) String() string {
	return fmt.Sprintf("message %d of publisher %d (key %q)", m.Seq, m.Publisher, m.Key)
}

// fate is what has happened to one message.
type fate struct {
	key                       string
	confirmed, nacked, acked  bool
	deliveries, unflaggedSeen int
	// rank is the place of its first delivery among all, from 1.
	rank int
	// firstTo is the consumer that got it first, and waited is how long that took.
	firstTo int
	waited  time.Duration
	sentAt  time.Time
	outcome
}

func (f *fate) String() string {
	return fmt.Sprintf("sent at %s, first to consumer %d at %s", f.sentAt.Format(clock), f.firstTo, f.sentAt.Add(f.waited).Format(clock))
}

// source is one publishing channel.
type source struct {
	fates []fate
	// newest is, for each key, the highest Seq delivered.
	newest map[string]int
}

// holder is one consumer's connection, as far as One holder is concerned.
type holder struct {
	id   int
	gone bool
	// lostAt is set when the connection ended without the consumer's doing.
	lostAt time.Time
}

// overlap is a delivery of a key that another consumer still held.
type overlap struct {
	// held is the last message of that key that the first consumer had got.
	message, held Message
	first, second *holder
	at            time.Time
}

// hold is a consumer's unacked messages of one key.
type hold struct {
	count int
	last  Message
}

// Counts sums up a history.
type Counts struct {
	Sent, Confirmed, Nacked int
	// Delivered and Acked count each message once.
	Delivered, Acked int
	// Missing counts confirmed messages that have not been delivered.
	Missing int
	// Repeats counts further deliveries, and RepeatsAfterAck those of them that
	// came after a consumer had acked the message.
	Repeats, RepeatsAfterAck int
}

// History records the traffic of one queue. The zero value is ready for use.
type History struct {
	mu        sync.Mutex
	counts    Counts
	sources   []*source
	consumers int
	holds     map[string]map[*holder]hold
	overlaps  []overlap
	faults    []Fault

	finishes      int
	outcomeFaults []Fault
}

// Counts returns the totals so far.
func (h *History) Counts() Counts {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.counts
}

func (h *History) addPublisher() int {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sources = append(h.sources, &source{newest: map[string]int{}})
	return len(h.sources) - 1
}

func (h *History) addConsumer() *holder {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.consumers++
	return &holder{id: h.consumers}
}

func (h *History) sent(m Message) {
	h.mu.Lock()
	defer h.mu.Unlock()
	from := h.sources[m.Publisher]
	from.fates = append(from.fates, fate{key: m.Key, sentAt: time.Now()})
	h.counts.Sent++
}

func (h *History) answered(publisher, seq int, confirmed bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := &h.sources[publisher].fates[seq]
	f.confirmed, f.nacked = confirmed, !confirmed
	if !confirmed {
		h.counts.Nacked++
		return
	}
	h.counts.Confirmed++
	if f.deliveries == 0 {
		h.counts.Missing++
	}
}

// fateOf is nil for a message that nobody sent.
func (h *History) fateOf(m Message) *fate {
	if m.Publisher < 0 || m.Publisher >= len(h.sources) {
		return nil
	}
	fates := h.sources[m.Publisher].fates
	if m.Seq < 0 || m.Seq >= len(fates) || fates[m.Seq].key != m.Key {
		return nil
	}
	return &fates[m.Seq]
}

func (h *History) delivered(to *holder, m Message, redelivered bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	f := h.fateOf(m)
	if f == nil {
		h.fault(Intact, "consumer %d got %s, which nobody sent", to.id, m)
		return
	}
	if f.deliveries++; f.deliveries == 1 {
		f.firstTo, f.waited = to.id, time.Since(f.sentAt)
		h.firstDelivery(m, f)
	} else {
		h.counts.Repeats++
	}
	if f.acked {
		h.counts.RepeatsAfterAck++
	}
	// Counted, because a dying consumer may report the original after its repeat.
	if !redelivered {
		if f.unflaggedSeen++; f.unflaggedSeen > 1 {
			h.fault(Flagged, "at %s consumer %d got %s again without the redelivered flag (%s)", time.Now().Format(clock), to.id, m, f)
		}
	}
	h.hold(to, m)
}

func (h *History) firstDelivery(m Message, f *fate) {
	h.counts.Delivered++
	f.rank = h.counts.Delivered
	if f.confirmed {
		h.counts.Missing--
	}
	newest := h.sources[m.Publisher].newest
	if m.Seq < newest[m.Key] {
		h.fault(Order, "%s came after message %d", m, newest[m.Key])
	}
	newest[m.Key] = max(newest[m.Key], m.Seq)
}

func (h *History) hold(by *holder, m Message) {
	if by.gone {
		return
	}
	if h.holds == nil {
		h.holds = map[string]map[*holder]hold{}
	}
	if h.holds[m.Key] == nil {
		h.holds[m.Key] = map[*holder]hold{}
	}
	for other, held := range h.holds[m.Key] {
		if other.gone {
			delete(h.holds[m.Key], other)
		} else if other != by {
			h.overlaps = append(h.overlaps, overlap{m, held.last, other, by, time.Now()})
		}
	}
	h.holds[m.Key][by] = hold{h.holds[m.Key][by].count + 1, m}
}

// settled must be called before the ack or reject is sent.
func (h *History) settled(by *holder, m Message, acked bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if f := h.fateOf(m); f != nil && acked && !f.acked {
		f.acked = true
		h.counts.Acked++
	}
	if holders := h.holds[m.Key]; holders[by].count > 1 {
		holders[by] = hold{holders[by].count - 1, holders[by].last}
	} else {
		delete(holders, by)
	}
}

// left ends a consumer's holds. It was lost if it did not choose to go.
func (h *History) left(who *holder, lost bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if lost && !who.gone {
		who.lostAt = time.Now()
	}
	who.gone = true
}

func (h *History) fault(rule Rule, format string, args ...any) {
	h.faults = append(h.faults, Fault{rule, fmt.Sprintf(format, args...)})
}
