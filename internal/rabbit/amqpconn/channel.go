package amqpconn

import (
	"bytes"
	"errors"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// ErrUnfit reports a message that AMQP cannot carry on this connection.
var ErrUnfit = errors.New("the message cannot be sent")

// Handler hears what the broker sends on a channel unasked. All calls come from
// the connection's one reading goroutine. A nil function ignores its event.
type Handler struct {
	// Deliver owns the message's bytes.
	Deliver func(tag uint64, redelivered bool, m wire.Message)
	Return  func(m wire.Message)
	// Confirm gets a basic.ack or a basic.nack.
	Confirm func(wire.Settle)
	// Cancel says that the broker has ended a consumer.
	Cancel func()
	// Credited says that the queue has answered a Credit.
	Credited func()
	// BatchEnd follows the events of one socket read.
	BatchEnd func()
	// Closed is the last call.
	Closed func(err error)
}

// Channel is one channel. Only Call and Close block, and the end of the
// connection ends their wait.
type Channel struct {
	conn    *Conn
	id      uint16
	handler Handler
	done    chan struct{}

	// The connection's lock guards these.
	replies []chan wire.Frame
	closing bool
	err     error

	// These belong to the reading goroutine.
	content content
	touched bool
}

// Open opens a channel without waiting: requests may follow at once.
func (c *Conn) Open(handler Handler) (*Channel, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.Err(); err != nil {
		return nil, err
	}
	if len(c.channels) == int(c.tuned.ChannelMax) {
		return nil, fmt.Errorf("all %d channels that the broker's channel_max allows are in use", c.tuned.ChannelMax)
	}
	for taken := true; taken; _, taken = c.channels[c.lastChannel] {
		c.lastChannel = c.lastChannel%c.tuned.ChannelMax + 1
	}
	ch := &Channel{conn: c, id: c.lastChannel, handler: handler, done: make(chan struct{})}
	c.channels[ch.id] = ch
	ch.request(&wire.ChannelOpen{}, nil)
	return ch, nil
}

// Done closes when the channel has ended and its handler has been told.
func (ch *Channel) Done() <-chan struct{} { return ch.done }

// Err says why the channel ended, or is nil.
func (ch *Channel) Err() error {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	return ch.err
}

// Cast sends a request and ignores its reply. A refusal ends the channel.
func (ch *Channel) Cast(request wire.Method) {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	ch.request(request, nil)
}

// Call sends a request and waits for its reply. Pass a wire.MethodID for a
// reply whose arguments do not matter.
func (ch *Channel) Call(request, reply wire.Method) error {
	answer := make(chan wire.Frame, 1)
	ch.conn.mu.Lock()
	ch.request(request, answer)
	ch.conn.mu.Unlock()
	select {
	case frame := <-answer:
		return decodeReply(frame, reply)
	case <-ch.done:
	}
	if len(answer) > 0 {
		return decodeReply(<-answer, reply)
	}
	return ch.Err()
}

// Settle sends acks and rejects in one write.
func (ch *Channel) Settle(settles []wire.Settle) {
	c := ch.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(settles) == 0 || ch.unusable() != nil {
		return
	}
	for _, settle := range settles {
		c.out = settle.Append(c.out, ch.id)
	}
	c.Flush()
}

// Consumer is the consumer tag of the delivery at hand. Only Handler.Deliver may ask.
func (ch *Channel) Consumer() string { return ch.content.consumer }

// Credit sets how many more messages RabbitMQ 3 may send to a consumer.
func (ch *Channel) Credit(consumer string, messages int) {
	c := ch.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	if ch.unusable() == nil {
		c.out = wire.AppendMethod(c.out, ch.id, &wire.BasicCredit{Tag: consumer, Credit: uint32(messages)})
		c.Flush()
	}
}

// FlushAcks waits for the acks that the broker's channel buffers for a busy
// quorum queue, and would forget on closing. The queue must have a single active
// consumer: a second consumer's start and cancel pass through the queue's log behind the acks.
func (ch *Channel) FlushAcks(queue string) error {
	const standby = "shardproxy-flush"
	if err := ch.Call(&wire.BasicConsume{Queue: queue, Tag: standby}, wire.BasicConsumeOKID); err != nil {
		return err
	}
	return ch.Call(&wire.BasicCancel{Tag: standby}, wire.BasicCancelOKID)
}

// Publish copies a mandatory message into the next write; see Conn.Flush.
func (ch *Channel) Publish(exchange string, m *wire.Message) error {
	c, properties := ch.conn, m.Properties
	if len(properties) == 0 {
		properties = wire.NoProperties
	}
	if max(len(exchange), len(m.RoutingKey)) > wire.MaxShortString {
		return fmt.Errorf("%w: a name is longer than %d bytes", ErrUnfit, wire.MaxShortString)
	}
	if !wire.PropertiesFit(properties, int(c.tuned.FrameMax)) {
		return fmt.Errorf("%w: its properties exceed the broker's frame_max of %d", ErrUnfit, c.tuned.FrameMax)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := ch.unusable(); err != nil {
		return err
	}
	c.out = wire.AppendPublish(c.out, ch.id, exchange, m.RoutingKey, true)
	c.out = wire.AppendContent(c.out, ch.id, properties, m.Body, int(c.tuned.FrameMax))
	if len(c.out) >= flushThreshold {
		c.Flush()
	}
	return nil
}

// Abandon starts to close the channel.
func (ch *Channel) Abandon() {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	ch.request(&wire.ChannelClose{Reason: wire.Error{Code: wire.ReplySuccess}}, nil)
	ch.closing = true
}

// Close returns nil when the broker has taken all that was sent before it.
func (ch *Channel) Close() error {
	ch.Abandon()
	<-ch.done
	if err := ch.Err(); !errors.Is(err, errChannelClosed) {
		return err
	}
	return nil
}

var errChannelClosed = fmt.Errorf("the channel was %w", ErrClosed)

func (ch *Channel) unusable() error {
	if ch.err == nil && ch.closing {
		return errChannelClosed
	}
	return ch.err
}

func (ch *Channel) request(method wire.Method, answer chan wire.Frame) {
	if ch.unusable() == nil {
		ch.conn.out = wire.AppendMethod(ch.conn.out, ch.id, method)
		ch.replies = append(ch.replies, answer)
		ch.conn.Flush()
	}
}

func (ch *Channel) answer(frame wire.Frame) error {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	if len(ch.replies) == 0 {
		return fmt.Errorf("%w: a reply to no request", wire.ErrMalformed)
	}
	if answer := ch.replies[0]; answer != nil {
		answer <- bytes.Clone(frame)
	}
	ch.replies = ch.replies[1:]
	return nil
}

// refused answers the broker's channel.close. When it crossed ours, the number
// stays taken until the broker has answered that too.
func (ch *Channel) refused(reason error) {
	c := ch.conn
	c.mu.Lock()
	ch.err = reason
	crossed := ch.closing
	c.out = wire.AppendMethod(c.out, ch.id, wire.ChannelCloseOKID)
	c.mu.Unlock()
	c.Flush()
	if !crossed {
		ch.end(reason)
	}
}

func (ch *Channel) end(reason error) {
	ch.endBatch()
	c := ch.conn
	c.mu.Lock()
	delete(c.channels, ch.id)
	if ch.err == nil {
		ch.err = reason
	}
	reason = ch.err
	c.mu.Unlock()
	if ch.handler.Closed != nil {
		ch.handler.Closed(reason)
	}
	close(ch.done)
}

func (ch *Channel) endBatch() {
	if ch.touched && ch.handler.BatchEnd != nil {
		ch.handler.BatchEnd()
	}
	ch.touched = false
}
