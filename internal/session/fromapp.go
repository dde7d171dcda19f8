package session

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
	case !c.isOpen():
	case method == wire.ChannelOpenID && (ch == nil || !ch.isOpen() && ch.failure == nil):
		c.openChannel(frame)
	case ch == nil:
		c.broker.write(frame)
	case ch.failure != nil:
		ch.failingFromApp(frame)
	case !ch.isOpen():
		if method == wire.ChannelCloseOKID {
			ch.silence()
			delete(c.channels, id)
		}
		if method == wire.ChannelCloseOKID || method == wire.ChannelCloseID || ch.fromApp.unfinished() {
			ch.fromApp.pass(frame)
			c.broker.write(frame)
		}
	case ch.publisher.incoming.active:
		ch.publisher.assemble(frame)
	case ch.fromApp.unfinished() || frame.Type() != wire.FrameMethod:
		if frame.Type() == wire.FrameHeader {
			ch.publisher.passHeader(frame)
		}
		ch.fromApp.pass(frame)
		c.broker.write(frame)
		// The channel may have failed while the header waited.
		ch.sendFailure()
	default:
		ch.methodFromApp(frame)
	}
}

func (c *connection) openChannel(frame wire.Frame) {
	id, limit := frame.Channel(), c.terms.AppChannelMax
	if limit != 0 && c.channels[id] == nil && len(c.channels) >= int(limit) {
		reason := wire.Errorf(wire.NotAllowed, "number of channels opened (%d) has reached the negotiated channel_max (%d)", len(c.channels), limit)
		reason.Cause = wire.ChannelOpenID
		c.abort(reason)
		return
	}
	if previous := c.channels[id]; previous != nil {
		previous.silence()
	}
	ch := newChannel(c, id)
	c.channels[id] = ch
	ch.relayRequest(frame, false)
}

func (c *connection) connectionFrameFromApp(frame wire.Frame) {
	method := frame.Method()
	if c.state == connectionAborted {
		switch method {
		case wire.ConnectionCloseID:
			c.app.writeMethod(0, wire.ConnectionCloseOKID)
		case wire.ConnectionCloseOKID:
			c.flushBeforeClose(&c.app)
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
	method := frame.Method()
	if method != wire.BasicGetID && method != wire.BasicAckID {
		ch.conn.disturbances++
	}
	switch method {
	case wire.BasicPublishID:
		ch.conn.hasMessaged = true
		ch.publisher.publish(frame)
		ch.conn.gatherer.note(ch.publisher.confirms.pending.len())
	case wire.BasicAckID, wire.BasicNackID, wire.BasicRejectID:
		ch.receiver.settle(frame)
		ch.conn.gatherer.note(ch.receiver.deliveries.unsettled())
	default:
		ch.conn.gatherer.note(0)
		ch.requestFromApp(frame)
	}
}

func (ch *channel) requestFromApp(frame wire.Frame) {
	switch frame.Method() {
	case wire.BasicQosID:
		handle(ch, frame, ch.receiver.qos)
	case wire.BasicConsumeID:
		handle(ch, frame, ch.receiver.consume)
	case wire.BasicCancelID:
		handle(ch, frame, ch.receiver.cancel)
	case wire.BasicGetID:
		handle(ch, frame, ch.receiver.get)
	case wire.BasicRecoverID, wire.BasicRecoverAsyncID:
		ch.receiver.recoverAll(frame)
	case wire.QueueDeclareID:
		handle(ch, frame, ch.declarer.declareQueue)
	case wire.QueueBindID:
		handle(ch, frame, ch.declarer.bindQueue)
	case wire.QueueUnbindID:
		handle(ch, frame, ch.declarer.unbindQueue)
	case wire.QueuePurgeID:
		handle(ch, frame, ch.declarer.purgeQueue)
	case wire.QueueDeleteID:
		handle(ch, frame, ch.declarer.deleteQueue)
	case wire.ExchangeDeclareID:
		handle(ch, frame, ch.declarer.declareExchange)
	case wire.ExchangeDeleteID:
		handle(ch, frame, ch.declarer.deleteExchange)
	case wire.ExchangeBindID:
		handle(ch, frame, ch.declarer.bindExchange)
	case wire.ExchangeUnbindID:
		handle(ch, frame, ch.declarer.unbindExchange)
	case wire.ConfirmSelectID:
		handle(ch, frame, ch.publisher.selectConfirms)
	case wire.TxSelectID:
		ch.publisher.selectTransactions(frame)
	case wire.TxCommitID:
		ch.publisher.commit(frame)
	case wire.TxRollbackID:
		ch.publisher.rollBack(frame)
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
	ch.conn.await(confirmTimeout, func() bool { return ch.publisher.confirms.holding == 0 })
	ch.conn.catchUp()
	if ch.conn.isOpen() {
		ch.conn.broker.write(frame)
	}
}
