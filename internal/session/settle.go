package session

import (
	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// settle handles basic.ack, basic.nack and basic.reject.
func (ch *receiver) settle(frame wire.Frame) {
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
		d.outcome = outcome
		if ch.publisher.transaction == nil {
			ch.finish(d)
		}
	})
	emulated := ch.publisher.transaction != nil && ch.publisher.transaction.emulated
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
		ch.publisher.transaction.settles = settle.Append(ch.publisher.transaction.settles, ch.id)
	default:
		settle.Tag = brokerTag
		out := c.broker.out()
		*out = settle.Append(*out, ch.id)
	}
}

// finish forgets a delivery, and passes on the outcome of one of ours.
func (ch *receiver) finish(d *delivery) {
	ch.giveBack(d)
	ch.deliveries.forget(d)
}

// giveBack passes on the outcome of one of our deliveries.
func (ch *receiver) giveBack(d *delivery) {
	if d.message != nil {
		ch.settleLater(d.consumer, consumerpool.Settlement{Message: d.message, Outcome: d.outcome})
		d.message = nil
	}
}

func (ch *receiver) settleLater(k *consumer, settlement consumerpool.Settlement) {
	ch.conn.settlements = append(ch.conn.settlements, settlement)
	if k.usesPrefetch() && ch.shared.taken.Add(-1) == ch.shared.limit.Load()-1 {
		ch.offerCredit()
	}
}

// recoverAll handles basic.recover and basic.recover-async, which requeue all
// that the app has not answered.
func (ch *receiver) recoverAll(frame wire.Frame) {
	noWait, requeue := frame.Method() == wire.BasicRecoverAsyncID, frame.Payload()[len(frame.Payload())-1]&1 != 0
	if tx := ch.publisher.transaction; tx == nil || !tx.emulated || !requeue {
		// Our part follows the broker's reply, if there is to be one.
		ch.relayRequest(frame, noWait)
		if noWait {
			ch.requeueOurs()
		}
		ch.barrier()
		return
	}
	// The broker would also requeue what the transaction has yet to ack.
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
func (ch *receiver) requeueOurs() {
	ch.deliveries.each(func(d *delivery) {
		if !d.taken {
			d.outcome = consumerpool.Recovered
			ch.finish(d)
		}
	})
}
