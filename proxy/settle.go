package proxy

import (
	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/wire"
)

// settle handles basic.ack, basic.nack and basic.reject.
func (ch *channel) settle(frame wire.Frame) {
	c := ch.conn
	settle, err := wire.ParseSettle(frame)
	if err != nil {
		c.broker.write(frame)
		return
	}
	outcome := consumerpool.Acked
	if settle.Requeue {
		outcome = consumerpool.Requeued
	} else if settle.Method != wire.BasicAckID {
		outcome = consumerpool.Rejected
	}
	var brokerTag uint64
	known := ch.deliveries.take(settle.Tag, settle.Multiple, func(d *delivery) {
		brokerTag = max(brokerTag, d.brokerTag)
		if d.outcome = outcome; ch.transaction == nil {
			ch.finish(d)
		}
	})
	emulated := ch.transaction != nil && ch.transaction.emulated
	switch {
	case !ch.deliveries.mixed && !emulated:
		c.broker.write(frame)
	case !known:
		if ch.hadAutoAck {
			c.logger.Warn("an app acknowledged a message that it consumed with auto-ack, which closes its channel and loses what was on its way",
				"app", c.app.socket.RemoteAddr().String(), "remedy", "turn auto-ack off, or remove the ack")
		}
		ch.fail(settle.Method, wire.Errorf(wire.PreconditionFailed, "unknown delivery tag %d", settle.Tag))
	case brokerTag == 0:
	case emulated:
		settle.Tag = brokerTag
		ch.transaction.settles = settle.Append(ch.transaction.settles, ch.id)
	default:
		settle.Tag = brokerTag
		out := c.broker.out()
		*out = settle.Append(*out, ch.id)
	}
}

// finish forgets a delivery, and passes on the outcome of one of ours.
func (ch *channel) finish(d *delivery) {
	c := ch.conn
	if d.message != nil {
		c.settlements = append(c.settlements, consumerpool.Settlement{Message: d.message, Outcome: d.outcome})
		if !d.consumer.pulls {
			if ch.sharedUnacked--; ch.sharedPrefetch > 0 {
				c.resumeStalled()
			}
		}
	}
	ch.deliveries.forget(d)
}

// requeueAll is our part of basic.recover. The broker requeues its own.
func (ch *channel) requeueAll() {
	ch.deliveries.each(func(d *delivery) {
		if !d.taken {
			d.outcome = consumerpool.Returned
			ch.finish(d)
		}
	})
}
