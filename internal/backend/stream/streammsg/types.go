package streammsg

import (
	"encoding/binary"
	"errors"

	"github.com/shardproxy/shardproxy/routing"
)

// The AMQP 1.0 format codes. A 32-bit form is its 8-bit form plus wide.
const (
	codeDescribed  = 0x00
	codeNull       = 0x40
	codeTrue       = 0x41
	codeFalse      = 0x42
	codeUint0      = 0x43
	codeUlong0     = 0x44
	codeList0      = 0x45
	codeUbyte      = 0x50
	codeByte       = 0x51
	codeSmallUint  = 0x52
	codeSmallUlong = 0x53
	codeSmallInt   = 0x54
	codeSmallLong  = 0x55
	codeBool       = 0x56
	codeUshort     = 0x60
	codeShort      = 0x61
	codeUint       = 0x70
	codeInt        = 0x71
	codeFloat      = 0x72
	codeChar       = 0x73
	codeDecimal32  = 0x74
	codeUlong      = 0x80
	codeLong       = 0x81
	codeDouble     = 0x82
	codeTimestamp  = 0x83
	codeDecimal64  = 0x84
	codeDecimal128 = 0x94
	codeUUID       = 0x98
	codeBinary     = 0xa0
	codeString     = 0xa1
	codeSymbol     = 0xa3
	codeList       = 0xc0
	codeMap        = 0xc1
	codeArray      = 0xe0

	wide = 0x10
)

// The sections of a message.
const (
	sectionHeader = 0x70 + iota
	sectionDeliveryAnnotations
	sectionAnnotations
	sectionProperties
	sectionApplication
	sectionData
	sectionSequence
	sectionValue
	sectionFooter
)

// FilterHeader is where the broker looks for a message's filter value.
const FilterHeader = "x-stream-filter-value"

// Annotations that stand for something other than a header of their name.
const (
	keyExchange     = "x-exchange"
	keyRoutingKey   = "x-routing-key"
	keyBasicPrefix  = "x-basic-"
	keyType         = keyBasicPrefix + "type"
	keyCC           = "x-cc"
	keyDeaths       = "x-opt-deaths"
	keyReceivedTime = "x-opt-rabbitmq-received-time"
	keyRestore      = routing.HeaderPrefix + "restore"
)

// The annotations of a record that came in an Envelope. Their prefix hides them
// from every 0-9-1 consumer, and an app's header with it is stored elsewhere.
const (
	keyMark          = keyBasicPrefix + "shardproxy-mark"
	keyOwnExchange   = keyBasicPrefix + "shardproxy-exchange"
	keyOwnRoutingKey = keyBasicPrefix + "shardproxy-routing-key"
	keyOwnFilter     = keyBasicPrefix + "shardproxy-filter-value"
)

const (
	// encodedBodyType marks a 0-9-1 body that consists of AMQP 1.0 sections.
	encodedBodyType = "amqp-1.0"
	queueAddress    = "/queues/"
	uuidPrefix      = "urn:uuid:"
	millisPerSecond = 1000
)

var errMalformed = errors.New("the record is not an AMQP 1.0 message")

// value is one AMQP 1.0 value without its size prefix. Zero is an absent one.
type value struct {
	code byte
	data []byte
}

// kind is the format code, in its 8-bit form where there are two.
func (v value) kind() byte {
	if v.code >= codeBinary {
		return v.code &^ wide
	}
	return v.code
}

func (v value) isText() bool { return v.kind() == codeString || v.kind() == codeSymbol }

func (v value) unsigned() (n uint64) {
	for _, b := range v.data {
		n = n<<8 | uint64(b)
	}
	return n
}

func (v value) signed() int64 {
	unused := 64 - 8*min(len(v.data), 8)
	return int64(v.unsigned()) << unused >> unused
}

func (v value) isUlong() bool {
	return v.code == codeUlong0 || v.code == codeSmallUlong || v.code == codeUlong
}

func (v value) isUint() bool {
	return v.code == codeUint0 || v.code == codeSmallUint || v.code == codeUint
}

func (v value) boolean() (set, ok bool) {
	return v.code == codeTrue || v.code == codeBool && v.data[0] != 0, v.code == codeTrue || v.code == codeFalse || v.code == codeBool
}

// scanner reads values in turn. After a fault it yields absent ones.
type scanner struct {
	data   []byte
	failed bool
	// left counts a compound's unread items; shared is an array's format code.
	left   uint64
	shared byte
}

func (s *scanner) take(n uint64) []byte {
	if n > uint64(len(s.data)) {
		s.data, s.failed = nil, true
		return nil
	}
	taken := s.data[:n:n]
	s.data = s.data[n:]
	return taken
}

func (s *scanner) number(size uint64) uint64 { return value{data: s.take(size)}.unsigned() }

// prefix reads the size or count of a value with this code.
func (s *scanner) prefix(code byte) uint64 {
	if code&wide != 0 {
		return s.number(4)
	}
	return s.number(1)
}

// constructor reads a format code. A descriptor means nothing in 0-9-1.
func (s *scanner) constructor() byte {
	code := byte(s.number(1))
	for code == codeDescribed && !s.failed {
		s.payload(byte(s.number(1)))
		code = byte(s.number(1))
	}
	return code
}

func (s *scanner) payload(code byte) value {
	var data []byte
	switch {
	case code < codeNull:
		s.data, s.failed = nil, true
	case code < codeBinary:
		data = s.take(1 << (code>>4 - 4) >> 1)
	default:
		data = s.take(s.prefix(code))
	}
	if s.failed {
		return value{}
	}
	return value{code, data}
}

func (s *scanner) value() value { return s.payload(s.constructor()) }

// items opens a list, map or array. Null counts as an empty one.
func (v value) items() scanner {
	s := scanner{data: v.data}
	switch v.kind() {
	case 0, codeNull, codeList0:
	case codeList, codeMap:
		s.left = s.prefix(v.code)
	case codeArray:
		s.left = s.prefix(v.code)
		if s.left > 0 {
			s.shared = s.constructor()
		}
	default:
		s.failed = true
	}
	return s
}

func (s *scanner) more() bool { return s.left > 0 && !s.failed }

// item returns the next item, or an absent value after the last.
func (s *scanner) item() value {
	if !s.more() {
		return value{}
	}
	s.left--
	if s.shared != 0 {
		return s.payload(s.shared)
	}
	return s.value()
}

func appendVariable[T string | []byte](dst []byte, code byte, data T) []byte {
	if len(data) <= 0xff {
		return append(append(dst, code, byte(len(data))), data...)
	}
	return append(binary.BigEndian.AppendUint32(append(dst, code|wide), uint32(len(data))), data...)
}

func appendSection(dst []byte, section byte) []byte {
	return append(dst, codeDescribed, codeSmallUlong, section)
}

// compoundPrefix is a list's or map's code, size and count in the 32-bit form.
const compoundPrefix = 9

func beginCompound(dst []byte) (_ []byte, start int) {
	return append(dst, make([]byte, compoundPrefix)...), len(dst)
}

func endCompound(dst []byte, start int, code byte, count int) []byte {
	items := dst[start+compoundPrefix:]
	if len(items) < 0xff {
		return append(append(dst[:start], code, byte(len(items)+1), byte(count)), items...)
	}
	dst[start] = code | wide
	binary.BigEndian.PutUint32(dst[start+1:], uint32(len(items)+4))
	binary.BigEndian.PutUint32(dst[start+5:], uint32(count))
	return dst
}
