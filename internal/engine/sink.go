package engine

import (
	"errors"
	"fmt"
	"hash/maphash"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/status/hotkeys"
	"github.com/shardproxy/shardproxy/routing"
)

// atOnceTime is how long a message with a TTL of 0 waits for a consumer that has room.
const atOnceTime = 20 * time.Millisecond

var keySeed = maphash.MakeSeed()

// sink passes one reader's events to its subscription.
type sink struct {
	feed         *feed
	subscription *consumerpool.Subscription
	reader       backend.Reader
	shard        int
	name         string
	key          routing.Key
	keys         []string

	// inherited is the last reader's note, or nil when there was none.
	inherited seenMessages
	// pastFlagged is set once a message has come that the broker did not flag.
	pastFlagged bool
	// handedBack holds the flagged messages that go back to the broker. It is under
	// the queue's lock.
	handedBack seenMessages
}

func (f *feed) open(subscription *consumerpool.Subscription) backend.Reader {
	shard := subscription.Shard().Index
	s := &sink{feed: f, subscription: subscription, shard: shard, name: f.generation.ShardName(shard), key: f.key, handedBack: seenMessages{}}
	f.sinks[shard] = s
	// The reader's first event may come at once, but has to wait for the queue's lock or for this.
	k := &flagKeeper{vhost: f.reading.queue.vhost, key: f.unseenNoteKey(shard), sink: s}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.looked = k.key == ""
	k.Reader = f.source.Open(shard, k)
	s.reader = k.Reader
	stopper, canStop := k.Reader.(backend.Stopper)
	switch {
	case k.key == "":
		return k.Reader
	case canStop:
		return stoppingFlagKeeper{k, stopper}
	}
	return k
}

// Subscribed implements backend.Sink.
func (s *sink) Subscribed() { s.feed.reading.queue.change(s.subscription.Subscribed) }

// ReachedEnd implements backend.Sink.
func (s *sink) ReachedEnd() { s.feed.reading.queue.change(s.subscription.ReachedEnd) }

// Closed implements backend.Sink.
func (s *sink) Closed(err error) {
	f, q := s.feed, s.feed.reading.queue
	q.change(func() {
		s.subscription.Closed(err != nil, time.Now())
		hadDelivered := f.next[s.shard] > 0
		f.next[s.shard] = 0
		delete(f.blocked, s.shard)
		if err == nil || f.leaving || q.ctx.Err() != nil {
			return
		}
		if errors.Is(err, backend.ErrGone) {
			q.Repair()
		}
		if hadDelivered {
			q.vhost.engine.logger.Info("a shard's reader was lost, so what apps had not acked comes again",
				"vhost", q.vhost.name, "queue", q.name, "shard", s.name, "cause", err)
		}
		f.failures++
		if f.failures > failuresBeforeProblem {
			q.vhost.raise(problemReader, q.name, fmt.Sprintf("cannot read %q: %v", s.name, err), "it is tried again until it works")
		}
	})
}

// Deliver implements backend.Sink.
func (s *sink) Deliver(batch []backend.Delivery) {
	f, r, q := s.feed, s.feed.reading, s.feed.reading.queue
	l, now := q.Layout(), time.Now()
	ordered := l.Order != routing.OrderNone && (!f.shared || !l.Unsharded())
	if r.forwarder != nil {
		// The forwarder needs keys only where a full shard may refuse one message and take the next.
		ordered = ordered && l.HasLimitsInShards()
	}
	messages, weight := make([]consumerpool.Message, 0, len(batch)), 0
	s.keys = s.keys[:0]
	for i := range batch {
		if f.generation.Backend == routing.Stream && isForAnotherGroup(&batch[i].Message, r.spec.name) {
			s.reader.Ack([]uint64{batch[i].ID})
			continue
		}
		messages = append(messages, consumerpool.Message{Delivery: batch[i]})
		m := &messages[len(messages)-1]
		key := s.prepare(m, now)
		if key != "" && ordered {
			m.Key = maphash.String(keySeed, key) | 1
		}
		m.Weight = m.Size() + messageOverhead
		s.keys, weight = append(s.keys, key), weight+m.Weight
	}
	f.account.Add(weight)
	q.change(func() { s.receive(messages) })
	clear(s.keys)
}

// prepare restores a message, decides whether it is to be delivered at all, and returns its key.
func (s *sink) prepare(m *consumerpool.Message, now time.Time) string {
	f, r, q := s.feed, s.feed.reading, s.feed.reading.queue
	flagged := m.Redelivered
	found := q.restore(&m.Delivery, &f.generation, s.name, now)
	s.pastFlagged = s.pastFlagged || !flagged
	seen := flagged && s.inherit(m, now)
	if flagged && !seen && s.inherited != nil {
		m.Redelivered = found.carriedFlag
		if dropBrokerCounts(&found.properties) {
			m.Properties = found.properties.Append(nil)
		}
	}
	switch {
	case m.Undecodable != nil:
		m.Fate = consumerpool.FateUndecodable
	case m.Exchange == q.rejectExchange:
		m.Fate = consumerpool.FateRejected
	case found.cycles:
		m.Fate = consumerpool.FateCycling
	case r.spec.private:
		// It reads the stream's history, and takes nothing from the queue.
		m.Expiry = origin.Expiry{}
	case m.Expiry.AtOnce && r.forwarder == nil:
		m.Expiry.At = min(m.Expiry.At, now.Add(atOnceTime).UnixMilli())
	}
	return s.key.Of(&m.Message, &found.properties)
}

// inherit reports whether the last reader's note lists a message, and gives it its counts and its delay.
func (s *sink) inherit(m *consumerpool.Message, now time.Time) bool {
	if len(s.inherited) == 0 {
		return false
	}
	r, fingerprint := s.feed.reading, fingerprint("", &m.Message)
	noted, seen := s.inherited[fingerprint]
	if !seen || noted.arrived {
		// Of several messages that look alike, the counts are the first one's.
		return seen
	}
	noted.arrived = true
	s.inherited[fingerprint] = noted
	if r.forwarder == nil {
		m.Failures, m.Returns = int(noted.failures), int(noted.returns)
		r.queue.showCounts(m)
		if noted.retryAt > now.UnixNano() {
			m.RetryAt = noted.retryAt
		}
	}
	return true
}

// handBack lists a message for the note that this reader leaves.
func (s *sink) handBack(m *consumerpool.Message) {
	fingerprint := fingerprint("", &m.Message)
	if _, listed := s.handedBack[fingerprint]; !listed {
		s.handedBack[fingerprint] = seenMessage{failures: uint32(m.Failures), returns: uint32(m.Returns), retryAt: m.RetryAt}
	}
}

func (s *sink) receive(messages []consumerpool.Message) {
	f, r, q := s.feed, s.feed.reading, s.feed.reading.queue
	l, now := q.Layout(), time.Now()
	s.subscription.Activated()
	if f.failures > 0 {
		f.failures = 0
		q.vhost.resolve(problemReader, q.name)
	}
	if l.Old != nil && l.Old.Generation.ID == f.generation.ID && !r.spec.private && l.Old.Done(r.spec.name, s.shard) >= layout.Drained {
		q.counters.late.Add(uint64(len(messages)))
	}
	if r.hotKeys == nil && r.forwarder == nil {
		r.hotKeys = hotkeys.New()
	}
	for i := range messages {
		m := &messages[i]
		f.next[s.shard] = m.ID + 1
		if f.wasPurged(l.Purge, s.shard, m) {
			s.reader.Ack([]uint64{m.ID})
			f.account.Add(-m.Weight)
			continue
		}
		if key := s.keys[i]; key != "" && r.hotKeys != nil {
			r.hotKeys.Add(maphash.String(keySeed, key), key, s.shard)
		}
		if m.Failures > 0 {
			// The last reader has told the control log of them too.
			r.logged[m] = true
		}
		s.subscription.Receive(m, now)
	}
}
