package origin

import (
	"bytes"
	"cmp"
	"encoding/hex"
	"os"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

var carrier = Carrier{Secret: []byte("a vhost's secret"), Queue: "orders"}

func death(queue, reason string, count int64) wire.Value {
	return wire.Nested(wire.Table{}.Append("queue", wire.String(queue)).Append("reason", wire.String(reason)).Append("count", wire.Long(count)))
}

func sample() (wire.Message, wire.Properties) {
	headers := wire.Table{}.Append("key", wire.String("7")).Append(deathsHeader, wire.Array(death("orders", "rejected", 2)))
	return wire.Message{Exchange: "shop", RoutingKey: "eu.order", Body: []byte("body")},
		wire.Properties{wire.Headers: headers, wire.UserID: []byte("till"), wire.MessageID: []byte("m1")}
}

func wrapped() (wire.Message, wire.Properties) {
	m, properties := sample()
	carrier.Wrap(&m, &properties, true)
	m.Exchange = "a shard's"
	return m, properties
}

// golden returns the stored sample. With properties, it checks that they are written just so.
func golden(t *testing.T, file string, properties *wire.Properties) *wire.Properties {
	t.Helper()
	text, err := os.ReadFile("testdata/" + file)
	encoded, _ := hex.DecodeString(strings.TrimSpace(string(text)))
	if properties != nil && !bytes.Equal(properties.Append(nil), encoded) {
		t.Fatalf("the format has changed to %x", properties.Append(nil))
	}
	var stored wire.Properties
	if err := cmp.Or(err, wire.ParseProperties(encoded, &stored)); err != nil {
		t.Fatal(err)
	}
	return &stored
}

// Dead letters wait in retry queues while sidecars are upgraded. Only their reading is
// pinned, since another release of Go may deflate the same bytes differently.
func TestGoldenDeadLetter(t *testing.T) {
	m, fresh := sample()
	carrier.Show(&m, &fresh, false)
	if fresh.Headers().HasPrefixed(routing.HeaderPrefix) || len(deathsIn(fresh.Headers())) != 1 {
		t.Errorf("a reader with no sidecar sees %q", fresh.Headers())
	}
	for _, properties := range []*wire.Properties{&fresh, golden(t, "shown-v1.hex", nil)} {
		// RabbitMQ 4 starts the history afresh when the retry queue lets the message go.
		properties.SetHeaders(properties.Headers().With(deathsHeader, wire.Array(death("wait", "expired", 1))))
		carrier.Unwrap(&m, properties, true)
		got, _ := properties.Headers().Get(deathsHeader)
		want := wire.Array(death("wait", "expired", 1), death("orders", "rejected", 2))
		if !reflect.DeepEqual(got, want) || string(properties[wire.UserID]) != "till" || properties[wire.ClusterID] != nil {
			t.Errorf("restored %q", *properties)
		}
	}
}

// Wrapped messages wait in shards while sidecars are upgraded.
func TestGoldenSample(t *testing.T) {
	m, properties := wrapped()
	properties = *golden(t, "wrapped-v1.hex", &properties)
	redelivered, _ := carrier.Unwrap(&m, &properties, false)
	if want, wantProperties := sample(); !redelivered || !reflect.DeepEqual(m, want) || !reflect.DeepEqual(properties, wantProperties) {
		t.Errorf("restored %+v with %q, redelivered %t", m, properties, redelivered)
	}
}

func TestSealVouchesForOneMessageOnly(t *testing.T) {
	tamperings := map[string]func(*Carrier, *wire.Message, *wire.Properties){
		"another secret":  func(c *Carrier, _ *wire.Message, _ *wire.Properties) { c.Secret = []byte("guess") },
		"another body":    func(_ *Carrier, m *wire.Message, _ *wire.Properties) { m.Body = []byte("other") },
		"another id":      func(_ *Carrier, _ *wire.Message, p *wire.Properties) { p[wire.MessageID] = []byte("m2") },
		"a reply address": func(_ *Carrier, _ *wire.Message, p *wire.Properties) { p[wire.ReplyTo] = []byte("mine") },
		"another user": func(_ *Carrier, _ *wire.Message, p *wire.Properties) {
			p[wire.Headers] = bytes.Replace(p[wire.Headers], []byte("till"), []byte("root"), 1)
		},
	}
	for name, tamper := range tamperings {
		c := carrier
		m, properties := wrapped()
		tamper(&c, &m, &properties)
		redelivered, _ := c.Unwrap(&m, &properties, false)
		if redelivered || m.Exchange == "shop" || properties[wire.UserID] != nil || properties.Headers().HasPrefixed("x-") {
			t.Errorf("with %s: restored %+v with %q", name, m, properties)
		}
	}
}

func countOf(headers wire.Table, queue string) (total int64) {
	for _, death := range deathsIn(headers) {
		if count, _ := death.Integer("count"); death.Text("queue") == queue {
			total += count
		}
	}
	return total
}

func TestAShardsRejectionAddsToTheQueuesCount(t *testing.T) {
	m, properties := wrapped()
	shard := routing.Stem("orders") + "abc-1"
	properties[wire.Headers] = properties.Headers().Append(deathsHeader, wire.Array(death("retry", "expired", 1), death(shard, "rejected", 1)))
	carrier.Unwrap(&m, &properties, true)
	if h := properties.Headers(); countOf(h, "orders") != 3 || countOf(h, "retry") != 1 || len(deathsIn(h)) != 2 {
		t.Errorf("the history is %v", h.Decoded())
	}
}

func TestOurOwnDeadLetterIsCountedOnce(t *testing.T) {
	m, properties := sample()
	carrier.DeadLetter(&m, &properties, "rejected", time.Unix(0, 0))
	visible := countOf(properties.Headers(), "orders")
	if carrier.Unwrap(&m, &properties, true); visible != 3 || countOf(properties.Headers(), "orders") != 3 {
		t.Errorf("counted %d among the dead letters, and then %v", visible, properties.Headers().Decoded())
	}
}

// Anybody can send any headers to an inlet.
func FuzzUnwrap(f *testing.F) {
	m, plain := sample()
	_, sealed := wrapped()
	f.Add(plain[wire.Headers], m.Body)
	f.Add(sealed[wire.Headers], m.Body)
	f.Add([]byte(wire.Table{}.Append(deathsHeader, wire.String("no list")).Append(Header, wire.Long(1))), []byte{})
	f.Fuzz(func(t *testing.T, headers, body []byte) {
		valid := wire.Table(headers).Validate() == nil
		m, properties := wire.Message{Exchange: "shop", Body: body}, wire.Properties{wire.Headers: headers}
		carrier.Unwrap(&m, &properties, true)
		if properties[wire.UserID] != nil || m.Exchange != "shop" {
			t.Fatalf("made-up headers gave %+v the user %q", m, properties[wire.UserID])
		}
		carrier.Wrap(&m, &properties, true)
		m.Exchange = "a shard's"
		redelivered, _ := carrier.Unwrap(&m, &properties, false)
		if h := properties.Headers(); valid && (!redelivered || m.Exchange != "shop" || h.Validate() != nil || h.HasPrefixed(routing.HeaderPrefix)) {
			t.Fatalf("a round trip gave %+v with %q", m, h)
		}
	})
}
