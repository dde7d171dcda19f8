package origin

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// The broker's reasons for dead-lettering a message.
const (
	Rejected      = "rejected"
	Expired       = "expired"
	OverLength    = "maxlen"
	DeliveryLimit = "delivery_limit"
)

// RecordDeath changes the properties as the broker does when the queue dead-letters a message.
func (c Carrier) RecordDeath(m *wire.Message, properties *wire.Properties, reason string, now time.Time) {
	copies, _ := properties.Headers().Get("CC")
	keys := slices.AppendSeq([]wire.Value{wire.String(m.RoutingKey)}, copies.Elements())
	death := wire.Table{}.Append("count", wire.Long(1)).Append("reason", wire.String(reason)).
		Append("queue", wire.String(c.Queue)).Append("time", wire.Timestamp(now.Unix())).
		Append("exchange", wire.String(m.Exchange)).Append("routing-keys", wire.Array(keys...))
	if expiration := properties[wire.Expiration]; expiration != nil {
		death = death.Append("original-expiration", wire.String(string(expiration)))
		properties[wire.Expiration] = nil
	}
	headers := withDeaths(properties.Headers(), addDeath(deathsIn(properties.Headers()), death))
	for _, field := range []string{"reason", "queue", "exchange"} {
		value, _ := death.Get(field)
		if _, diedBefore := headers.Get(firstDeathPrefix + field); !diedBefore {
			headers = headers.With(firstDeathPrefix+field, value)
		}
		headers = headers.With(lastDeathPrefix+field, value)
	}
	properties[wire.Headers] = headers
}

// Show readies a message for readers that may have no sidecar. They see its
// whole history, and Unwrap can continue that history if the message comes back.
// The user_id stays only with keepUser, since the broker refuses another account's.
func (c Carrier) Show(m *wire.Message, properties *wire.Properties, keepUser bool) {
	history, user := properties.Headers().Filter(isHistory), properties[wire.UserID]
	if keepUser {
		properties[wire.UserID] = nil
	}
	if len(history) > 0 || properties[wire.UserID] != nil {
		c.wrap(m, properties, wire.Table{}.Append(fieldShown, wire.Bool(true)))
		properties[wire.Headers] = append(properties[wire.Headers], history...)
		moveToClusterID(properties)
	}
	if keepUser {
		properties[wire.UserID] = user
	}
}

// Defer follows RecordDeath for a message that the real queue is to dead-letter.
// The broker then records that death again, and Unwrap counts it once.
func (c Carrier) Defer(m *wire.Message, properties *wire.Properties) {
	c.wrap(m, properties, wire.Table{}.Append(fieldCounted, wire.Bool(true)))
	moveToClusterID(properties)
}

// DeadLetter records a death, and wraps the message for the parking queue. Only
// that death stays in its headers.
func (c Carrier) DeadLetter(m *wire.Message, properties *wire.Properties, reason string, now time.Time) {
	c.RecordDeath(m, properties, reason, now)
	visible := withDeaths(properties.Headers().Filter(isHistory), deathsIn(properties.Headers())[:1])
	c.wrap(m, properties, wire.Table{}.Append(fieldCounted, wire.Bool(true)))
	properties[wire.Headers] = append(properties[wire.Headers], visible...)
}

// Death is one entry of a message's history.
type Death struct{ Queue, Reason, Exchange, RoutingKey string }

// Deaths lists a message's history, the newest entry first.
func Deaths(properties *wire.Properties) (deaths []Death) {
	for _, entry := range deathsIn(properties.Headers()) {
		death := Death{Queue: entry.Text("queue"), Reason: entry.Text("reason"), Exchange: entry.Text("exchange")}
		if keys := routingKeys(entry); len(keys) > 0 {
			death.RoutingKey = string(keys[0].Data)
		}
		deaths = append(deaths, death)
	}
	return deaths
}

// routingKeys are the message's own, and then those of its CC header.
func routingKeys(death wire.Table) []wire.Value {
	keys, _ := death.Get("routing-keys")
	return slices.Collect(keys.Elements())
}

// Revive undoes a shard's dead-lettering, so that the message is as the shard held it.
func Revive(m *wire.Message, properties *wire.Properties) Death {
	deaths := deathsIn(properties.Headers())
	if len(deaths) == 0 {
		return Death{}
	}
	// A catch-all policy's dead-letter-routing-key replaces the key, and removes the CC header.
	death := Deaths(properties)[0]
	m.Exchange, m.RoutingKey = death.Exchange, death.RoutingKey
	if keys := routingKeys(deaths[0]); len(keys) > 1 {
		properties.SetHeaders(properties.Headers().With("CC", wire.Array(keys[1:]...)))
	}
	if expiration := deaths[0].Text("original-expiration"); expiration != "" && len(expiration) <= wire.MaxShortString {
		properties[wire.Expiration] = []byte(expiration)
	}
	headers := properties.Headers().Filter(func(name []byte) bool { return !isHistory(name) })
	properties.SetHeaders(withDeaths(headers, deaths[1:]))
	return death
}

// IsDeadLetter reports whether a sidecar dead-lettered the message, which hides
// that death from the broker's own search for cycles. Call it before Unwrap.
func (c Carrier) IsDeadLetter(m *wire.Message, properties *wire.Properties) bool {
	_, hasHistory := c.open(properties, m.Body).Get(fieldHistory)
	return hasHistory
}

// Cycle returns the reason for which an unwrapped message died in this queue before,
// if it was not rejected then or since, and else "". The broker drops such a dead letter.
func (c Carrier) Cycle(properties *wire.Properties) string {
	for _, death := range deathsIn(properties.Headers()) {
		if death.Text("reason") == Rejected {
			return ""
		}
		if death.Text("queue") == c.Queue {
			return death.Text("reason")
		}
	}
	return ""
}
