package streammsg

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// envelopeOverhead bounds a content header frame without its headers' values.
const envelopeOverhead = 256

// sectionHeaders are the 0-9-1 headers whose values the broker stores as sections.
var sectionHeaders = map[uint64]string{
	sectionAnnotations: "x-amqp-1.0-message-annotations",
	sectionProperties:  "x-amqp-1.0-properties",
	sectionApplication: "x-amqp-1.0-app-properties",
}

// displaced gives other names to the annotations that an envelope overwrites.
var displaced = map[string]string{keyExchange: keyOwnExchange, keyRoutingKey: keyOwnRoutingKey, FilterHeader: keyOwnFilter}

// Envelope makes the broker store a record that arrives over AMQP 0-9-1, with no
// mapping of its own. The stream's record decodes to the same message.
type Envelope struct {
	// Record comes from an Encoder.
	Record []byte
	// Filter is the record's filter value, or "".
	Filter string
	// Mark is stored with the record, so that its writer can find it.
	Mark string
}

// Content returns the message for a connection with that frame size; 0 is no limit.
func (e Envelope) Content(frameMax int) (p wire.Properties, body []byte) {
	head, data, body := cutAtBody(e.Record)
	var headers wire.Table
	var sections []byte
	for s := (scanner{data: withoutNulls(head)}); len(s.data) > 0; {
		rest := s.data
		section, content := s.section(), s.value()
		encoded := rest[:len(rest)-len(s.data)]
		if section == sectionHeader {
			setHeader(&p, content.items())
			continue
		}
		if section == sectionAnnotations {
			encoded = e.annotations(content.items())
		}
		headers = headers.Append(sectionHeaders[section], wire.String(string(encoded)))
		sections = append(sections, encoded...)
	}
	// The broker's limit on a message counts the body, so sections go there only if they must.
	if frameMax > 0 && len(sections)+len(e.Filter)+envelopeOverhead > frameMax {
		p[wire.Type], headers, body = []byte(encodedBodyType), nil, slices.Concat(sections, data)
	}
	if e.Filter != "" && !MayLoseFilter(e.Filter) {
		// RabbitMQ 3.13 looks here, and later versions among the annotations.
		headers = headers.Append(FilterHeader, wire.String(e.Filter))
	}
	p.SetHeaders(headers)
	return p, body
}

// MayLoseFilter reports whether an envelope with that filter value may be stored
// as if it had none. RabbitMQ 3.13 takes only plain text.
func MayLoseFilter(value string) bool { return !isPlainText([]byte(value)) }

// cutAtBody returns the sections before the data section, that section, and its content.
func cutAtBody(record []byte) (head, data, body []byte) {
	for s := (scanner{data: record}); len(s.data) > 0; {
		rest := s.data
		section, content := s.section(), s.value()
		if section == sectionData {
			return record[:len(record)-len(rest)], rest, content.data
		}
	}
	return record, nil, nil
}

// withoutNulls encodes the sections anew, since a null in a map crashes the
// broker's channel when it comes in an envelope.
func withoutNulls(head []byte) []byte {
	var properties wire.Properties
	m, err := new(Decoder).Decode(head)
	if err != nil || wire.ParseProperties(m.Properties, &properties) != nil {
		return head
	}
	head, _, _ = cutAtBody((&Encoder{noNulls: true}).Append(nil, &m, &properties))
	return head
}

func setHeader(p *wire.Properties, items scanner) {
	if durable, _ := items.item().boolean(); durable {
		p[wire.DeliveryMode] = []byte{wire.Persistent}
	}
	priority, ttl := items.item(), items.item()
	p[wire.Priority] = []byte{uint8(priority.unsigned())}
	if ttl.isUint() {
		p[wire.Expiration] = strconv.AppendUint(nil, ttl.unsigned(), 10)
	}
}

func (e Envelope) annotations(items scanner) []byte {
	dst, start := beginCompound(appendSection(nil, sectionAnnotations))
	dst = appendVariable(appendVariable(dst, codeSymbol, keyMark), codeString, e.Mark)
	count := 2 + int(items.left)
	if e.Filter != "" {
		dst = appendVariable(appendVariable(dst, codeSymbol, FilterHeader), codeString, e.Filter)
		count += 2
	}
	for items.more() {
		key := string(items.item().data)
		rest := items.data
		items.item()
		dst = append(appendVariable(dst, codeSymbol, cmp.Or(displaced[key], key)), rest[:len(rest)-len(items.data)]...)
	}
	return endCompound(dst, start, codeMap, count)
}

// putBack gives a displaced annotation its name, and none to the one in its place.
func putBack(key value) value {
	for name, other := range displaced {
		switch string(key.data) {
		case name:
			return value{}
		case other:
			return value{codeSymbol, []byte(name)}
		}
	}
	return key
}
