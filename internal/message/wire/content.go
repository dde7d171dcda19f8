package wire

import (
	"encoding/binary"
	"slices"
)

// DeliveryCountHeader is where a quorum queue counts a message's earlier deliveries.
const DeliveryCountHeader = "x-delivery-count"

// Message is a message as AMQP 0-9-1 carries it.
type Message struct {
	Exchange   string
	RoutingKey string
	// Properties is the encoded property flags and list; see ParseProperties.
	Properties []byte
	Body       []byte
}

// Size is the memory that the message's contents take.
func (m *Message) Size() int {
	return len(m.Exchange) + len(m.RoutingKey) + len(m.Properties) + len(m.Body)
}

// Property names one basic property. The values follow the order on the wire.
type Property int

// The basic properties.
const (
	ContentType Property = iota
	ContentEncoding
	Headers
	DeliveryMode
	Priority
	CorrelationID
	ReplyTo
	Expiration
	MessageID
	CreationTime
	Type
	UserID
	AppID
	ClusterID
	propertyCount
)

// Properties holds each property's bytes without a length prefix: one octet
// for DeliveryMode and Priority, eight for CreationTime, a Table for Headers
// and text for the rest. An absent property is nil; an empty one is not.
type Properties [propertyCount][]byte

// NoProperties is the encoding of a message that has none.
var NoProperties = []byte{0, 0}

func (p Property) flag() uint16 { return 0x8000 >> p }

// ParseProperties fills p with slices of encoded.
func ParseProperties(encoded []byte, p *Properties) error {
	c := cursor{data: encoded}
	flags := uint16(c.unsigned(2))
	for property := range propertyCount {
		switch {
		case flags&property.flag() == 0:
			p[property] = nil
		case property == Headers:
			p[property] = c.longString()
		case property == DeliveryMode, property == Priority:
			p[property] = c.take(1)
		case property == CreationTime:
			p[property] = c.take(8)
		default:
			p[property] = c.shortString()
		}
	}
	return c.finish()
}

// Headers returns the headers table, which is nil when there is none.
func (p *Properties) Headers() Table { return p[Headers] }

// SetHeaders replaces the headers table. An empty one is left out.
func (p *Properties) SetHeaders(headers Table) {
	p[Headers] = headers
	if len(headers) == 0 {
		p[Headers] = nil
	}
}

// HasCopies reports whether a CC or BCC header gives the message more routing keys.
func (p *Properties) HasCopies() bool {
	for name := range p.Headers().All() {
		if string(name) == "CC" || string(name) == "BCC" {
			return true
		}
	}
	return false
}

// Append encodes the properties.
func (p *Properties) Append(dst []byte) []byte {
	// The flags, the headers' length and the other lengths fit in this.
	start, size := len(dst), 16
	for _, value := range p {
		size += len(value)
	}
	dst = append(slices.Grow(dst, size), 0, 0)
	var flags uint16
	for property := range propertyCount {
		value := p[property]
		if value == nil {
			continue
		}
		flags |= property.flag()
		switch property {
		case Headers:
			dst = appendLongString(dst, value)
		case DeliveryMode, Priority, CreationTime:
			dst = append(dst, value...)
		default:
			dst = appendShortString(dst, value)
		}
	}
	binary.BigEndian.PutUint16(dst[start:], flags)
	return dst
}

const (
	basicClass        = 60
	contentHeaderSize = 12
)

// ParseContentHeader returns a header frame's body size and encoded properties.
func ParseContentHeader(f Frame) (bodySize uint64, properties []byte, err error) {
	payload := f.Payload()
	if f.Type() != FrameHeader || len(payload) < contentHeaderSize+len(NoProperties) {
		return 0, nil, ErrMalformed
	}
	return binary.BigEndian.Uint64(payload[4:]), payload[contentHeaderSize:], nil
}

// PropertiesFit reports whether a header frame can carry these properties.
func PropertiesFit(properties []byte, frameMax int) bool {
	return len(properties)+contentHeaderSize+FrameOverhead <= frameMax
}

// AppendContentHeader encodes the header frame of a message.
func AppendContentHeader(dst []byte, channel uint16, properties []byte, bodySize uint64) []byte {
	start := len(dst)
	dst = append(beginFrame(dst, FrameHeader, channel), 0, basicClass, 0, 0)
	dst = binary.BigEndian.AppendUint64(dst, bodySize)
	return endFrame(append(dst, properties...), start)
}

// AppendContent encodes the header and body frames that follow a publish,
// a delivery, a return or a get-ok.
func AppendContent(dst []byte, channel uint16, properties, body []byte, frameMax int) []byte {
	dst = AppendContentHeader(dst, channel, properties, uint64(len(body)))
	for len(body) > 0 {
		size := min(len(body), frameMax-FrameOverhead)
		start := len(dst)
		dst = endFrame(append(beginFrame(dst, FrameBody, channel), body[:size]...), start)
		body = body[size:]
	}
	return dst
}

// Parsed returns properties that the broker has checked. Malformed ones come back empty.
func (m *Message) Parsed() *Properties {
	var properties Properties
	if ParseProperties(m.Properties, &properties) != nil {
		return &Properties{}
	}
	return &properties
}
