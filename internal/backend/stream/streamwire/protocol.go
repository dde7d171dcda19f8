// Package streamwire speaks the parts of RabbitMQ's stream protocol that
// publishing and reading need. Package stream says why they are not a library's.
package streamwire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
)

const (
	keyDeclarePublisher = 0x01
	keyPublish          = 0x02
	keyPublishConfirm   = 0x03
	keyPublishError     = 0x04
	keyDeletePublisher  = 0x06
	keySubscribe        = 0x07
	keyDeliver          = 0x08
	keyCredit           = 0x09
	keyStoreOffset      = 0x0a
	keyQueryOffset      = 0x0b
	keyUnsubscribe      = 0x0c
	keyMetadata         = 0x0f
	keyMetadataUpdate   = 0x10
	keyPeerProperties   = 0x11
	keySASLHandshake    = 0x12
	keySASLAuthenticate = 0x13
	keyTune             = 0x14
	keyOpen             = 0x15
	keyClose            = 0x16
	keyConsumerUpdate   = 0x1a
	keyStats            = 0x1c

	response = 0x8000
)

// Code is the broker's answer to a request. Every one but codeOK is an error.
type Code uint16

// The codes that callers tell apart.
const (
	codeOK             Code = 0x01
	NoSuchStream       Code = 0x02
	StreamUnavailable  Code = 0x06
	AccessRefused      Code = 0x10
	PreconditionFailed Code = 0x11
	codeNoOffset       Code = 0x13
)

var codeTexts = map[Code]string{
	NoSuchStream: "the stream does not exist", StreamUnavailable: "the stream is not available",
	0x07: "the broker does not take PLAIN logins", 0x08: "the user name or password is wrong",
	0x0b: "the user may only connect from the broker's own host", 0x0c: "access to the vhost was refused",
	0x0e: "a frame was too large", 0x0f: "the broker had an internal error", AccessRefused: "access was refused",
	PreconditionFailed: "a precondition failed", 0x12: "the broker dropped the publisher",
}

func (c Code) Error() string {
	if text, known := codeTexts[c]; known {
		return text
	}
	return fmt.Sprintf("stream protocol error %d", uint16(c))
}

func (c Code) err() error {
	if c == codeOK {
		return nil
	}
	return c
}

var errMalformed = errors.New("the broker sent a malformed stream frame")

// fields builds the content of a frame.
type fields []byte

func (f fields) u8(n uint8) fields   { return append(f, n) }
func (f fields) u16(n uint16) fields { return binary.BigEndian.AppendUint16(f, n) }
func (f fields) u32(n uint32) fields { return binary.BigEndian.AppendUint32(f, n) }
func (f fields) u64(n uint64) fields { return binary.BigEndian.AppendUint64(f, n) }

// text cuts at the protocol's limit. Only filter values get that long, and
// those are cut alike for publishers and subscribers.
func (f fields) text(s string) fields {
	s = s[:min(len(s), math.MaxInt16)]
	return append(f.u16(uint16(len(s))), s...)
}

func (f fields) table(pairs map[string]string) fields {
	f = f.u32(uint32(len(pairs)))
	for key, value := range pairs {
		f = f.text(key).text(value)
	}
	return f
}

// frameHeaderSize counts a frame's size, key and version.
const frameHeaderSize = 4 + 2 + 2

// frameHeader starts a frame whose content has that size.
func (f fields) frameHeader(key, version uint16, size int) fields {
	return f.u32(uint32(size + 4)).u16(key).u16(version)
}

// parser reads fields in turn. Past the end it yields zeros and remembers.
type parser struct {
	data []byte
	err  error
}

func (p *parser) take(n uint64) []byte {
	if n > uint64(len(p.data)) {
		p.data, p.err = nil, errMalformed
		return nil
	}
	taken := p.data[:n:n]
	p.data = p.data[n:]
	return taken
}

func (p *parser) number(size uint64) (n uint64) {
	for _, b := range p.take(size) {
		n = n<<8 | uint64(b)
	}
	return n
}

func (p *parser) text() string { return string(p.take(p.number(2))) }

// each calls read once for each element of an array.
func (p *parser) each(read func()) {
	for count := p.number(4); count > 0 && p.err == nil; count-- {
		read()
	}
}

// ids hands out a connection's one-octet identifiers in rotation, so that a
// late frame for an old holder does not reach a new one.
type ids[T any] struct {
	held [256]*T
	last uint8
}

var errNoID = errors.New("the stream connection has no identifier left")

func (t *ids[T]) add(holder *T) (uint8, error) {
	for range t.held {
		t.last++
		if t.held[t.last] == nil {
			t.held[t.last] = holder
			return t.last, nil
		}
	}
	return 0, errNoID
}
