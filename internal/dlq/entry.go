package dlq

import (
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/origin"
	"github.com/shardproxy/shardproxy/internal/wire"
)

// Entry is one parked message.
type Entry struct {
	Summary
	delivery backend.Delivery
}

// Summary says where a parked message came from, and why it was given up.
type Summary struct {
	// Number is its place in the parking queue, from 1.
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
	Bytes       int    `json:"bytes"`
}

func newEntry(number int, d backend.Delivery) *Entry {
	var properties wire.Properties
	_ = wire.ParseProperties(d.Properties, &properties) // The broker has checked them.
	headers := properties.Headers()
	e := &Entry{delivery: d, Summary: Summary{
		Number: number, RoutingKey: d.RoutingKey, Bytes: len(d.Body),
		Key: headers.Text(engine.HeaderKey), Shard: headers.Text(engine.HeaderShard), Group: headers.Text(engine.HeaderGroup),
		Undecodable: headers.Text(engine.HeaderUndecodable),
	}}
	e.Deliveries, _ = headers.Integer(engine.HeaderDeliveries)
	deaths, _ := headers.Get("x-death")
	for death := range deaths.Elements() {
		latest, _ := death.Decoded().(amqp.Table)
		e.Exchange, _ = latest["exchange"].(string)
		parkedAt, _ := latest["time"].(time.Time)
		e.ParkedAt = parkedAt.UTC()
		break
	}
	return e
}

// Restore returns the message as it was published, with its dead-letter history.
func (l Lot) Restore(e *Entry) (wire.Message, wire.Properties) {
	m := e.delivery.Message
	var properties wire.Properties
	_ = wire.ParseProperties(m.Properties, &properties)
	// This is the parking queue's own count of how often it was looked at.
	properties.SetHeaders(properties.Headers().Without(wire.DeliveryCountHeader))
	l.carrier().Unwrap(&m, &properties, false)
	m.Properties = properties.Append(nil)
	return m, properties
}

func (l Lot) carrier() origin.Carrier {
	return origin.Carrier{Secret: l.VHost.Log().State().Secret, Queue: l.Queue}
}
