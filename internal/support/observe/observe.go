// Package observe is what the data path tells telemetry as it happens. Counts
// and gauges are not here: telemetry reads them from status reports.
package observe

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Hooks are the data path's listeners. A nil member is off and costs nothing.
type Hooks struct {
	// ConfirmLatency is told of a sample of the sharded publishes.
	ConfirmLatency func(vhost, queue string, took time.Duration)
	Tracer         Tracer
}

// Place is where a message is.
type Place struct {
	VHost, Queue string
	Shard        int
}

// Tracer starts spans that continue the trace context in a message's headers.
// It never changes the message, and keeps none of its bytes.
type Tracer interface {
	// Publish starts a span that ends with the broker's confirm. It may be nil.
	Publish(at Place, m *wire.Message) Span
	// Deliver records a delivery. Ending the result records its settlement. It
	// may be nil.
	Deliver(at Place, m *wire.Message) Span
}

// Span is an operation that has not ended.
type Span interface {
	// End takes "ack", "nack", "reject" or "requeue".
	End(outcome string)
}
