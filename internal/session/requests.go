package session

import (
	"errors"
	"math"
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

var errClosed = errors.New("the channel closed")

// request is a method that the broker has yet to answer. A channel's replies
// come in the order of its requests.
type request struct {
	// ours keeps the reply from the app, for whoever waits for it.
	ours  bool
	reply wire.Frame
	// noAck is that of a basic.get.
	noAck bool
}

// relayRequest passes on an app's request whose reply goes back to the app.
func (ch *channel) relayRequest(frame wire.Frame, noWait bool) {
	if !ch.isOpen() {
		return
	}
	ch.conn.broker.write(frame)
	if !noWait {
		ch.requests.push(nil)
	}
}

// send makes a request whose reply the app will not see.
func (ch *channel) send(method wire.Method) *request {
	r := &request{ours: true}
	if ch.isOpen() {
		ch.conn.broker.writeMethod(ch.id, method)
		ch.requests.push(r)
	}
	return r
}

// call makes a request and waits for its reply, which it decodes unless reply
// is nil. When the broker refuses on an app's channel, the app has been told.
func (ch *channel) call(method, reply wire.Method) error {
	r := ch.send(method)
	ch.conn.await(0, func() bool { return r.reply != nil || !ch.isOpen() })
	switch {
	case ch.refusal != nil:
		return ch.refusal
	case !ch.isOpen():
		return errClosed
	case reply == nil:
		return nil
	}
	return wire.Decode(r.reply, reply)
}

// answered matches a reply with its request, and reports whether the app should get it.
func (ch *channel) answered(frame wire.Frame) (r *request, forApp bool) {
	if front := ch.requests.front(); front != nil {
		r = *front
		ch.requests.pop()
	}
	ch.conn.progress.Broadcast()
	if r != nil && r.ours {
		r.reply = slices.Clone(frame)
		return r, false
	}
	return r, !ch.spare
}

// barrier waits until the broker has answered the app's earlier requests, so
// that a reply of our own does not overtake theirs. It is false when the
// channel has closed meanwhile.
func (ch *channel) barrier() bool {
	ch.conn.catchUp()
	ch.conn.await(0, func() bool { return ch.requests.len() == 0 || !ch.isOpen() })
	return ch.isOpen()
}

// onSpareChannel runs a probe with the app's own rights, where a refusal does
// the app no harm. The caller has the connection's turn, so the app cannot open
// the same number meanwhile.
func (c *connection) onSpareChannel(probe func(*channel) error) error {
	id := c.terms.ChannelMax
	if id == 0 {
		id = math.MaxUint16
	}
	for id > 0 && c.channels[id] != nil {
		id--
	}
	if limit := int(c.terms.ChannelMax); id == 0 || limit != 0 && len(c.channels) >= limit {
		return wire.Errorf(wire.NotAllowed, "shardproxy needs one free channel to check the user's rights")
	}
	if !c.isOpen() {
		return errClosed
	}
	spare := newChannel(c, id)
	spare.spare, c.channels[id] = true, spare
	spare.send(&wire.ChannelOpen{})
	err := probe(spare)
	if spare.isOpen() {
		spare.state = channelClosing
		c.broker.writeMethod(id, &wire.ChannelClose{Reason: wire.Error{Code: wire.ReplySuccess}})
		c.await(0, func() bool { return spare.state == channelClosed })
	}
	delete(c.channels, id)
	return err
}
