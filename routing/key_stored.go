package routing

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// The control log has a key source in one of two versions.
//
// Version 1 is the first release's: bare text, whose grammar and meaning never change. It takes
// header:a+json:b for one header and json:/a for a field named "/a".
//
// Version 2 is what ParseKeySource reads, stored behind "v2:". The first release refuses that
// prefix, so it cannot place a message by another reading of the same text. A lone header or
// property means the same in both versions, and is stored as version 1.
const (
	v1Prefix = "v1:"
	v2Prefix = "v2:"
)

// MarshalText writes the source for the control log.
func (s KeySource) MarshalText() ([]byte, error) { return []byte(s.stored), nil }

// UnmarshalText reads what MarshalText of any release has written.
func (s *KeySource) UnmarshalText(text []byte) (err error) {
	if spec, found := strings.CutPrefix(string(text), v2Prefix); found {
		*s, err = parseV2(spec)
	} else {
		*s, err = parseV1(string(text))
	}
	return err
}

// AsV1 returns the key that reads the same places as the first release would, which is without
// gzip and x-death. It returns false when that release has no source for one of the places.
func (k Key) AsV1() (Key, bool) {
	older := slices.Clone(k)
	for i, source := range k {
		if !strings.HasPrefix(source.stored, v2Prefix) {
			continue
		}
		if !source.hasV1Places() {
			return nil, false
		}
		older[i], _ = parseV1(source.text)
	}
	return older, true
}

func (s KeySource) hasV1Places() bool {
	f := s.fields[0]
	return len(s.fields) == 1 && f.pattern == nil && f.word == 0 && f.kind != fromJSONPointer && f.kind != fromProtobuf
}

// IsMetBy reports whether a stored key is what this one asks for, in either version.
func (k Key) IsMetBy(stored Key) bool {
	older, possible := k.AsV1()
	return k.Equal(stored) || possible && older.Equal(stored)
}

func parseV1(spec string) (KeySource, error) {
	field, stored, err := parseV1Field(spec)
	if err != nil {
		return KeySource{}, err
	}
	field.v1 = true
	source := KeySource{fields: []keyField{field}, text: stored, stored: stored}
	if hasOperator(field.name) || field.kind == fromJSONPath && strings.HasPrefix(field.name, "/") {
		// Without the prefix, a user who copies the text would get other places.
		source.text = v1Prefix + stored
	}
	return source, nil
}

// parseV1Field also returns the field's usual spelling.
func parseV1Field(spec string) (keyField, string, error) {
	kind, name, _ := strings.Cut(spec, ":")
	kind, name = dashed(kind), strings.TrimSpace(name)
	switch {
	case kind == "routing-key" && name == "":
		return keyField{kind: fromRoutingKey}, kind, nil
	case kind == "header" && name != "":
		return keyField{kind: fromHeader, name: name}, "header:" + name, nil
	case kind == "json" && dottedPath(name) != "":
		return keyField{kind: fromJSONPath, name: dottedPath(name)}, "json:" + dottedPath(name), nil
	case kind == "property":
		property, known := PropertyNamed(name)
		if !known {
			return keyField{}, "", fmt.Errorf("%q is not an AMQP property; use one such as message-id, correlation-id or type", name)
		}
		return keyField{kind: fromProperty, property: property}, "property:" + dashed(name), nil
	}
	return keyField{}, "", fmt.Errorf("%q is not a key source; use %s", spec, KeySourceForms)
}

// PropertyNamed finds a basic property by a name such as message-id or message_id.
func PropertyNamed(name string) (wire.Property, bool) {
	property, known := propertyNames[dashed(name)]
	return property, known
}

var propertyNames = map[string]wire.Property{
	"content-type": wire.ContentType, "content-encoding": wire.ContentEncoding,
	"delivery-mode": wire.DeliveryMode, "priority": wire.Priority, "correlation-id": wire.CorrelationID,
	"reply-to": wire.ReplyTo, "expiration": wire.Expiration, "message-id": wire.MessageID,
	"timestamp": wire.CreationTime, "type": wire.Type, "user-id": wire.UserID, "app-id": wire.AppID,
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
