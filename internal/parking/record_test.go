package parking

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
)

func stored(t *testing.T, m *wire.Message) amqpstream.Message {
	var properties wire.Properties
	if err := wire.ParseProperties(m.Properties, &properties); err != nil {
		t.Fatal(err)
	}
	return amqpstream.Message{Headers: properties.Headers().Decoded(), Body: m.Body}
}

func samples() []record {
	message := wire.Message{RoutingKey: "key", Properties: (&wire.Properties{wire.MessageID: []byte("id")}).Append(nil), Body: []byte("body")}
	return []record{
		{kindMessage, ID{1}, message}, {kindEarly, ID{2}, message},
		{kindRemoval, ID{3}, newRemoval([]ID{{1}, {2}}).Message}, {kindPing, ID{4}, wire.Message{}},
	}
}

// Records like those in testdata are on users' brokers, so the file may gain lines but never change.
func TestVersion1ReadsAsItAlwaysHas(t *testing.T) {
	golden, err := os.ReadFile("testdata/v1.hex")
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(string(golden), "\n")
	for i, want := range samples() {
		properties, body, _ := strings.Cut(lines[i], ":")
		var m wire.Message
		m.Properties, _ = hex.DecodeString(properties)
		m.Body, _ = hex.DecodeString(body)
		got, err := decode(stored(t, &m))
		if err != nil || fmt.Sprint(got) != fmt.Sprint(want) || !bytes.Equal(want.encode().Properties, m.Properties) {
			t.Errorf("line %d is %+v, %v", i+1, got, err)
		}
	}
	names := []string{StreamName("orders", 0), StreamName("orders", -1), lockName("orders"), turnKey("orders"), StreamName(strings.Repeat("q", 255), 2)}
	if want := lines[len(samples()) : len(lines)-1]; !slices.Equal(names, want) {
		t.Errorf("the names are %q, want %q", names, want)
	}
}

func TestANewerRecordIsNotSkipped(t *testing.T) {
	envelope := wire.Table{}.Append("v", wire.Long(version+1))
	if _, err := decode(amqpstream.Message{Headers: map[string]any{envelopeHeader: []byte(envelope)}}); !errors.Is(err, errNewer) {
		t.Errorf("got %v", err)
	}
	if got, err := decode(amqpstream.Message{Headers: map[string]any{envelopeHeader: "no table"}}); err != nil || got.kind != "" {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestAnInterruptedCopyKeepsOrderAndRepeatsNothing(t *testing.T) {
	var x index
	add := func(turn int, k kind, id byte) { x.add(turn, 0, &record{kind: k, id: ID{id}}) }
	ids := func(places []place) (list []byte) {
		for _, p := range places {
			list = append(list, p.id[0])
		}
		return list
	}
	add(-1, kindMessage, 2)
	add(-1, kindMessage, 3)
	add(-1, kindMessage, 4)
	add(-1, kindEarly, 1)
	add(0, kindMessage, 5)
	add(0, kindEarly, 1)
	add(0, kindEarly, 2)
	x.remove([]ID{{2}, {3}})
	if got := [][]byte{ids(x.parked()), ids(x.lackingIn(0))}; !reflect.DeepEqual(got, [][]byte{{1, 4, 5}, {4}}) {
		t.Errorf("parked, and still to copy: %v", got)
	}
}

// Anybody who may use the default exchange can write to a parking stream.
func FuzzRecordOfAnyWriter(f *testing.F) {
	for _, r := range samples() {
		m := r.encode()
		envelope, _ := m.Parsed().Headers().Get(envelopeHeader)
		f.Add(envelope.Data, m.Body)
	}
	f.Add([]byte(wire.Table{}.Append("id", wire.Bytes(make([]byte, 16))).Append("spilled", wire.Long(9))), []byte("short"))
	f.Fuzz(func(t *testing.T, envelope, body []byte) {
		r, err := decode(amqpstream.Message{Headers: map[string]any{envelopeHeader: envelope}, Body: body})
		if err != nil {
			return
		}
		var x index
		x.add(0, 0, &r)
		if isMessage := r.kind == kindMessage || r.kind == kindEarly; isMessage != (len(x.parked()) == 1) {
			t.Errorf("a record of the kind %q parks %d messages", r.kind, len(x.parked()))
		}
		// Freeing the disk copies each record.
		checkCopy(t, r)
	})
}

func FuzzAnyMessageIsParkedWhole(f *testing.F) {
	f.Add("key", []byte{0, 0}, uint16(1), []byte("body"))
	f.Add("", []byte("abc"), uint16(propertiesInHeader/3+1), []byte{})
	f.Fuzz(func(t *testing.T, routingKey string, properties []byte, times uint16, body []byte) {
		checkCopy(t, newRecord(kindMessage, wire.Message{RoutingKey: routingKey, Properties: bytes.Repeat(properties, int(times%4096)), Body: body}))
	})
}

func checkCopy(t *testing.T, r record) {
	back, err := decode(stored(t, r.encode()))
	if err != nil || back.kind != r.kind || back.id != r.id || back.RoutingKey != r.RoutingKey || !bytes.Equal(back.Properties, r.Properties) || !bytes.Equal(back.Body, r.Body) {
		t.Errorf("%+v is read back as %+v: %v", r, back, err)
	}
}
