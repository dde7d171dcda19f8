package amqpconn

import (
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// content gathers the frames of one delivered or returned message.
type content struct {
	// expected is the type of the next frame, or 0 between messages.
	expected    byte
	returned    bool
	consumer    string
	tag         uint64
	redelivered bool
	message     wire.Message
}

// begin reuses the last message's names, which mostly repeat.
func (c *content) begin(frame wire.Frame) error {
	c.expected, c.returned = wire.FrameHeader, frame.Method() == wire.BasicReturnID
	if c.returned {
		var returned wire.BasicReturn
		err := wire.Decode(frame, &returned)
		c.message.Exchange, c.message.RoutingKey = returned.Exchange, returned.RoutingKey
		return err
	}
	deliver, err := wire.ParseDeliver(frame)
	c.tag, c.redelivered = deliver.Tag, deliver.Redelivered
	if c.consumer != string(deliver.ConsumerTag) {
		c.consumer = string(deliver.ConsumerTag)
	}
	if c.message.Exchange != string(deliver.Exchange) {
		c.message.Exchange = string(deliver.Exchange)
	}
	if c.message.RoutingKey != string(deliver.RoutingKey) {
		c.message.RoutingKey = string(deliver.RoutingKey)
	}
	return err
}

// add takes a header or body frame. Properties and body share one allocation.
func (c *content) add(frame wire.Frame) (complete bool, err error) {
	m := &c.message
	switch {
	case frame.Type() != c.expected:
		return false, wire.ErrMalformed
	case frame.Type() == wire.FrameHeader:
		size, properties, err := wire.ParseContentHeader(frame)
		if err != nil || size > wire.MaxBody {
			return false, wire.ErrMalformed
		}
		n := len(properties)
		buffer := append(make([]byte, 0, n+int(size)), properties...)
		m.Properties, m.Body, c.expected = buffer[:n:n], buffer[n:], wire.FrameBody
	case len(frame.Payload()) > cap(m.Body)-len(m.Body):
		return false, wire.ErrMalformed
	default:
		m.Body = append(m.Body, frame.Payload()...)
	}
	return len(m.Body) == cap(m.Body), nil
}

func (c *content) take() wire.Message {
	m := c.message
	c.expected, c.message.Properties, c.message.Body = 0, nil, nil
	return m
}
