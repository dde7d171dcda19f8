package session

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/observe"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// consumerState is where a consumer is in its life.
type consumerState uint8

const (
	// consumerStarting has not been confirmed to the app, so it must get nothing yet.
	consumerStarting consumerState = iota
	consumerActive
	consumerCancelled
	// consumerTimedOut was cancelled for holding a message too long.
	consumerTimedOut
)

// consumer is an app's consumer on a sharded queue, or its basic.gets there.
type consumer struct {
	receiver   *receiver
	subscriber *consume.Subscriber
	mailbox    consume.Mailbox
	state      consumerState
	queue, tag string
	autoAck    bool
	// wantsOffsets adds x-stream-offset to messages from a stream.
	wantsOffsets bool
	// timeout, when not 0, replaces the queue's consumer timeout.
	timeout time.Duration
	// poll is set on the stand-in for basic.get.
	poll *poll
	// listed says that the consumer is in the connection's inbox.
	listed atomic.Bool
}

// inbox lists the consumers whose mailboxes need a look. Queues add to it without the connection's lock.
type inbox struct {
	arrived   wait.Signal
	mu        sync.Mutex
	consumers []*consumer
}

func (in *inbox) add(k *consumer) {
	if k.listed.CompareAndSwap(false, true) {
		in.mu.Lock()
		defer in.mu.Unlock()
		in.consumers = append(in.consumers, k)
	}
}

func (in *inbox) takeAll() (consumers []*consumer) {
	in.mu.Lock()
	defer in.mu.Unlock()
	consumers, in.consumers = in.consumers, nil
	return consumers
}

func (k *consumer) openMailbox() *consume.Mailbox {
	in := &k.receiver.conn.inbox
	k.mailbox.Arrived = func() {
		in.add(k)
		in.arrived.Raise()
	}
	if k.poll != nil {
		k.mailbox.Credit = func() bool { return k.poll.credit.Swap(false) }
	} else if k.usesPrefetch() {
		k.mailbox.Credit = k.receiver.shared.take
	}
	return &k.mailbox
}

func (k *consumer) usesPrefetch() bool { return k.poll == nil && !k.autoAck }

func (k *consumer) start() {
	k.state = consumerActive
	k.receiver.conn.later(k.subscriber.Start)
	// The queue may have ended the consumer already.
	k.mailbox.Arrived()
}

// startConsuming starts what only a connection with sharded consumers needs, unless it runs already.
func (c *connection) startConsuming() {
	if c.stopClock != nil {
		return
	}
	c.stopClock = c.startTimer(time.Second, c.checkAckTimeouts)
	c.spawn(func() {
		for {
			select {
			case <-c.ctx.Done():
				return
			case <-c.inbox.arrived:
			}
			c.mu.Lock()
			c.deliverMail()
			c.doChores()
			if !c.app.writing {
				c.flush(&c.app)
			}
			c.mu.Unlock()
		}
	})
}

// deliverMail writes what the mailboxes hold, as far as the app has room. The rest stays listed.
func (c *connection) deliverMail() {
	for _, k := range c.inbox.takeAll() {
		k.listed.Store(false)
		ch := k.receiver
		switch {
		case k.state != consumerActive:
		case c.app.broken, c.app.queued()+len(ch.deferred) >= deliveryHighWater, k.autoAck && ch.toApp.unfinished():
			c.inbox.add(k)
		default:
			k.emptyMailbox()
		}
	}
}

func (k *consumer) emptyMailbox() {
	c := k.receiver.conn
	mail, queued := k.mailbox.Take(c.spareMail), c.app.queued()
	for _, m := range mail.Messages {
		k.deliver(m)
	}
	clear(mail.Messages)
	c.spareMail, c.queuedDeliveries = mail.Messages, c.queuedDeliveries+c.app.queued()-queued
	if mail.Cancelled {
		k.cancel()
	} else if mail.Declined {
		c.later(k.subscriber.Resume)
	}
}

func (k *consumer) deliver(m *consumerpool.Message) {
	ch, c := k.receiver, k.receiver.conn
	tag, out := ch.deliveries.number(true), ch.out()
	c.hasMessaged = true
	if k.poll != nil {
		*out = wire.AppendMethod(*out, ch.id, &wire.BasicGetOK{
			Tag: tag, Redelivered: m.Redelivered, Exchange: m.Exchange, RoutingKey: m.RoutingKey, Messages: k.poll.remaining,
		})
		k.poll.waiting = false
		c.progress.Broadcast()
	} else {
		c.disturbances++
		*out = wire.AppendDeliver(*out, ch.id, k.tag, tag, m.Redelivered, &m.Message)
	}
	properties := m.Properties
	if k.wantsOffsets {
		properties = withOffset(m)
	}
	*out = wire.AppendContent(*out, ch.id, properties, m.Body, c.terms.FrameMax)
	if tracer := c.hooks.Tracer; tracer != nil {
		m.Span = tracer.Deliver(observe.Place{VHost: c.vhost.Name, Queue: k.queue, Shard: m.Shard().Index}, &m.Message)
	}
	if k.autoAck {
		c.autoAcked = append(c.autoAcked, consumerpool.Settlement{Message: m})
	} else {
		ch.deliveries.track(delivery{tag: tag, message: m, consumer: k, second: c.seconds})
	}
}

func withOffset(m *consumerpool.Message) []byte {
	var properties wire.Properties
	offset, streamed := consume.OffsetOf(m)
	if !streamed || wire.ParseProperties(m.Properties, &properties) != nil {
		return m.Properties
	}
	properties.SetHeaders(properties.Headers().With(offsetArgument, wire.Long(int64(offset))))
	return properties.Append(nil)
}

func (k *consumer) hasEnded() bool { return k.state >= consumerCancelled }

// close ends deliveries. Those already made stay with the channel.
func (k *consumer) close() {
	if k.hasEnded() {
		return
	}
	ch, c := k.receiver, k.receiver.conn
	k.state = consumerCancelled
	if k.poll != nil {
		delete(ch.getters, k.poll.queue)
	} else {
		delete(ch.consumers, k.tag)
	}
	c.later(k.subscriber.Close)
	for _, m := range k.mailbox.Close() {
		ch.settleLater(k, consumerpool.Settlement{Message: m, Outcome: consumerpool.Unseen})
	}
	c.progress.Broadcast()
}

// cancel ends the consumer unasked, and tells the app if its client wants to know.
func (k *consumer) cancel() {
	if ch := k.receiver; !k.hasEnded() && k.poll == nil && ch.conn.terms.CancelNotify {
		ch.reply(&wire.BasicCancel{Tag: k.tag, NoWait: true})
	}
	k.close()
}
