package main

import (
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/shardproxy/shardproxy/internal/admin/dlq"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// maxListedKey keeps one long key from widening every row.
const maxListedKey = 48

func printTable(out io.Writer, text func(*statusText)) error {
	t := &statusText{table: tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)}
	text(t)
	return t.table.Flush()
}

func timeCell(at time.Time) string {
	if at.IsZero() {
		return "-"
	}
	return at.UTC().Format(time.RFC3339)
}

type parkedListing struct {
	dlq.Outcome
	Messages []dlq.Summary `json:"messages"`
}

func (l parkedListing) write(t *statusText) {
	if len(l.Messages) > 0 {
		t.row("NUMBER", "PARKED", "KEY", "GROUP", "BYTES", "REASON")
	}
	for _, m := range l.Messages {
		t.row(m.Number, timeCell(m.ParkedAt), fmt.Sprintf("%.*s", maxListedKey, m.Key), m.Group, m.Bytes, parkingReason(m))
	}
	writeOutcome(t, "Listed", l.Outcome)
}

func parkingReason(m dlq.Summary) string {
	if m.Undecodable != "" {
		return "undecodable, " + m.Undecodable
	}
	if m.OnRequest {
		return "shardproxy park"
	}
	return fmt.Sprintf("failed deliveries: %d", m.Deliveries)
}

func writeOutcome(t *statusText, verb string, outcome dlq.Outcome) {
	t.linef("%s %d of %d parked messages.", verb, outcome.Done, outcome.Parked)
	if outcome.Undecodable > 0 {
		t.linef("%d cannot be decoded and stay parked; `shardproxy dlq purge --undecodable` deletes them.", outcome.Undecodable)
	}
}

type parkedMessage struct {
	dlq.Summary
	Properties map[string]any `json:"properties"`
	Headers    map[string]any `json:"headers"`
	Body       []byte         `json:"body"`
}

var propertyLabels = map[wire.Property]string{
	wire.ContentType: "content_type", wire.ContentEncoding: "content_encoding", wire.DeliveryMode: "delivery_mode",
	wire.Priority: "priority", wire.CorrelationID: "correlation_id", wire.ReplyTo: "reply_to", wire.Expiration: "expiration",
	wire.MessageID: "message_id", wire.CreationTime: "timestamp", wire.Type: "type", wire.UserID: "user_id",
	wire.AppID: "app_id", wire.ClusterID: "cluster_id",
}

func describeParked(lot dlq.Lot, e *dlq.Entry) parkedMessage {
	m, properties := lot.Restore(e)
	shown := parkedMessage{Summary: e.Summary, Properties: map[string]any{}, Headers: printableTable(properties.Headers().Decoded()), Body: m.Body}
	for property, label := range propertyLabels {
		switch value := properties[property]; {
		case value == nil:
		case property == wire.DeliveryMode, property == wire.Priority:
			shown.Properties[label] = value[0]
		case property == wire.CreationTime:
			shown.Properties[label] = binary.BigEndian.Uint64(value)
		default:
			shown.Properties[label] = string(value)
		}
	}
	return shown
}

func printableTable(table map[string]any) map[string]any {
	fields := make(map[string]any, len(table))
	for name, value := range table {
		fields[name] = printable(value)
	}
	return fields
}

// printable turns into text the header values that JSON may refuse.
func printable(value any) any {
	switch v := value.(type) {
	case map[string]any:
		return printableTable(v)
	case []any:
		for i := range v {
			v[i] = printable(v[i])
		}
	case time.Time:
		return timeCell(v)
	case float32:
		return printable(float64(v))
	case float64:
		if math.IsNaN(v) || math.IsInf(v, 0) {
			return fmt.Sprint(v)
		}
	}
	return value
}

func (m parkedMessage) write(t *statusText) {
	t.row("parked", timeCell(m.ParkedAt))
	t.row("reason", parkingReason(m.Summary))
	t.row("key", m.Key)
	t.row("shard", m.Shard)
	if m.Group != "" {
		t.row("group", m.Group)
	}
	t.row("exchange", m.Exchange)
	t.row("routing key", m.RoutingKey)
	for _, name := range slices.Sorted(maps.Keys(m.Properties)) {
		t.row(name, m.Properties[name])
	}
	for _, name := range slices.Sorted(maps.Keys(m.Headers)) {
		t.row("header "+name, m.Headers[name])
	}
	t.row()
	t.row(string(m.Body))
}
