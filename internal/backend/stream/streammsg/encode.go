package streammsg

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"math"
	"strconv"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Encoder writes records. Its zero value is ready, for one goroutine at a time.
type Encoder struct {
	lost    restoration
	headers wire.Table
	scratch []byte
	// noNulls moves headers with no value to the restoring annotation.
	noNulls bool
}

// Append encodes a message whose headers passed wire.Table.Validate.
func (e *Encoder) Append(dst []byte, m *wire.Message, p *wire.Properties) []byte {
	e.lost = restoration{}
	e.lost.set[wire.ClusterID] = p[wire.ClusterID]
	e.headers = e.headers[:0]

	dst = e.appendHeader(dst, p)
	// These sections come after the annotations, which must know what they lose.
	e.scratch = e.appendApplication(e.appendProperties(e.scratch[:0], p), p.Headers())
	dst = append(e.appendAnnotations(dst, m, p), e.scratch...)
	return appendVariable(appendSection(dst, sectionData), codeBinary, m.Body)
}

func (e *Encoder) appendHeader(dst []byte, p *wire.Properties) []byte {
	dst, start := beginCompound(appendSection(dst, sectionHeader))
	durable := byte(codeFalse)
	switch mode := p[wire.DeliveryMode]; {
	case mode == nil:
		e.lost.unsetMode = true
	case mode[0] == 2:
		durable = codeTrue
	case mode[0] != 1:
		e.lost.set[wire.DeliveryMode] = mode
	}
	dst = append(dst, durable)
	if priority := p[wire.Priority]; priority != nil {
		dst = append(dst, codeUbyte, priority[0])
	} else {
		dst = append(dst, codeNull)
	}
	// The last two say that this is a first delivery.
	dst = append(e.appendTTL(dst, p[wire.Expiration]), codeTrue, codeUint0)
	return endCompound(dst, start, codeList, 5)
}

func (e *Encoder) appendTTL(dst, expiration []byte) []byte {
	if expiration == nil {
		return append(dst, codeNull)
	}
	ttl, err := strconv.ParseUint(string(expiration), 10, 32)
	if err != nil || len(expiration) > 1 && expiration[0] == '0' {
		e.lost.set[wire.Expiration] = expiration
	}
	if err != nil {
		return append(dst, codeNull)
	}
	return binary.BigEndian.AppendUint32(append(dst, codeUint), uint32(ttl))
}

func (e *Encoder) appendProperties(dst []byte, p *wire.Properties) []byte {
	const fields = 11
	section := len(dst)
	dst, start := beginCompound(appendSection(dst, sectionProperties))
	dst = e.appendID(dst, p, wire.MessageID)
	dst = append(appendOptional(dst, codeBinary, p[wire.UserID]), codeNull, codeNull)
	dst = appendReplyTo(dst, p[wire.ReplyTo])
	dst = e.appendID(dst, p, wire.CorrelationID)
	dst = appendOptional(dst, codeSymbol, p[wire.ContentType])
	dst = append(appendOptional(dst, codeSymbol, p[wire.ContentEncoding]), codeNull)
	dst, fits := appendTimestamp(dst, p[wire.CreationTime])
	if !fits {
		e.lost.set[wire.CreationTime] = p[wire.CreationTime]
		dst = append(dst, codeNull)
	}
	dst = appendOptional(dst, codeString, p[wire.AppID])
	if len(dst) == start+compoundPrefix+fields {
		return dst[:section]
	}
	return endCompound(dst, start, codeList, fields)
}

func appendOptional(dst []byte, code byte, data []byte) []byte {
	if data == nil {
		return append(dst, codeNull)
	}
	return appendVariable(dst, code, data)
}

func appendTimestamp(dst, seconds []byte) (_ []byte, fits bool) {
	if seconds == nil || binary.BigEndian.Uint64(seconds) > math.MaxInt64/millisPerSecond {
		return dst, false
	}
	return binary.BigEndian.AppendUint64(append(dst, codeTimestamp), binary.BigEndian.Uint64(seconds)*millisPerSecond), true
}

func (e *Encoder) appendID(dst []byte, p *wire.Properties, property wire.Property) []byte {
	id := p[property]
	uuid, ok := parseUUID(id)
	if !ok {
		return appendOptional(dst, codeString, id)
	}
	if bytes.ContainsAny(id, "ABCDEF") {
		e.lost.set[property] = id
	}
	return append(append(dst, codeUUID), uuid[:]...)
}

// uuidGroups are the byte counts between a UUID's dashes.
var uuidGroups = [...]int{4, 2, 2, 2, 6}

func parseUUID(urn []byte) (uuid [16]byte, ok bool) {
	text, ok := bytes.CutPrefix(urn, []byte(uuidPrefix))
	if !ok || len(text) != 36 {
		return uuid, false
	}
	at := 0
	for dashes, size := range uuidGroups {
		start := 2*at + dashes
		if _, err := hex.Decode(uuid[at:], text[start:start+2*size]); err != nil || dashes > 0 && text[start-1] != '-' {
			return uuid, false
		}
		at += size
	}
	return uuid, true
}

func appendReplyTo(dst, queue []byte) []byte {
	if queue == nil {
		return append(dst, codeNull)
	}
	const digits = "0123456789ABCDEF"
	var buffer [len(queueAddress) + 3*wire.MaxShortString]byte
	address := append(buffer[:0], queueAddress...)
	for _, b := range queue {
		if 'a' <= b|0x20 && b|0x20 <= 'z' || '0' <= b && b <= '9' || b == '-' || b == '.' || b == '_' || b == '~' {
			address = append(address, b)
		} else {
			address = append(address, '%', digits[b>>4], digits[b&0xf])
		}
	}
	return appendVariable(dst, codeString, address)
}

func (e *Encoder) appendApplication(dst []byte, headers wire.Table) []byte {
	section, count := len(dst), 0
	dst, start := beginCompound(appendSection(dst, sectionApplication))
	for name, v := range headers.All() {
		switch {
		case isAnnotation(name, v):
		case v.Type == 'A' || v.Type == 'F':
			e.keep(name, v)
		default:
			dst = e.appendField(dst, &count, codeString, name, name, v)
		}
	}
	if count == 0 {
		return dst[:section]
	}
	return endCompound(dst, start, codeMap, count)
}

func (e *Encoder) appendAnnotations(dst []byte, m *wire.Message, p *wire.Properties) []byte {
	dst, start := beginCompound(appendSection(dst, sectionAnnotations))
	count := 4
	if kind := p[wire.Type]; string(kind) == encodedBodyType {
		e.lost.set[wire.Type] = kind
	} else if kind != nil {
		dst = appendVariable(appendVariable(dst, codeSymbol, keyType), codeString, kind)
		count += 2
	}
	for name, v := range p.Headers().All() {
		switch {
		case !isAnnotation(name, v):
		case string(name) == "CC":
			dst = e.appendField(dst, &count, codeSymbol, []byte(keyCC), name, v)
		case isReserved(name) || string(name) == FilterHeader && v.Type != 'S':
			e.keep(name, v)
		default:
			dst = e.appendField(dst, &count, codeSymbol, name, name, v)
		}
	}
	dst = appendVariable(appendVariable(dst, codeSymbol, keyExchange), codeString, m.Exchange)
	dst = appendVariable(appendVariable(dst, codeSymbol, keyRoutingKey), codeString, m.RoutingKey)

	if len(e.headers) > 0 {
		e.lost.set[wire.Headers] = e.headers
	} else if len(p.Headers()) == 0 {
		e.lost.set[wire.Headers] = p[wire.Headers]
	}
	if e.lost.needed() {
		end := len(e.scratch)
		e.scratch = e.lost.append(e.scratch)
		dst = appendVariable(appendVariable(dst, codeSymbol, keyRestore), codeBinary, e.scratch[end:])
		e.scratch = e.scratch[:end]
		count += 2
	}
	return endCompound(dst, start, codeMap, count)
}

func isAnnotation(name []byte, v wire.Value) bool {
	if string(name) != "CC" {
		return bytes.HasPrefix(name, []byte("x-"))
	}
	for key := range v.Elements() {
		if key.Type != 'S' {
			return false
		}
	}
	return v.Type == 'A'
}

func isReserved(name []byte) bool {
	switch string(name) {
	case keyExchange, keyRoutingKey, keyCC, keyDeaths, keyReceivedTime, keyRestore:
		return true
	}
	return bytes.HasPrefix(name, []byte(keyBasicPrefix))
}

// keep puts a header into the restoring annotation.
func (e *Encoder) keep(name []byte, v wire.Value) {
	e.headers = v.Append(append(append(e.headers, byte(len(name))), name...))
}

// appendField adds the header of that name to a map under key, and keeps it
// too when it would not come back the same.
func (e *Encoder) appendField(dst []byte, count *int, keyCode byte, key, name []byte, v wire.Value) []byte {
	start := len(dst)
	dst, result := appendValue(appendVariable(dst, keyCode, key), v)
	if e.noNulls && v.Type == 'V' {
		result = unfit
	}
	if result != exact {
		e.keep(name, v)
	}
	if result == unfit {
		return dst[:start]
	}
	*count += 2
	return dst
}
