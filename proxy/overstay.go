package proxy

import (
	"cmp"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/wire"
)

// The shards' own consumer timeout is off, since it would also run for messages that
// are only read ahead. So the sidecar keeps the time for what an app holds.

// watchForOverstays starts the connection's clock, unless it runs already.
func (c *connection) watchForOverstays() {
	if c.stopWatching != nil {
		return
	}
	c.stopWatching = c.startTimer(time.Second, func() {
		c.seconds++
		for _, ch := range c.channels {
			ch.endOverstays()
		}
		if len(c.chores)+len(c.settlements) > 0 {
			c.spawn(c.finishChores)
			c.kick(&c.app)
			c.kick(&c.broker)
		}
	})
}

func (ch *channel) endOverstays() {
	c := ch.conn
	// From RabbitMQ 4.3 only the consumer ends, if its client can be told so.
	cancels := c.terms.broker.AtLeast(4, 3) && c.terms.cancelNotify
	var exceeded time.Duration
	ch.deliveries.each(func(d *delivery) {
		// The second in which the message was delivered is not a whole one.
		heldFor := time.Duration(c.seconds-d.second-1) * time.Second
		if d.message == nil || d.taken || heldFor <= 0 {
			return
		}
		timeout := engine.QueueOf(d.message).ConsumerTimeout()
		switch {
		case timeout == 0 || heldFor < timeout:
		case cancels && !d.consumer.pulls:
			d.consumer.cancel()
			// The tag stays valid, and a late ack does nothing.
			d.outcome = consumerpool.Nacked
			ch.giveBack(d)
		default:
			exceeded = cmp.Or(exceeded, timeout)
		}
	})
	if exceeded > 0 {
		ch.fail(0, wire.Errorf(wire.PreconditionFailed, "delivery acknowledgement on channel %d timed out. Timeout value used: %d ms. "+
			"This timeout value can be configured, see consumers doc guide to learn more", ch.id, exceeded.Milliseconds()))
	}
}
