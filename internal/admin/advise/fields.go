package advise

import (
	"bytes"
	"cmp"
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tidwall/gjson"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Limits of the search for fields. A key beyond them can still be rated with --key.
const (
	maxDepth = 5
	// maxFields bounds the names that are counted, as a body may use ids for names.
	maxFields     = 10_000
	maxCandidates = 100
)

var (
	keyProperties = []string{"correlation-id", "message-id", "reply-to", "type", "user-id", "app-id"}
	// transportHeader matches what brokers and tracing libraries add.
	transportHeader = regexp.MustCompile(`(?i)^(x-(death|first-death-|last-death-|delivery-count|acquired-count|shardproxy-|b3-|datadog-)|trace(parent|state)$)`)
	plainName       = regexp.MustCompile(`^[\w-]+$`)
	pointerEscapes  = strings.NewReplacer("~", "~0", "/", "~1")
)

// fields counts, for the text of each key source, the messages that have something there.
type fields map[string]int

// commonSources returns the sources that most messages have.
func commonSources(samples []sample) (sources []routing.KeySource) {
	found := fields{}
	for i := range samples {
		found.addMessage(&samples[i])
	}
	for _, spec := range slices.SortedFunc(maps.Keys(found), found.compare) {
		source, err := routing.ParseKeySource(spec)
		if err == nil && source.String() == spec && len(sources) < maxCandidates {
			sources = append(sources, source)
		}
	}
	return sources
}

// compare lets identifiers go first among equals, so that they are not cut from a wide body.
func (f fields) compare(a, b string) int {
	return cmp.Or(f[b]-f[a], trueFirst(identifierName.MatchString(a), identifierName.MatchString(b)), len(a)-len(b), strings.Compare(a, b))
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func (f fields) add(spec string) {
	if len(f) < maxFields || f[spec] > 0 {
		f[spec]++
	}
}

func (f fields) addMessage(s *sample) {
	f.add("routing-key")
	if dots := strings.Count(routing.FirstRoutingKey(&s.Message, &s.properties), "."); dots > 0 {
		for word := range dots + 1 {
			f.add("routing-key:" + strconv.Itoa(word+1))
		}
	}
	for name := range s.properties.Headers().All() {
		if !transportHeader.Match(name) {
			f.add("header:" + string(name))
		}
	}
	for _, name := range keyProperties {
		if property, _ := routing.PropertyNamed(name); s.properties[property] != nil {
			f.add("property:" + name)
		}
	}
	if body := bytes.TrimPrefix(s.Body, []byte("\ufeff")); json.Valid(body) || bytes.HasPrefix(body, []byte(`{"`)) {
		f.addJSON(gjson.ParseBytes(body), nil)
	} else {
		f.addProtobuf(s.Body, nil)
	}
}

func (f fields) addJSON(value gjson.Result, path []string) {
	switch {
	case value.Type != gjson.JSON && len(path) > 0:
		f.add(jsonSource(path))
	case len(path) == maxDepth:
	case value.IsArray():
		f.addJSON(value.Get("0"), append(path, "0"))
	case value.IsObject():
		value.ForEach(func(name, field gjson.Result) bool {
			f.addJSON(field, append(path, name.Str))
			return true
		})
	}
}

func jsonSource(path []string) string {
	if !slices.ContainsFunc(path, func(name string) bool { return !plainName.MatchString(name) }) {
		return "json:" + strings.Join(path, ".")
	}
	pointer := "json:"
	for _, name := range path {
		pointer += "/" + pointerEscapes.Replace(name)
	}
	return pointer
}

// addProtobuf reports whether the data is well-formed protobuf, and adds nothing if it is not.
func (f fields) addProtobuf(data []byte, path []string) bool {
	// values holds nil for a number.
	values := map[protowire.Number][]byte{}
	for len(data) > 0 {
		number, kind, size := protowire.ConsumeField(data)
		if size < 0 || kind == protowire.StartGroupType {
			return false
		}
		values[number] = nil
		if kind == protowire.BytesType {
			_, _, tagSize := protowire.ConsumeTag(data)
			values[number], _ = protowire.ConsumeBytes(data[tagSize:])
		}
		data = data[size:]
	}
	for number, value := range values {
		field := append(slices.Clip(path), strconv.Itoa(int(number)))
		// With no schema, an embedded message is told from a string by its unprintable tags and lengths.
		embedded := !isText(value) && len(field) < maxDepth
		if embedded {
			embedded = f.addProtobuf(value, field)
		}
		if !embedded {
			f.add("protobuf:" + strings.Join(field, "."))
		}
	}
	return true
}

func isText(data []byte) bool {
	return utf8.Valid(data) && !bytes.ContainsFunc(data, unicode.IsControl)
}

// sample is a message that is parsed and inflated once, however many sources read it.
type sample struct {
	wire.Message
	properties wire.Properties
}

// unpack stops early when inflated bodies reach the sample's limit.
func unpack(messages []wire.Message) (samples []sample) {
	for size := 0; len(samples) < len(messages) && size < maxBytes; {
		m := messages[len(samples)]
		s := sample{m, *m.Parsed()}
		s.Body = routing.ReadableBody(&m, &s.properties)
		samples, size = append(samples, s), size+len(s.Body)
	}
	return samples
}
