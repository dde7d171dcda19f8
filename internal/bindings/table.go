// Package bindings routes a publish as the broker would, so that it can skip the inlet.
// A Table does no I/O. A Watcher keeps the tables in line with the broker.
package bindings

import (
	"slices"
	"unicode/utf8"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
)

// These bound the exchanges that one publish can reach, and their bindings.
const (
	maxExchanges = 64
	maxBindings  = 100_000
)

// Table holds an exchange, and all that its messages can pass through. It never changes.
type Table struct {
	// exchanges starts with the one that apps publish to.
	exchanges []exchange
}

type exchange struct {
	// matcher is nil for an exchange that is missing, or of a type that only the broker can follow.
	matcher matcher
	// alternate is nil, or takes what no binding matches.
	alternate *destination
}

// destination is a queue, or with no queue's name an exchange of the table.
type destination struct {
	queue    string
	exchange int
}

// matcher holds one exchange's bindings.
type matcher interface {
	add(key string, arguments wire.Table, to destination)
	// match appends the destinations of the bindings that a message matches, unless it cannot tell.
	match(found []destination, key string, headers wire.Table) (_ []destination, sure bool)
}

// Exchange is a name with what the broker says of it.
type Exchange struct {
	Name string
	management.Routing
}

// leadsTo lists the exchanges to which this one can pass a message.
func (x *Exchange) leadsTo() (names []string) {
	for _, b := range x.Bindings {
		if b.ToExchange {
			names = append(names, b.Destination)
		}
	}
	if x.Alternate != nil {
		names = append(names, *x.Alternate)
	}
	return names
}

// NewTable takes the exchange that apps publish to, followed by each that can be reached from it.
func NewTable(exchanges []Exchange) *Table {
	toExchange := func(name string) destination {
		return destination{exchange: slices.IndexFunc(exchanges, func(x Exchange) bool { return x.Name == name })}
	}
	t := &Table{exchanges: make([]exchange, len(exchanges))}
	for i, x := range exchanges {
		built := &t.exchanges[i]
		built.matcher = newMatcher(x.Type)
		if built.matcher == nil {
			continue
		}
		if x.Alternate != nil {
			built.alternate = new(toExchange(*x.Alternate))
		}
		for _, b := range x.Bindings {
			to := destination{queue: b.Destination}
			if b.ToExchange {
				to = toExchange(b.Destination)
			}
			built.matcher.add(b.RoutingKey, b.Arguments, to)
		}
	}
	return t
}

func newMatcher(exchangeType string) matcher {
	switch exchangeType {
	case wire.Direct:
		return direct{}
	case wire.Fanout:
		return &fanout{}
	case wire.Topic:
		return &topic{literal: direct{}, byFirstWord: map[string][]pattern{}}
	case wire.HeadersType:
		return &headers{}
	}
	return nil
}

// ChecksRoutingKey reports whether a user's right to publish can depend on the routing key.
func (t *Table) ChecksRoutingKey() bool {
	_, isTopic := t.exchanges[0].matcher.(*topic)
	return isTopic
}

// Router follows tables. It keeps its buffers between calls, and so belongs to one goroutine.
type Router struct {
	found  []destination
	queues []string
}

// Route lists the queues that a message with one routing key reaches, each at least once. The list is good until the next call.
// When sure is false, only the broker can tell.
func (r *Router) Route(t *Table, key string, headers wire.Table) (queues []string, sure bool) {
	// The management API cannot spell a binding key that is not text.
	if !utf8.ValidString(key) {
		return nil, false
	}
	r.found, r.queues = append(r.found[:0], destination{}), r.queues[:0]
	var visited [maxExchanges]bool
	for i := 0; i < len(r.found); i++ {
		to := r.found[i]
		if to.queue != "" {
			r.queues = append(r.queues, to.queue)
			continue
		}
		x, before := &t.exchanges[to.exchange], len(r.found)
		if visited[to.exchange] {
			continue
		}
		visited[to.exchange] = true
		if x.matcher == nil {
			return nil, false
		}
		r.found, sure = x.matcher.match(r.found, key, headers)
		if !sure {
			return nil, false
		}
		if len(r.found) == before && x.alternate != nil {
			r.found = append(r.found, *x.alternate)
		}
	}
	return r.queues, true
}
