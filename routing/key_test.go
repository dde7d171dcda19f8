package routing

import (
	"encoding/binary"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func keyOf(t testing.TB, specs ...string) Key {
	key := make(Key, len(specs))
	for i, spec := range specs {
		var err error
		if key[i], err = ParseKeySource(spec); err != nil {
			t.Fatal(err)
		}
	}
	return key
}

func withHeader(value wire.Value) *wire.Properties {
	return &wire.Properties{wire.Headers: wire.Table{}.Append("other", wire.Long(1)).Append("id", value)}
}

func TestSevenIsTheSameKeyInEveryForm(t *testing.T) {
	values := []wire.Value{
		wire.String("7"), wire.Bytes([]byte("7")), wire.Timestamp(7), {Type: 'D', Data: []byte{1, 0, 0, 0, 70}},
		{Type: 'f', Data: binary.BigEndian.AppendUint32(nil, math.Float32bits(7))},
		{Type: 'd', Data: binary.BigEndian.AppendUint64(nil, math.Float64bits(7))},
	}
	for letter, size := range map[byte]int{'b': 1, 'B': 1, 's': 2, 'u': 2, 'I': 4, 'i': 4, 'l': 8, 'L': 8} {
		values = append(values, wire.Value{Type: letter, Data: wire.Long(7).Data[8-size:]})
	}
	check := func(spec string, m wire.Message, properties *wire.Properties) {
		if got := keyOf(t, spec).Of(&m, properties); got != "7" {
			t.Errorf("%s of %q %q is %q", spec, m.Body, *properties, got)
		}
	}
	for _, value := range values {
		check("header:id", wire.Message{}, withHeader(value))
	}
	for _, literal := range []string{`7`, `"7"`, `7.0`, `70e-1`, `"\u0037"`} {
		for _, spec := range []string{"json:a.1.b", "JSON:$.a[1].b", `json:$['a'][1]["b"]`} {
			check(spec, wire.Message{Body: []byte(`{"b": 1, "a": [0, {"b": ` + literal + `}]}`)}, &wire.Properties{})
		}
	}
	check("json:$['a.b']", wire.Message{Body: []byte(`{"a": {"b": 1}, "a.b": 7}`)}, &wire.Properties{})
	check("json:$[0][0]", wire.Message{Body: []byte(`[[7], {}]`)}, &wire.Properties{})
	check("Routing_Key", wire.Message{RoutingKey: "7"}, &wire.Properties{})
	check("property:message_id", wire.Message{}, &wire.Properties{wire.MessageID: []byte("7")})
	check("property:priority", wire.Message{}, &wire.Properties{wire.Priority: {7}})
	check("property:timestamp", wire.Message{}, &wire.Properties{wire.CreationTime: wire.Long(7).Data})
}

func TestFirstPresentSourceGivesTheKey(t *testing.T) {
	key := keyOf(t, "json:id", "header:id")
	for body, want := range map[string]string{
		`{"id": 12345678901234567890123}`: "12345678901234567890123", `{"id": -0.0}`: "0", `{"id": -0}`: "0", `{"id": 1.50}`: "1.5",
		`{"id": false}`: "false", `{"id": null}`: "-3", `{"id": ""}`: "-3", `{"id": {}}`: "-3", `{"id"`: "-3", "\xff\x00": "-3", "": "-3",
	} {
		if got := key.Of(&wire.Message{Body: []byte(body)}, withHeader(wire.Value{Type: 'b', Data: []byte{0xfd}})); got != want {
			t.Errorf("%s gives %q, want %q", body, got, want)
		}
	}
	if got := key.Of(&wire.Message{RoutingKey: "unused"}, withHeader(wire.Array(wire.Long(1)))); got != "" {
		t.Errorf("a message with no key gives %q", got)
	}
}

// Recursion would overflow the stack here, and quadratic work would time out.
func TestKeyBehindDeepNesting(t *testing.T) {
	const depth = 2 << 20
	key := keyOf(t, "json:order.id")
	for _, nested := range []string{
		strings.Repeat("[", depth) + strings.Repeat("]", depth),
		strings.Repeat(`{"order":`, depth) + "1" + strings.Repeat("}", depth),
		`"` + strings.Repeat(`\\\"`, depth) + `"`,
	} {
		if got := key.Of(&wire.Message{Body: []byte(`{"order":{"junk":` + nested + `,"id":7}}`)}, &wire.Properties{}); got != "7" {
			t.Errorf("behind %.20s: %q", nested, got)
		}
		if got := key.Of(&wire.Message{Body: []byte(nested[:depth])}, &wire.Properties{}); got != "" {
			t.Errorf("in unfinished %.20s: %q", nested, got)
		}
	}
}

func TestPlacingATextKeyAllocatesNothing(t *testing.T) {
	placement := (&Generation{Shards: 8}).Placement()
	body, headers := []byte(`{"id":1234567}`), retried("order.7.paid").Append("id", wire.String("k"))
	for _, spec := range []string{"routing-key", "header:id", "json:id", "v1:routing-key", "v1:json:id", "routing-key:2", "json:/id"} {
		key := keyOf(t, spec)
		// The message is made inside, so that a source which moves it to the heap is caught too.
		place := func() {
			placement.Shard(key.Of(&wire.Message{RoutingKey: "k", Body: body}, &wire.Properties{wire.Headers: headers}))
		}
		if n := testing.AllocsPerRun(100, place); n != 0 {
			t.Errorf("%s allocates %v times", spec, n)
		}
	}
}

func TestBadKeySources(t *testing.T) {
	for _, spec := range []string{
		"", "order-id", "header:", "json:", "json:$.", "json:[]", "property:colour", "routing-key:x", "routing-key:0", "routing-key:-1",
		"protobuf:", "protobuf:0", "protobuf:1..2", "protobuf:order.id", "protobuf:536870912", "json:/a~2", "json:/a~",
		"header:a+heder:b", "header:a+json:", "+header:a", "header:a+v1:json:b", "routing-key=~", "routing-key=~a.*", "routing-key=~(a",
		"v1:routing-key:2", "v2:routing-key", "header:\xff", "header:" + strings.Repeat("a", maxSourceBytes),
	} {
		if _, err := ParseKeySource(spec); err == nil {
			t.Errorf("%.40q was accepted", spec)
		}
	}
}

func TestOnlyCommasBetweenSourcesSplitAList(t *testing.T) {
	got := SplitKeySources(`header:a,routing-key=~(\d{1,3}),x, json:b,oops`)
	if want := []string{"header:a", `routing-key=~(\d{1,3}),x`, " json:b", "oops"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}
