package streammsg

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"slices"
	"strconv"
	"unsafe"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// slabSize is how much memory neighbouring messages share. It is small because
// one unacked message keeps its whole slab alive.
const slabSize = 8 << 10

var (
	transient, persistent = []byte{1}, []byte{2}

	sectionNames = []string{
		"amqp:header:list", "amqp:delivery-annotations:map", "amqp:message-annotations:map",
		"amqp:properties:list", "amqp:application-properties:map", "amqp:data:binary",
		"amqp:amqp-sequence:list", "amqp:amqp-value:*", "amqp:footer:map",
	}
)

// Decoder reads the records of one stream, for one goroutine at a time.
type Decoder struct {
	// Stream is the routing key of a message that names none.
	Stream string

	slab []byte
	// The rest describes the record at hand.
	sections             [sectionData - sectionHeader]value
	body                 [][]byte
	exchange, routingKey []byte
	properties           wire.Properties
	restored             restoration
	restoredNames        [][]byte
	headers              tableWriter
	scratch              []byte
}

// Decode returns a message that shares no memory with the record.
func (d *Decoder) Decode(record []byte) (wire.Message, error) {
	defer d.forget()
	d.headers = tableWriter{out: d.headers.out[:0]}
	d.scratch = d.scratch[:0]
	encodedBody, err := d.split(record)
	if err != nil {
		return wire.Message{}, err
	}
	d.readAnnotations(d.readOwnAnnotations())
	d.readHeader()
	d.readProperties()
	d.readApplication()
	if encodedBody {
		d.properties[wire.Type] = []byte(encodedBodyType)
	}
	d.restore()
	if len(d.headers.out) > MaxProperties {
		return wire.Message{}, errTooLarge
	}
	if d.headers.err != nil {
		return wire.Message{}, d.headers.err
	}
	return d.message(), nil
}

// forget lets go of the record, whose chunk may be large.
func (d *Decoder) forget() {
	clear(d.body)
	clear(d.restoredNames)
	*d = Decoder{
		Stream: d.Stream, slab: d.slab, body: d.body[:0], restoredNames: d.restoredNames[:0],
		headers: tableWriter{out: reusable(d.headers.out)}, scratch: reusable(d.scratch),
	}
}

func reusable(buffer []byte) []byte {
	if cap(buffer) > slabSize {
		return nil
	}
	return buffer
}

// split finds the sections. A body that is not data stays encoded.
func (d *Decoder) split(record []byte) (encodedBody bool, err error) {
	if len(record) == 0 {
		return false, errMalformed
	}
	for s := (scanner{data: record}); len(s.data) > 0; {
		rest := s.data
		section, content := s.section(), s.value()
		switch {
		case s.failed || section < sectionHeader || section > sectionFooter:
			return false, errMalformed
		case section < sectionData:
			d.sections[section-sectionHeader] = content
		case section == sectionFooter:
		case section == sectionData && !encodedBody && (content.kind() == codeBinary || content.code == codeNull):
			d.body = append(d.body, content.data)
		case section == sectionData || !encodedBody && len(d.body) > 0:
			return false, errMalformed
		case !encodedBody:
			d.body, encodedBody = append(d.body, rest), true
		}
	}
	return encodedBody, nil
}

func (s *scanner) section() uint64 {
	if s.number(1) != codeDescribed {
		return 0
	}
	descriptor := s.value()
	if descriptor.isUlong() {
		return descriptor.unsigned()
	}
	return uint64(sectionHeader + slices.Index(sectionNames, string(descriptor.data)))
}

// open starts on a section. An array could claim any number of items for free.
func (d *Decoder) open(section int) scanner {
	items := d.sections[section-sectionHeader].items()
	items.failed = items.failed || items.shared != 0
	return items
}

// readOwnAnnotations takes those that say which others count.
func (d *Decoder) readOwnAnnotations() (hasDeaths, enveloped bool) {
	for items := d.open(sectionAnnotations); items.more(); {
		key, v := items.item(), items.item()
		switch string(key.data) {
		case keyDeaths:
			hasDeaths = true
		case keyMark:
			enveloped = true
		case keyRestore:
			d.headers.err = d.restored.parse(v)
			if d.headers.err != nil {
				return false, false
			}
		}
	}
	for name := range d.restored.set.Headers().All() {
		d.restoredNames = append(d.restoredNames, name)
	}
	slices.SortFunc(d.restoredNames, bytes.Compare)
	return hasDeaths, enveloped
}

func (d *Decoder) readAnnotations(hasDeaths, enveloped bool) {
	items := d.open(sectionAnnotations)
	for items.more() && d.headers.err == nil {
		key, v := items.item(), items.item()
		if enveloped {
			key = putBack(key)
		}
		switch string(key.data) {
		case keyExchange:
			d.exchange = shortText(v)
		case keyRoutingKey:
			d.routingKey = shortText(v)
		case keyType:
			d.properties[wire.Type] = shortText(v)
		case keyBasicPrefix + "expiration":
			d.properties[wire.Expiration] = shortText(v)
		case keyBasicPrefix + "delivery-mode":
			d.properties[wire.DeliveryMode] = octet(v)
		case keyBasicPrefix + "priority":
			d.properties[wire.Priority] = octet(v)
		case keyCC:
			d.header([]byte("CC"), v)
		case keyReceivedTime:
			if v.code == codeTimestamp {
				d.header([]byte("timestamp_in_ms"), value{codeLong, v.data})
			}
		case keyDeaths:
			d.headers.deaths(v)
		default:
			superseded := hasDeaths && string(key.data) == "x-death"
			if key.isText() && bytes.HasPrefix(key.data, []byte("x-")) && !isReserved(key.data) && !superseded {
				d.header(key.data, v)
			}
		}
	}
	d.headers.finish(items)
}

func (d *Decoder) header(name []byte, v value) {
	_, restored := slices.BinarySearchFunc(d.restoredNames, name, bytes.Compare)
	if !restored && len(name) <= wire.MaxShortString {
		d.headers.field(name, v, wire.MaxNesting)
	}
}

func shortText(v value) []byte {
	if !v.isText() && v.kind() != codeBinary || len(v.data) > wire.MaxShortString {
		return nil
	}
	return v.data
}

func octet(v value) []byte {
	if v.code != codeUbyte {
		return nil
	}
	return v.data
}

// made keeps what was just appended to the scratch buffer, and returns it.
func (d *Decoder) made(extended []byte) []byte {
	start := len(d.scratch)
	d.scratch = extended
	return extended[start:]
}

func (d *Decoder) readHeader() {
	items := d.open(sectionHeader)
	if durable, ok := items.item().boolean(); durable {
		d.properties[wire.DeliveryMode] = persistent
	} else if ok {
		d.properties[wire.DeliveryMode] = transient
	}
	if priority := octet(items.item()); priority != nil {
		d.properties[wire.Priority] = priority
	}
	if ttl := items.item(); ttl.isUint() {
		d.properties[wire.Expiration] = d.made(strconv.AppendUint(d.scratch, ttl.unsigned(), 10))
	}
	d.headers.finish(items)
}

func (d *Decoder) readProperties() {
	items, p := d.open(sectionProperties), &d.properties
	p[wire.MessageID] = d.id(items.item(), "x-message-id")
	p[wire.UserID] = shortText(items.item())
	_, _ = items.item(), items.item() // to, subject
	p[wire.ReplyTo] = d.replyTo(items.item())
	p[wire.CorrelationID] = d.id(items.item(), "x-correlation-id")
	p[wire.ContentType] = shortText(items.item())
	p[wire.ContentEncoding] = shortText(items.item())
	items.item() // absolute-expiry-time
	if created := items.item(); created.code == codeTimestamp {
		p[wire.CreationTime] = d.made(binary.BigEndian.AppendUint64(d.scratch, uint64(created.signed()/millisPerSecond)))
	}
	p[wire.AppID] = shortText(items.item())
	d.headers.finish(items)
}

// id returns an identifier as text, or moves one that cannot be to a header.
func (d *Decoder) id(v value, header string) []byte {
	switch {
	case v.code == codeUUID:
		return d.made(appendURN(d.scratch, v.data))
	case v.isUlong():
		return d.made(strconv.AppendUint(d.scratch, v.unsigned(), 10))
	case v.kind() == codeBinary:
		d.headers.out = wire.Table(d.headers.out).Append(header, wire.Bytes(v.data))
	case len(v.data) > wire.MaxShortString:
		d.header([]byte(header), v)
	default:
		return shortText(v)
	}
	return nil
}

func (d *Decoder) replyTo(v value) []byte {
	escaped, isQueue := bytes.CutPrefix(v.data, []byte(queueAddress))
	if !isQueue || !v.isText() || len(escaped) > 3*wire.MaxShortString {
		return shortText(v)
	}
	if len(escaped) == 0 {
		return escaped
	}
	queue := d.scratch
	for len(escaped) > 0 {
		if escaped[0] != '%' || len(escaped) < 3 {
			queue, escaped = append(queue, escaped[0]), escaped[1:]
			continue
		}
		var err error
		queue, err = hex.AppendDecode(queue, escaped[1:3])
		if err != nil {
			return shortText(v)
		}
		escaped = escaped[3:]
	}
	return shortText(value{codeString, d.made(queue)})
}

func (d *Decoder) readApplication() {
	items := d.open(sectionApplication)
	for items.more() && d.headers.err == nil {
		if key, v := items.item(), items.item(); key.isText() {
			d.header(key.data, v)
		}
	}
	d.headers.finish(items)
}

func (d *Decoder) restore() {
	p := &d.properties
	d.restored.apply(p)
	p[wire.Headers] = d.restored.set[wire.Headers]
	if len(d.headers.out) > 0 || len(p[wire.Headers]) > 0 {
		d.headers.out = append(d.headers.out, p[wire.Headers]...)
		p[wire.Headers] = d.headers.out
	}
	// The broker closes the channel of whoever republishes any other expiration.
	if p[wire.Expiration] != nil {
		if ttl, err := strconv.ParseInt(string(p[wire.Expiration]), 10, 64); err != nil || ttl < 0 {
			p[wire.Expiration] = nil
		}
	}
}

func (d *Decoder) message() wire.Message {
	properties := d.made(d.properties.Append(d.scratch))
	size := len(d.exchange) + len(d.routingKey) + len(properties)
	for _, part := range d.body {
		size += len(part)
	}
	space := d.allocate(size)
	own := func(parts ...[]byte) []byte {
		n := 0
		for _, part := range parts {
			n += copy(space[n:], part)
		}
		owned := space[:n:n]
		space = space[n:]
		return owned
	}
	m := wire.Message{Exchange: text(own(d.exchange)), RoutingKey: text(own(d.routingKey)), Properties: own(properties), Body: own(d.body...)}
	if d.routingKey == nil {
		m.RoutingKey = d.Stream
	}
	return m
}

func (d *Decoder) allocate(size int) []byte {
	if size > slabSize/4 {
		return make([]byte, size)
	}
	if size > len(d.slab) {
		d.slab = make([]byte, slabSize)
	}
	space := d.slab[:size]
	d.slab = d.slab[size:]
	return space
}

// text takes over bytes that nothing else refers to.
func text(owned []byte) string { return unsafe.String(unsafe.SliceData(owned), len(owned)) }
