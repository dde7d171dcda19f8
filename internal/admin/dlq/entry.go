package dlq

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/deadletter"

	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/parking"
)

// Entry is one parked message.
type Entry struct {
	Summary
	id      parking.ID
	message wire.Message
}

// Summary says where a parked message came from, and why it was given up.
type Summary struct {
	// Number is its place in the list, from 1.
	Number     int       `json:"number"`
	ParkedAt   time.Time `json:"parked_at,omitzero"`
	Key        string    `json:"key"`
	Exchange   string    `json:"exchange"`
	RoutingKey string    `json:"routing_key"`
	Shard      string    `json:"shard"`
	Group      string    `json:"group,omitempty"`
	Deliveries int64     `json:"deliveries"`
	// Undecodable says why a stream record is no message.
	Undecodable string `json:"undecodable,omitempty"`
	// OnRequest says that an operator has parked it.
	OnRequest bool `json:"on_request,omitempty"`
	Bytes     int  `json:"bytes"`
}

func newEntry(number int, id parking.ID, m wire.Message) *Entry {
	var properties wire.Properties
	_ = wire.ParseProperties(m.Properties, &properties) // They were checked before they were parked.
	headers := properties.Headers()
	e := &Entry{id: id, message: m, Summary: Summary{
		Number: number, RoutingKey: m.RoutingKey, Bytes: len(m.Body),
		Key: headers.Text(deadletter.HeaderKey), Shard: headers.Text(deadletter.HeaderShard), Group: headers.Text(deadletter.HeaderGroup),
		Undecodable: headers.Text(deadletter.HeaderUndecodable), OnRequest: headers.Flag(deadletter.HeaderOnRequest),
	}}
	e.Deliveries, _ = headers.Integer(deadletter.HeaderDeliveries)
	death := latestDeath(headers)
	e.Exchange, _ = death["exchange"].(string)
	parkedAt, _ := death["time"].(time.Time)
	e.ParkedAt = parkedAt.UTC()
	return e
}

func latestDeath(headers wire.Table) map[string]any {
	deaths, _ := headers.Get("x-death")
	for death := range deaths.Elements() {
		latest, _ := death.Decoded().(map[string]any)
		return latest
	}
	return nil
}

// Restore returns the message as it was published, with its dead-letter history.
func (l Lot) Restore(e *Entry) (wire.Message, wire.Properties) {
	m := e.message
	var properties wire.Properties
	_ = wire.ParseProperties(m.Properties, &properties)
	l.carrier().Unwrap(&m, &properties, false)
	m.Properties = properties.Append(nil)
	return m, properties
}

func (l Lot) carrier() origin.Carrier {
	return origin.Carrier{Secret: l.VHost.Log.State().Secret, Queue: l.Queue}
}
