package consume

import (
	"errors"
	"fmt"
	"hash/maphash"
	"log/slog"
	"slices"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/loans"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/status/hotkeys"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// atOnceTime is how long a message with a TTL of 0 waits for a consumer that has room.
	atOnceTime = 20 * time.Millisecond
	// failuresBeforeProblem lets a reader fail a few times, as in a leader election.
	failuresBeforeProblem = 3
)

var keySeed = maphash.MakeSeed()

// sink implements backend.Sink. It passes one reader's events to its subscription.
type sink struct {
	*Readers
	source       *source
	subscription *consumerpool.Subscription
	reader       backend.Reader
	shard        int
	key          routing.Key
	// hasPriorities says that the queue has x-max-priority.
	hasPriorities bool
	// keys holds the key of each message in the batch at hand.
	keys []string

	// awaitingNote counts the messages that its flagKeeper holds back.
	awaitingNote atomic.Int32
	// inherited is the last reader's note, or nil when there was none.
	inherited read.Note
	// pastFlagged is set once all that the broker flags has come.
	pastFlagged bool
	// handedBack lists the flagged messages that go back to the broker. It is nil until
	// any message does, and is under the Readers' lock.
	handedBack read.Note

	crashes crashWatch
	auditor loans.Auditor
	// failedAudits counts those in a row, under the Readers' lock.
	failedAudits int
}

func (s *source) open(subscription *consumerpool.Subscription) backend.Reader {
	r, shard := s.readers, subscription.Shard().Index
	k := &flagKeeper{sink: &sink{Readers: r, source: s, subscription: subscription, shard: shard, key: s.set.Key}}
	s.state[shard].sink = k.sink
	_, k.sink.hasPriorities = r.queue.Layout().Arguments.Get("x-max-priority")
	// These readers have no successor to tell.
	if r.spec.role != forPrivate && !s.shards.Shared {
		k.key = read.NoteKey(r.queue.Layout(), s.shards, shard, s.set.Position)
	}
	k.looked = k.key == ""
	if r.spec.role == forGroup {
		k.sink.crashes.key = crashNoteKey(k.key)
		k.sink.auditor = loans.Auditor{Registry: r.queue.VHost.Loans, Place: placeOf(subscription.Shard())}
	}
	// The reader's first event may come at once, and has to wait for these fields.
	k.mu.Lock()
	defer k.mu.Unlock()
	k.Reader = s.Open(shard, k)
	k.sink.reader = k.Reader
	if adapter, adapts := k.Reader.(backend.Adapter); adapts {
		// By the next tick, a standby would have taken a fence that is meant for another.
		adapter.Adapt(subscription.Shard().Demand())
	}
	if stopper, canStop := k.Reader.(backend.Stopper); canStop {
		return stoppingFlagKeeper{k, stopper}
	}
	return k
}

func (s *sink) Subscribed() { s.Do(func(*consumerpool.Group) { s.subscription.Subscribed() }) }
func (s *sink) ReachedEnd() { s.Do(func(*consumerpool.Group) { s.subscription.ReachedEnd() }) }

func (s *sink) Closed(err error) {
	q, source, state := s.queue, s.source, &s.source.state[s.shard]
	name := source.shards.Names[s.shard]
	s.Do(func(*consumerpool.Group) {
		s.subscription.Closed(err != nil, time.Now())
		hadDelivered := state.next > 0
		state.next, state.blocked = 0, ""
		s.noteAudit(nil)
		if err == nil || source.set.Leaving {
			return
		}
		if errors.Is(err, backend.ErrGone) {
			q.Repair()
		}
		if hadDelivered {
			q.Say(slog.LevelInfo, "a shard's reader was lost, so what apps had not acked comes again", "shard", name, "cause", err)
		}
		source.failures++
		if source.failures > failuresBeforeProblem {
			q.Raise(status.ReaderFailing, fmt.Sprintf("cannot read %q: %v", name, err), "it is tried again until it works")
		}
	})
}

func (s *sink) Deliver(batch []backend.Delivery) {
	l, shards, now := s.queue.Layout(), s.source.shards, time.Now()
	ordered := l.Order != routing.OrderNone && !shards.Shared
	if s.spec.role == forForwarder {
		// The forwarder needs keys only where a full shard may refuse one message and take the next.
		ordered = ordered && l.HasLimitsInShards()
	}
	atRisk := shards.Fronts != nil && slices.ContainsFunc(batch, func(d backend.Delivery) bool { return d.Redelivered && !d.Copied })
	messages, weight := make([]consumerpool.Message, 0, len(batch)), 0
	s.keys = s.keys[:0]
	for i := range batch {
		if shards.HasGroups() && origin.IsForAnotherGroup(&batch[i].Message, s.spec.name) {
			s.reader.Ack([]uint64{batch[i].ID})
			continue
		}
		messages = append(messages, consumerpool.Message{Delivery: batch[i]})
		m := &messages[len(messages)-1]
		key := s.prepare(m, now)
		if key != "" && ordered {
			m.Key = layout.KeyHash(key)
		}
		m.Weight = read.Weight(m.Delivery)
		s.keys, weight = append(s.keys, key), weight+m.Weight
	}
	s.source.account.Add(weight)
	s.Do(func(*consumerpool.Group) {
		s.receive(messages)
		if state := &s.source.state[s.shard]; atRisk && !state.rescued && !s.queue.VHost.Queues.Blocked() {
			// A crash has counted a delivery of these messages, and more crashes would use up
			// their limit. A reader that closes in order moves them to the front queue.
			state.rescued = true
			s.subscription.Shard().Restart()
		}
	})
	clear(s.keys)
}

// prepare restores a message, decides whether it is to be delivered at all, and returns its key.
func (s *sink) prepare(m *consumerpool.Message, now time.Time) string {
	flagged := m.Redelivered
	found := read.Restore(s.queue, s.source.shards, s.shard, &m.Delivery, now)
	m.Offset = found.Offset
	s.pastFlagged = s.pastFlagged || !flagged
	// On a classic queue a new message of a higher priority comes before those that were handed back.
	m.PastReturns = !flagged && !s.hasPriorities
	seen := flagged && s.inherit(m, now)
	if flagged && !seen && s.inherited != nil {
		m.Redelivered = found.CarriedFlag
		if origin.DropCounts(&found.Properties) {
			m.Properties = found.Properties.Append(nil)
		}
	}
	if flagged && m.Redelivered {
		s.suspect(m)
	}
	switch {
	case m.Undecodable != nil:
		m.Fate = consumerpool.FateUndecodable
	case m.Exchange == s.deadLetters.RejectExchange:
		m.Fate = consumerpool.FateRejected
	case found.Cycles:
		m.Fate = consumerpool.FateCycling
	case s.spec.role == forPrivate:
		m.Expiry = origin.Expiry{}
	case m.Expiry.AtOnce && s.spec.role == forGroup:
		m.Expiry.At = min(m.Expiry.At, now.Add(atOnceTime).UnixMilli())
	}
	return s.key.Of(&m.Message, &found.Properties)
}

// inherit reports whether the last reader's note lists a message, and gives it its counts and its delay.
func (s *sink) inherit(m *consumerpool.Message, now time.Time) bool {
	if len(s.inherited) == 0 {
		return false
	}
	fingerprint := origin.Fingerprint("", &m.Message)
	noted, seen := s.inherited[fingerprint]
	if !seen || noted.Arrived {
		// Of several messages that look alike, the counts are the first one's.
		return seen
	}
	noted.Arrived = true
	s.inherited[fingerprint] = noted
	if s.spec.role != forForwarder {
		m.Failures, m.Returns = int(noted.Failures), int(noted.Returns)
		showCounts(s.queue, m)
		if noted.RetryAt > now.UnixNano() {
			m.RetryAt = noted.RetryAt
		}
	}
	return true
}

// handBack takes note of a message that goes back to the broker.
func (s *sink) handBack(m *consumerpool.Message) {
	if s.handedBack == nil {
		s.handedBack = read.Note{}
	}
	if !m.Redelivered {
		return
	}
	fingerprint := origin.Fingerprint("", &m.Message)
	if _, listed := s.handedBack[fingerprint]; !listed {
		s.handedBack[fingerprint] = read.Seen{Failures: uint32(m.Failures), Returns: uint32(m.Returns), RetryAt: m.RetryAt}
	}
}

func (s *sink) receive(messages []consumerpool.Message) {
	q, source := s.queue, s.source
	l, now := q.Layout(), time.Now()
	s.subscription.Activated()
	if watch := &s.crashes; watch.taken != nil {
		watch.kept, watch.taken = watch.taken, nil
	}
	if source.failures > 0 {
		source.failures = 0
		q.Resolve(status.ReaderFailing)
	}
	old := l.Leaving(source.shards.ID)
	drained := old != nil && s.spec.role == forGroup && old.Done(s.spec.name, s.shard) >= layout.Drained
	if s.hotKeys == nil && s.spec.role != forForwarder {
		s.hotKeys = hotkeys.New()
	}
	for i := range messages {
		m := &messages[i]
		source.state[s.shard].next = m.ID + 1
		if source.wasPurged(l.Purge, s.shard, m) {
			s.reader.Ack([]uint64{m.ID})
			source.account.Add(-m.Weight)
			continue
		}
		if key := s.keys[i]; key != "" && s.hotKeys != nil && !source.set.IsSide {
			s.hotKeys.Add(maphash.String(keySeed, key), key, s.shard)
		}
		// What an app held when the shard was drained comes flagged, and is not late.
		if drained && !m.Redelivered {
			q.Counters.Late.Add(1)
		}
		if m.Redelivered && s.crashes.kept != nil {
			s.crashes.lastSuspect = m.ID
		}
		if m.Failures > 0 {
			// The last reader has told the control log of them too.
			s.logged[m] = true
		}
		s.subscription.Receive(m, now)
	}
}

func (s *source) wasPurged(purge *layout.Purge, shard int, m *consumerpool.Message) bool {
	return s.readers.spec.role != forPrivate && purge.Removed(s.shards.ID, shard, &m.Delivery)
}
