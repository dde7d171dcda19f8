package dropin_test

import (
	"fmt"
	"net"
	"slices"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const (
	clientChannel    = 1
	clientChannelMax = 16
	clientFrameMax   = 131072
)

// client is an app with one channel that works frame by frame, so that a test
// can send what no library would, and sees each reply as it was written.
type client struct {
	t      *testing.T
	url    string
	socket net.Conn
	reader *wire.Reader
	// refusal is set from a close by the other side until reopen.
	refusal *wire.Error
	lost    bool
	// deaf keeps the next connection from saying that it understands a basic.cancel.
	deaf bool
	// published counts the publishes of publishConfirmed.
	confirming bool
	published  uint64

	// The rest is what arrived unasked.
	deliveries []delivery
	returns    []returned
	confirms   []wire.Settle
	cancels    []string
}

type delivery struct {
	wire.Message
	// consumer is "" for a get.
	consumer    string
	tag         uint64
	redelivered bool
}

type returned struct {
	wire.BasicReturn
	body string
}

func (d delivery) property(p wire.Property) []byte {
	var properties wire.Properties
	_ = wire.ParseProperties(d.Properties, &properties)
	return properties[p]
}

func (d delivery) headers() wire.Table { return d.property(wire.Headers) }

func connect(t *testing.T, url string) *client {
	t.Helper()
	c := &client{t: t, url: url, lost: true}
	c.reopen()
	t.Cleanup(func() { _ = c.socket.Close() })
	return c
}

func (c *client) dial() {
	c.t.Helper()
	uri, err := amqp.ParseURI(c.url)
	rig.Check(c.t, "parse the URL", err)
	c.socket, err = net.Dial("tcp", net.JoinHostPort(uri.Host, fmt.Sprint(uri.Port)))
	rig.Check(c.t, "connect", err)
	c.reader, c.lost = wire.NewReader(c.socket), false
	c.write([]byte(wire.ProtocolHeader))
	c.reply()
	capabilities := wire.Table{}.Append("consumer_cancel_notify", wire.Bool(!c.deaf))
	c.write(wire.AppendMethod(nil, 0, &wire.ConnectionStartOK{
		Properties: wire.Table{}.Append("capabilities", wire.Nested(capabilities)),
		Mechanism:  "PLAIN", Response: "\x00" + uri.Username + "\x00" + uri.Password, Locale: "en_US",
	}))
	c.reply()
	c.write(wire.AppendMethod(nil, 0, &wire.ConnectionTuneOK{ChannelMax: clientChannelMax, FrameMax: clientFrameMax}))
	c.write(wire.AppendMethod(nil, 0, &wire.ConnectionOpen{VHost: uri.Vhost}))
	c.reply()
	c.reader.FrameMax = wire.MaxFrame
}

// reopen follows the close of the channel or the connection.
func (c *client) reopen() {
	c.t.Helper()
	if c.refusal = nil; c.lost {
		c.dial()
	}
	c.must(&wire.ChannelOpen{})
}

func (c *client) closeChannel() {
	c.t.Helper()
	c.must(&wire.ChannelClose{Reason: wire.Error{Code: wire.ReplySuccess}})
}

func (c *client) write(frames []byte) {
	c.t.Helper()
	if c.refusal == nil {
		_ = c.socket.SetWriteDeadline(time.Now().Add(rig.Patience))
		_, err := c.socket.Write(frames)
		rig.Check(c.t, "write", err)
	}
}

func (c *client) cast(method wire.Method) { c.write(wire.AppendMethod(nil, clientChannel, method)) }

func (c *client) settle(s wire.Settle) { c.write(s.Append(nil, clientChannel)) }

func (c *client) ack(d delivery) { c.settle(wire.Settle{Method: wire.BasicAckID, Tag: d.tag}) }

func (c *client) reject(d delivery) { c.settle(wire.Settle{Method: wire.BasicRejectID, Tag: d.tag}) }

// publish sends a mandatory message.
func (c *client) publish(m wire.Message) {
	frames := wire.AppendPublish(nil, clientChannel, m.Exchange, m.RoutingKey, true)
	c.write(wire.AppendContent(frames, clientChannel, m.Properties, m.Body, clientFrameMax))
}

// call returns the reply, or nil and sets refusal.
func (c *client) call(method wire.Method) wire.Frame {
	c.t.Helper()
	c.cast(method)
	return c.reply()
}

func (c *client) must(method wire.Method) wire.Frame {
	c.t.Helper()
	reply := c.call(method)
	if reply == nil {
		c.t.Fatalf("%T%+v: %v", method, method, c.refusal)
	}
	return reply
}

// sync makes a round trip that needs no rights and touches no queue.
func (c *client) sync() bool {
	c.t.Helper()
	// This is a channel.flow that asks for no change. Even a passive declare needs a right on newer brokers.
	const size, class, method, active, end = 5, 20, 20, 1, 0xce
	c.write([]byte{byte(wire.FrameMethod), 0, clientChannel, 0, 0, 0, size, 0, class, 0, method, active, end})
	return c.reply() != nil
}

func (c *client) read() wire.Frame {
	c.t.Helper()
	for {
		_ = c.socket.SetReadDeadline(time.Now().Add(rig.Patience))
		frame, err := c.reader.Read()
		rig.Check(c.t, "read", err)
		if frame.Type() != wire.FrameHeartbeat {
			return slices.Clone(frame)
		}
	}
}

func (c *client) readContent(exchange, key string) wire.Message {
	c.t.Helper()
	size, properties, err := wire.ParseContentHeader(c.read())
	rig.Check(c.t, "read a content header", err)
	m := wire.Message{Exchange: exchange, RoutingKey: key, Properties: properties}
	for uint64(len(m.Body)) < size {
		m.Body = append(m.Body, c.read().Payload()...)
	}
	return m
}

func decode[T any, M interface {
	*T
	wire.Method
}](c *client, frame wire.Frame) (method T) {
	c.t.Helper()
	rig.Check(c.t, "decode", wire.Decode(frame, M(&method)))
	return method
}

func (c *client) reply() wire.Frame {
	c.t.Helper()
	for c.refusal == nil {
		switch frame := c.read(); frame.Method() {
		case wire.BasicDeliverID:
			d, err := wire.ParseDeliver(frame)
			rig.Check(c.t, "decode a delivery", err)
			c.deliveries = append(c.deliveries, delivery{c.readContent(string(d.Exchange), string(d.RoutingKey)), string(d.ConsumerTag), d.Tag, d.Redelivered})
		case wire.BasicGetOKID:
			got := decode[wire.BasicGetOK](c, frame)
			c.deliveries = append(c.deliveries, delivery{c.readContent(got.Exchange, got.RoutingKey), "", got.Tag, got.Redelivered})
			return frame
		case wire.BasicReturnID:
			c.returns = append(c.returns, returned{decode[wire.BasicReturn](c, frame), string(c.readContent("", "").Body)})
		case wire.BasicAckID, wire.BasicNackID:
			confirm, err := wire.ParseSettle(frame)
			rig.Check(c.t, "decode a confirm", err)
			c.confirms = append(c.confirms, confirm)
		case wire.BasicCancelID:
			c.cancels = append(c.cancels, decode[wire.BasicCancel](c, frame).Tag)
		case wire.ChannelCloseID:
			c.cast(wire.ChannelCloseOKID)
			reason := decode[wire.ChannelClose](c, frame).Reason
			c.refusal = &reason
		case wire.ConnectionCloseID:
			c.write(wire.AppendMethod(nil, 0, wire.ConnectionCloseOKID))
			reason := decode[wire.ConnectionClose](c, frame).Reason
			c.refusal, c.lost = &reason, true
			_ = c.socket.Close()
		default:
			return frame
		}
	}
	return nil
}

// await reads until a condition holds.
func (c *client) await(what string, holds func() bool) {
	c.t.Helper()
	rig.Eventually(c.t, what, func() bool {
		if !c.sync() {
			c.t.Fatalf("waiting for %s: %v", what, c.refusal)
		}
		return holds()
	})
}

// take waits for the next deliveries.
func (c *client) take(count int) []delivery {
	c.t.Helper()
	c.await(fmt.Sprint(count, " deliveries"), func() bool { return len(c.deliveries) >= count })
	taken := c.deliveries[:count]
	c.deliveries = c.deliveries[count:]
	return taken
}

func (c *client) declare(queue string, arguments wire.Table) {
	c.t.Helper()
	c.must(&wire.QueueDeclare{Queue: queue, Durable: true, Arguments: arguments})
}

func (c *client) consume(queue string) {
	c.t.Helper()
	c.must(&wire.BasicConsume{Queue: queue, Tag: queue})
}

func (c *client) inspect(queue string) wire.QueueDeclareOK {
	c.t.Helper()
	return decode[wire.QueueDeclareOK](c, c.must(&wire.QueueDeclare{Queue: queue, Passive: true}))
}

func (c *client) awaitCounts(queue string, messages, consumers uint32) {
	c.t.Helper()
	var last wire.QueueDeclareOK
	defer func() {
		if c.t.Failed() {
			c.t.Logf("the last counts were %+v", last)
		}
	}()
	c.await(fmt.Sprintf("%d messages and %d consumers on %s", messages, consumers, queue), func() bool {
		last = c.inspect(queue)
		return last.Messages == messages && last.Consumers == consumers
	})
}

// refused expects the close that earlier frames have earned, and opens again.
func (c *client) refused(code uint16) wire.Error {
	c.t.Helper()
	if c.sync() || c.refusal.Code != code {
		c.t.Fatalf("want a close with code %d, got %v", code, c.refusal)
	}
	defer c.reopen()
	return *c.refusal
}

// hangUp closes the connection in order.
func (c *client) hangUp() {
	c.t.Helper()
	c.write(wire.AppendMethod(nil, 0, &wire.ConnectionClose{Reason: wire.Error{Code: wire.ReplySuccess}}))
	c.reply()
	_ = c.socket.Close()
}

// publishConfirmed sends messages, and returns how many the other side refused.
func (c *client) publishConfirmed(messages ...wire.Message) (refused int) {
	c.t.Helper()
	if !c.confirming {
		c.must(&wire.ConfirmSelect{})
		c.confirming = true
	}
	open := map[uint64]bool{}
	for _, m := range messages {
		c.publish(m)
		c.published++
		open[c.published] = true
	}
	c.await("the confirms", func() bool {
		for _, confirm := range c.confirms {
			for tag := range open {
				if tag == confirm.Tag || confirm.Multiple && tag < confirm.Tag {
					delete(open, tag)
					refused += map[wire.MethodID]int{wire.BasicNackID: 1}[confirm.Method]
				}
			}
		}
		c.confirms = nil
		return len(open) == 0
	})
	return refused
}

// series makes numbered messages over so many keys.
func series(exchange, routingKey string, keys, from, to int, more ...func(*wire.Properties)) (messages []wire.Message) {
	for number := from; number < to; number++ {
		messages = append(messages, keyed(exchange, routingKey, fmt.Sprint("k", number%keys), number, more...))
	}
	return messages
}

// work acks each of the next deliveries as it comes.
func (c *client) work(count int) (done []delivery) {
	c.t.Helper()
	c.await(fmt.Sprint(count, " deliveries"), func() bool {
		for len(c.deliveries) > 0 && len(done) < count {
			done, c.deliveries = append(done, c.deliveries[0]), c.deliveries[1:]
			c.ack(done[len(done)-1])
			if len(c.deliveries) == 0 {
				c.sync()
			}
		}
		return len(done) == count
	})
	return done
}
