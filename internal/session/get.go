package session

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const (
	// getTimeout is how long a get waits for a message that is known to exist.
	// It may be with another member, or behind its key.
	getTimeout = 3 * time.Second
	// getterLifetime is how long a channel counts as a consumer after a get.
	getterLifetime = 2 * time.Second
)

// poll is the state of a channel's gets from one queue.
type poll struct {
	queue *control.Queue
	// credit lets one message into the mailbox, and waiting lasts until the app has it.
	credit    atomic.Bool
	waiting   bool
	remaining uint32
	// idle takes the consumer out of the pool.
	idle *time.Timer
}

// get handles basic.get, as a consumer that takes one message at a time. One
// stands for all of a channel's gets, so that it can hold several of one key.
func (ch *receiver) get(frame wire.Frame, m *wire.BasicGet) error {
	c, name := ch.conn, ch.declarer.queueName(m.Queue)
	q, err := ch.queueToRead(name)
	if err != nil || !ch.isOpen() {
		return err
	}
	if q != nil {
		q.PolledAt.Store(time.Now().UnixMilli())
	}
	// While the real queue is shared, reading ahead would keep messages from its other consumers.
	if q == nil || q.Layout().AwaitsTakeOver() && q.Layout().Old == nil {
		c.broker.write(frame)
		ch.requests.push(&request{noAck: m.NoAck})
		return nil
	}
	ch.publisher.awaitArrivals(q)
	var count int
	err = c.callUnlocked(func(ctx context.Context) (err error) {
		count, err = q.Backlog.Messages(ctx)
		return err
	})
	if err != nil {
		return err
	}
	if count > 0 {
		k, err := ch.getter(q)
		if err != nil || k.pull(m.NoAck, count) {
			return err
		}
	}
	ch.answer(false, &wire.BasicGetEmpty{})
	return nil
}

// pull reports whether it has answered the get with a message.
func (k *consumer) pull(autoAck bool, count int) bool {
	c, p := k.receiver.conn, k.poll
	k.autoAck, p.remaining, p.waiting = autoAck, uint32(count-1), true
	p.credit.Store(true)
	k.start()
	answered := func() bool { return !p.waiting || k.hasEnded() }
	if !c.await(getTimeout, answered) && !p.credit.Swap(false) {
		// The message is in the mailbox.
		c.await(0, answered)
	}
	p.idle.Reset(getterLifetime)
	got := !p.waiting
	p.waiting = false
	return got
}

func (ch *receiver) getter(q *control.Queue) (*consumer, error) {
	if k := ch.getters[q]; k != nil {
		return k, nil
	}
	c := ch.conn
	k := &consumer{receiver: ch, queue: q.Name, poll: &poll{queue: q}}
	if err := ch.subscribe(k, q, consume.Subscription{Pulls: true}); err != nil {
		return nil, err
	}
	if ch.getters == nil {
		ch.getters = map[*control.Queue]*consumer{}
	}
	ch.getters[q] = k
	k.poll.idle = time.AfterFunc(getterLifetime, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !k.poll.waiting && !k.hasEnded() {
			c.later(k.subscriber.Pause)
			c.doChores()
		}
	})
	return k, nil
}
