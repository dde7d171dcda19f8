package engine

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	streambackend "github.com/shardproxy/shardproxy/internal/backend/stream"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// ErrNoGroups refuses a group on a queue whose shards are not streams.
var ErrNoGroups = errors.New("only a queue whose backend is a stream has groups and offsets")

// Subscription is what an app asks of a queue.
type Subscription struct {
	Consumer  consumerpool.Consumer
	Exclusive bool
	// Pulls marks the stand-in for basic.get, which apps do not count as a consumer.
	Pulls bool
	// Cancelled is called, under the queue's lock, when the queue is deleted.
	Cancelled func()

	// Group is "" for the policy's.
	Group string
	// Start is nil for the policy's. With no group at all, it gives the consumer
	// a position of its own, as on an ordinary stream.
	Start           *routing.Start
	Filter          []string
	MatchUnfiltered bool
}

// Subscriber is an app's consumer on a sharded queue.
type Subscriber struct {
	queue        *Queue
	reading      *reading
	subscription Subscription
}

// Subscribe admits a consumer. Nothing is delivered to it before Start.
func (q *Queue) Subscribe(ctx context.Context, subscription Subscription) (*Subscriber, error) {
	spec, err := q.groupSpec(&subscription)
	if err != nil {
		return nil, err
	}
	if err := q.introduce(ctx, &spec); err != nil {
		return nil, err
	}
	if err := q.checkExclusive(ctx, subscription.Exclusive); err != nil {
		return nil, err
	}
	if _, err := q.vhost.topology.Version(ctx); err != nil {
		return nil, err
	}
	q.vhost.learning.Do(func() { q.vhost.tasks.Go(q.vhost.learnConsumerTimeout) })
	s := &Subscriber{queue: q, subscription: subscription}
	if subscription.Exclusive {
		return s, q.admitExclusive(ctx, s, spec)
	}
	q.change(func() { err = q.admit(s, spec) })
	return s, err
}

func (q *Queue) admit(s *Subscriber, spec groupSpec) error {
	switch {
	case q.ctx.Err() != nil:
		return layout.ErrNoQueue
	case q.exclusive != nil, s.subscription.Exclusive && q.localConsumers() > 0:
		return layout.ErrLocked
	case q.reading(spec.name) == nil && len(q.readings) >= maxReadings, !spec.private && !hasRoomFor(q.Layout(), spec.name):
		return errTooManyGroups
	}
	q.subscribers[s] = struct{}{}
	s.reading = q.readingFor(spec)
	s.reading.subscribers++
	if s.subscription.Exclusive {
		q.exclusive = s
	}
	q.followLayout()
	q.registerGroups()
	return nil
}

// defaultGroup is the group of this sidecar's consumers, unless they name one.
func (q *Queue) defaultGroup() groupSpec {
	if policy := q.vhost.Policy(q.Layout().Kind, q.name); policy != nil {
		return groupSpec{name: policy.Group, start: policy.Start}
	}
	return groupSpec{}
}

func (q *Queue) groupSpec(s *Subscription) (groupSpec, error) {
	l := q.Layout()
	spec := groupSpec{name: s.Group}
	if s.Group == "" {
		spec = q.defaultGroup()
	}
	if l.Generation.Backend != routing.Stream {
		return queueGroup(l, spec, s)
	}
	if s.Start != nil {
		if spec.start = *s.Start; spec.name == "" {
			spec.name, spec.private = streambackend.TransientPrefix+newID(), true
		}
	} else if l.Generation.ID != l.ID && len(l.Groups) == 0 {
		// These may be the consumers of the queue that the stream replaced.
		spec.start = routing.Start{}
	}
	return spec.filteredBy(s), nil
}

// queueGroup admits to queues the group that read the stream before them, so
// that its apps need no change.
func queueGroup(l *layout.Layout, spec groupSpec, s *Subscription) (groupSpec, error) {
	former := spec.filteredBy(s)
	if _, known := l.Groups[former.name]; known {
		return former, nil
	}
	if s.Group != "" {
		return spec, ErrNoGroups
	}
	spec.name = l.Heir(spec.name)
	return spec, nil
}

func (spec groupSpec) filteredBy(s *Subscription) groupSpec {
	if len(s.Filter) > 0 {
		// What a filter skips counts as read, so each filter keeps its own position.
		spec.filter, spec.matchUnfiltered = slices.Sorted(slices.Values(s.Filter)), s.MatchUnfiltered
		digest := sha256.Sum256(fmt.Appendf(nil, "%q %t", spec.filter, spec.matchUnfiltered))
		spec.name += fmt.Sprintf("~%x", digest[:6])
	}
	return spec
}

func (q *Queue) reading(group string) *reading {
	for _, r := range q.readings {
		if r.forwarder == nil && r.spec.name == group {
			return r
		}
	}
	return nil
}

func (q *Queue) readingFor(spec groupSpec) *reading {
	r := q.reading(spec.name)
	if r == nil {
		r = newReading(q, spec, q.Layout().Order)
		q.readings = append(q.readings, r)
		r.follow(q.Layout())
	}
	return r
}

// registerGroups has the log remember the groups that read a stream here, so
// that a layout change waits for them. It catches what introduce could not.
func (q *Queue) registerGroups() {
	l := q.Layout()
	for _, r := range q.readings {
		if _, known := l.Groups[r.spec.name]; known || !l.HasStream() {
			r.registering = false
		} else if !r.spec.private && !hasRoomFor(l, r.spec.name) {
			// Others took the last places first. Reading on, it would skip messages in a change.
			r.evictAll()
		} else if r.subscribers > 0 && !r.spec.private && !r.registering {
			r.registering = true
			q.vhost.tell(layout.AddGroup{Queue: q.name, Group: r.spec.name})
		}
	}
}

// Queue returns the queue that is subscribed to.
func (s *Subscriber) Queue() *Queue { return s.queue }

// Start begins deliveries, or takes them up again after Pause or a refusal.
func (s *Subscriber) Start() {
	s.queue.change(func() {
		if _, admitted := s.queue.subscribers[s]; admitted {
			s.reading.group.Attach(&s.subscription.Consumer)
		}
	})
}

// Resume offers messages again after the outlet declined one.
func (s *Subscriber) Resume() {
	s.queue.change(func() { s.reading.group.Resume(&s.subscription.Consumer) })
}

// Pause ends deliveries. The subscriber keeps the keys that it holds.
func (s *Subscriber) Pause() {
	s.queue.change(func() { s.reading.group.Detach(&s.subscription.Consumer, time.Now()) })
}

// Close ends deliveries for good. What was delivered must still be settled.
func (s *Subscriber) Close() { s.queue.change(func() { s.leave() }) }

func (s *Subscriber) leave() bool {
	q := s.queue
	if _, admitted := q.subscribers[s]; !admitted {
		return false
	}
	delete(q.subscribers, s)
	s.reading.subscribers--
	s.reading.group.Detach(&s.subscription.Consumer, time.Now())
	if q.exclusive == s {
		q.exclusive = nil
		q.unlock()
	}
	if l := q.Layout(); isShared(l, &l.Generation) && s.reading.subscribers > 0 {
		s.reading.follow(l)
	}
	return true
}

func (s *Subscriber) evict() {
	if s.leave() {
		s.subscription.Cancelled()
	}
}

// QueueOf returns the queue that a delivered message came from.
func QueueOf(m *consumerpool.Message) *Queue { return feedOf(m.Shard()).reading.queue }

// OffsetOf returns the offset of a message that came from a stream.
func OffsetOf(m *consumerpool.Message) (uint64, bool) { return m.ID, feedOf(m.Shard()).streamed }

var outcomeNames = [...]string{
	consumerpool.Acked: "ack", consumerpool.Rejected: "reject", consumerpool.Requeued: "requeue",
	consumerpool.Nacked: "requeue", consumerpool.Crashed: "requeue", consumerpool.Returned: "requeue",
	consumerpool.Recovered: "requeue", consumerpool.Unseen: "requeue",
}

// Settle ends deliveries, which may be of several queues.
func Settle(settlements []consumerpool.Settlement) {
	now := time.Now()
	for len(settlements) > 0 {
		q := QueueOf(settlements[0].Message)
		q.change(func() {
			for ; len(settlements) > 0 && QueueOf(settlements[0].Message) == q; settlements = settlements[1:] {
				m := settlements[0].Message
				if m.Span != nil {
					m.Span.End(outcomeNames[settlements[0].Outcome])
					m.Span = nil
				}
				feedOf(m.Shard()).reading.group.Settle(settlements[0], now)
			}
		})
	}
}
