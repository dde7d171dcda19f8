package origin

import (
	"bytes"
	"slices"
	"strings"

	"github.com/shardproxy/shardproxy/internal/message/wire"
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
	if c.Owns(fields.Text(prefix + "queue")) {
		fields = fields.With(prefix+"queue", wire.String(c.Queue))
	}
	if c.Owns(fields.Text(prefix + "exchange")) {
		fields = fields.With(prefix+"exchange", wire.String(exchange))
	}
	return fields
}

// addDeath puts a death first, adding up the counts of one queue and reason.
// As on the broker, the entry keeps the details of its first death.
func addDeath(deaths []wire.Table, death wire.Table) []wire.Table {
	if at := indexOfAlike(deaths, death); at >= 0 {
		before, _ := deaths[at].Integer("count")
		added, _ := death.Integer("count")
		death = deaths[at].With("count", wire.Long(before+added))
		deaths = slices.Delete(deaths, at, at+1)
	}
	return slices.Insert(deaths, 0, death)
}

// maxDeaths bounds the work that a made-up x-death header can cause.
const maxDeaths = 256

func indexOfAlike(deaths []wire.Table, death wire.Table) int {
	return slices.IndexFunc(deaths, func(known wire.Table) bool {
		return known.Text("queue") == death.Text("queue") && known.Text("reason") == death.Text("reason")
	})
}

// continues reports whether the broker has kept a history that it was shown, as
// RabbitMQ 3.13 does, and any version until the message dies again.
func continues(fresh, shown []wire.Table) bool {
	if len(shown) == 0 {
		return false
	}
	at := indexOfAlike(fresh, shown[0])
	if at < 0 {
		return false
	}
	before, _ := shown[0].Integer("count")
	now, _ := fresh[at].Integer("count")
	return now >= before
}

// mergeHistory joins the carried history with what the broker has recorded since.
func (c Carrier) mergeHistory(fields, headers wire.Table) wire.Table {
	history, _ := fields.Get(fieldHistory)
	carried := wire.Table(history.Data)
	deaths, fresh := deathsIn(carried), deathsIn(headers)
	if len(fresh) > maxDeaths {
		return headers
	}
	var counted wire.Table
	if fields.Flag(fieldCounted) && len(deaths) > 0 {
		counted = deaths[0]
	}
	if fields.Flag(fieldShown) && continues(fresh, deaths) {
		deaths = nil
	}
	for _, death := range slices.Backward(fresh) {
		if counted == nil || death.Text("queue") != counted.Text("queue") {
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
