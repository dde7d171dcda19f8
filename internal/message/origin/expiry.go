package origin

import (
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// ExpiryHeader says when a message in a shard expires. It needs no seal: it can
// only shorten the life of the message that bears it.
const ExpiryHeader = routing.HeaderPrefix + "expires"

const (
	fieldAt     = "at"
	fieldAtOnce = "at-once"
	// fieldReplaced says that the expiration property is ours, and
	// fieldExpiration holds the app's, if it gave one.
	fieldReplaced   = "replaced"
	fieldExpiration = "expiration"

	// transitTime is how long a message with a TTL of 0 has to reach a reader.
	transitTime = time.Second
)

// Expiry is when a message expires. The zero value is never.
type Expiry struct {
	// At is in Unix milliseconds.
	At int64
	// AtOnce marks a TTL of 0: the message expires unless a consumer can take it on arrival.
	AtOnce bool
}

// ExpiryOf starts the clock of a message that enters a queue now. A negative
// queueTTL is none.
func ExpiryOf(properties *wire.Properties, queueTTL time.Duration, now time.Time) Expiry {
	ttl := queueTTL
	if expiration := properties[wire.Expiration]; expiration != nil {
		own, valid := ParseExpiration(expiration)
		if valid && (ttl < 0 || own < ttl) {
			ttl = own
		}
	}
	switch {
	case ttl < 0:
		return Expiry{}
	case ttl == 0:
		return Expiry{At: now.Add(transitTime).UnixMilli(), AtOnce: true}
	}
	return Expiry{At: now.Add(ttl).UnixMilli()}
}

// ParseExpiration reads the expiration property, and says whether the broker accepts it.
func ParseExpiration(expiration []byte) (ttl time.Duration, valid bool) {
	// This is the broker's limit, ten years in milliseconds.
	const longest = 315_360_000_000
	milliseconds, err := strconv.ParseInt(string(expiration), 10, 64)
	return time.Duration(milliseconds) * time.Millisecond, err == nil && milliseconds >= 0 && milliseconds <= longest
}

// Passed reports whether the message has expired.
func (e Expiry) Passed(now time.Time) bool { return e.At != 0 && now.UnixMilli() > e.At }

// Remaining is the expiration property that has a queue expire the message on time.
func (e Expiry) Remaining(now time.Time) []byte {
	if e.AtOnce {
		return []byte("0")
	}
	return strconv.AppendInt(nil, max(0, e.At-now.UnixMilli()), 10)
}

// Stamp records the expiry on a message for a shard. With forQueue it also sets
// the expiration property, so that the shard expires the message while nobody reads it.
func (e Expiry) Stamp(properties *wire.Properties, forQueue bool, now time.Time) {
	if e.At == 0 {
		return
	}
	fields := wire.Table{}.Append(fieldAt, wire.Long(e.At))
	if e.AtOnce {
		fields = fields.Append(fieldAtOnce, wire.Bool(true))
	}
	if forQueue {
		fields = fields.Append(fieldReplaced, wire.Bool(true))
		if own := properties[wire.Expiration]; own != nil {
			fields = fields.Append(fieldExpiration, wire.String(string(own)))
		}
		properties[wire.Expiration] = e.Remaining(now)
	}
	properties[wire.Headers] = properties.Headers().With(ExpiryHeader, wire.Nested(fields))
}

// Unstamp undoes Stamp, and returns the expiry that it finds.
func Unstamp(properties *wire.Properties) Expiry {
	stamp, stamped := properties.Headers().Get(ExpiryHeader)
	if !stamped || stamp.Type != 'F' {
		return Expiry{}
	}
	fields := wire.Table(stamp.Data)
	if fields.Flag(fieldReplaced) {
		properties[wire.Expiration] = nil
		if own := []byte(fields.Text(fieldExpiration)); len(own) > 0 && len(own) <= wire.MaxShortString {
			properties[wire.Expiration] = own
		}
	}
	properties.SetHeaders(properties.Headers().Without(ExpiryHeader))
	at, _ := fields.Integer(fieldAt)
	return Expiry{At: at, AtOnce: fields.Flag(fieldAtOnce)}
}
