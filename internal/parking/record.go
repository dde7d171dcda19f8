package parking

import (
	"crypto/rand"
	"errors"
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
)

const (
	// envelopeHeader holds a field table as bytes. A stream would change a
	// message's own properties, which it stores as AMQP 1.0.
	envelopeHeader = "parked"
	version        = 1
	// Properties beyond this go in front of the body. So the header fits any
	// frame, and a body of the broker's largest size can still be parked.
	propertiesInHeader = 3000
)

type kind string

const (
	kindMessage kind = "message"
	// kindEarly is a message from an older place, which goes before the others.
	kindEarly kind = "early"
	// kindRemoval has the IDs of removed messages as its body.
	kindRemoval kind = "removal"
	// kindPing shows its writer that it has read all that came before.
	kindPing kind = "ping"
)

var errNewer = errors.New("a newer release of shardproxy has parked messages here; use that release")

// ID stays with a parked message when it is copied.
type ID [16]byte

// record is one entry of a parking stream.
type record struct {
	kind kind
	id   ID
	wire.Message
}

func newRecord(k kind, m wire.Message) record {
	r := record{kind: k, Message: m}
	_, _ = rand.Read(r.id[:])
	return r
}

func newPing() record { return newRecord(kindPing, wire.Message{}) }

func newRemoval(ids []ID) record {
	var body []byte
	for _, id := range ids {
		body = append(body, id[:]...)
	}
	return newRecord(kindRemoval, wire.Message{Body: body})
}

func (r *record) removed() (ids []ID) {
	for id := range slices.Chunk(r.Body, len(ID{})) {
		if len(id) == len(ID{}) {
			ids = append(ids, ID(id))
		}
	}
	return ids
}

func (r *record) encode() *wire.Message {
	split := min(len(r.Properties), propertiesInHeader)
	body, spilled := r.Body, r.Properties[split:]
	if len(spilled) > 0 {
		body = slices.Concat(spilled, body)
	}
	envelope := wire.Table{}.Append("v", wire.Long(version)).Append("kind", wire.String(string(r.kind))).
		Append("id", wire.Bytes(r.id[:])).Append("routing-key", wire.String(r.RoutingKey)).
		Append("properties", wire.Bytes(r.Properties[:split])).Append("spilled", wire.Long(int64(len(spilled))))
	properties := wire.Properties{
		wire.DeliveryMode: {wire.Persistent}, wire.Headers: wire.Table{}.Append(envelopeHeader, wire.Bytes(envelope)),
	}
	return &wire.Message{Properties: properties.Append(nil), Body: body}
}

// decode gives a record of no kind for what is not one. It refuses a newer
// release's, which freeing the disk would otherwise delete.
func decode(m amqpstream.Message) (record, error) {
	var envelope wire.Table
	switch header := m.Headers[envelopeHeader].(type) {
	case []byte:
		envelope = header
	case string:
		envelope = wire.Table(header)
	}
	if envelope.Validate() != nil {
		return record{}, nil
	}
	written, _ := envelope.Integer("v")
	if written > version {
		return record{}, errNewer
	}
	id, _ := envelope.Get("id")
	properties, _ := envelope.Get("properties")
	spilled, _ := envelope.Integer("spilled")
	if len(id.Data) != len(ID{}) || spilled < 0 || spilled > int64(len(m.Body)) {
		return record{}, nil
	}
	return record{kind: kind(envelope.Text("kind")), id: ID(id.Data), Message: wire.Message{
		RoutingKey: envelope.Text("routing-key"), Properties: slices.Concat(properties.Data, m.Body[:spilled]), Body: m.Body[spilled:],
	}}, nil
}
