package streammsg

import (
	"bytes"
	"encoding/hex"
	"errors"
	"maps"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// record builds bytes from hex, with 'quoted' parts as text.
func record(t testing.TB, notation string) (data []byte) {
	for i, part := range strings.Split(notation, "'") {
		if i%2 == 1 {
			data = append(data, part...)
			continue
		}
		raw, err := hex.DecodeString(strings.Join(strings.Fields(part), ""))
		if err != nil {
			t.Fatal(err)
		}
		data = append(data, raw...)
	}
	return data
}

func message(p wire.Properties) wire.Message {
	return wire.Message{Exchange: "e", RoutingKey: "k", Properties: p.Append(nil), Body: []byte("hi")}
}

const route = `a30a'x-exchange' a101'e' a30d'x-routing-key' a101'k'`

// golden is the stored format. Streams hold these bytes, so they must stay readable.
var golden = []struct {
	properties wire.Properties
	record     string
}{
	{wire.Properties{wire.DeliveryMode: {2}}, `005370 c00605 41 40 40 41 43 005372 c12204` + route + `005375 a002'hi'`},
	{wire.Properties{}, `005370 c00605 42 40 40 41 43 005372 c13e06` + route + `a314'x-shardproxy-restore' a004 01 01 0000 005375 a002'hi'`},
	{
		wire.Properties{
			wire.ContentType: []byte("t"), wire.DeliveryMode: {1}, wire.Priority: {5}, wire.Expiration: []byte("10"), wire.ReplyTo: []byte("a b"),
			wire.MessageID: []byte("m"), wire.CreationTime: wire.Long(1).Data, wire.Type: []byte("y"), wire.UserID: []byte("u"), wire.AppID: []byte("p"),
			wire.Headers: wire.Table{}.Append("x-a", wire.Array(wire.Bool(true))).Append("s", wire.String("v")).Append("b", wire.Bytes([]byte{7})),
		},
		`005370 c00b05 42 5005 700000000a 41 43
		 005372 c1650a a30c'x-basic-type' a101'y' a303'x-a' c003015601` + route + `
		   a314'x-shardproxy-restore' a010 01 00 2000 00000008 01'bx' 00000001 07
		 005373 c02a0b a101'm' a001'u' 40 40 a10d'/queues/a%20b' 40 a301't' 40 40 8300000000000003e8 a101'p'
		 005374 c10d04 a101's' a101'v' a101'b' a00107
		 005375 a002'hi'`,
	},
}

func TestGoldenRecords(t *testing.T) {
	for _, sample := range golden {
		m, want := message(sample.properties), record(t, sample.record)
		if got := new(Encoder).Append(nil, &m, &sample.properties); !bytes.Equal(got, want) {
			t.Errorf("encoded\n%x, want\n%x", got, want)
		}
		if got, err := new(Decoder).Decode(want); !reflect.DeepEqual(got, m) {
			t.Errorf("decoded %q, %v, want %q", got, err, m)
		}
	}
}

var foreign = []struct {
	name, record, body string
	properties         wire.Properties
}{
	{"several data sections and a footer", `005375 a001'a' 005375 b000000001'b' 005378 c10100`, "ab", wire.Properties{}},
	{"a named section", `00 a310'amqp:data:binary' a001'a'`, "a", wire.Properties{}},
	{"a value body", `005377 a101'a'`, "\x00\x53\x77\xa1\x01a", wire.Properties{wire.Type: []byte("amqp-1.0")}},
	{"no body", `005370 c0020141`, "", wire.Properties{wire.DeliveryMode: {2}}},
	{"ids that are not text", `005373 c00a06 5307 40404040 a001ff 005375 a000`, "", wire.Properties{
		wire.MessageID: []byte("7"), wire.Headers: wire.Table{}.Append("x-correlation-id", wire.Bytes([]byte{0xff})),
	}},
	{"a reply-to from RabbitMQ 3", `005373 c00a05 40404040 a103'a%b' 005375 a000`, "", wire.Properties{wire.ReplyTo: []byte("a%b")}},
	{"types that 0-9-1 lacks", `005374 c12c06 a101'u' 98 000102030405060708090a0b0c0d0e0f a101'a' e0040255ff01 a101'd' 00a303'url' 73000000e9 005375 a000`, "", wire.Properties{
		wire.Headers: wire.Table{}.Append("u", wire.String("urn:uuid:00010203-0405-0607-0809-0a0b0c0d0e0f")).
			Append("a", wire.Array(wire.Long(-1), wire.Long(1))).Append("d", wire.String("é")),
	}},
	{"annotations that are no headers", `005372 c10804 a301'n' 40 5301 40 005375 a000`, "", wire.Properties{}},
	{"a restored expiration that the broker would refuse", restoring(`01 00 0100 04'soon'`), "", wire.Properties{}},
}

func restoring(content string) string {
	size := len(record(nil, content))
	return `005372 c1` + hex.EncodeToString([]byte{byte(25 + size)}) + `02 a314'x-shardproxy-restore' a0` + hex.EncodeToString([]byte{byte(size)}) + content + ` 005375 a000`
}

func TestForeignRecords(t *testing.T) {
	for _, test := range foreign {
		want := wire.Message{RoutingKey: "stream", Properties: test.properties.Append(nil), Body: []byte(test.body)}
		if got, err := (&Decoder{Stream: "stream"}).Decode(record(t, test.record)); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %q, %v, want %q", test.name, got, err, want)
		}
	}
}

var broken = map[string]string{
	"nothing": ``, "text": `'hello'`, "a cut body": `005375 a005'hi'`, "an unknown section": `005379 40`,
	"data and a value":             `005375 a000 005377 40`,
	"a map with a missing value":   `005374 c10402 a101'k' 005375 a000`,
	"four billion nulls":           `005374 c10e02 a101'k' f000000005ffffffff40 005375 a000`,
	"an array for a section":       `005372 f000000005ffffffff40 005375 a000`,
	"four billion deaths":          `005372 c11902 a30c'x-opt-deaths' f000000005ffffffff40 005375 a000`,
	"a restoration from later":     restoring(`02 00 0000`),
	"a restored user id":           restoring(`01 00 0010 05'admin'`),
	"a restored table that is cut": restoring(`01 00 2000 00000003 01'kS'`),
}

func TestBrokenRecordsAreErrors(t *testing.T) {
	var d Decoder
	for name, notation := range broken {
		if got, err := d.Decode(record(t, notation)); err == nil {
			t.Errorf("%s: got %q", name, got)
		}
		if _, err := d.Decode(record(t, golden[2].record)); err != nil {
			t.Errorf("after %s: %v", name, err)
		}
	}
}

func TestNestingLimitIsTheFrameCodecs(t *testing.T) {
	v := wire.Array()
	for depth := 2; depth <= wire.MaxNesting+1; depth++ {
		p := wire.Properties{wire.Headers: wire.Table{}.Append("x-deep", v)}
		m := message(p)
		_, err := new(Decoder).Decode(new(Encoder).Append(nil, &m, &p))
		if tooDeep := p.Headers().Validate() != nil; tooDeep != errors.Is(err, errTooDeep) || tooDeep != (depth > wire.MaxNesting) {
			t.Fatalf("depth %d: %v", depth, err)
		}
		v = wire.Array(v)
	}
}

func TestNoAllocationForEachMessage(t *testing.T) {
	var e Encoder
	var d Decoder
	p := golden[2].properties
	m, buffer := message(p), []byte(nil)
	if allocations := testing.AllocsPerRun(1000, func() {
		buffer = e.Append(buffer[:0], &m, &p)
		_, _ = d.Decode(buffer)
	}); allocations > 0 {
		t.Fatalf("%v allocations", allocations)
	}
}

// parts takes a message's properties apart, since the order of headers is not kept.
func parts(encoded []byte) (all map[string]string, valid, unique bool) {
	var p wire.Properties
	if wire.ParseProperties(encoded, &p) != nil || p.Headers().Validate() != nil {
		return nil, false, false
	}
	if ttl, err := strconv.ParseInt(string(p[wire.Expiration]), 10, 64); p[wire.Expiration] != nil && (err != nil || ttl < 0) {
		return nil, false, false
	}
	all, unique = map[string]string{}, true
	for name, v := range p.Headers().All() {
		unique = unique && all["header "+string(name)] == ""
		all["header "+string(name)] = string(v.Append(nil))
	}
	p[wire.Headers] = p[wire.Headers][:0]
	all["properties"] = string(p.Append(nil))
	return all, true, unique
}

func FuzzRoundTrip(f *testing.F) {
	for _, sample := range golden {
		f.Add("key", sample.properties.Append(nil), []byte("body"))
	}
	for _, sample := range foreign {
		f.Add("", sample.properties.Append(nil), []byte(nil))
	}
	f.Fuzz(func(t *testing.T, key string, properties, body []byte) {
		want, valid, unique := parts(properties)
		if !valid || !unique || len(key) > wire.MaxShortString {
			return
		}
		var p wire.Properties
		_ = wire.ParseProperties(properties, &p)
		m := wire.Message{Exchange: key, RoutingKey: key, Properties: properties, Body: body}
		back, err := (&Decoder{Stream: "stream"}).Decode(new(Encoder).Append(nil, &m, &p))
		if got, _, _ := parts(back.Properties); !maps.Equal(got, want) || back.Exchange != key || back.RoutingKey != key || !bytes.Equal(back.Body, body) {
			t.Fatalf("got %q, %v, want %q", back, err, m)
		}
	})
}

func FuzzDecode(f *testing.F) {
	for _, sample := range golden {
		f.Add(record(f, sample.record))
	}
	for _, sample := range foreign {
		f.Add(record(f, sample.record))
	}
	for _, notation := range broken {
		f.Add(record(f, notation))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := new(Decoder).Decode(data)
		if _, valid, _ := parts(m.Properties); err == nil && !valid {
			t.Fatalf("no app could have published %q", m)
		}
	})
}
