package session

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// transaction holds a channel's sharded publishes until the commit. Routing
// them only then keeps an open transaction from holding up a layout change.
type transaction struct {
	// emulated is set when unseen confirms were on before the app chose
	// transactions. The broker allows only one of the two, so all is held here,
	// and confirms stand in for the commit.
	emulated bool

	publishes []publishing
	// settles are the frames that an emulated transaction has yet to send the broker.
	settles []byte
	bytes   int
	// uncommitted says that the broker has publishes of the commit under way, and holds are theirs.
	uncommitted bool
	holds       []routeHold
}

// hold takes over the bytes that the connection was charged for the publish.
func (t *transaction) hold(ch *publisher, p *publishing, charged int) {
	t.bytes += charged
	held := p.clone()
	if err := ch.vet(&held); err != nil || !ch.isOpen() {
		ch.fail(wire.BasicPublishID, err)
		return
	}
	t.publishes = append(t.publishes, held)
}

func (t *transaction) discard(c *connection) {
	c.release(t.bytes)
	t.publishes, t.settles, t.bytes = nil, nil, 0
}

// selectTransactions handles tx.select.
func (ch *publisher) selectTransactions(frame wire.Frame) {
	if ch.transaction == nil && !ch.confirms.visible {
		// The fate of earlier publishes must not pass for that of the first commit.
		ch.conn.await(0, func() bool { return ch.confirms.pending.len() == 0 || !ch.isOpen() })
		ch.transaction = &transaction{emulated: ch.brokerConfirms}
	}
	if ch.transaction == nil || !ch.transaction.emulated {
		ch.relayRequest(frame, false)
	} else if ch.barrier() {
		ch.reply(wire.TxSelectOKID)
	}
}

// rollBack handles tx.rollback.
func (ch *publisher) rollBack(frame wire.Frame) {
	tx := ch.transaction
	if tx != nil {
		tx.discard(ch.conn)
		ch.receiver.deliveries.each(func(d *delivery) { d.taken = false })
	}
	if tx == nil || !tx.emulated {
		ch.relayRequest(frame, false)
	} else if ch.barrier() {
		ch.reply(wire.TxRollbackOKID)
	}
}

// commit handles tx.commit. Acks take effect last, so a failure on the way may
// repeat messages but loses none. As on the broker, it can leave some of the
// publishes done.
func (ch *publisher) commit(frame wire.Frame) {
	c, tx := ch.conn, ch.transaction
	if tx == nil {
		ch.relayRequest(frame, false)
		return
	}
	publishes, settles := tx.publishes, tx.settles
	defer c.release(tx.bytes)
	tx.bytes = 0
	tx.discard(c)
	ch.confirms.failed = false
	if tx.emulated {
		ch.barrier()
	} else if len(publishes) > 0 {
		// A writer cannot roll back, so the broker must first have had its chance to
		// refuse the plain publishes. Selecting again changes nothing.
		_ = ch.call(wire.TxSelectID, nil)
	}
	for i := 0; i < len(publishes) && ch.isOpen(); i++ {
		ch.forward(&publishes[i])
	}
	ch.awaitVerdicts()
	ch.commitOnBroker()
	if !ch.isOpen() {
		return
	}
	c.broker.write(settles)
	ch.receiver.deliveries.each(func(d *delivery) {
		if d.taken {
			ch.receiver.finish(d)
		}
	})
	ch.reply(wire.TxCommitOKID)
}

// awaitVerdicts fails the commit unless all its publishes so far are stored.
func (ch *publisher) awaitVerdicts() {
	ch.conn.await(0, func() bool { return ch.confirms.pending.len() == 0 || !ch.isOpen() })
	if ch.confirms.failed {
		ch.fail(wire.TxCommitID, wire.Errorf(wire.PreconditionFailed, "partial tx completion"))
	}
}

func (ch *publisher) commitOnBroker() {
	tx := ch.transaction
	if tx.emulated {
		return
	}
	err := ch.call(wire.TxCommitID, nil)
	// The commit is their confirm.
	for _, hold := range tx.holds {
		ch.confirms.resolve(ch.confirms.add(hold, false), err == nil)
	}
	tx.holds, tx.uncommitted = slices.Delete(tx.holds, 0, len(tx.holds)), false
	ch.confirms.report(ch.tellConfirm)
	ch.awaitVerdicts()
}
