package wire

import "encoding/binary"

// The methods in this file occur once for each message, so they are coded by
// hand and allocate nothing.

// Publish is basic.publish.
type Publish struct {
	Exchange, RoutingKey []byte
	Mandatory, Immediate bool
}

// ParsePublish decodes a basic.publish frame.
func ParsePublish(f Frame) (Publish, error) {
	c := cursor{data: f.arguments()}
	c.take(2)
	publish := Publish{Exchange: c.shortString(), RoutingKey: c.shortString()}
	bits := c.octet()
	publish.Mandatory, publish.Immediate = bits&1 != 0, bits&2 != 0
	return publish, c.finish()
}

// AppendPublish encodes a basic.publish frame.
func AppendPublish(dst []byte, channel uint16, exchange, routingKey string, mandatory bool) []byte {
	start := len(dst)
	dst = append(beginMethod(dst, channel, BasicPublishID), 0, 0)
	dst = appendShortString(appendShortString(dst, exchange), routingKey)
	return endFrame(append(dst, packBits(mandatory)), start)
}

// Deliver is basic.deliver.
type Deliver struct {
	ConsumerTag          []byte
	Tag                  uint64
	Redelivered          bool
	Exchange, RoutingKey []byte
}

// ParseDeliver decodes a basic.deliver frame.
func ParseDeliver(f Frame) (Deliver, error) {
	c := cursor{data: f.arguments()}
	deliver := Deliver{
		ConsumerTag: c.shortString(), Tag: c.unsigned(8), Redelivered: c.octet()&1 != 0,
		Exchange: c.shortString(), RoutingKey: c.shortString(),
	}
	return deliver, c.finish()
}

// AppendDeliver encodes a basic.deliver frame.
func AppendDeliver(dst []byte, channel uint16, consumerTag string, tag uint64, redelivered bool, m *Message) []byte {
	start := len(dst)
	dst = appendShortString(beginMethod(dst, channel, BasicDeliverID), consumerTag)
	dst = append(binary.BigEndian.AppendUint64(dst, tag), packBits(redelivered))
	return endFrame(appendShortString(appendShortString(dst, m.Exchange), m.RoutingKey), start)
}

// SetDeliveryTag overwrites the tag of a well-formed basic.deliver or basic.get-ok.
func SetDeliveryTag(f Frame, tag uint64) {
	arguments := f.arguments()
	if f.Method() == BasicDeliverID {
		arguments = arguments[1+int(arguments[0]):]
	}
	binary.BigEndian.PutUint64(arguments, tag)
}

// Settle is basic.ack, basic.nack or basic.reject.
type Settle struct {
	Method            MethodID
	Tag               uint64
	Multiple, Requeue bool
}

// ParseSettle decodes a basic.ack, basic.nack or basic.reject frame.
func ParseSettle(f Frame) (Settle, error) {
	c := cursor{data: f.arguments()}
	settle := Settle{Method: f.Method(), Tag: c.unsigned(8)}
	bits := c.octet()
	if settle.Method == BasicRejectID {
		settle.Requeue = bits&1 != 0
	} else {
		settle.Multiple, settle.Requeue = bits&1 != 0, settle.Method == BasicNackID && bits&2 != 0
	}
	return settle, c.finish()
}

// Append encodes the frame.
func (s Settle) Append(dst []byte, channel uint16) []byte {
	start := len(dst)
	bits := packBits(s.Multiple, s.Requeue)
	if s.Method == BasicRejectID {
		bits = packBits(s.Requeue)
	}
	dst = binary.BigEndian.AppendUint64(beginMethod(dst, channel, s.Method), s.Tag)
	return endFrame(append(dst, bits), start)
}
