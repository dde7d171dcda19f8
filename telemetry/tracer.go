package telemetry

import (
	"context"
	"slices"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	"go.opentelemetry.io/otel/trace"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/observe"
)

// operation is a step in a message's life, in the messaging conventions' terms.
type operation struct{ name, kind string }

var (
	publishing = operation{"publish", "send"}
	delivering = operation{"deliver", "receive"}
	settling   = operation{"settle", "settle"}
)

func (o operation) attributes(queue string) []attribute.KeyValue {
	return []attribute.KeyValue{
		attribute.String("messaging.system", "rabbitmq"),
		attribute.String("messaging.operation.name", o.name),
		attribute.String("messaging.operation.type", o.kind),
		text("messaging.destination.name", queue),
	}
}

func partition(shard int) attribute.KeyValue {
	return attribute.String("messaging.destination.partition.id", strconv.Itoa(shard))
}

// tracer traces only messages that carry a context. It may not add one, so
// spans of any other message could never be connected.
type tracer struct{ trace.Tracer }

func (t tracer) Publish(at observe.Place, m *wire.Message) observe.Span {
	ctx, about := traceContext(at, m)
	if about == nil {
		return nil
	}
	if _, span := t.start(ctx, publishing, trace.SpanKindProducer, at, about); span.IsRecording() {
		return openSpan{span: span, onlyAckSucceeds: true}
	}
	return nil
}

func (t tracer) Deliver(at observe.Place, m *wire.Message) observe.Span {
	ctx, about := traceContext(at, m)
	if about == nil {
		return nil
	}
	ctx, delivery := t.start(ctx, delivering, trace.SpanKindConsumer, at, about)
	if !delivery.IsRecording() {
		return nil
	}
	// Ended now, so that it is exported even if the app never settles.
	delivery.End()
	_, settlement := t.start(ctx, settling, trace.SpanKindClient, at, about)
	return openSpan{span: settlement}
}

func (t tracer) start(ctx context.Context, op operation, kind trace.SpanKind, at observe.Place, about []attribute.KeyValue) (context.Context, trace.Span) {
	name := op.name + " " + text("", at.Queue).Value.AsString()
	return t.Start(ctx, name, trace.WithSpanKind(kind), trace.WithAttributes(slices.Concat(op.attributes(at.Queue), about)...))
}

// traceContext returns the message's W3C context and its attributes, which are
// nil when it has no context.
func traceContext(at observe.Place, m *wire.Message) (context.Context, []attribute.KeyValue) {
	ctx := context.Background()
	var properties wire.Properties
	if wire.ParseProperties(m.Properties, &properties) != nil {
		return ctx, nil
	}
	parent := properties.Headers().Text("traceparent")
	if parent == "" {
		return ctx, nil
	}
	ctx = propagation.TraceContext{}.Extract(ctx, propagation.MapCarrier{
		"traceparent": parent, "tracestate": properties.Headers().Text("tracestate"),
	})
	if !trace.SpanContextFromContext(ctx).IsValid() {
		return ctx, nil
	}
	about := []attribute.KeyValue{
		text("shardproxy.vhost", at.VHost), partition(at.Shard),
		text("messaging.rabbitmq.destination.routing_key", strings.Clone(m.RoutingKey)),
		attribute.Int("messaging.message.body.size", len(m.Body)),
	}
	if id := properties[wire.MessageID]; id != nil {
		about = append(about, text("messaging.message.id", string(id)))
	}
	if id := properties[wire.CorrelationID]; id != nil {
		about = append(about, text("messaging.message.conversation_id", string(id)))
	}
	return ctx, about
}

type openSpan struct {
	span trace.Span
	// onlyAckSucceeds is for publishes. An app's reject is its own decision, not a fault.
	onlyAckSucceeds bool
}

func (s openSpan) End(outcome string) {
	s.span.SetAttributes(attribute.String("shardproxy.outcome", outcome))
	if s.onlyAckSucceeds && outcome != "ack" {
		s.span.SetAttributes(attribute.String("error.type", outcome))
		s.span.SetStatus(codes.Error, "the broker did not confirm the message")
	}
	s.span.End()
}
