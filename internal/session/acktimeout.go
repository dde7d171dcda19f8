package session

import (
	"cmp"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// The shards' own consumer timeout is off, since it would also run for messages that
// are only read ahead. So the sidecar keeps the time for what an app holds.

const timeoutArgument = "x-consumer-timeout"

// readTimeout takes a consumer's own timeout. Brokers before RabbitMQ 4.3 ignore
// the argument, and later ones accept it only for a quorum queue.
func (k *consumer) readTimeout(arguments wire.Table, l *layout.Layout) error {
	c := k.receiver.conn
	value, given := arguments.Get(timeoutArgument)
	if !given || !c.terms.Broker.AtLeast(4, 3) {
		return nil
	}
	invalid := func(why string) error {
		return wire.Errorf(wire.PreconditionFailed, "invalid arg '%s' for %s%s", timeoutArgument, c.describeQueue(k.queue), why)
	}
	milliseconds, isInteger := value.Integer()
	switch kind := cmp.Or(l.QueueType(), routing.ClassicQueue); {
	case kind != routing.QuorumQueue:
		return invalid(fmt.Sprintf(" of queue type rabbit_%s_queue", kind))
	case !isInteger:
		return invalid(": expected integer")
	case milliseconds < 0:
		return invalid(fmt.Sprintf(": {value_negative,%d}", milliseconds))
	}
	k.timeout = max(layout.SettingsOf(arguments).ConsumerTimeout, time.Millisecond)
	return nil
}

// checkAckTimeouts is called once a second.
func (c *connection) checkAckTimeouts() {
	c.seconds++
	for _, ch := range c.channels {
		ch.receiver.checkAckTimeouts()
	}
	if len(c.chores)+len(c.settlements) > 0 {
		c.spawn(c.finishChores)
		c.kick(&c.app)
		c.kick(&c.broker)
	}
}

func (ch *receiver) checkAckTimeouts() {
	c := ch.conn
	var exceeded time.Duration
	ch.deliveries.each(func(d *delivery) {
		// The second in which the message was delivered is not a whole one.
		heldFor := time.Duration(c.seconds-d.second-1) * time.Second
		if d.message == nil || d.taken || heldFor <= 0 {
			return
		}
		k := d.consumer
		timeout := cmp.Or(k.timeout, k.subscriber.AckTimeout())
		if timeout == 0 || heldFor < timeout {
			return
		}
		if !c.terms.Broker.AtLeast(4, 3) {
			exceeded = cmp.Or(exceeded, timeout)
			return
		}
		// From RabbitMQ 4.3 the message is taken back as by a nack. Its tag stays valid, and a late ack does nothing.
		d.outcome = consumerpool.Nacked
		ch.giveBack(d)
		// Only the consumer ends, if there is one and its client can be told so.
		if c.terms.CancelNotify && k.poll == nil && k.state != consumerCancelled {
			k.cancel()
			k.state = consumerTimedOut
		} else {
			exceeded = cmp.Or(exceeded, timeout)
		}
	})
	if exceeded > 0 {
		ch.fail(0, wire.Errorf(wire.PreconditionFailed, "delivery acknowledgement on channel %d timed out. Timeout value used: %d ms. "+
			"This timeout value can be configured, see consumers doc guide to learn more", ch.id, exceeded.Milliseconds()))
	}
}
