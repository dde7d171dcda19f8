package session

import (
	"errors"
	"strings"

	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/declare"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/sharded"
)

// content follows the frames of one message that pass through.
type content struct {
	headerDue bool
	bodyDue   uint64
}

func (c *content) unfinished() bool { return c.headerDue || c.bodyDue > 0 }

func (c *content) pass(frame wire.Frame) {
	if frame.Type() == wire.FrameHeader {
		c.headerDue = false
		c.bodyDue, _, _ = wire.ParseContentHeader(frame)
	} else {
		c.bodyDue -= min(c.bodyDue, uint64(len(frame.Payload())))
	}
}

// channelState is where a channel is in its life.
type channelState uint8

const (
	channelOpen channelState = iota
	// channelClosing does no more sharded work, but still passes on confirms.
	channelClosing
	// channelClosed has lost its channel on the broker, and only ends the handshake with the app.
	channelClosed
)

// channel is one channel of the app, or the sidecar's spare one, together with
// the channel of the same number on the broker.
type channel struct {
	conn *connection
	id   uint16
	// spare is set on a channel that the app knows nothing of.
	spare bool

	state channelState
	// failure is the reason for which we close the channel, when we do.
	failure *failure
	// refusal is the reason for which the broker closed it, when it did.
	refusal *wire.Error

	// requests lists the requests that the broker has yet to answer.
	requests fifo[*request]
	// fromApp and toApp follow relayed messages, into which nothing may be put.
	// Our own frames for the app wait in deferred meanwhile.
	fromApp, toApp content
	deferred       []byte

	publisher publisher
	receiver  receiver
	declarer  declarer
}

func newChannel(c *connection, id uint16) *channel {
	ch := &channel{conn: c, id: id}
	ch.publisher.channel, ch.receiver.channel, ch.declarer.channel = ch, ch, ch
	ch.publisher.confirms.doubt = ch.publisher.doubt
	return ch
}

func (ch *channel) isOpen() bool { return ch.state == channelOpen }

// failureStep says how far a channel error of our own has come. The broker's channel
// is closed first, so that its number is free by the time that the app may open it again.
type failureStep uint8

const (
	// failureDue waits for the end of a message that is being relayed.
	failureDue failureStep = iota
	failureAtBroker
	failureAtApp
)

type failure struct {
	reason wire.Error
	step   failureStep
	// crossed says that the app has sent a close of its own, which is still to be answered.
	crossed bool
}

// out returns the buffer for our own frames to the app.
func (ch *channel) out() *[]byte {
	if ch.toApp.unfinished() {
		return &ch.deferred
	}
	return ch.conn.app.out()
}

func (ch *channel) reply(method wire.Method) {
	out := ch.out()
	*out = wire.AppendMethod(*out, ch.id, method)
}

// answer replies to an app's request, unless it wants no reply or is too late for one.
func (ch *channel) answer(noWait bool, method wire.Method) {
	if !noWait && ch.isOpen() {
		ch.reply(method)
	}
}

// stop ends the channel's sharded work.
func (ch *channel) stop() {
	if ch.isOpen() {
		ch.state = channelClosing
		ch.receiver.giveAllBack()
		ch.publisher.discardAll()
		ch.conn.progress.Broadcast()
	}
}

// silence follows the close of the broker's channel.
func (ch *channel) silence() {
	ch.stop()
	ch.state = channelClosed
	ch.publisher.confirms.abandonRelayed()
	ch.conn.progress.Broadcast()
}

// fail closes the channel, or the connection, over an app's request.
func (ch *channel) fail(cause wire.MethodID, err error) {
	c := ch.conn
	if !ch.isOpen() {
		return
	}
	reason := *ch.asReason(err)
	reason.Cause = cause
	if reason.EndsConnection() {
		c.abort(&reason)
		return
	}
	ch.stop()
	ch.failure = &failure{reason: reason}
	ch.sendFailure()
}

func (ch *channel) asReason(err error) *wire.Error {
	var reason *wire.Error
	var refusal *sharded.Refusal
	switch {
	case errors.As(err, &refusal):
		return wire.Errorf(wire.PreconditionFailed, "shardproxy: %v", refusal)
	case errors.As(err, &reason):
		ch.conn.restoreNames(reason)
		return reason
	case errors.Is(err, layout.ErrLimit), errors.Is(err, layout.ErrNoGroups), errors.Is(err, declare.ErrSingleActive):
		return wire.Errorf(wire.PreconditionFailed, "shardproxy: %v", err)
	}
	// Apps recover from the loss of a connection, and this may pass.
	return wire.Errorf(wire.InternalError, "shardproxy: %v", err)
}

func (ch *channel) sendFailure() {
	if f := ch.failure; f != nil && f.step == failureDue && !ch.fromApp.unfinished() {
		f.step = failureAtBroker
		ch.conn.broker.writeMethod(ch.id, &wire.ChannelClose{Reason: wire.Error{Code: wire.ReplySuccess, Text: "shardproxy: " + f.reason.Text}})
	}
}

// failingFromApp handles the app's frames on a channel that we are closing.
func (ch *channel) failingFromApp(frame wire.Frame) {
	f := ch.failure
	switch method := frame.Method(); {
	case f.step == failureDue:
		ch.fromApp.pass(frame)
		ch.conn.broker.write(frame)
		ch.sendFailure()
	case method == wire.ChannelCloseID && f.step == failureAtApp:
		ch.reply(wire.ChannelCloseOKID)
	case method == wire.ChannelCloseID:
		f.crossed = true
	case method == wire.ChannelCloseOKID && f.step == failureAtApp:
		delete(ch.conn.channels, ch.id)
	}
}

// brokerClosed handles the broker's channel.close.
func (ch *channel) brokerClosed(frame wire.Frame) {
	c := ch.conn
	var closing wire.ChannelClose
	_ = wire.Decode(frame, &closing)
	if q := c.restoreNames(&closing.Reason); q != nil && closing.Reason.Code == wire.NotFound {
		q.Repair()
	}
	ch.refusal = &closing.Reason
	ch.silence()
	switch {
	case ch.spare:
		c.broker.writeMethod(ch.id, wire.ChannelCloseOKID)
	case ch.failure != nil && ch.failure.step != failureDue:
		// The broker's reason came first. It still answers our own close.
		ch.failure.reason = closing.Reason
		c.broker.writeMethod(ch.id, wire.ChannelCloseOKID)
	default:
		// A right may have been withdrawn, or an exchange deleted.
		c.rights.forget()
		ch.failure = nil
		ch.reply(&closing)
	}
}

// brokerCloseOK handles the broker's channel.close-ok.
func (ch *channel) brokerCloseOK() {
	c := ch.conn
	if ch.isOpen() {
		// It answers the close of an earlier channel of this number.
		ch.reply(wire.ChannelCloseOKID)
		return
	}
	ch.silence()
	if f := ch.failure; f != nil {
		f.step = failureAtApp
		ch.reply(&wire.ChannelClose{Reason: f.reason})
		if f.crossed {
			ch.reply(wire.ChannelCloseOKID)
		}
		return
	}
	delete(c.channels, ch.id)
	if !ch.spare {
		ch.reply(wire.ChannelCloseOKID)
	}
}

// restoreNames puts the logical name in place of a shard's in a broker's text,
// and returns the queue if there was one.
func (c *connection) restoreNames(reason *wire.Error) *control.Queue {
	shard := rabbit.InternalNameIn(reason)
	q := c.vhost.Owner(shard)
	if q != nil {
		reason.Text = strings.ReplaceAll(reason.Text, shard, q.Name)
	}
	return q
}
