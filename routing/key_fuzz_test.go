package routing

import (
	"bytes"
	"compress/gzip"
	"io"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Whatever other fields surround it, the last value counts, and a body that is cut off never gives a part of one.
func FuzzProtobufPath(f *testing.F) {
	f.Add([]byte{}, "k", uint16(3))
	f.Add(embedded(1, embedded(3, []byte("earlier"))), "order-7", uint16(4))
	f.Add([]byte("\x13\x08\x01\x14\x2d\x01\x02\x03\x04"), strings.Repeat("long", 40), uint16(100))
	f.Add([]byte("\x0a\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01"), "", uint16(0))
	key := keyOf(f, "protobuf:1.3")
	f.Fuzz(func(t *testing.T, others []byte, value string, cut uint16) {
		found := key.Of(&wire.Message{Body: others}, &wire.Properties{})
		if proto.Unmarshal(others, &emptypb.Empty{}) != nil {
			if found != "" && !hasHugeNumber(others) {
				t.Errorf("the malformed %x has the key %q", others, found)
			}
			return
		}
		field := embedded(1, embedded(3, []byte(value)))
		if got := key.Of(&wire.Message{Body: append(bytes.Clone(others), field...)}, &wire.Properties{}); got != value {
			t.Errorf("%q behind %x is read as %q", value, others, got)
		}
		if got, _ := protobufText(field[:int(cut)%len(field)], []protowire.Number{1, 3}, true); got != "" {
			t.Errorf("a part of %q is read as %q", value, got)
		}
	})
}

// hasHugeNumber finds a field number that protowire lets pass, and the library's decoder does not.
func hasHugeNumber(message []byte) bool {
	for len(message) > 0 {
		number, _, size := protowire.ConsumeField(message)
		if size < 0 || number > protowire.MaxValidNumber {
			return size >= 0
		}
		message = message[size:]
	}
	return false
}

// Inflaters are pooled, so each input also shows that the one before has left nothing behind.
func FuzzGzipBody(f *testing.F) {
	whole := gzipped([]byte(`{"id":7}`))
	for _, body := range [][]byte{whole, whole[:len(whole)-1], append(bytes.Clone(whole), whole...), []byte("\x1f\x8b"), gzipped(make([]byte, MaxInflated+9))} {
		f.Add(body)
	}
	f.Fuzz(func(t *testing.T, body []byte) {
		var want []byte
		reader, err := gzip.NewReader(bytes.NewReader(body))
		if err == nil {
			want, err = io.ReadAll(io.LimitReader(reader, MaxInflated+1))
		}
		switch {
		case !bytes.HasPrefix(body, []byte("\x1f\x8b")):
			want = body
		case len(want) > MaxInflated:
			want = want[:MaxInflated]
		case err != nil:
			want = nil
		}
		if got := ReadableBody(&wire.Message{Body: body}, &wire.Properties{wire.ContentEncoding: []byte("gzip")}); !bytes.Equal(got, want) {
			t.Errorf("%x gives %d bytes, want %d", body, len(got), len(want))
		}
	})
}

// A key is shown as a list with commas, which a user may paste into a flag.
func FuzzListOfKeySources(f *testing.F) {
	for _, list := range []string{"", ",", "header:a,json:b", `routing-key=~(\d{1,3}),header:a`, "header:a=~(a,b), routing_key", "json:a=~(x),,v1:json:/b"} {
		f.Add(list)
	}
	f.Fuzz(func(t *testing.T, list string) {
		specs := SplitKeySources(list)
		if joined := strings.Join(specs, ","); joined != list {
			t.Fatalf("%q is split into %q", list, specs)
		}
		for _, spec := range specs {
			if again := SplitKeySources(spec); len(again) != 1 {
				t.Errorf("%q of %q is split further, into %q", spec, list, again)
			}
		}
	})
}

func FuzzJoinedKeysStayApart(f *testing.F) {
	f.Add("a+b", "c", "a", "b+c")
	f.Add(`a\`, "b+c", "a+b", "c")
	f.Add("a", "b", "a", "b")
	key := keyOf(f, "header:x+header:y")
	of := func(x, y string) string {
		return key.Of(&wire.Message{}, &wire.Properties{wire.Headers: wire.Table{}.Append("x", wire.String(x)).Append("y", wire.String(y))})
	}
	f.Fuzz(func(t *testing.T, a, b, c, d string) {
		if first := of(a, b); first != "" && (first == of(c, d)) != (a == c && b == d) {
			t.Errorf("%q and %q give %q, and %q and %q give %q", a, b, first, c, d, of(c, d))
		}
	})
}

func FuzzWordOfARetriedMessage(f *testing.F) {
	f.Add("order.7.paid", uint8(1))
	f.Add("..", uint8(2))
	f.Add("a", uint8(127))
	f.Fuzz(func(t *testing.T, routingKey string, index uint8) {
		index %= maxWord
		want := ""
		if words := strings.Split(routingKey, "."); int(index) < len(words) {
			want = words[index]
		}
		key := keyOf(t, "routing-key:"+strconv.Itoa(int(index)+1))
		first := key.Of(&wire.Message{RoutingKey: routingKey}, &wire.Properties{})
		again := key.Of(&wire.Message{RoutingKey: "orders"}, &wire.Properties{wire.Headers: retried(routingKey)})
		if first != want || again != want {
			t.Errorf("word %d of %q is %q, and %q after a retry", index+1, routingKey, first, again)
		}
	})
}
