package proxy

import (
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/observe"
)

// consumer is an app's consumer on a sharded queue, or its basic.gets there.
type consumer struct {
	channel    *channel
	subscriber *engine.Subscriber
	queue, tag string
	autoAck    bool
	// wantsOffsets adds x-stream-offset to messages from a stream.
	wantsOffsets bool

	// timeout, when not 0, replaces the queue's consumer timeout.
	timeout time.Duration

	closed, stalled bool
	// overstayed is set once the consumer was cancelled for holding a message too long.
	overstayed bool

	// pulls marks the stand-in for basic.get. It takes one message when wanted is
	// set, and leaves the pool when idle has fired.
	pulls, wanted bool
	remaining     uint32
	idle          *time.Timer
}

// Offer implements consumerpool.Outlet.
func (k *consumer) Offer(m *consumerpool.Message) bool {
	ch, c := k.channel, k.channel.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if k.closed || k.pulls && !k.wanted {
		return false
	}
	limited := !k.autoAck && !k.pulls && ch.sharedPrefetch > 0 && ch.sharedUnacked >= ch.sharedPrefetch
	if limited || c.app.broken || c.app.queued()+len(ch.deferred) >= deliveryHighWater || k.autoAck && ch.toApp.unfinished() {
		if !k.stalled {
			k.stalled, c.stalled = true, append(c.stalled, k)
		}
		return false
	}
	tag, queued := ch.deliveries.number(true), c.app.queued()
	k.write(m, tag)
	c.queuedDeliveries += c.app.queued() - queued
	if tracer := c.hooks.Tracer; tracer != nil {
		m.Span = tracer.Deliver(observe.Place{VHost: c.vhost.Name(), Queue: k.queue, Shard: m.Shard().Index}, &m.Message)
	}
	if k.autoAck {
		c.autoAcked = append(c.autoAcked, consumerpool.Settlement{Message: m})
	} else {
		ch.deliveries.track(delivery{tag: tag, message: m, consumer: k, second: c.seconds})
	}
	if !k.autoAck && !k.pulls {
		ch.sharedUnacked++
	}
	c.kick(&c.app)
	return true
}

func (k *consumer) write(m *consumerpool.Message, tag uint64) {
	ch := k.channel
	out := ch.out()
	if k.pulls {
		*out = wire.AppendMethod(*out, ch.id, &wire.BasicGetOK{
			Tag: tag, Redelivered: m.Redelivered, Exchange: m.Exchange, RoutingKey: m.RoutingKey, Messages: k.remaining,
		})
		k.wanted = false
		ch.conn.progress.Broadcast()
	} else {
		*out = wire.AppendDeliver(*out, ch.id, k.tag, tag, m.Redelivered, &m.Message)
	}
	encoded := m.Properties
	if k.wantsOffsets {
		encoded = withOffset(m)
	}
	*out = wire.AppendContent(*out, ch.id, encoded, m.Body, ch.conn.terms.frameMax)
}

func withOffset(m *consumerpool.Message) []byte {
	var properties wire.Properties
	offset, streamed := engine.OffsetOf(m)
	if !streamed || wire.ParseProperties(m.Properties, &properties) != nil {
		return m.Properties
	}
	properties.SetHeaders(properties.Headers().With(offsetArgument, wire.Long(int64(offset))))
	return properties.Append(nil)
}

// close ends deliveries. Those already made stay with the channel.
func (k *consumer) close() {
	if k.closed {
		return
	}
	k.closed = true
	if k.pulls {
		delete(k.channel.getters, k.subscriber.Queue())
	} else {
		delete(k.channel.consumers, k.tag)
	}
	k.channel.conn.later(k.subscriber.Close)
}

// cancelled is called by the engine when the queue is deleted.
func (k *consumer) cancelled() {
	c := k.channel.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	c.progress.Broadcast()
	if k.subscriber == nil {
		// The consume is still under way, and finds out by itself.
		k.closed = true
		return
	}
	k.cancel()
}

// cancel ends the consumer unasked, and tells the app if its client wants to know.
func (k *consumer) cancel() {
	ch, c := k.channel, k.channel.conn
	if !k.closed && !k.pulls && c.terms.cancelNotify {
		ch.reply(&wire.BasicCancel{Tag: k.tag, NoWait: true})
		c.kick(&c.app)
	}
	k.close()
}
