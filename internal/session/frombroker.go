package session

import "github.com/shardproxy/shardproxy/internal/message/wire"

// fromBroker handles one frame of the broker.
func (c *connection) fromBroker(frame wire.Frame) {
	if frame.Channel() == 0 {
		c.connectionFrameFromBroker(frame)
		return
	}
	switch ch := c.channels[frame.Channel()]; {
	case c.state == connectionAborted:
	case ch == nil:
		c.app.write(frame)
	case frame.Type() == wire.FrameMethod:
		ch.methodFromBroker(frame)
	case ch.toApp.unfinished():
		c.app.write(frame)
		ch.toApp.pass(frame)
		if !ch.toApp.unfinished() {
			c.app.write(ch.deferred)
			c.queuedDeliveries += len(ch.deferred)
			ch.deferred = nil
			c.deliverMail()
		}
	}
}

func (c *connection) connectionFrameFromBroker(frame wire.Frame) {
	method := frame.Method()
	if c.state == connectionAborted {
		if method == wire.ConnectionCloseID {
			c.broker.writeMethod(0, wire.ConnectionCloseOKID)
		}
		return
	}
	switch method {
	case wire.ConnectionBlockedID, wire.ConnectionUnblockedID:
		var blocked wire.ConnectionBlocked
		c.setBlocked(&c.brokerBlocked, wire.Decode(frame, &blocked) == nil, blocked.Reason)
		return
	case wire.ConnectionUpdateSecretOKID:
		// The new token may carry fewer rights.
		c.rights.forget()
		c.spawn(c.recheckConsumers)
	case wire.ConnectionCloseID, wire.ConnectionCloseOKID:
		c.beginClosing()
		c.limitClosing()
		for _, ch := range c.channels {
			ch.silence()
		}
	}
	c.app.write(frame)
}

func (ch *channel) methodFromBroker(frame wire.Frame) {
	switch frame.Method() {
	case wire.BasicDeliverID:
		deliver, err := wire.ParseDeliver(frame)
		if err == nil {
			ch.relayDelivery(frame, deliver.Tag, ch.receiver.plainConsumers[string(deliver.ConsumerTag)])
		}
	case wire.BasicAckID, wire.BasicNackID:
		if settle, err := wire.ParseSettle(frame); err == nil {
			ch.publisher.confirms.fromBroker(settle, ch.publisher.tellConfirm)
			ch.conn.progress.Broadcast()
		}
	case wire.BasicReturnID:
		ch.relayReturn(frame)
	case wire.BasicCancelID:
		var cancel wire.BasicCancel
		_ = wire.Decode(frame, &cancel)
		delete(ch.receiver.plainConsumers, cancel.Tag)
		ch.conn.app.write(frame)
	case wire.ChannelCloseID:
		ch.brokerClosed(frame)
	case wire.ChannelCloseOKID:
		ch.brokerCloseOK()
	case wire.ChannelFlowID:
		ch.conn.app.write(frame)
	default:
		if request, forApp := ch.answered(frame); forApp {
			ch.relayReply(frame, request)
		}
	}
}

func (ch *channel) relayReply(frame wire.Frame, request *request) {
	switch frame.Method() {
	case wire.BasicGetOKID:
		var got wire.BasicGetOK
		if wire.Decode(frame, &got) == nil {
			ch.relayDelivery(frame, got.Tag, request != nil && request.noAck)
		}
		return
	case wire.BasicCancelOKID:
		var cancelled wire.BasicCancelOK
		_ = wire.Decode(frame, &cancelled)
		delete(ch.receiver.plainConsumers, cancelled.Tag)
	case wire.BasicRecoverOKID:
		ch.receiver.requeueOurs()
	case wire.QueueDeclareOKID:
		var declared wire.QueueDeclareOK
		if wire.Decode(frame, &declared) == nil && ch.declarer.lastQueue == "" {
			ch.declarer.lastQueue = declared.Queue
		}
	}
	ch.conn.app.write(frame)
}

func (ch *channel) relayDelivery(frame wire.Frame, brokerTag uint64, autoAck bool) {
	tag := ch.receiver.deliveries.number(false)
	if tag != brokerTag {
		wire.SetDeliveryTag(frame, tag)
	}
	if !autoAck && ch.isOpen() {
		ch.receiver.deliveries.track(delivery{tag: tag, brokerTag: brokerTag})
	}
	ch.conn.app.write(frame)
	ch.toApp.headerDue = true
}

func (ch *channel) relayReturn(frame wire.Frame) {
	var returned wire.BasicReturn
	if ch.spare || wire.Decode(frame, &returned) != nil {
		return
	}
	if q := ch.conn.vhost.Owner(returned.Exchange); q != nil {
		returned.Exchange = q.Layout().Exchange()
		q.Repair()
	}
	ch.reply(&returned)
	ch.toApp.headerDue = true
}
