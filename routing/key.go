package routing

import (
	"regexp"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Key lists the sources of a message's key; the first one present counts.
type Key []KeySource

// KeySource is one field of a message, or several that are joined with a plus sign.
type KeySource struct {
	fields []keyField
	// text is how a user writes the source, and stored is how the control log has it.
	text, stored string
}

type fieldKind int

const (
	fromRoutingKey fieldKind = iota
	fromHeader
	fromProperty
	fromJSONPath
	fromJSONPointer
	fromProtobuf
)

// keyField is one place in a message.
type keyField struct {
	kind fieldKind
	// v1 keeps to the first release, which looked neither through gzip nor into x-death.
	v1 bool
	// name is a header's name or a gjson path.
	name     string
	property wire.Property
	// word counts the routing key's words from 1. It is 0 for the whole key.
	word int
	// steps are those of a JSON Pointer, each as a gjson path.
	steps   []string
	numbers []protowire.Number
	// pattern, if set, picks a part of the field's text.
	pattern *regexp.Regexp
}

// ByRoutingKey is the default key of an exchange policy.
func ByRoutingKey() Key {
	source, _ := ParseKeySource("routing-key")
	return Key{source}
}

// String spells the source as a user writes it. MarshalText is for the control log.
func (s KeySource) String() string { return s.text }

// Strings spells each source as a user writes it.
func (k Key) Strings() []string {
	specs := make([]string, len(k))
	for i, source := range k {
		specs[i] = source.text
	}
	return specs
}

func (k Key) String() string { return strings.Join(k.Strings(), ",") }

// Equal reports whether both keys read the same places, in the same order and the same way.
func (k Key) Equal(other Key) bool {
	return slices.EqualFunc(k, other, func(a, b KeySource) bool { return a.stored == b.stored })
}

// Of returns the message's key as text, or "" when it has none. The text may
// share memory with the message: clone it to keep it.
func (k Key) Of(m *wire.Message, properties *wire.Properties) (text string) {
	body := keyBody{raw: m.Body, encoding: properties[wire.ContentEncoding]}
	for i := 0; i < len(k) && text == ""; i++ {
		text = k[i].of(m, properties, &body)
	}
	if body.inflater != nil {
		// The text may lie in the inflater's buffer, which the next message overwrites.
		text = strings.Clone(text)
		body.inflater.release()
	}
	return text
}

// joinEscapes keep the values "a+b" and "c" apart from "a" and "b+c".
var joinEscapes = strings.NewReplacer(`\`, `\\`, "+", `\+`)

// of finds nothing unless every field is present, since half a key names something else.
func (s *KeySource) of(m *wire.Message, properties *wire.Properties, body *keyBody) string {
	if len(s.fields) == 1 {
		return s.fields[0].of(m, properties, body)
	}
	texts := make([]string, 0, 4)
	for i := range s.fields {
		text := s.fields[i].of(m, properties, body)
		if text == "" {
			return ""
		}
		texts = append(texts, joinEscapes.Replace(text))
	}
	return strings.Join(texts, "+")
}

func (f *keyField) of(m *wire.Message, properties *wire.Properties, body *keyBody) string {
	text := f.read(m, properties, body)
	if f.pattern == nil || text == "" {
		return text
	}
	for i, group := range f.pattern.FindStringSubmatch(text) {
		if i > 0 && group != "" {
			return group
		}
	}
	return ""
}

func (f *keyField) read(m *wire.Message, properties *wire.Properties, body *keyBody) string {
	switch f.kind {
	case fromHeader:
		value, _ := properties.Headers().Get(f.name)
		return headerText(value)
	case fromProperty:
		return propertyText(f.property, properties[f.property])
	case fromJSONPath:
		if f.v1 {
			return jsonText(gjson.Get(asString(m.Body), f.name))
		}
		return jsonText(gjson.Get(body.json(), f.name))
	case fromJSONPointer:
		return jsonText(followPointer(body.json(), f.steps))
	case fromProtobuf:
		data, cut := body.read()
		text, _ := protobufText(data, f.numbers, cut)
		return text
	default:
		if f.v1 {
			return m.RoutingKey
		}
		return wordOf(FirstRoutingKey(m, properties), f.word)
	}
}

func wordOf(routingKey string, word int) string {
	if word == 0 {
		return routingKey
	}
	for range word - 1 {
		_, routingKey, _ = strings.Cut(routingKey, ".")
	}
	text, _, _ := strings.Cut(routingKey, ".")
	return text
}
