package queue

import (
	"crypto/rand"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	markHeader = routing.HeaderPrefix + "mark"
	// markPoll is how often a reader looks for the moment to send a mark.
	markPoll = 200 * time.Millisecond
	// markRepeat is the least time between two marks.
	markRepeat = time.Second

	blockedByAlarm = "a memory or disk alarm on the broker blocks publishing"
)

func newMark(queue, nonce string) *wire.Message {
	var properties wire.Properties
	properties[wire.Headers] = wire.Table{}.Append(markHeader, wire.String(nonce))
	return &wire.Message{RoutingKey: queue, Properties: properties.Append(nil)}
}

func markNonce(m *wire.Message) (nonce string, isMark bool) {
	var properties wire.Properties
	if len(m.Body) > 0 || wire.ParseProperties(m.Properties, &properties) != nil {
		return "", false
	}
	nonce = properties.Headers().Text(markHeader)
	return nonce, nonce != ""
}

// A reader finds the end of a shard by publishing a mark to it, an empty message with
// a nonce. When the mark is delivered, so was everything that the shard held before.

// search is what a reader's two goroutines share about FindEnd.
type search struct {
	// nonce is in the marks of the latest FindEnd, and empty once one arrived.
	nonce string
	// sealed says that what still arrives is not passed on.
	sealed bool
	// beyond counts those messages.
	beyond int
	// stop says that the reader is to take no more messages, and report that point as the end.
	stop     bool
	received int
}

func (s *search) arrived(nonce string) bool {
	if nonce != s.nonce {
		return false
	}
	s.nonce = ""
	return true
}

// FindEnd takes a new nonce, since an earlier mark says nothing about now.
// Calls that overlap get one answer.
func (r *reader) FindEnd() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.search.nonce = rand.Text()
	r.wake.Raise()
}

func (r *reader) seeksEnd() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.search.nonce != ""
}

// marker is the sending side of FindEnd, on the reader's own goroutine.
type marker struct {
	*reader
	// nonce and sentAt describe the last mark.
	nonce  string
	sentAt time.Time
	// external is the state of a search that uses no mark.
	external externalSearch
	// pending is nil unless the last mark is unconfirmed; failure is its outcome.
	pending outcome
	failure error
	reason  string
}

func (m *marker) step() (searching bool) {
	m.mu.Lock()
	now := m.search
	if now.sealed {
		m.search.nonce = ""
	}
	m.mu.Unlock()
	switch {
	case now.nonce == "":
		m.report("")
		return m.resumeIfLate()
	case now.sealed:
		m.tell(backend.Sink.ReachedEnd)
		return false
	case now.stop:
		m.stopTaking(now)
	case m.source.shards.External:
		m.probeExternal(now)
	case m.source.Publisher.Blocked():
		m.report(blockedByAlarm)
	case m.pending != nil, now.nonce == m.nonce && time.Since(m.sentAt) < markRepeat:
	case m.windowIsFull():
		m.report("")
	default:
		m.probe(now)
	}
	return true
}

func (m *marker) probe(now search) {
	shown, err := count(m.channel, m.queue)
	if err != nil {
		return
	}
	if shown.Messages == 0 {
		m.nonce, m.sentAt = now.nonce, time.Now()
		m.sendMark()
	}
	if m.failure != nil {
		m.report(fmt.Sprintf("the end mark for queue %q was not accepted: %v", m.queue, m.failure))
	} else {
		m.report("")
	}
}

func (m *marker) sendMark() {
	publisher, result := m.source.Publisher, make(outcome, 1)
	if err := publisher.marks.send(m.ctx, "", newMark(m.queue, m.nonce), result, 0); err != nil {
		m.failure = err
		return
	}
	m.pending = result
	publisher.Flush()
}

func (m *marker) report(reason string) {
	if reason == m.reason {
		return
	}
	m.reason = reason
	if reason != "" {
		m.source.logger().Debug("cannot find the end of a shard yet", "queue", m.queue, "reason", reason)
	}
	if m.source.SourceOptions.Blocked != nil {
		m.source.SourceOptions.Blocked(m.shard, reason)
	}
}
