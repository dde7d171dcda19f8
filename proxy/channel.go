package proxy

import (
	"errors"
	"strings"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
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

// channel is one channel of the app, or the sidecar's spare one, together with
// the channel of the same number on the broker.
type channel struct {
	conn *connection
	id   uint16
	// spare is set on a channel that the app knows nothing of.
	spare bool

	// stopped is set once the channel is closing: no sharded work goes on.
	stopped bool
	// silent is set once the app must hear no more confirms.
	silent bool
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
	// lastQueue is what an empty queue name stands for.
	lastQueue string

	incoming incoming
	// current and properties are the publish in hand, kept here to save allocations.
	current    publishing
	properties wire.Properties
	published  uint64
	confirms   confirms
	// brokerConfirms is set once the broker's channel is in confirm mode.
	brokerConfirms bool
	transaction    *transaction
	// viaInlet lists the queues that the channel's publishes reach by the inlet.
	viaInlet map[*engine.Queue]bool
	// usedBindings is set once the broker has routed one of its publishes by bindings.
	usedBindings bool

	deliveries deliveries
	consumers  map[string]*consumer
	getters    map[*engine.Queue]*consumer
	// plainConsumers says, for each of the broker's consumers, whether it auto-acks.
	plainConsumers map[string]bool
	// prefetch is for consumers to come. sharedPrefetch limits sharedUnacked,
	// which counts the unacked deliveries to sharded consumers.
	prefetch, sharedPrefetch, sharedUnacked int
	// sharedInDoubt is set until it is known whether the broker honours the latest global qos.
	sharedInDoubt, hadAutoAck bool
}

// failure is a channel error of our own. The broker's channel is closed first,
// so that its number is free by the time that the app may open it again.
type failure struct {
	reason          wire.Error
	sent, announced bool
	appClosed       bool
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
	if !noWait && !ch.stopped {
		ch.reply(method)
	}
}

func (ch *channel) tellConfirm(settle wire.Settle) {
	if !ch.silent {
		out := ch.out()
		*out = settle.Append(*out, ch.id)
	}
}

// stop ends the channel's sharded work. Its unacked messages go back; the
// oldest of each consumer is the one that it may have died of.
func (ch *channel) stop() {
	if ch.stopped {
		return
	}
	ch.stopped = true
	c := ch.conn
	for _, consumer := range ch.consumers {
		consumer.close()
	}
	for _, getter := range ch.getters {
		getter.close()
	}
	blamed := map[*consumer]bool{}
	ch.deliveries.each(func(d *delivery) {
		if d.outcome = consumerpool.Returned; !blamed[d.consumer] {
			d.outcome, blamed[d.consumer] = consumerpool.Crashed, true
		}
		ch.finish(d)
	})
	ch.discardIncoming()
	if ch.transaction != nil {
		ch.transaction.discard(c)
	}
	c.progress.Broadcast()
}

// silence follows the close of the broker's channel.
func (ch *channel) silence() {
	ch.stop()
	ch.silent = true
	ch.confirms.abandonRelayed()
	ch.conn.progress.Broadcast()
}

// fail closes the channel, or the connection, over an app's request.
func (ch *channel) fail(cause wire.MethodID, err error) {
	c := ch.conn
	if ch.stopped {
		return
	}
	reason := *ch.asReason(err)
	if reason.Cause = cause; reason.EndsConnection() {
		c.abort(&reason)
		return
	}
	ch.stop()
	ch.failure = &failure{reason: reason}
	ch.sendFailure()
}

func (ch *channel) asReason(err error) *wire.Error {
	var reason *wire.Error
	var refusal *engine.Refusal
	switch {
	case errors.As(err, &refusal):
		return wire.Errorf(wire.PreconditionFailed, "shardproxy: %v", refusal)
	case errors.As(err, &reason):
		ch.conn.restoreNames(reason)
		return reason
	case errors.Is(err, layout.ErrLimit), errors.Is(err, engine.ErrNoGroups), errors.Is(err, engine.ErrSingleActive):
		return wire.Errorf(wire.PreconditionFailed, "shardproxy: %v", err)
	}
	// Apps recover from the loss of a connection, and this may pass.
	return wire.Errorf(wire.InternalError, "shardproxy: %v", err)
}

func (ch *channel) sendFailure() {
	if f := ch.failure; f != nil && !f.sent && !ch.fromApp.unfinished() {
		f.sent = true
		ch.conn.broker.writeMethod(ch.id, &wire.ChannelClose{Reason: wire.Error{Code: wire.ReplySuccess, Text: "shardproxy: " + f.reason.Text}})
	}
}

// failingFromApp handles the app's frames on a channel that we are closing.
func (ch *channel) failingFromApp(frame wire.Frame) {
	f := ch.failure
	switch method := frame.Method(); {
	case !f.sent:
		ch.fromApp.pass(frame)
		ch.conn.broker.write(frame)
		ch.sendFailure()
	case method == wire.ChannelCloseID && f.announced:
		ch.reply(wire.ChannelCloseOKID)
	case method == wire.ChannelCloseID:
		f.appClosed = true
	case method == wire.ChannelCloseOKID && f.announced:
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
	case ch.failure != nil && ch.failure.sent:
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
	if !ch.stopped {
		// It answers the close of an earlier channel of this number.
		ch.reply(wire.ChannelCloseOKID)
		return
	}
	ch.silence()
	if f := ch.failure; f != nil {
		f.announced = true
		if ch.reply(&wire.ChannelClose{Reason: f.reason}); f.appClosed {
			ch.reply(wire.ChannelCloseOKID)
		}
		return
	}
	if delete(c.channels, ch.id); !ch.spare {
		ch.reply(wire.ChannelCloseOKID)
	}
}

// restoreNames puts the logical name in place of a shard's in a broker's text,
// and returns the queue if there was one.
func (c *connection) restoreNames(reason *wire.Error) *engine.Queue {
	_, rest, found := strings.Cut(reason.Text, "'"+routing.Prefix)
	name, _, _ := strings.Cut(rest, "' ")
	q := c.vhost.Owner(routing.Prefix + name)
	if found && q != nil {
		reason.Text = strings.ReplaceAll(reason.Text, routing.Prefix+name, q.Layout().Name)
	}
	return q
}
