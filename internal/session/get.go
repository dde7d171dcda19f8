package session

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backlog"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const (
	// getTimeout is how long a get waits for a message that is known to exist.
	// It may be on its way, or with a member that has yet to hear of this poller.
	getTimeout = 3 * time.Second
	// getterLifetime is how long a channel counts as a consumer after a get.
	getterLifetime = 2 * time.Second
	firstGetPause  = 5 * time.Millisecond
	// A count of the queue serves a connection's gets for tallyLifetime. One of fewer
	// than smallTally messages serves only until the app does anything but get and ack.
	tallyLifetime = time.Second
	smallTally    = 100
)

// tally is a queue's count, less what the connection has got since. Counting
// asks every shard, which takes far longer than the rest of a get.
type tally struct {
	messages     int
	at           time.Time
	disturbances uint64
}

// poll is the state of a channel's gets from one queue.
type poll struct {
	queue *control.Queue
	// credit lets one message into the mailbox, and waiting lasts until the app has it.
	credit    atomic.Bool
	waiting   bool
	remaining uint32
	// idle takes the consumer out of the pool. joinedAt is when it came in, or zero.
	idle     *time.Timer
	joinedAt time.Time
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
	if q != nil && q.IsPaused(q.DefaultGroupName()) {
		ch.answer(false, &wire.BasicGetEmpty{})
		return nil
	}
	// While the real queue is shared, reading ahead would keep messages from its other consumers.
	if q == nil || q.Layout().AwaitsTakeOver() && q.Layout().Old == nil {
		c.broker.write(frame)
		ch.requests.push(&request{noAck: m.NoAck})
		return nil
	}
	got, answered := ch.getWithoutCount(q, m.NoAck)
	if !answered {
		got, err = ch.getAfterCount(q, m.NoAck)
	}
	if !got && err == nil {
		ch.answer(false, &wire.BasicGetEmpty{})
	}
	return err
}

// getWithoutCount answers from what this sidecar has read ahead, or from a count that was made a moment ago.
func (ch *receiver) getWithoutCount(q *control.Queue, autoAck bool) (got, answered bool) {
	c, k, t := ch.conn, ch.getters[q], ch.conn.tallies[q]
	if t == nil {
		return false, false
	}
	undisturbed := t.disturbances == c.disturbances
	if k != nil && time.Since(t.at) < tallyLifetime && (undisturbed || t.messages >= smallTally) {
		if t.messages == 0 {
			c.unlocked(func() { t.messages = k.subscriber.Buffered() })
		}
		if k.pull(autoAck, t, 0) {
			return true, true
		}
	}
	count, known := q.Backlog.Unchanged()
	return false, known && undisturbed && (count.Messages == 0 || k != nil && k.poll.isLeftOut(count))
}

// isLeftOut reports whether the queue's messages are all with other members, or behind their keys.
func (p *poll) isLeftOut(count backlog.Count) bool {
	return count.Coming == 0 && !p.joinedAt.IsZero() && time.Since(p.joinedAt) > getTimeout
}

func (ch *receiver) getAfterCount(q *control.Queue, autoAck bool) (got bool, err error) {
	c, began := ch.conn, time.Now()
	ch.publisher.awaitArrivals(q)
	for pause := firstGetPause; ch.isOpen() && time.Since(began) < getTimeout; pause *= 2 {
		var count backlog.Count
		err = c.callUnlocked(func(ctx context.Context) (err error) {
			count, err = q.Backlog.Count(ctx)
			return err
		})
		if err != nil {
			return false, err
		}
		t := &tally{count.Messages, time.Now(), c.disturbances}
		remember(&c.tallies, q, t)
		if count.Messages == 0 {
			return false, nil
		}
		k, err := ch.getter(q)
		if err != nil {
			return false, err
		}
		if k.poll.isLeftOut(count) {
			return k.pull(autoAck, t, 0), nil
		}
		if k.pull(autoAck, t, min(pause, getTimeout-time.Since(began))) {
			return true, nil
		}
	}
	return false, nil
}

// pull reports whether it has answered the get with a message. With no patience, it takes only one that is at hand.
func (k *consumer) pull(autoAck bool, t *tally, patience time.Duration) (got bool) {
	c, p := k.receiver.conn, k.poll
	if k.hasEnded() {
		return false
	}
	k.autoAck, p.remaining, p.waiting = autoAck, uint32(max(0, t.messages-1)), true
	if p.joinedAt.IsZero() {
		p.joinedAt = time.Now()
	}
	p.credit.Store(true)
	k.start()
	c.catchUp()
	answered := func() bool { return !p.waiting || k.hasEnded() }
	if patience > 0 {
		c.await(patience, answered)
	}
	if !p.credit.Swap(false) {
		// The message is in the mailbox.
		c.await(0, answered)
	}
	p.idle.Reset(getterLifetime)
	got, p.waiting = !p.waiting, false
	if got {
		t.messages = int(p.remaining)
	}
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
			k.poll.joinedAt = time.Time{}
			c.later(k.subscriber.Pause)
			c.doChores()
		}
	})
	return k, nil
}
