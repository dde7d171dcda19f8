package origin

import (
	"bytes"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/wire"
)

const (
	deathsHeader     = "x-death"
	firstDeathPrefix = "x-first-death-"
	lastDeathPrefix  = "x-last-death-"
)

func isHistory(name []byte) bool {
	return string(name) == deathsHeader || bytes.HasPrefix(name, []byte(firstDeathPrefix)) ||
		bytes.HasPrefix(name, []byte(lastDeathPrefix))
}

func deathsIn(headers wire.Table) []wire.Table {
	var deaths []wire.Table
	list, _ := headers.Get(deathsHeader)
	for death := range list.Elements() {
		if death.Type == 'F' {
			deaths = append(deaths, death.Data)
		}
	}
	return deaths
}

func withDeaths(headers wire.Table, deaths []wire.Table) wire.Table {
	if len(deaths) == 0 {
		return headers
	}
	values := make([]wire.Value, len(deaths))
	for i, death := range deaths {
		values[i] = wire.Nested(death)
	}
	return headers.With(deathsHeader, wire.Array(values...))
}

// rename puts the app's names into the fields prefix+"queue" and prefix+"exchange".
func (c Carrier) rename(fields wire.Table, prefix, exchange string) wire.Table {
	if !c.owns(fields.Text(prefix + "queue")) {
		return fields
	}
	fields = fields.With(prefix+"queue", wire.String(c.Queue))
	if c.owns(fields.Text(prefix + "exchange")) {
		fields = fields.With(prefix+"exchange", wire.String(exchange))
	}
	return fields
}

// addDeath puts a death first, adding up the counts of one queue and reason.
// As on the broker, the entry keeps the details of its first death.
func addDeath(deaths []wire.Table, death wire.Table) []wire.Table {
	at := slices.IndexFunc(deaths, func(known wire.Table) bool {
		return known.Text("queue") == death.Text("queue") && known.Text("reason") == death.Text("reason")
	})
	if at >= 0 {
		before, _ := deaths[at].Integer("count")
		added, _ := death.Integer("count")
		death = deaths[at].With("count", wire.Long(before+added))
		deaths = slices.Delete(deaths, at, at+1)
	}
	return slices.Insert(deaths, 0, death)
}

// maxDeaths bounds the work that a made-up x-death header can cause.
const maxDeaths = 256

// mergeHistory joins the carried history with what the broker has recorded
// since, which starts from nothing at each republishing.
func (c Carrier) mergeHistory(carried, headers wire.Table, counted bool) wire.Table {
	deaths, fresh := deathsIn(carried), deathsIn(headers)
	if len(fresh) > maxDeaths {
		return headers
	}
	for _, death := range slices.Backward(fresh) {
		if !counted || death.Text("queue") != c.Queue {
			deaths = addDeath(deaths, c.rename(death, "", c.Exchange))
		}
	}
	headers = c.rename(c.rename(headers, firstDeathPrefix, c.Exchange), lastDeathPrefix, c.Exchange)
	for name, value := range carried.All() {
		_, present := headers.Get(string(name))
		if !present || strings.HasPrefix(string(name), firstDeathPrefix) {
			headers = headers.With(string(name), value)
		}
	}
	return withDeaths(headers, deaths)
}

// DeadLetter changes the properties as the broker does when it dead-letters a
// message, and wraps them so that the counts survive a way back to the queue.
func (c Carrier) DeadLetter(m *wire.Message, properties *wire.Properties, reason string, now time.Time) {
	death := wire.Table{}.Append("count", wire.Long(1)).Append("reason", wire.String(reason)).
		Append("queue", wire.String(c.Queue)).Append("time", wire.Timestamp(now.Unix())).
		Append("exchange", wire.String(m.Exchange)).Append("routing-keys", wire.Array(wire.String(m.RoutingKey)))
	if expiration := properties[wire.Expiration]; expiration != nil {
		death = death.Append("original-expiration", wire.String(string(expiration)))
		properties[wire.Expiration] = nil
	}
	deaths := addDeath(deathsIn(properties.Headers()), death)
	headers := withDeaths(properties.Headers(), deaths)
	for _, field := range []string{"queue", "reason", "exchange"} {
		value, _ := death.Get(field)
		if _, diedBefore := headers.Get(firstDeathPrefix + field); !diedBefore {
			headers = headers.With(firstDeathPrefix+field, value)
		}
		headers = headers.With(lastDeathPrefix+field, value)
	}
	properties[wire.Headers] = headers
	c.wrap(m, properties, wire.Table{}.Append(fieldCounted, wire.Bool(true)))
	// Consumers of the dead letters see this queue's entry. The others stay under
	// the seal alone, or RabbitMQ 3.13 would count them a second time.
	visible := withDeaths(headers.Filter(isHistory), deaths[:1])
	properties[wire.Headers] = append(properties[wire.Headers], visible...)
}
