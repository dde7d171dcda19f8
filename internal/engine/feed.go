package engine

import (
	"bytes"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/budget"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/hotkeys"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/origin"
	"github.com/shardproxy/shardproxy/internal/queuebackend"
	"github.com/shardproxy/shardproxy/internal/streambackend"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// messageOverhead is about what a held message costs beside its own bytes.
	messageOverhead = 384
	// failuresBeforeProblem lets a reader fail a few times, as in a leader election.
	failuresBeforeProblem = 3
)

var keySeed = maphash.MakeSeed()

// feed is the readers of one generation for one group.
type feed struct {
	reading    *reading
	generation routing.Generation
	// streamed is set when the shards are read over the stream protocol.
	streamed bool
	unit     *consumerpool.Unit
	source   backend.Source
	account  *budget.Account

	// key is what new readers dispatch by.
	key     routing.Key
	leaving bool
	// next is, for each shard, one more than the last id that its reader gave.
	next     []uint64
	blocked  map[int]string
	failures int
	meter    consumerpool.LoadMeter
	loads    map[int]uint32
	// ended holds the shards that a private reading has read to their end.
	ended map[int]bool
}

// isStreamed also holds for the inlet of a queue that the app declared as a stream.
func isStreamed(l *layout.Layout, g *routing.Generation) bool {
	return g.Backend == routing.Stream || g.Backend == routing.Plain && l.QueueType() == routing.Stream
}

func newFeed(r *reading, l *layout.Layout, g *routing.Generation, unit *consumerpool.Unit) *feed {
	q, v := r.queue, r.queue.vhost
	f := &feed{
		reading: r, generation: *g, streamed: isStreamed(l, g), unit: unit, key: g.Key,
		account: v.engine.budget.Account(), next: make([]uint64, g.Shards), blocked: map[int]string{}, ended: map[int]bool{},
	}
	unit.Source = f
	if !f.streamed {
		f.source = queuebackend.NewSource(queuebackend.SourceOptions{
			Dialer: v.engine.dialer, VHost: v.name, Generation: *g, Account: f.account, Publisher: v.publisher,
			Fenced: g.Backend.Borrowed(), Logger: v.engine.logger,
			Blocked: func(shard int, reason string) { q.change(func() { f.blocked[shard] = reason }) },
		})
		return f
	}
	options := streambackend.SourceOptions{
		Group: r.position(l, g), Account: f.account, Notes: controllog.Notes{Log: v.log, Generation: g.ID},
		Owed: r.spec.isOwed(g), Overtaken: func(int) { q.counters.overtaken.Add(1) },
	}
	if g.Backend == routing.Stream {
		options.Filter, options.MatchUnfiltered = r.spec.filter, r.spec.matchUnfiltered
	}
	f.source = v.streams.NewSource(*g, options)
	return f
}

func (f *feed) handovers() uint64 {
	var total uint64
	for _, shard := range f.unit.Shards {
		total += shard.Handovers
	}
	return total
}

func (f *feed) measure(now time.Time) {
	claim := f.unit.Claim()
	// An idle queue never shows as active, but its load of 0 counts.
	for _, shard := range slices.Compact(slices.Sorted(slices.Values(append(claim.Active, claim.Owned...)))) {
		f.meter.Observe(shard, f.unit.Shards[shard].Settled, now)
	}
	if loads := f.meter.Loads(); !maps.Equal(loads, f.loads) {
		f.loads = loads
		f.reading.ClaimChanged()
	}
}

func (f *feed) open(subscription *consumerpool.Subscription) backend.Reader {
	shard := subscription.Shard().Index
	s := &sink{feed: f, subscription: subscription, shard: shard, name: f.generation.ShardName(shard), key: f.key}
	s.reader = f.source.Open(shard, s)
	return s.reader
}

// sink passes one reader's events to its subscription.
type sink struct {
	feed         *feed
	subscription *consumerpool.Subscription
	reader       backend.Reader
	shard        int
	name         string
	key          routing.Key
	keys         []string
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
		if f.failures++; f.failures > failuresBeforeProblem {
			q.vhost.raise(problemReader, q.name, fmt.Sprintf("cannot read %q: %v", s.name, err), "it is tried again until it works")
		}
	})
}

// Deliver implements backend.Sink.
func (s *sink) Deliver(batch []backend.Delivery) {
	f, r, q := s.feed, s.feed.reading, s.feed.reading.queue
	l, carrier := q.Layout(), q.carrier()
	// The forwarder needs keys only where a full shard may refuse one message
	// and take the next.
	ordered := l.Order != routing.OrderNone && (r.forwarder == nil || refusesWhenFull(l))
	messages, weight := make([]consumerpool.Message, 0, len(batch)), 0
	s.keys = s.keys[:0]
	for i := range batch {
		if f.generation.Backend == routing.Stream && isForAnotherGroup(&batch[i].Message, r.spec.name) {
			s.reader.Ack([]uint64{batch[i].ID})
			continue
		}
		messages = append(messages, consumerpool.Message{Delivery: batch[i]})
		m := &messages[len(messages)-1]
		key := s.restore(&m.Delivery, carrier)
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

func (s *sink) receive(messages []consumerpool.Message) {
	f, r, q := s.feed, s.feed.reading, s.feed.reading.queue
	l, now := q.Layout(), time.Now()
	if s.subscription.Activated(); f.failures > 0 {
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
		s.subscription.Receive(m, now)
	}
}

// restore makes a delivery look as it would from an ordinary queue, and
// returns its key.
func (s *sink) restore(d *backend.Delivery, carrier origin.Carrier) string {
	var properties wire.Properties
	if d.Undecodable != nil || wire.ParseProperties(d.Properties, &properties) != nil {
		return ""
	}
	fromInlet := s.feed.generation.Backend.Borrowed()
	if d.Exchange == s.name && !fromInlet {
		d.Exchange = carrier.Exchange
	}
	if headers := properties.Headers(); bytes.Contains(headers, []byte("x-")) {
		redelivered, changed := carrier.Unwrap(&d.Message, &properties, fromInlet)
		// A shard's count includes the times that a message was only buffered.
		if _, counted := properties.Headers().Get(wire.DeliveryCountHeader); counted && s.feed.generation.Backend == routing.Quorum {
			properties.SetHeaders(properties.Headers().Without(wire.DeliveryCountHeader))
			changed = true
		}
		if d.Redelivered = d.Redelivered || redelivered; changed {
			d.Properties = properties.Append(nil)
		}
	}
	return s.key.Of(&d.Message, &properties)
}
