package routing

import "github.com/shardproxy/shardproxy/internal/message/wire"

// FirstRoutingKey returns the routing key that a message had before it was first dead-lettered,
// as its x-death header shows it. Without that header it is the message's own.
func FirstRoutingKey(m *wire.Message, properties *wire.Properties) string {
	headers := properties.Headers()
	deaths, died := headers.Get("x-death")
	if !died {
		return m.RoutingKey
	}
	firstQueue, firstReason := stringIn(headers, "x-first-death-queue"), stringIn(headers, "x-first-death-reason")
	key, rejected := m.RoutingKey, false
	// The list has the newest death first, but a repeated death moves to its front. So the last
	// entry is only a fallback, and there a rejection is more likely the app's own queue.
	for entry := range deaths.Elements() {
		death := wire.Table(entry.Data)
		reason, deathKey := stringIn(death, "reason"), routingKeyAt(death)
		// A message that was sent to wait through the default exchange had only that queue's name for a key.
		waited := reason == "expired" && stringIn(death, "exchange") == ""
		switch {
		case entry.Type != 'F' || deathKey == nil || waited:
		case reason == firstReason && stringIn(death, "queue") == firstQueue:
			return asString(deathKey)
		case reason == "rejected" || !rejected:
			key, rejected = asString(deathKey), reason == "rejected"
		}
	}
	return key
}

// routingKeyAt returns nil if the entry has no routing key. Those after the first are of the CC header.
func routingKeyAt(death wire.Table) []byte {
	keys, _ := death.Get("routing-keys")
	for key := range keys.Elements() {
		if key.Type == 'S' {
			return key.Data
		}
	}
	return nil
}

// stringIn is Table.Text without the copy.
func stringIn(table wire.Table, name string) string {
	value, _ := table.Get(name)
	return asString(value.Data)
}
