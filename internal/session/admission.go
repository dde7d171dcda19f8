package session

import (
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
)

const (
	directReplyTo = "amq.rabbitmq.reply-to"
	// stampRoom is more than the header takes that says when a message expires.
	stampRoom = 128
)

// mayGoDirect reports whether a publish, whose properties are parsed, may skip the inlet.
func (ch *publisher) mayGoDirect(route *publish.Route, p *publishing) bool {
	headers := ch.properties.Headers()
	_, copied := headers.Get("CC")
	_, blindCopied := headers.Get("BCC")
	if copied || blindCopied || ch.viaInlet[route.Queue] || ch.usedBindings {
		return false
	}
	if expiration := ch.properties[wire.Expiration]; expiration != nil && !isExpiration(expiration) || len(p.Properties)+stampRoom > ch.conn.terms.FrameMax {
		return false
	}
	in := &ch.incoming
	if version := ch.conn.rights.version; in.cleared != route || in.clearedVersion != version {
		if !ch.conn.mayUse(route) {
			return false
		}
		in.cleared, in.clearedVersion = route, version
	}
	// Direct reply-to needs the broker to rewrite the address on the app's channel.
	if route.NeedsWriter() && (string(ch.properties[wire.ReplyTo]) == directReplyTo || !ch.brokerWouldAccept(p)) {
		return false
	}
	return ch.takeRoom(route.Queue, len(p.Body))
}

func isExpiration(property []byte) bool {
	_, valid := origin.ParseExpiration(property)
	return valid
}

// takeRoom reports whether the queue's length limit lets a publish pass the real queue by.
func (ch *publisher) takeRoom(q *publish.Queue, body int) bool {
	taken, worthCounting := q.Room.Take(body)
	if worthCounting {
		ch.awaitPublishes()
		if ch.conn.callUnlocked(q.Room.Count) == nil {
			taken, _ = q.Room.Take(body)
		}
	}
	return taken
}

// keepToBindings keeps a channel's order when it publishes to an exchange. Bindings
// may take that message to any sharded queue's inlet, so the earlier publishes
// arrive first, and the later ones take the inlets too.
func (ch *publisher) keepToBindings() {
	if !ch.usedBindings {
		ch.usedBindings = true
		ch.conn.await(0, func() bool { return ch.confirms.holding == 0 || !ch.isOpen() })
	}
}

// keepToInlet keeps a channel's order when one of its publishes must take the
// inlet: the earlier ones arrive first, and the later ones go the same way.
func (ch *publisher) keepToInlet(q *publish.Queue) {
	if !ch.viaInlet[q] {
		remember(&ch.viaInlet, q, true)
		ch.conn.await(0, func() bool { return ch.confirms.holding == 0 || !ch.isOpen() })
	}
}

// mayUse checks the user's right to the logical name and, where the publish
// stays on the user's own channel, to the shards' exchanges.
func (c *connection) mayUse(route *publish.Route) bool {
	if c.rights.slowPath[route.Queue] || c.checkWrite(route.Queue.Layout().Exchange()) != nil {
		return false
	}
	if route.NeedsWriter() {
		return true
	}
	err := c.checkWrite(route.Exchange(0))
	if wire.HasCode(err, wire.AccessRefused) {
		remember(&c.rights.slowPath, route.Queue, true)
		route.Queue.NoGrant(c.ctx)
		return false
	}
	// A shard that is missing closes the channel, rather than have the inlet take
	// publishes that later ones would overtake.
	return true
}

// brokerWouldAccept makes the broker's checks of a message that it will not see,
// or not yet.
func (ch *publisher) brokerWouldAccept(p *publishing) bool {
	c, properties := ch.conn, &ch.properties
	if expiration := properties[wire.Expiration]; expiration != nil && !isExpiration(expiration) {
		return false
	}
	if headers := properties.Headers(); len(headers) > 0 && headers.Validate() != nil {
		return false
	}
	if user := properties[wire.UserID]; user != nil && c.checkUserID(p, user) != nil {
		return false
	}
	return len(p.Body) <= max(alwaysAccepted, c.rights.largestBody) || c.acceptsSize(p)
}

func (c *connection) checkUserID(p *publishing, user []byte) error {
	return c.check(right{claimUserID, string(user)}, func(spare *channel) error {
		claimed := wire.Properties{wire.UserID: user}
		return tryPublish(&wire.Message{Exchange: p.Exchange, RoutingKey: p.RoutingKey, Properties: claimed.Append(nil)})(spare)
	})
}

// acceptsSize tries a body a little larger first, so that growing messages do
// not each cost a probe.
func (c *connection) acceptsSize(p *publishing) bool {
	const worthRoundingUp = 1 << 20
	accepts := func(body []byte) bool {
		probe := wire.Message{Exchange: p.Exchange, RoutingKey: p.RoutingKey, Properties: wire.NoProperties, Body: body}
		if c.onSpareChannel(tryPublish(&probe)) != nil {
			return false
		}
		c.rights.largestBody = len(body)
		return true
	}
	if size := 2 * len(p.Body); size <= worthRoundingUp && !c.rights.nearSizeLimit {
		if accepts(make([]byte, size)) {
			return true
		}
		c.rights.nearSizeLimit = true
	}
	return accepts(p.Body)
}

// vet returns the broker's refusal of a publish that waits for a commit, so
// that no part of a transaction is applied before a mistake in it shows.
func (ch *publisher) vet(p *publishing) error {
	c, probe := ch.conn, p.Message
	defer func() { ch.properties = wire.Properties{} }()
	if wire.ParseProperties(p.Properties, &ch.properties) == nil {
		if c.checkWrite(p.Exchange) == nil && ch.brokerWouldAccept(p) {
			return nil
		}
		// The spare channel has no consumer of direct replies.
		ch.properties[wire.ReplyTo] = nil
		probe.Properties = ch.properties.Append(nil)
	}
	return c.onSpareChannel(tryPublish(&probe))
}
