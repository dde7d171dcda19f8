package proxy

import (
	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/message/wire"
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
	switch {
	case settle.Requeue && settle.Method == wire.BasicNackID:
		outcome = consumerpool.Nacked
	case settle.Requeue:
		outcome = consumerpool.Requeued
	case settle.Method != wire.BasicAckID:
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
	ch.giveBack(d)
	ch.deliveries.forget(d)
}

// giveBack passes on the outcome of one of our deliveries.
func (ch *channel) giveBack(d *delivery) {
	c := ch.conn
	if d.message == nil {
		return
	}
	c.settlements = append(c.settlements, consumerpool.Settlement{Message: d.message, Outcome: d.outcome})
	d.message = nil
	if d.consumer.pulls {
		return
	}
	ch.sharedUnacked--
	if ch.sharedPrefetch > 0 {
		c.resumeStalled()
	}
}

// recoverAll handles basic.recover and basic.recover-async, which requeue all
// that the app has not answered.
func (ch *channel) recoverAll(frame wire.Frame) {
	noWait, requeue := frame.Method() == wire.BasicRecoverAsyncID, frame.Payload()[len(frame.Payload())-1]&1 != 0
	if tx := ch.transaction; tx == nil || !tx.emulated || !requeue {
		// Our part follows the broker's reply, if there is to be one.
		if ch.relayRequest(frame, noWait); noWait {
			ch.requeueOurs()
		}
		ch.barrier()
		return
	}
	// The broker would also requeue what it is owed an ack for.
	ch.barrier()
	ch.deliveries.each(func(d *delivery) {
		if !d.taken && d.brokerTag != 0 {
			out := ch.conn.broker.out()
			*out = wire.Settle{Method: wire.BasicNackID, Tag: d.brokerTag, Requeue: true}.Append(*out, ch.id)
		}
	})
	ch.requeueOurs()
	ch.answer(noWait, wire.BasicRecoverOKID)
}

// requeueOurs also forgets the broker's unanswered deliveries, which it has back.
func (ch *channel) requeueOurs() {
	ch.deliveries.each(func(d *delivery) {
		if !d.taken {
			d.outcome = consumerpool.Recovered
			ch.finish(d)
		}
	})
}
