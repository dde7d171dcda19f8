package proxy

import (
	"context"
	"time"

	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

const (
	// getTimeout is how long a get waits for a message that is known to exist.
	// It may be with another member, or behind its key.
	getTimeout = 3 * time.Second
	// getterLifetime is how long a channel counts as a consumer after a get.
	getterLifetime = 2 * time.Second
)

// get handles basic.get, as a consumer that takes one message at a time. One
// stands for all of a channel's gets, so that it can hold several of one key.
func (ch *channel) get(frame wire.Frame, m *wire.BasicGet) error {
	c, name := ch.conn, ch.queueName(m.Queue)
	q, err := ch.queueToRead(name)
	if err != nil || ch.stopped {
		return err
	}
	if q == nil {
		c.broker.write(frame)
		ch.requests.push(&request{noAck: m.NoAck})
		return nil
	}
	ch.awaitArrivals(q)
	var count int
	err = c.askEngine(func(ctx context.Context) (err error) {
		count, err = q.Messages(ctx)
		return err
	})
	if err != nil {
		return err
	}
	if count > 0 {
		k, err := ch.getter(q, name)
		if err != nil {
			return err
		}
		k.autoAck, k.remaining, k.wanted = m.NoAck, uint32(count-1), true
		c.later(k.subscriber.Start)
		c.await(getTimeout, func() bool { return !k.wanted || k.closed })
		k.idle.Reset(getterLifetime)
		if !k.wanted {
			return nil
		}
		k.wanted = false
	}
	ch.answer(false, &wire.BasicGetEmpty{})
	return nil
}

func (ch *channel) getter(q *engine.Queue, name string) (*consumer, error) {
	if k := ch.getters[q]; k != nil {
		return k, nil
	}
	c := ch.conn
	k := &consumer{channel: ch, queue: name, pulls: true}
	if err := ch.subscribe(k, q, engine.Subscription{Pulls: true}); err != nil {
		return nil, err
	}
	if ch.getters == nil {
		ch.getters = map[*engine.Queue]*consumer{}
	}
	ch.getters[q] = k
	k.idle = time.AfterFunc(getterLifetime, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if !k.wanted && !k.closed {
			c.later(k.subscriber.Pause)
			c.doChores()
		}
	})
	return k, nil
}
