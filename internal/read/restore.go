// Package read opens readers on shards, and makes what they deliver look as it would
// from an ordinary queue. Consumers, the forwarder and the sidecar's own jobs all read this way.
package read

import (
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// OffsetHeader carries a stream message's offset through a side queue.
const OffsetHeader = "x-stream-offset"

// Weight is what the memory budget is charged for holding deliveries.
func Weight(batch ...backend.Delivery) (weight int) {
	for i := range batch {
		weight += batch[i].Size() + backend.MessageOverhead
	}
	return weight
}

// NewSource adds to the options what every reader of a queue needs.
func NewSource(q *sharded.Queue, s backend.Shards, options backend.SourceOptions) backend.Source {
	options.Overtaken = func(int) { q.Counters.Overtaken.Add(1) }
	options.OlderPeers = q.VHost.Peers.HasOlderPeers
	options.WantsFront = func() bool { return wantsFront(q, &s) }
	options.Repack = func(shard int, d backend.Delivery) wire.Message { return repack(q, &s, shard, d) }
	return q.VHost.Backend(s.Backend).NewSource(s, options)
}

// wantsFront is false once nobody will read the front queues again. After a take-over,
// what is left in the real queue is the forwarder's.
func wantsFront(q *sharded.Queue, s *backend.Shards) bool {
	l := q.Layout()
	if side := q.Side(s.ID); side != nil {
		return side.InUse() && q.Ctx.Err() == nil
	}
	old := l.Leaving(s.ID)
	if old == nil {
		return l.Generation.ID == s.ID && q.Ctx.Err() == nil
	}
	return !s.External || old.Done("", 0) < layout.Drained
}

// repack makes the copy of a message for a front queue.
func repack(q *sharded.Queue, s *backend.Shards, shard int, d backend.Delivery) wire.Message {
	now := time.Now()
	r := Restore(q, s, shard, &d, now)
	d.Redelivered = r.CarriedFlag
	if s.CarriesOffsets {
		r.Properties.SetHeaders(r.Properties.Headers().With(OffsetHeader, wire.Long(int64(r.Offset))))
	}
	return Pack(q, d, &r.Properties, now)
}

// Pack undoes Restore, for a copy of the message in another queue of ours.
func Pack(q *sharded.Queue, d backend.Delivery, properties *wire.Properties, now time.Time) wire.Message {
	origin.DropCounts(properties)
	q.Carrier().Rewrap(&d.Message, properties, d.Redelivered)
	d.Expiry.Stamp(properties, true, now)
	d.Properties = properties.Append(nil)
	return d.Message
}

// Restored is what Restore found out about a message.
type Restored struct {
	Properties wire.Properties
	// CarriedFlag says that the message was flagged as redelivered before it reached this shard.
	CarriedFlag bool
	// Cycles says that it is a dead letter which may have come round in a cycle of expiries.
	Cycles bool
	// Offset is that of a message from a stream, also one that comes by way of a side queue.
	Offset uint64
}

// Restore undoes what the way through a shard has done to a delivery, and fills in its expiry.
func Restore(q *sharded.Queue, s *backend.Shards, shard int, d *backend.Delivery, now time.Time) (r Restored) {
	properties := &r.Properties
	if d.Undecodable != nil || wire.ParseProperties(d.Properties, properties) != nil {
		return Restored{Offset: d.ID}
	}
	if s.Streamed() {
		r.Offset = d.ID
	} else if s.CarriesOffsets {
		offset, _ := properties.Headers().Integer(OffsetHeader)
		properties.SetHeaders(properties.Headers().Without(OffsetHeader))
		r.Offset, d.Properties = uint64(offset), properties.Append(nil)
	}
	fromInlet := s.External && !d.Copied
	if d.Exchange == s.Names[shard] && !fromInlet {
		d.Exchange = q.Layout().Exchange()
	}
	if origin.MayNeedUnwrap(properties) {
		carrier := q.Carrier()
		deadLetter := fromInlet && carrier.IsDeadLetter(&d.Message, properties)
		if fromInlet {
			d.Receipt = properties.Headers().Text(origin.ReceiptHeader)
		} else {
			d.Expiry = origin.Unstamp(properties)
		}
		var changed bool
		r.CarriedFlag, changed = carrier.Unwrap(&d.Message, properties, fromInlet)
		if s.Backend.Traits().CountsDeliveries || d.Copied {
			changed = origin.DropCounts(properties) || changed
		}
		if changed || d.Expiry.At != 0 {
			d.Properties = properties.Append(nil)
		}
		d.Redelivered = d.Redelivered || r.CarriedFlag
		r.Cycles = deadLetter && carrier.Cycle(properties) != ""
	}
	if d.Expiry.At == 0 {
		d.Expiry = unstampedExpiry(q, s, d, properties, now)
	}
	return r
}

// unstampedExpiry is for a message that no sidecar has published. A queue does not
// tell how long it has held one, so that clock starts when the message is read.
func unstampedExpiry(q *sharded.Queue, s *backend.Shards, d *backend.Delivery, properties *wire.Properties, now time.Time) origin.Expiry {
	ttl := time.Duration(layout.Unlimited)
	if s.RealQueue {
		ttl = q.Settings().TTL
	}
	if ttl == layout.Unlimited && properties[wire.Expiration] == nil || q.Layout().QueueType() == routing.StreamQueue {
		return origin.Expiry{}
	}
	if d.Written != 0 {
		now = time.UnixMilli(d.Written)
	}
	return origin.ExpiryOf(properties, ttl, now)
}

// Identity tells a restored message from others of its shard when it comes through another reader. Side queues store it.
func Identity(s *backend.Shards, d *backend.Delivery) string {
	if s.Streamed() {
		return strconv.FormatUint(d.ID, 10)
	}
	return origin.Fingerprint("", &d.Message)
}
