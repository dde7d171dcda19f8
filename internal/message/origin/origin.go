package origin

import (
	"bytes"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/binary"
	"hash"
	"slices"
	"strings"
	"sync"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Header holds a version byte, the seal and a field table.
const Header = routing.HeaderPrefix + "origin"

const (
	version  = 1
	sealSize = 16

	fieldExchange    = "exchange"
	fieldUserID      = "user-id"
	fieldRedelivered = "redelivered"
	fieldHistory     = "history"
	// fieldCounted says that the history already counts the queue's own rejection.
	fieldCounted = "counted"
	// fieldShown says that the history was also left in the message's own headers.
	fieldShown = "shown"
)

// Carrier wraps and unwraps the messages of one sharded queue.
type Carrier struct {
	Secret []byte
	Queue  string
	// Exchange is the one through which apps publish to the queue.
	Exchange string
}

// sealedProperties are those that no broker changes. Sealing them and the body
// keeps a header that was read from a dead letter from vouching for another message.
var sealedProperties = []wire.Property{
	wire.ContentType, wire.ContentEncoding, wire.CorrelationID, wire.ReplyTo, wire.MessageID, wire.Type, wire.AppID,
}

// sealer keeps a keyed hash between messages, since keying one costs more than sealing a small message.
type sealer struct {
	secret, text []byte
	mac          hash.Hash
}

var sealers = sync.Pool{New: func() any { return new(sealer) }}

func (c Carrier) seal(fields wire.Table, properties *wire.Properties, body []byte) [sealSize]byte {
	s := sealers.Get().(*sealer)
	defer sealers.Put(s)
	if s.mac == nil || !bytes.Equal(s.secret, c.Secret) {
		s.secret, s.mac = c.Secret, hmac.New(sha256.New, c.Secret)
	}
	s.text = append(binary.BigEndian.AppendUint32(append(s.text[:0], Header...), uint32(len(fields))), fields...)
	for _, property := range sealedProperties {
		s.text = append(append(s.text, byte(len(properties[property]))), properties[property]...)
	}
	s.mac.Reset()
	s.mac.Write(s.text)
	s.mac.Write(body)
	s.text = s.mac.Sum(s.text[:0])
	return [sealSize]byte(s.text)
}

func (c Carrier) open(properties *wire.Properties, body []byte) wire.Table {
	sealed := sealedIn(properties)
	if len(sealed) < 1+sealSize || sealed[0] != version {
		return nil
	}
	fields := wire.Table(sealed[1+sealSize:])
	if seal := c.seal(fields, properties, body); !hmac.Equal(sealed[1:1+sealSize], seal[:]) {
		return nil
	}
	return fields
}

func isReserved(name []byte) bool { return bytes.HasPrefix(name, []byte(routing.HeaderPrefix)) }

// Strip removes all that only a sidecar may set, and reports whether there was any.
func Strip(properties *wire.Properties) bool {
	pocketed := isPocket(properties[wire.ClusterID])
	if pocketed {
		properties[wire.ClusterID] = nil
	}
	if !properties.Headers().HasPrefixed(routing.HeaderPrefix) {
		return pocketed
	}
	properties.SetHeaders(properties.Headers().Filter(func(name []byte) bool { return !isReserved(name) }))
	return true
}

// Wrap changes the properties so that a sidecar can republish the message, and
// Unwrap can restore it.
func (c Carrier) Wrap(m *wire.Message, properties *wire.Properties, redelivered bool) {
	const usualSize = 64
	c.wrap(m, properties, make(wire.Table, 0, usualSize).Append(fieldRedelivered, wire.Bool(redelivered)))
}

func (c Carrier) wrap(m *wire.Message, properties *wire.Properties, fields wire.Table) {
	fields = fields.Append(fieldExchange, wire.String(m.Exchange))
	if user := properties[wire.UserID]; user != nil {
		fields = fields.Append(fieldUserID, wire.String(string(user)))
		properties[wire.UserID] = nil
	}
	history := properties.Headers().Filter(isHistory)
	if fields.Flag(fieldShown) {
		// The next death replaces these, and until then they are in the headers.
		history = history.Filter(func(name []byte) bool { return !bytes.HasPrefix(name, []byte(lastDeathPrefix)) })
	}
	if len(history) > 0 {
		fields = fields.Append(fieldHistory, wire.Nested(history))
	}
	seal := c.seal(fields, properties, m.Body)
	sealed := slices.Concat([]byte{version}, seal[:], fields)
	headers := properties.Headers().Filter(func(name []byte) bool { return !isHistory(name) && !isReserved(name) })
	properties[wire.Headers] = slices.Grow(headers, 2*len(Header)+len(sealed)).Append(Header, wire.Bytes(sealed))
}

// Unwrap restores a message that was read from a shard or an inlet, and drops
// its reserved headers. On one from an inlet, the broker's exchange stands.
func (c Carrier) Unwrap(m *wire.Message, properties *wire.Properties, fromInlet bool) (redelivered, changed bool) {
	fields := c.open(properties, m.Body)
	changed = Strip(properties)
	if fields != nil && !fromInlet {
		m.Exchange, redelivered = fields.Text(fieldExchange), fields.Flag(fieldRedelivered)
	}
	if user, carried := fields.Get(fieldUserID); carried && properties[wire.UserID] == nil {
		properties[wire.UserID] = user.Data
	}
	if fields != nil {
		// A death in the shard since then belongs to the exchange that was carried.
		c.Exchange = fields.Text(fieldExchange)
	}
	carried, _ := fields.Get(fieldHistory)
	if _, died := properties.Headers().Get(deathsHeader); carried.Data != nil || died && fromInlet {
		properties[wire.Headers] = c.mergeHistory(fields, properties.Headers())
		changed = true
	}
	return redelivered, changed
}

// HasDied reports whether a message was ever dead-lettered.
func HasDied(properties *wire.Properties) bool {
	_, died := properties.Headers().Get(deathsHeader)
	return died
}

// ReceiptHeader asks whoever forwards a message from the inlet to say when a shard has it.
const ReceiptHeader = routing.HeaderPrefix + "receipt"

// MayNeedUnwrap is false for the many messages that Unwrap would leave as they are.
func MayNeedUnwrap(properties *wire.Properties) bool {
	return bytes.Contains(properties.Headers(), []byte("x-")) || properties[wire.ClusterID] != nil
}

// Owns reports whether a name is one of the queue's shards, or their exchanges.
func (c Carrier) Owns(name string) bool {
	rest, found := strings.CutPrefix(name, routing.Stem(c.Queue))
	return found && !strings.Contains(rest, ".")
}

// ReplayForHeader names the one group that a replayed message is for.
const ReplayForHeader = routing.HeaderPrefix + "replay-for"

// Rewrap is Wrap, but keeps the group that a replay is for.
func (c Carrier) Rewrap(m *wire.Message, properties *wire.Properties, redelivered bool) {
	group, addressed := properties.Headers().Get(ReplayForHeader)
	c.Wrap(m, properties, redelivered)
	if addressed {
		properties.SetHeaders(properties.Headers().Append(ReplayForHeader, group))
	}
}

// IsForAnotherGroup reports whether a message is a replay that this group has had already.
func IsForAnotherGroup(m *wire.Message, group string) bool {
	if !bytes.Contains(m.Properties, []byte(ReplayForHeader)) {
		return false
	}
	addressee, addressed := m.Parsed().Headers().Get(ReplayForHeader)
	return addressed && string(addressee.Data) != group
}
