package session

import (
	"bytes"
	"slices"
	"unsafe"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/routing"
)

// maxKeptBuffer is the largest assembly buffer that a channel keeps.
const maxKeptBuffer = 16 << 10

// incoming assembles a publish that must be seen whole before it can be routed.
type incoming struct {
	active    bool
	mandatory bool
	content   content
	// data holds the exchange, the routing key, the properties and the body.
	data                               []byte
	exchangeEnd, keyEnd, propertiesEnd int

	// held is what the connection is charged for it.
	held int
}

// publishing is a whole publish.
type publishing struct {
	wire.Message
	mandatory bool
}

func (p *publishing) clone() publishing {
	return publishing{mandatory: p.mandatory, Message: wire.Message{
		Exchange: string([]byte(p.Exchange)), RoutingKey: string([]byte(p.RoutingKey)),
		Properties: bytes.Clone(p.Properties), Body: bytes.Clone(p.Body),
	}}
}

// destination is the name that a publish is addressed to.
func destination(exchange, routingKey []byte) (routing.Kind, []byte) {
	if len(exchange) == 0 {
		return routing.KindQueue, routingKey
	}
	return routing.KindExchange, exchange
}

// route returns nil for a publish that is none of our business.
func (c *connection) route(exchange, routingKey []byte) *publish.Route {
	kind, name := destination(exchange, routingKey)
	return c.vhost.Route(kind, name, func() bool { return c.hasPolicy(kind, name) })
}

// isOurs reports whether a publish must be seen whole, since it may go straight to a shard.
func (c *connection) isOurs(exchange, routingKey []byte) bool {
	return c.route(exchange, routingKey) != nil || c.vhost.Bindings.Exchange(textOf(exchange)) != nil
}

// These two share the memory of their argument.
func bytesOf(text string) []byte { return unsafe.Slice(unsafe.StringData(text), len(text)) }
func textOf(data []byte) string  { return unsafe.String(unsafe.SliceData(data), len(data)) }

// publish handles basic.publish.
func (ch *publisher) publish(frame wire.Frame) {
	c := ch.conn
	if ch.confirms.pending.len() >= maxUnconfirmed {
		c.await(0, func() bool { return ch.confirms.pending.len() < maxUnconfirmed/2 || !ch.isOpen() })
		if !ch.isOpen() {
			return
		}
	}
	method, err := wire.ParsePublish(frame)
	// A publish to an exchange must not get ahead of those that wait for the commit.
	tx, bound := ch.transaction, len(method.Exchange) > 0
	waits := tx != nil && (tx.emulated || bound && len(tx.publishes) > 0)
	if err != nil || method.Immediate || !waits && !c.isOurs(method.Exchange, method.RoutingKey) {
		if bound {
			ch.leaveToBindings()
		}
		if !ch.isOpen() {
			return
		}
		if ch.brokerConfirms {
			ch.confirms.add(routeHold{}, true)
		}
		c.broker.write(frame)
		ch.fromApp.headerDue = true
		return
	}
	in := &ch.incoming
	in.active, in.mandatory, in.content.headerDue = true, method.Mandatory, true
	in.data = append(append(in.data[:0], method.Exchange...), method.RoutingKey...)
	in.exchangeEnd, in.keyEnd = len(method.Exchange), len(in.data)
}

// assemble takes the frames that follow a basic.publish.
func (ch *publisher) assemble(frame wire.Frame) {
	c, in := ch.conn, &ch.incoming
	part, err := in.accept(frame)
	isHeader := frame.Type() == wire.FrameHeader
	if err == nil && isHeader {
		err = ch.reserve(len(part))
	}
	if err != nil {
		ch.fail(wire.BasicPublishID, err)
		return
	}
	in.data = append(in.data, part...)
	if isHeader {
		in.propertiesEnd = len(in.data)
	}
	if in.content.unfinished() {
		return
	}
	// The strings share the buffer, which stays as it is until the next publish.
	data := in.data
	text := textOf(data[:in.keyEnd])
	ch.current = publishing{mandatory: in.mandatory, Message: wire.Message{
		Exchange: text[:in.exchangeEnd], RoutingKey: text[in.exchangeEnd:],
		Properties: data[in.keyEnd:in.propertiesEnd], Body: data[in.propertiesEnd:],
	}}
	held := in.held
	in.held = 0
	ch.discardIncoming()
	if ch.transaction != nil {
		ch.transaction.hold(ch, &ch.current, held)
	} else {
		ch.forward(&ch.current)
		c.releaseWhenSent(held)
	}
	ch.current = publishing{}
}

// reserve makes room for the whole publish when its content header arrives.
func (ch *publisher) reserve(properties int) error {
	c, in := ch.conn, &ch.incoming
	body := in.content.bodyDue
	if body > uint64(c.held.shared.limit) {
		return wire.Errorf(wire.PreconditionFailed, "message size %d is larger than shardproxy's limit of %d, which follows its memory setting",
			body, c.held.shared.limit)
	}
	size := len(in.data) + properties + int(body) + heldOverhead
	if err := c.hold(size, ch.channel); err != nil {
		return err
	}
	in.held, in.data = size, slices.Grow(in.data, properties+int(body))
	return nil
}

// accept returns the part of the message that a frame brings.
func (in *incoming) accept(frame wire.Frame) (part []byte, err error) {
	switch {
	case in.content.headerDue && frame.Type() != wire.FrameHeader:
		return nil, wire.Errorf(wire.UnexpectedFrame, "expected content header for class 60, got non content header frame instead")
	case in.content.headerDue:
		if _, part, err = wire.ParseContentHeader(frame); err != nil {
			return nil, wire.Errorf(wire.FrameError, "cannot decode the content header")
		}
	case frame.Type() != wire.FrameBody || uint64(len(frame.Payload())) > in.content.bodyDue:
		return nil, wire.Errorf(wire.UnexpectedFrame, "expected content body, got non content body frame instead")
	default:
		part = frame.Payload()
	}
	in.content.pass(frame)
	return part, nil
}

func (ch *publisher) discardIncoming() {
	if in := &ch.incoming; in.active {
		in.active, in.content = false, content{}
		ch.conn.release(in.held)
		in.held = 0
		if cap(in.data) > maxKeptBuffer {
			in.data = nil
		}
	}
}
