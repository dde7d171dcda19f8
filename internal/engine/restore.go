package engine

import (
	"bytes"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// HeaderReplayFor names the one group that a replayed message is for.
const HeaderReplayFor = routing.HeaderPrefix + "replay-for"

// acquiredCountHeader is where a quorum queue of RabbitMQ 4.3 counts all earlier deliveries, failed or not.
const acquiredCountHeader = "x-acquired-count"

// dropBrokerCounts removes a quorum queue's counts, which include the times that
// a message was only read ahead. It reports whether there were any.
func dropBrokerCounts(properties *wire.Properties) bool {
	isCount := func(name []byte) bool {
		return string(name) == wire.DeliveryCountHeader || string(name) == acquiredCountHeader
	}
	for name := range properties.Headers().All() {
		if isCount(name) {
			properties.SetHeaders(properties.Headers().Filter(func(name []byte) bool { return !isCount(name) }))
			return true
		}
	}
	return false
}

// restored is what restore found out about a message.
type restored struct {
	properties wire.Properties
	// carriedFlag says that the message was flagged as redelivered before it reached this shard.
	carriedFlag bool
	cycles      bool
}

// restore makes a delivery from a shard of this name look as it would from an ordinary queue.
func (q *Queue) restore(d *backend.Delivery, g *routing.Generation, shard string, now time.Time) (r restored) {
	properties := &r.properties
	if d.Undecodable != nil || wire.ParseProperties(d.Properties, properties) != nil {
		return restored{}
	}
	fromInlet := g.Backend.Borrowed() && !d.Copied
	if d.Exchange == shard && !fromInlet {
		d.Exchange = q.Layout().Exchange()
	}
	if origin.MayNeedUnwrap(properties) {
		carrier := q.carrier()
		deadLetter := fromInlet && carrier.IsDeadLetter(&d.Message, properties)
		if !fromInlet {
			d.Expiry = origin.Unstamp(properties)
		}
		var changed bool
		r.carriedFlag, changed = carrier.Unwrap(&d.Message, properties, fromInlet)
		if g.Backend == routing.Quorum || d.Copied {
			changed = dropBrokerCounts(properties) || changed
		}
		if changed || d.Expiry.At != 0 {
			d.Properties = properties.Append(nil)
		}
		d.Redelivered = d.Redelivered || r.carriedFlag
		r.cycles = deadLetter && carrier.Cycle(properties) != ""
	}
	if d.Expiry.At == 0 {
		d.Expiry = q.unstampedExpiry(d, properties, g, now)
	}
	return r
}

// unstampedExpiry is for a message that no sidecar has published. A queue does not
// tell how long it has held one, so that clock starts when the message is read.
func (q *Queue) unstampedExpiry(d *backend.Delivery, properties *wire.Properties, g *routing.Generation, now time.Time) origin.Expiry {
	ttl := time.Duration(layout.Unlimited)
	if g.Backend == routing.Plain {
		ttl = q.Settings().TTL
	}
	if ttl == layout.Unlimited && properties[wire.Expiration] == nil || q.Layout().QueueType() == routing.Stream {
		return origin.Expiry{}
	}
	if d.Written != 0 {
		now = time.UnixMilli(d.Written)
	}
	return origin.ExpiryOf(properties, ttl, now)
}

// wrap is Carrier.Wrap, but keeps the group that a replay is for.
func wrap(carrier origin.Carrier, m *wire.Message, properties *wire.Properties, redelivered bool) {
	group, addressed := properties.Headers().Get(HeaderReplayFor)
	carrier.Wrap(m, properties, redelivered)
	if addressed {
		properties.SetHeaders(properties.Headers().Append(HeaderReplayFor, group))
	}
}

func isForAnotherGroup(m *wire.Message, group string) bool {
	if !bytes.Contains(m.Properties, []byte(HeaderReplayFor)) {
		return false
	}
	addressee, addressed := parseProperties(m.Properties).Headers().Get(HeaderReplayFor)
	return addressed && string(addressee.Data) != group
}

// repack makes the copy of a message for a front queue.
func (q *Queue) repack(g *routing.Generation, shard int, d backend.Delivery) wire.Message {
	now := time.Now()
	r := q.restore(&d, g, g.ShardName(shard), now)
	dropBrokerCounts(&r.properties)
	wrap(q.carrier(), &d.Message, &r.properties, r.carriedFlag)
	d.Expiry.Stamp(&r.properties, true, now)
	d.Properties = r.properties.Append(nil)
	return d.Message
}
