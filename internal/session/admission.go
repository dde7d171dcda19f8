package session

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/bindings"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
)

const (
	directReplyTo = "amq.rabbitmq.reply-to"
	// headerRoom is more than our own headers take: a message's origin, its expiry and a receipt.
	headerRoom = 768
	// ungrantedMemory is how long new connections take the writer without asking, once a user had no
	// grant on the shards. Each asking leaves an error in the broker's log.
	ungrantedMemory = 10 * time.Minute
)

// mayGoStraight reports whether a publish, whose properties are parsed, may skip the inlet of each target.
func (ch *publisher) mayGoStraight(p *publishing, table *bindings.Table) bool {
	expiration := ch.properties[wire.Expiration]
	if expiration != nil && !isExpiration(expiration) || len(p.Properties)+headerRoom > ch.conn.terms.FrameMax {
		return false
	}
	if allowed := ch.mayWrite(p, table); !allowed {
		return false
	}
	// Direct reply-to needs the broker to rewrite the address on the app's channel.
	if ch.viaWriter && (string(ch.properties[wire.ReplyTo]) == directReplyTo || !ch.brokerWouldAccept(p)) {
		return false
	}
	return !slices.ContainsFunc(ch.targets, func(t target) bool { return !ch.takeRoom(t.route.Queue, len(p.Body)) })
}

// mayWrite checks the user's right to the exchange that the app named, and sets viaWriter.
func (ch *publisher) mayWrite(p *publishing, table *bindings.Table) bool {
	c, route := ch.conn, ch.targets[0].route
	if table != nil {
		ch.cleared, ch.viaWriter = nil, true
		return c.checkPublish(p, table.ChecksRoutingKey()) == nil
	}
	if version := c.rights.version; ch.cleared != route || ch.clearedVersion != version {
		ch.cleared, ch.viaWriter = nil, route.NeedsWriter() || !c.hasGrant(route)
		if c.checkWrite(route.Queue.Layout().Exchange()) != nil {
			return false
		}
		ch.cleared, ch.clearedVersion = route, version
	}
	return true
}

// hasGrant reports whether the user may write to the shards' exchanges, so that its
// publishes can stay on its own channel. The others take the sidecar's writer.
func (c *connection) hasGrant(route *publish.Route) bool {
	q := route.Queue
	had, asked := c.rights.onShards[q]
	if asked && !had || !asked && time.Since(time.UnixMilli(q.UngrantedAt.Load())) < ungrantedMemory {
		remember(&c.rights.onShards, q, false)
		return false
	}
	// A shard that is missing closes the channel.
	has := !wire.HasCode(c.checkWrite(q.Layout().Exchange(), route.Exchange(0)), wire.AccessRefused)
	if !has {
		q.UngrantedAt.Store(time.Now().UnixMilli())
	}
	if had && !has {
		// The writer must not overtake what the app's channels still have on its way.
		c.await(0, func() bool { return !c.hasUnconfirmed() })
	}
	remember(&c.rights.onShards, q, has)
	return has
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
	return len(p.Body) <= max(alwaysAccepted, c.host.largestBody()) || c.acceptsSize(p)
}

func (c *connection) checkUserID(p *publishing, user []byte) error {
	return c.check(right{kind: claimUserID, name: string(user)}, func(spare *channel) error {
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
		c.host.accepted.Store(&acceptedSize{len(body), time.Now()})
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
		if c.checkPublish(p, c.vhost.Bindings.Exchange(p.Exchange) != nil) == nil && ch.brokerWouldAccept(p) {
			return nil
		}
		// The spare channel has no consumer of direct replies.
		ch.properties[wire.ReplyTo] = nil
		probe.Properties = ch.properties.Append(nil)
	}
	return c.onSpareChannel(tryPublish(&probe))
}
