package dropin_test

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func everyHeaderType() wire.Table {
	var headers wire.Table
	for letter, size := range map[byte]int{'b': 1, 'B': 1, 's': 2, 'u': 2, 'I': 4, 'i': 4, 'l': 8, 'f': 4, 'd': 8, 'D': 5, 'T': 8, 'V': 0} {
		headers = headers.Append(string(letter), wire.Value{Type: letter, Data: []byte("\x00\x01\x02\x03\x04\x05\x06\x07")[8-size:]})
	}
	headers = append(headers, table("t", true, "S", "not \xff UTF-8", "empty", "", "x", wire.Bytes([]byte{0, 255}), "x-own", 7)...)
	return append(headers, table("F", wire.Nested(headers), "A", wire.Array(wire.Long(1), wire.String("two"), wire.Nested(nil), wire.Array()))...)
}

func contentSamples(user string) map[string]wire.Message {
	full := wire.Properties{
		wire.ContentType: []byte("text/\xff"), wire.ContentEncoding: []byte("gzip"), wire.Headers: everyHeaderType(),
		wire.DeliveryMode: {2}, wire.Priority: {3}, wire.CorrelationID: []byte("\x00\xfe"), wire.ReplyTo: []byte("answers"),
		wire.Expiration: []byte("600000"), wire.MessageID: bytes.Repeat([]byte("m"), 255), wire.CreationTime: {0, 0, 0, 0, 0x65, 1, 2, 3},
		wire.Type: []byte("order"), wire.UserID: []byte(user), wire.AppID: []byte("shop"), wire.ClusterID: []byte("c"),
	}
	blank := wire.Properties{wire.ContentType: {}, wire.CorrelationID: {}, wire.MessageID: {}, wire.Type: {}, wire.DeliveryMode: {1}, wire.Priority: {0}}
	large := make([]byte, 3<<20+1)
	_, _ = rand.NewChaCha8([32]byte{}).Read(large)
	// These headers fill their frame to the last byte.
	crowded := wire.Properties{wire.Headers: table("long", strings.Repeat("h", clientFrameMax-36))}
	return map[string]wire.Message{
		"every property":   {Properties: full.Append(nil), Body: []byte("\x00\xff")},
		"empty properties": {Properties: blank.Append(nil), Body: []byte("b")},
		"nothing":          {Properties: wire.NoProperties},
		"one full frame":   {Properties: wire.NoProperties, Body: large[:clientFrameMax-wire.FrameOverhead]},
		"a large body":     {Properties: wire.NoProperties, Body: large},
		"large headers":    {Properties: crowded.Append(nil), Body: []byte("b")},
	}
}

// describe leaves out the order of headers, which has no meaning.
func describe(m wire.Message) string {
	var properties wire.Properties
	_ = wire.ParseProperties(m.Properties, &properties)
	headers := map[string]string{}
	for name, value := range properties.Headers().All() {
		headers[string(name)] = fmt.Sprintf("%c%x", value.Type, value.Data)
	}
	properties[wire.Headers] = nil
	return fmt.Sprintf("%q %q %x %v", m.Exchange, m.RoutingKey, properties.Append(nil), headers)
}

func TestContentSurvives(t *testing.T) {
	eachBackend(t, func(s *site) {
		app, samples := s.app(), contentSamples(s.vhost.Broker.Admin.Name)
		s.declareSharded(app, "orders", nil)
		app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.direct", RoutingKey: "orders"})
		app.consume("orders")
		for _, exchange := range []string{"", "amq.direct"} {
			for _, name := range slices.Sorted(maps.Keys(samples)) {
				sent := samples[name]
				sent.Exchange, sent.RoutingKey = exchange, "orders"
				s.Logf("%s through %q", name, exchange)
				app.publish(sent)
				got := app.take(1)[0]
				if name == "large headers" && s.backend != "stream" {
					// The row full-frame.
					sent.Exchange = ""
				}
				if describe(got.Message) != describe(sent) || !bytes.Equal(got.Body, sent.Body) {
					s.Errorf("sent %d bytes with\n%.900s\ngot %d with\n%.900s", len(sent.Body), describe(sent), len(got.Body), describe(got.Message))
				}
				app.ack(got)
			}
		}
	})
}

// Some clients read nothing while they write. Deliveries that wait for such an
// app must not keep the sidecar from reading its publish.
func TestAppMayPublishWhileLargeDeliveriesWait(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newSite(t, "classic", pipelined)
	app, other := s.app(), s.app()
	s.declareSharded(app, "orders", nil)
	large := keyed("", "orders", "k", 0)
	large.Body = make([]byte, 15<<20)
	app.consume("orders")
	other.publish(large)
	other.publish(large)
	other.await("both to be on their way to the app", func() bool { return s.status("orders").Delivered == 2 })
	app.publish(large)
	app.take(3)
}
