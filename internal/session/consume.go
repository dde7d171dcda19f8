package session

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/declare"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	offsetArgument = "x-stream-offset"
	groupArgument  = routing.HeaderPrefix + "group"
)

// receiver is the part of a channel that gives the app its messages, and takes its acks.
type receiver struct {
	*channel
	deliveries deliveries
	consumers  map[string]*consumer
	getters    map[*control.Queue]*consumer
	// plainConsumers says, for each of the broker's consumers, whether it auto-acks.
	plainConsumers map[string]bool
	// prefetch is for consumers to come.
	prefetch   int
	shared     sharedPrefetch
	hadAutoAck bool
}

// giveAllBack returns the unacked messages. The oldest of each consumer is the one that it may have died of.
func (ch *receiver) giveAllBack() {
	for _, k := range ch.consumers {
		k.close()
	}
	for _, getter := range ch.getters {
		getter.close()
	}
	blamed := map[*consumer]bool{}
	ch.deliveries.each(func(d *delivery) {
		d.outcome = consumerpool.Returned
		if !blamed[d.consumer] {
			d.outcome, blamed[d.consumer] = consumerpool.Crashed, true
		}
		ch.finish(d)
	})
}

// consume handles basic.consume.
func (ch *receiver) consume(frame wire.Frame, m *wire.BasicConsume) error {
	name := ch.declarer.queueName(m.Queue)
	if m.Tag == "" {
		// Knowing the tag lets us tell which deliveries will be acknowledged.
		m.Tag = "amq.ctag-" + rand.Text()[:22]
		frame = wire.AppendMethod(nil, ch.id, m)
	}
	q, err := ch.queueToRead(name)
	if err != nil {
		return err
	}
	_, plain := ch.plainConsumers[m.Tag]
	if ch.consumers[m.Tag] != nil || plain && q != nil {
		return wire.Errorf(wire.NotAllowed, "attempt to reuse consumer tag '%s'", m.Tag)
	}
	if q == nil {
		if ch.plainConsumers == nil {
			ch.plainConsumers = map[string]bool{}
		}
		ch.plainConsumers[m.Tag] = m.NoAck
		return ch.relay(frame, m.NoWait)
	}
	if err := ch.checkGlobalQos(); err != nil {
		return err
	}
	k := &consumer{receiver: ch, queue: name, tag: m.Tag, autoAck: m.NoAck}
	subscription, err := k.describe(m, q.Layout())
	if err == nil {
		subscription.AutoAck = m.NoAck
		err = ch.subscribe(k, q, subscription)
	}
	if err != nil {
		return err
	}
	if ch.consumers == nil {
		ch.consumers = map[string]*consumer{}
	}
	ch.consumers[k.tag], ch.hadAutoAck = k, ch.hadAutoAck || m.NoAck
	ch.answer(m.NoWait, &wire.BasicConsumeOK{Tag: k.tag})
	k.start()
	return nil
}

// queueToRead returns the sharded queue of a name, after checking the user's
// right to read it. Reading a name that exists is a first use.
func (ch *receiver) queueToRead(name string) (*control.Queue, error) {
	q, concerned := ch.conn.lookUp(name)
	if !concerned || !ch.barrier() {
		return nil, nil
	}
	err := ch.conn.checkRead(name)
	if err == nil && q == nil {
		q, err = ch.conn.firstUse(declare.Use{Name: name}, routing.KindExchange, routing.KindQueue)
	}
	if err == nil {
		err = ch.conn.ensureRealQueue(q)
	}
	return q, err
}

func (ch *receiver) subscribe(k *consumer, q *control.Queue, subscription consume.Subscription) error {
	c := ch.conn
	subscription.Mailbox, subscription.Name = k.openMailbox(), cmp.Or(k.tag, "basic.get")
	var subscriber *consume.Subscriber
	err := c.callUnlocked(func(ctx context.Context) (err error) {
		subscriber, err = q.Consumers.Subscribe(ctx, subscription)
		return err
	})
	switch {
	case errors.Is(err, layout.ErrLocked):
		return wire.Errorf(wire.AccessRefused, "%s in exclusive use", c.describeQueue(k.queue))
	case errors.Is(err, layout.ErrNoQueue):
		return wire.Errorf(wire.NotFound, "no %s", c.describeQueue(k.queue))
	case err != nil:
		return err
	}
	c.startConsuming()
	k.subscriber = subscriber
	if !ch.isOpen() {
		k.close()
		return errClosed
	}
	return nil
}

// describe reads the arguments of a consume.
func (k *consumer) describe(m *wire.BasicConsume, l *layout.Layout) (consume.Subscription, error) {
	invalid := func(argument, why string) (consume.Subscription, error) {
		return consume.Subscription{}, wire.Errorf(wire.PreconditionFailed, "invalid arg '%s' for %s: %s",
			argument, k.receiver.conn.describeQueue(k.queue), why)
	}
	s := consume.Subscription{
		// Quorum queues ignore the flag.
		Exclusive: m.Exclusive && l.QueueType() != routing.QuorumQueue,
		Group:     m.Arguments.Text(groupArgument), MatchUnfiltered: m.Arguments.Flag("x-stream-match-unfiltered"),
	}
	if len(s.Group) > routing.MaxGroupName {
		return invalid(groupArgument, "too long")
	}
	if !m.NoAck {
		s.Prefetch = k.receiver.prefetch
	}
	if value, given := m.Arguments.Get("x-priority"); given {
		priority, isInteger := value.Integer()
		if !isInteger {
			if err := k.receiver.conn.onSpareChannel(tryPriority(k.queue, value)); wire.HasCode(err, wire.PreconditionFailed) {
				return s, err
			}
			return invalid("x-priority", "expected integer")
		}
		s.Priority = int(priority)
	}
	if err := k.readTimeout(m.Arguments, l); err != nil {
		return s, err
	}
	if value, given := m.Arguments.Get(offsetArgument); given {
		start, err := parseStart(value)
		if err != nil {
			return invalid(offsetArgument, err.Error())
		}
		s.Start = &start
	}
	filter, _ := m.Arguments.Get("x-stream-filter")
	if filter.Type == 'S' {
		s.Filter = []string{string(filter.Data)}
	}
	for value := range filter.Elements() {
		s.Filter = append(s.Filter, string(value.Data))
	}
	k.wantsOffsets = s.Start != nil || l.QueueType() == routing.StreamQueue
	return s, nil
}

func parseStart(value wire.Value) (routing.Start, error) {
	if offset, isInteger := value.Integer(); isInteger && offset >= 0 {
		return routing.Start{Kind: routing.StartOffset, Offset: uint64(offset)}, nil
	}
	switch value.Type {
	case 'T':
		return routing.Start{Kind: routing.StartTime, Time: time.Unix(int64(binary.BigEndian.Uint64(value.Data)), 0)}, nil
	case 'S':
		return routing.ParseStart(string(value.Data))
	}
	return routing.Start{}, errors.New("expected first, last, next, an offset, a timestamp or an interval")
}

// cancel handles basic.cancel.
func (ch *receiver) cancel(frame wire.Frame, m *wire.BasicCancel) error {
	k := ch.consumers[m.Tag]
	if k == nil {
		if m.NoWait {
			delete(ch.plainConsumers, m.Tag)
		}
		return ch.relay(frame, m.NoWait)
	}
	k.close()
	ch.barrier()
	ch.answer(m.NoWait, &wire.BasicCancelOK{Tag: m.Tag})
	return nil
}
