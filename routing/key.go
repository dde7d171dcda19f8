package routing

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

type sourceKind int

const (
	fromRoutingKey sourceKind = iota
	fromHeader
	fromProperty
	fromJSON
)

// KeySource is one place in a message where its key may be.
type KeySource struct {
	kind     sourceKind
	name     string
	property wire.Property
}

var propertyNames = map[string]wire.Property{
	"content-type": wire.ContentType, "content-encoding": wire.ContentEncoding,
	"delivery-mode": wire.DeliveryMode, "priority": wire.Priority, "correlation-id": wire.CorrelationID,
	"reply-to": wire.ReplyTo, "expiration": wire.Expiration, "message-id": wire.MessageID,
	"timestamp": wire.CreationTime, "type": wire.Type, "user-id": wire.UserID, "app-id": wire.AppID,
}

// ParseKeySource reads routing-key, header:NAME, property:NAME or json:PATH.
func ParseKeySource(spec string) (KeySource, error) {
	kind, name, _ := strings.Cut(spec, ":")
	kind, name = dashed(kind), strings.TrimSpace(name)
	switch {
	case kind == "routing-key" && name == "":
		return KeySource{}, nil
	case kind == "header" && name != "":
		return KeySource{kind: fromHeader, name: name}, nil
	case kind == "json" && dottedPath(name) != "":
		return KeySource{kind: fromJSON, name: dottedPath(name)}, nil
	case kind == "property":
		property, known := propertyNames[dashed(name)]
		if !known {
			return KeySource{}, fmt.Errorf("%q is not an AMQP property; use one such as message-id, correlation-id or type", name)
		}
		return KeySource{kind: fromProperty, name: dashed(name), property: property}, nil
	}
	return KeySource{}, fmt.Errorf("%q is not a key source; use routing-key, header:NAME, property:NAME or json:PATH", spec)
}

func dashed(word string) string {
	return strings.ReplaceAll(strings.ToLower(strings.TrimSpace(word)), "_", "-")
}

// dottedPath turns the JSONPath spelling $.a[0]['b'] into a.0.b. Its result reads
// the same again, as it must when it comes back from the control log.
func dottedPath(path string) string {
	path = quotedStep.ReplaceAllStringFunc(path, func(step string) string {
		return "." + strings.ReplaceAll(step[2:len(step)-2], ".", `\.`)
	})
	path = strings.NewReplacer("[", ".", "]", "").Replace(path)
	return strings.TrimSpace(pathRoot.ReplaceAllString(path, ""))
}

var (
	quotedStep = regexp.MustCompile(`\['[^']*'\]|\["[^"]*"\]`)
	pathRoot   = regexp.MustCompile(`^(\$?\.|[\s\v\x{85}\pZ])+`)
)

func (s KeySource) String() string {
	return [...]string{"routing-key", "header:", "property:", "json:"}[s.kind] + s.name
}

// MarshalText implements encoding.TextMarshaler.
func (s KeySource) MarshalText() ([]byte, error) { return []byte(s.String()), nil }

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *KeySource) UnmarshalText(text []byte) (err error) {
	*s, err = ParseKeySource(string(text))
	return err
}

// Key lists the places where a key may be; the first one present counts.
type Key []KeySource

// ByRoutingKey is the default key of an exchange policy.
func ByRoutingKey() Key { return Key{{}} }

func (k Key) String() string {
	specs := make([]string, len(k))
	for i, source := range k {
		specs[i] = source.String()
	}
	return strings.Join(specs, ",")
}

// Equal reports whether both keys read the same places in the same order.
func (k Key) Equal(other Key) bool { return slices.Equal(k, other) }

// Of returns the message's key as text, or "" when it has none. The text may
// share memory with the message: clone it to keep it.
func (k Key) Of(m *wire.Message, properties *wire.Properties) string {
	for _, source := range k {
		if text := source.of(m, properties); text != "" {
			return text
		}
	}
	return ""
}

func (s KeySource) of(m *wire.Message, properties *wire.Properties) string {
	switch s.kind {
	case fromHeader:
		value, _ := properties.Headers().Get(s.name)
		return headerText(value)
	case fromProperty:
		return propertyText(s.property, properties[s.property])
	case fromJSON:
		return jsonText(gjson.Get(asString(m.Body), s.name))
	default:
		return m.RoutingKey
	}
}

// asString does not copy, so the result is good only while data is unchanged.
func asString(data []byte) string { return unsafe.String(unsafe.SliceData(data), len(data)) }

func headerText(value wire.Value) string {
	if integer, ok := value.Integer(); ok {
		return strconv.FormatInt(integer, 10)
	}
	switch value.Type {
	case 'S', 'x':
		return asString(value.Data)
	case 'T':
		return propertyText(wire.CreationTime, value.Data)
	case 'D':
		unscaled := int32(binary.BigEndian.Uint32(value.Data[1:]))
		return numberText(fmt.Sprintf("%de-%d", unscaled, value.Data[0]))
	case 'f', 'd':
		return numberText(fmt.Sprint(value.Decoded()))
	case 't':
		return strconv.FormatBool(value.Data[0] != 0)
	}
	return ""
}

func propertyText(property wire.Property, value []byte) string {
	switch {
	case value == nil:
		return ""
	case property == wire.DeliveryMode, property == wire.Priority:
		return strconv.Itoa(int(value[0]))
	case property == wire.CreationTime:
		return strconv.FormatUint(binary.BigEndian.Uint64(value), 10)
	}
	return asString(value)
}

func jsonText(result gjson.Result) string {
	switch result.Type {
	case gjson.String:
		return result.Str
	case gjson.Number:
		return numberText(result.Raw)
	case gjson.True, gjson.False:
		return result.Raw
	default:
		return ""
	}
}

// numberText writes 7.0 and 7e0 as 7 and -0 as 0, and leaves integers of any size exact.
func numberText(literal string) string {
	if literal != "-0" && !strings.ContainsAny(literal, ".eE") {
		return literal
	}
	number, err := strconv.ParseFloat(literal, 64)
	if err != nil {
		return literal
	}
	if number == 0 {
		return "0"
	}
	return strconv.FormatFloat(number, 'f', -1, 64)
}
