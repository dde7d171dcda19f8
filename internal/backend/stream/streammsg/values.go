package streammsg

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"math"
	"strconv"
	"unicode/utf8"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// MaxProperties limits a decoded message's properties. An array of nulls takes
// no room in a record, however long it is.
const MaxProperties = 1 << 20

// maxScannedText is the longest header that the broker stores as a string.
const maxScannedText = 4096

var (
	errTooDeep  = fmt.Errorf("values nest deeper than the limit of %d", wire.MaxNesting)
	errTooLarge = fmt.Errorf("the properties are larger than the limit of %d bytes", MaxProperties)
)

// fidelity says how well an AMQP 1.0 value stands for a 0-9-1 one.
type fidelity int

const (
	exact fidelity = iota
	// approximate comes back with another type.
	approximate
	// unfit has no form that every broker can read.
	unfit
)

// sameBits maps the 0-9-1 types whose bytes AMQP 1.0 shares.
var sameBits = [256]byte{
	'V': codeNull, 'b': codeByte, 'B': codeUbyte, 's': codeShort, 'u': codeUshort,
	'I': codeInt, 'i': codeUint, 'l': codeLong, 'f': codeFloat, 'd': codeDouble,
}

// isPlainText reports whether the broker takes a 0-9-1 string for text.
func isPlainText(data []byte) bool {
	return len(data) <= maxScannedText && bytes.IndexByte(data, 0) < 0 && utf8.Valid(data)
}

func appendValue(dst []byte, v wire.Value) ([]byte, fidelity) {
	switch v.Type {
	case 'S':
		if isPlainText(v.Data) {
			return appendVariable(dst, codeString, v.Data), exact
		}
		return appendVariable(dst, codeBinary, v.Data), exact
	case 'x':
		return appendVariable(dst, codeBinary, v.Data), approximate
	case 'L':
		return append(append(dst, codeLong), v.Data...), approximate
	case 't':
		if v.Data[0] > 1 {
			return append(dst, codeBool, 1), approximate
		}
		return append(dst, codeBool, v.Data[0]), exact
	case 'T':
		if dst, fits := appendTimestamp(dst, v.Data); fits {
			return dst, exact
		}
	case 'A', 'F':
		return appendCompound(dst, v)
	}
	if sameBits[v.Type] == 0 || !finite(v) {
		return dst, unfit
	}
	return append(append(dst, sameBits[v.Type]), v.Data...), exact
}

// finite is false for the floats that Erlang cannot hold.
func finite(v wire.Value) bool {
	var number float64
	switch v.Type {
	case 'f':
		number = float64(math.Float32frombits(binary.BigEndian.Uint32(v.Data)))
	case 'd':
		number = math.Float64frombits(binary.BigEndian.Uint64(v.Data))
	}
	return !math.IsNaN(number) && !math.IsInf(number, 0)
}

func appendCompound(dst []byte, v wire.Value) ([]byte, fidelity) {
	dst, start := beginCompound(dst)
	var worst, result fidelity
	count := 0
	if v.Type == 'A' {
		for element := range v.Elements() {
			dst, result = appendValue(dst, element)
			worst, count = max(worst, result), count+1
		}
		return endCompound(dst, start, codeList, count), worst
	}
	for name, field := range wire.Table(v.Data).All() {
		dst, result = appendValue(appendVariable(dst, codeSymbol, name), field)
		worst, count = max(worst, result), count+2
	}
	return endCompound(dst, start, codeMap, count), worst
}

// tableWriter builds a 0-9-1 table from AMQP 1.0 values.
type tableWriter struct {
	out []byte
	err error
}

func (w *tableWriter) name(name []byte) { w.out = append(append(w.out, byte(len(name))), name...) }

func (w *tableWriter) field(name []byte, v value, depth int) {
	w.name(name)
	w.value(v, depth)
}

func (w *tableWriter) number(letter byte, n uint64, size int) {
	var bits [8]byte
	binary.BigEndian.PutUint64(bits[:], n)
	w.out = append(append(w.out, letter), bits[8-size:]...)
}

// begin starts a value with a length prefix, which end fills in.
func (w *tableWriter) begin(letter byte) (start int) {
	w.out = append(w.out, letter, 0, 0, 0, 0)
	return len(w.out)
}

func (w *tableWriter) end(start int) {
	binary.BigEndian.PutUint32(w.out[start-4:], uint32(len(w.out)-start))
}

func (w *tableWriter) value(v value, depth int) {
	if len(w.out)+len(v.data) > MaxProperties {
		w.err = errTooLarge
		return
	}
	switch v.kind() {
	case codeString, codeSymbol, codeBinary:
		w.out = wire.Value{Type: 'S', Data: v.data}.Append(w.out)
	case codeDecimal32, codeDecimal64, codeDecimal128:
		w.out = wire.Bytes(v.data).Append(w.out)
	case codeUUID:
		start := w.begin('S')
		w.out = appendURN(w.out, v.data)
		w.end(start)
	case codeChar:
		w.out = wire.String(string(rune(v.unsigned()))).Append(w.out)
	case codeList0, codeList, codeArray, codeMap:
		w.compound(v, depth)
	default:
		w.scalar(v)
	}
}

func (w *tableWriter) scalar(v value) {
	switch v.code {
	case codeNull:
		w.out = append(w.out, 'V')
	case codeTrue:
		w.number('t', 1, 1)
	case codeFalse, codeBool:
		w.number('t', min(v.unsigned(), 1), 1)
	case codeUint0, codeSmallUint:
		w.number('i', v.unsigned(), 4)
	case codeUlong0, codeSmallUlong, codeUlong:
		w.number('l', v.unsigned(), 8)
	case codeSmallInt:
		w.number('I', uint64(v.signed()), 4)
	case codeSmallLong:
		w.number('l', uint64(v.signed()), 8)
	case codeTimestamp:
		w.number('T', uint64(v.signed()/millisPerSecond), 8)
	default:
		letter := bytes.IndexByte(sameBits[:], v.code)
		if v.code == 0 || letter < 0 {
			w.err = errMalformed
			return
		}
		w.out = append(append(w.out, byte(letter)), v.data...)
	}
}

func (w *tableWriter) compound(v value, depth int) {
	if depth <= 1 {
		w.err = errTooDeep
		return
	}
	letter := byte('A')
	if v.kind() == codeMap {
		letter = 'F'
	}
	start, items := w.begin(letter), v.items()
	for items.more() && w.err == nil {
		if letter == 'F' {
			w.key(items.item())
		}
		w.value(items.item(), depth-1)
	}
	w.finish(items)
	w.end(start)
}

func (w *tableWriter) key(key value) {
	switch {
	case (key.isText() || key.kind() == codeBinary) && len(key.data) <= wire.MaxShortString:
		w.name(key.data)
	case key.isUint() || key.isUlong():
		w.name(strconv.AppendUint(nil, key.unsigned(), 10))
	case key.code == codeInt || key.code == codeSmallInt || key.code == codeLong || key.code == codeSmallLong:
		w.name(strconv.AppendInt(nil, key.signed(), 10))
	default:
		w.err = fmt.Errorf("a map key of type 0x%02x and %d bytes cannot name a field", key.code, len(key.data))
	}
}

func (w *tableWriter) finish(items scanner) {
	if items.failed && w.err == nil {
		w.err = errMalformed
	}
}

// deathFields renames what the broker records about dead-lettering.
var deathFields = map[string]string{
	"queue": "queue", "reason": "reason", "count": "count", "first-time": "time",
	"exchange": "exchange", "routing-keys": "routing-keys",
}

func (w *tableWriter) deaths(v value) {
	w.name([]byte("x-death"))
	array, deaths := w.begin('A'), v.items()
	for deaths.more() && w.err == nil {
		table, fields := w.begin('F'), deaths.item().items()
		for fields.shared == 0 && fields.more() && w.err == nil {
			key, field := fields.item(), fields.item()
			if name, known := deathFields[string(key.data)]; known {
				w.field([]byte(name), field, wire.MaxNesting-2)
			} else if string(key.data) == "ttl" {
				w.out = wire.Table(w.out).Append("original-expiration", wire.String(strconv.FormatUint(field.unsigned(), 10)))
			}
		}
		w.finish(fields)
		w.end(table)
		if len(w.out) > MaxProperties {
			w.err = errTooLarge
		}
	}
	w.finish(deaths)
	w.end(array)
}

func appendURN(dst, uuid []byte) []byte {
	dst = append(dst, uuidPrefix...)
	for _, size := range uuidGroups {
		dst, uuid = append(hex.AppendEncode(dst, uuid[:size]), '-'), uuid[size:]
	}
	return dst[:len(dst)-1]
}
