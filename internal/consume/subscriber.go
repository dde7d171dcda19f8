package consume

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// Subscription is what an app asks of a queue.
type Subscription struct {
	Mailbox *Mailbox
	// Name tells an operator which consumer it is.
	Name string
	// Prefetch is 0 for no limit.
	Prefetch, Priority int
	Exclusive, AutoAck bool
	// Pulls marks the stand-in for basic.get, which apps do not count as a consumer.
	Pulls bool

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
	group        *group
	subscription Subscription
	consumer     consumerpool.Consumer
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
	// Counting failures depends on the broker's version, and cannot wait for it.
	if _, err := q.VHost.Topology.Version(ctx); err != nil {
		return nil, err
	}
	q.settings.LearnConsumerTimeout()
	s := &Subscriber{queue: q, subscription: subscription}
	s.consumer = consumerpool.Consumer{
		Outlet: subscription.Mailbox, Name: status.Cut(subscription.Name), Prefetch: subscription.Prefetch, Priority: subscription.Priority,
		Pulls: subscription.Pulls, AutoAck: subscription.AutoAck,
	}
	if subscription.Exclusive {
		return s, q.admitExclusive(ctx, s, spec)
	}
	return s, q.admit(s, spec)
}

func (q *Queue) admit(s *Subscriber, spec groupSpec) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case q.Ctx.Err() != nil:
		return layout.ErrNoQueue
	case q.exclusive != nil, s.subscription.Exclusive && q.localConsumers() > 0:
		return layout.ErrLocked
	case q.group(spec.name) == nil && len(q.groups) > layout.MaxGroups, spec.role == forGroup && !hasRoomFor(q.Layout(), spec.name):
		return errTooManyGroups
	}
	s.group = q.groupFor(spec)
	s.group.subscribers = append(s.group.subscribers, s)
	if s.subscription.Exclusive {
		q.exclusive = s
	}
	q.followAll()
	return nil
}

// Start begins deliveries, or takes them up again after Pause.
func (s *Subscriber) Start() {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	if slices.Contains(s.group.subscribers, s) {
		s.recount(func(pool *consumerpool.Group) { pool.Attach(&s.consumer) })
	}
}

// Resume offers messages again after the mailbox declined one.
func (s *Subscriber) Resume() {
	s.group.Do(func(pool *consumerpool.Group) { pool.Resume(&s.consumer) })
}

// Pause ends deliveries. The subscriber keeps the keys that it holds.
func (s *Subscriber) Pause() {
	s.recount(func(pool *consumerpool.Group) { pool.Detach(&s.consumer, time.Now()) })
}

func (s *Subscriber) recount(change func(*consumerpool.Group)) {
	s.group.Do(func(pool *consumerpool.Group) {
		before, _ := pool.Consumers()
		change(pool)
		after, _ := pool.Consumers()
		s.queue.attached.Add(int32(after - before))
	})
}

// Close ends deliveries for good. What was delivered must still be settled.
func (s *Subscriber) Close() {
	s.queue.mu.Lock()
	defer s.queue.mu.Unlock()
	s.queue.remove(s)
}

// Buffered counts the messages that this member has read ahead for the subscriber's group.
func (s *Subscriber) Buffered() int {
	return s.group.Holdings(s.queue.Layout().Generation.ID, nil).Buffered
}

// AckTimeout is how long the app may hold a delivery, or 0 when no limit is known. It takes no lock.
func (s *Subscriber) AckTimeout() time.Duration {
	return s.queue.settings.ConsumerTimeout(s.queue.Queue)
}

func (q *Queue) remove(s *Subscriber) {
	g := s.group
	at := slices.Index(g.subscribers, s)
	if at < 0 {
		return
	}
	g.subscribers = slices.Delete(g.subscribers, at, at+1)
	s.Pause()
	if q.exclusive == s {
		q.exclusive = nil
		q.unlock()
	}
	if q.Layout().Generation.Traits().RealQueue && len(g.subscribers) > 0 {
		// The window on the real queue follows the consumers' own.
		q.follow(g)
	}
}

func (q *Queue) evictAll(g *group) {
	for _, s := range slices.Clone(g.subscribers) {
		q.remove(s)
		s.subscription.Mailbox.cancel()
	}
}

func readersOf(m *consumerpool.Message) *Readers { return sourceOf(m.Shard().Set).readers }

// OffsetOf returns the offset of a message that came from a stream.
func OffsetOf(m *consumerpool.Message) (uint64, bool) {
	shards := sourceOf(m.Shard().Set).shards
	return m.Offset, shards.Streamed() || shards.CarriesOffsets
}

// Settle ends deliveries, which may be of several queues.
func Settle(settlements []consumerpool.Settlement) {
	now := time.Now()
	for len(settlements) > 0 {
		r := readersOf(settlements[0].Message)
		r.Do(func(pool *consumerpool.Group) {
			for ; len(settlements) > 0 && readersOf(settlements[0].Message) == r; settlements = settlements[1:] {
				endSpan(settlements[0])
				pool.Settle(settlements[0], now)
			}
		})
	}
}

func endSpan(s consumerpool.Settlement) {
	m := s.Message
	if m.Span == nil {
		return
	}
	m.Span.End(cmp.Or(map[consumerpool.Outcome]string{consumerpool.Acked: "ack", consumerpool.Rejected: "reject"}[s.Outcome], "requeue"))
	m.Span = nil
}
