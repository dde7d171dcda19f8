package proxy

import "github.com/shardproxy/shardproxy/internal/message/wire"

// fromApp handles one frame of the app. Whatever is wrong with a frame that is
// not ours is left for the broker to say.
func (c *connection) fromApp(frame wire.Frame) {
	id, method := frame.Channel(), frame.Method()
	if id == 0 {
		c.connectionFrameFromApp(frame)
		return
	}
	ch := c.channels[id]
	switch {
	case c.closing:
	case method == wire.ChannelOpenID && (ch == nil || ch.stopped && ch.failure == nil):
		c.openChannel(frame)
	case ch == nil:
		c.broker.write(frame)
	case ch.failure != nil:
		ch.failingFromApp(frame)
	case ch.stopped:
		if method == wire.ChannelCloseOKID {
			ch.silence()
			delete(c.channels, id)
		}
		if method == wire.ChannelCloseOKID || method == wire.ChannelCloseID || ch.fromApp.unfinished() {
			ch.fromApp.pass(frame)
			c.broker.write(frame)
		}
	case ch.incoming.active:
		ch.assemble(frame)
	case ch.fromApp.unfinished() || frame.Type() != wire.FrameMethod:
		ch.fromApp.pass(frame)
		c.broker.write(frame)
	default:
		ch.methodFromApp(frame)
	}
}

func (c *connection) openChannel(frame wire.Frame) {
	id, limit := frame.Channel(), c.terms.appChannelMax
	if limit != 0 && c.channels[id] == nil && len(c.channels) >= int(limit) {
		reason := wire.Errorf(wire.NotAllowed, "number of channels opened (%d) has reached the negotiated channel_max (%d)", len(c.channels), limit)
		reason.Cause = wire.ChannelOpenID
		c.abort(reason)
		return
	}
	if previous := c.channels[id]; previous != nil {
		previous.silence()
	}
	ch := &channel{conn: c, id: id}
	c.channels[id] = ch
	ch.relayRequest(frame, false)
}

func (c *connection) connectionFrameFromApp(frame wire.Frame) {
	method := frame.Method()
	if c.aborted {
		switch method {
		case wire.ConnectionCloseID:
			c.app.writeMethod(0, wire.ConnectionCloseOKID)
		case wire.ConnectionCloseOKID:
			c.flush(&c.app)
			_ = c.app.socket.Close()
		}
		return
	}
	if method == wire.ConnectionCloseID {
		for _, ch := range c.channels {
			ch.stop()
		}
		c.await(confirmTimeout, func() bool { return !c.hasUnconfirmed() })
		c.catchUp()
		c.beginClosing()
	}
	c.broker.write(frame)
}

func (ch *channel) methodFromApp(frame wire.Frame) {
	switch frame.Method() {
	case wire.BasicPublishID:
		ch.publish(frame)
		ch.conn.gatherer.note(ch.confirms.pending.len())
	case wire.BasicAckID, wire.BasicNackID, wire.BasicRejectID:
		ch.settle(frame)
		ch.conn.gatherer.note(ch.deliveries.unsettled())
	default:
		ch.conn.gatherer.note(0)
		ch.requestFromApp(frame)
	}
}

func (ch *channel) requestFromApp(frame wire.Frame) {
	switch frame.Method() {
	case wire.BasicQosID:
		handle(ch, frame, ch.qos)
	case wire.BasicConsumeID:
		handle(ch, frame, ch.consume)
	case wire.BasicCancelID:
		handle(ch, frame, ch.cancel)
	case wire.BasicGetID:
		handle(ch, frame, ch.get)
	case wire.BasicRecoverID, wire.BasicRecoverAsyncID:
		ch.recoverAll(frame)
	case wire.QueueDeclareID:
		handle(ch, frame, ch.declareQueue)
	case wire.QueueBindID:
		handle(ch, frame, ch.bindQueue)
	case wire.QueueUnbindID:
		handle(ch, frame, ch.unbindQueue)
	case wire.QueuePurgeID:
		handle(ch, frame, ch.purgeQueue)
	case wire.QueueDeleteID:
		handle(ch, frame, ch.deleteQueue)
	case wire.ExchangeDeclareID:
		handle(ch, frame, ch.declareExchange)
	case wire.ExchangeDeleteID:
		handle(ch, frame, ch.deleteExchange)
	case wire.ExchangeBindID:
		handle(ch, frame, func(frame wire.Frame, m *wire.ExchangeBind) error { return ch.relay(frame, m.NoWait) })
	case wire.ExchangeUnbindID:
		handle(ch, frame, func(frame wire.Frame, m *wire.ExchangeUnbind) error { return ch.relay(frame, m.NoWait) })
	case wire.ConfirmSelectID:
		handle(ch, frame, ch.selectConfirms)
	case wire.TxSelectID:
		ch.selectTransactions(frame)
	case wire.TxCommitID:
		ch.commit(frame)
	case wire.TxRollbackID:
		ch.rollBack(frame)
	case wire.ChannelFlowID:
		ch.relayRequest(frame, false)
	case wire.ChannelCloseID:
		ch.closeFromApp(frame)
	default:
		ch.conn.broker.write(frame)
	}
}

// handle decodes a request for its handler, whose error closes the channel.
func handle[T any, M interface {
	*T
	wire.Method
}](ch *channel, frame wire.Frame, handler func(wire.Frame, M) error) {
	method := M(new(T))
	if wire.Decode(frame, method) != nil {
		ch.fail(method.ID(), wire.Errorf(wire.FrameError, "cannot decode the method, or its tables nest deeper than %d", wire.MaxNesting))
	} else if err := handler(frame, method); err != nil {
		ch.fail(method.ID(), err)
	}
}

// relay is relayRequest as a handler's last word.
func (ch *channel) relay(frame wire.Frame, noWait bool) error {
	ch.relayRequest(frame, noWait)
	return nil
}

func (ch *channel) closeFromApp(frame wire.Frame) {
	ch.stop()
	ch.conn.await(confirmTimeout, func() bool { return ch.confirms.holding == 0 })
	ch.conn.catchUp()
	if !ch.conn.closing {
		ch.conn.broker.write(frame)
	}
}
