package routing

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func death(queue, reason, exchange, key string) wire.Value {
	return wire.Nested(wire.Table{}.Append("queue", wire.String(queue)).Append("reason", wire.String(reason)).
		Append("exchange", wire.String(exchange)).Append("routing-keys", wire.Array(wire.String(key), wire.String("cc"))))
}

func history(firstQueue, firstReason string, deaths ...wire.Value) wire.Table {
	return wire.Table{}.Append("x-death", wire.Array(deaths...)).
		Append("x-first-death-queue", wire.String(firstQueue)).Append("x-first-death-reason", wire.String(firstReason))
}

func retried(key string) wire.Table {
	return history("orders", "rejected", death("retry", "expired", "dlx", "later"), death("orders", "rejected", "shop", key))
}

func gzipped(data []byte) []byte {
	var out bytes.Buffer
	w, _ := gzip.NewWriterLevel(&out, gzip.BestSpeed)
	_, _ = w.Write(data)
	_ = w.Close()
	return out.Bytes()
}

func embedded(number protowire.Number, data []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), data)
}

func TestSources(t *testing.T) {
	m := &wire.Message{RoutingKey: "order.1042..paid", Body: []byte(`{"id": 7, "/x": "slash", "x": "plain", "a/b": {"~": [1, {"c.*": 2}]}, "": {"": {"": 3}}, "s": "{\"k\":1}"}`)}
	properties := &wire.Properties{wire.Headers: wire.Table{}.Append("tenant", wire.String("acme")).Append("a+b", wire.String(`1+\`))}
	for spec, want := range map[string]string{
		"routing-key:1": "order", "Routing_Key: 2": "1042", "routing-key:3": "", "routing-key:4": "paid", "routing-key:5": "",
		"header:tenant+json:id": "acme+7", "header:tenant + routing-key:2 + json:/x": "acme+1042+plain", "header:tenant+json:absent": "",
		"header:a+b": `1+\`, "header:a+b+json:id": `1\+\\+7`,
		`routing-key=~^order\.(\d+)`: "1042", `routing-key =~ ^cart\.(\d+)|(pa)id`: "pa", `routing-key=~^(x)`: "", `header:absent=~(.*)`: "",
		`routing-key=~(\d+)\.+json:id`: "1042+7", `routing-key=~(\d+)+json:id=~(.)`: "1042+7",
		"json:/x": "plain", "json:['/x']": "slash", "v1:json:/x": "slash", "json:/~1x": "slash", "json:/a~1b/~0/1/c.*": "2", "json:///": "3",
		"json:/a~1b/~0/#": "", "json:/s/k": "", "json:/a~1b": "", "json:/i?": "",
	} {
		if got := keyOf(t, spec).Of(m, properties); got != want {
			t.Errorf("%s gives %q, want %q", spec, got, want)
		}
	}
}

func TestARetriedMessageKeepsItsFirstRoutingKey(t *testing.T) {
	rejected, waited := death("orders", "rejected", "shop", "first"), death("wait", "expired", "", "wait")
	soon, late := death("soon", "expired", "dlx", "soon"), death("late", "expired", "dlx", "late")
	for name, c := range map[string]struct {
		headers wire.Table
		want    string
	}{
		"one retry":               {retried("first"), "first"},
		"two retry queues":        {history("orders", "rejected", late, rejected, soon), "first"},
		"delayed, then retried":   {history("wait", "expired", late, rejected, soon, waited), "first"},
		"republished by the app":  {history("retry", "expired", death("retry", "expired", "retries", "first")), "first"},
		"only delayed":            {history("wait", "expired", waited), "own"},
		"by the default exchange": {history("orders", "rejected", soon, death("orders", "rejected", "", "orders")), "orders"},
		"an empty first key":      {retried(""), ""},
		"no first-death headers":  {wire.Table{}.Append("x-death", wire.Array(late, rejected, soon)), "first"},
		"not a list":              {wire.Table{}.Append("x-death", wire.String("first")), "own"},
		"not tables":              {wire.Table{}.Append("x-death", wire.Array(wire.Long(1), wire.Nested(nil))), "own"},
	} {
		if got := ByRoutingKey().Of(&wire.Message{RoutingKey: "own"}, &wire.Properties{wire.Headers: c.headers}); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestProtobufFields(t *testing.T) {
	body, err := proto.Marshal(&descriptorpb.FieldDescriptorProto{
		Name: new("order-7"), Number: new(int32(-5)),
		Options: &descriptorpb.FieldOptions{Lazy: new(true), UninterpretedOption: []*descriptorpb.UninterpretedOption{
			{IdentifierValue: new("early"), DoubleValue: new(0.0)}, {IdentifierValue: new("late")},
		}},
	})
	if err != nil {
		t.Fatal(err)
	}
	for spec, want := range map[string]string{
		"protobuf:1": "order-7", "protobuf:3": "-5", "protobuf:8.5": "1", "protobuf:8.999.3": "late", "protobuf:8.999.6": "0",
		"protobuf:2": "", "protobuf:3.1": "", "protobuf:1.1": "",
	} {
		if got := keyOf(t, spec).Of(&wire.Message{Body: body}, &wire.Properties{}); got != want {
			t.Errorf("%s gives %q, want %q", spec, got, want)
		}
	}
	if got := keyOf(t, "protobuf:1").Of(&wire.Message{Body: body[:len(body)-1]}, &wire.Properties{}); got != "" {
		t.Errorf("a malformed message gives %q", got)
	}
}

func TestGzipBodies(t *testing.T) {
	padding := strings.Repeat(" ", MaxInflated)
	small := gzipped([]byte(`{"id":1234}`))
	for name, c := range map[string]struct {
		spec, encoding string
		body           []byte
		want           string
	}{
		"a path":            {"json:id", "gzip", small, "1234"},
		"a pointer":         {"json:/id", "GZIP", small, "1234"},
		"with a charset":    {"json:id", "gzip:UTF-8", small, "1234"},
		"twice":             {"json:id+json:id", "x-gzip", small, "1234+1234"},
		"another encoding":  {"json:id", "br", gzipped([]byte(`{"id":1234}` + padding[:999])), ""},
		"not gzip at all":   {"json:id", "gzip", []byte(`{"id":1}`), "1"},
		"damaged":           {"json:id", "gzip", small[:len(small)-3], ""},
		"before the limit":  {"json:/a/id", "gzip", gzipped([]byte(`{"a":{"id":1,"b":"` + padding + `"}}`)), "1"},
		"up to the limit":   {"json:id", "gzip", gzipped([]byte(padding[11:] + `{"id":1234}`)), "1234"},
		"across the limit":  {"json:id", "gzip", gzipped([]byte(padding[8:] + `{"id":1234}`)), ""},
		"a string across":   {"json:id", "gzip", gzipped([]byte(padding[10:] + `{"id":"1,234"}`)), ""},
		"past the limit":    {"json:id", "gzip", gzipped([]byte(padding + `{"id":1}`)), ""},
		"a long protobuf":   {"protobuf:1.3", "gzip", gzipped(embedded(1, slices.Concat(embedded(3, []byte("k")), embedded(4, []byte(padding))))), "k"},
		"a protobuf across": {"protobuf:1", "gzip", gzipped(embedded(1, []byte(padding))), ""},
	} {
		key, properties := keyOf(t, c.spec), &wire.Properties{wire.ContentEncoding: []byte(c.encoding)}
		got := key.Of(&wire.Message{Body: c.body}, properties)
		// The next body goes through the same buffer.
		key.Of(&wire.Message{Body: gzipped([]byte(`{"id":9999}`))}, properties)
		if got != c.want {
			t.Errorf("%s: got %.20q, want %q", name, got, c.want)
		}
	}
}

func FuzzGzipChangesNoKey(f *testing.F) {
	f.Add([]byte(`{"a":{"b":[1,"x"]}}`), []byte(retried("a.b")))
	f.Add(embedded(1, embedded(3, []byte("k"))), []byte{})
	f.Add([]byte("\x0a\xff\xff\xff\xff\x0f\x0b\x0b\x0c"), []byte("\x07x-deathA\x00\x00\x00\x01F"))
	f.Add(gzipped([]byte("{}"))[:12], []byte{})
	key := keyOf(f, "json:/a/b/1", "json:a.b", "protobuf:1.3", "protobuf:2", "routing-key:2")
	f.Fuzz(func(t *testing.T, body, headers []byte) {
		asGzip := &wire.Properties{wire.Headers: headers, wire.ContentEncoding: []byte("gzip")}
		key.Of(&wire.Message{Body: body}, asGzip)
		plain := key.Of(&wire.Message{Body: body}, &wire.Properties{wire.Headers: headers})
		if inflated := key.Of(&wire.Message{Body: gzipped(body)}, asGzip); inflated != plain {
			t.Errorf("%q gives %q, but %q through gzip", body, plain, inflated)
		}
	})
}

func FuzzPointerFindsAnyName(f *testing.F) {
	for _, name := range []string{"a", "", "a/b", "~1", "a.b", "*", "#", "@this", "!true", "[0]", `\`, "a|b", "é", "0"} {
		f.Add(name)
	}
	f.Fuzz(func(t *testing.T, name string) {
		step := strings.NewReplacer("~", "~0", "/", "~1").Replace(name)
		if !utf8.ValidString(name) || hasOperator(step) || len(step) > 1000 {
			return
		}
		body, _ := json.Marshal(map[string]any{name: map[string]any{name: []int{6, 7}, name + "x": 1}})
		if got := keyOf(t, "json:/"+step+"/"+step+"/1").Of(&wire.Message{Body: body}, &wire.Properties{}); got != "7" {
			t.Errorf("%s gives %q", body, got)
		}
	})
}

func BenchmarkKeyOf(b *testing.B) {
	body := []byte(`{"note":"` + strings.Repeat("a note ", 140) + `","id":1234567}`)
	headers := wire.Table{}.Append("tenant", wire.String("acme")).Append("trace", wire.String("abc"))
	run := func(name, spec string, body, encoding []byte) {
		key, m := keyOf(b, spec), &wire.Message{RoutingKey: "order.1042.paid", Body: body}
		properties := &wire.Properties{wire.Headers: headers, wire.ContentEncoding: encoding}
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				key.Of(m, properties)
			}
		})
	}
	for _, spec := range []string{"v1:routing-key", "routing-key", "v1:json:id", "json:id", "header:tenant+routing-key:2", `routing-key=~\.(\d+)`} {
		run(spec, spec, body, nil)
	}
	run("gzip", "json:id", gzipped(body), []byte("gzip"))
}
