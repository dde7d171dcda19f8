package proxy

import (
	"slices"
	"strconv"
	"time"
	"unsafe"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/observe"
	"github.com/shardproxy/shardproxy/internal/origin"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// maxUnconfirmed is how many publishes a channel may have on their way.
	maxUnconfirmed = 1 << 16
	// One in this many sharded publishes has its confirm timed.
	latencySample = 16
	// maxExpiration is the broker's limit, ten years in milliseconds.
	maxExpiration = 315_360_000_000
)

// claim keeps a route from being reported as left until a publish is confirmed.
type claim struct {
	route *engine.Route
	// observer is nil unless telemetry follows this publish.
	observer func(stored bool)
}

func (c claim) end(stored bool) {
	if c.route.Release(); c.observer != nil {
		c.observer(stored)
	}
}

func bytesOf(text string) []byte { return unsafe.Slice(unsafe.StringData(text), len(text)) }

// forward sends a whole publish on its way.
func (ch *channel) forward(p *publishing) {
	properties := &ch.properties
	readable := wire.ParseProperties(p.Properties, properties) == nil
	if readable && origin.Strip(properties) {
		p.Properties = properties.Append(nil)
	}
	route, direct := ch.takeRoute(p, readable)
	switch {
	case ch.stopped:
		if route != nil {
			route.Release()
		}
	case !direct:
		if route != nil && route.Generation != nil {
			route.Queue.Bypassed()
		}
		ch.relayPublish(p.Exchange, p, claim{route: route})
	case route.Generation.Backend == routing.Stream:
		ch.writeToStream(route, p)
	default:
		shard := route.Shard(&p.Message, properties)
		ch.relayPublish(route.Exchange(shard), p, ch.observed(route, shard, p))
	}
	*properties = wire.Properties{}
}

// takeRoute holds the publish's route, if it has one. Unless direct is set, the
// publish goes to the broker as it is, which then takes it into the inlet or
// refuses it in its own words.
func (ch *channel) takeRoute(p *publishing, readable bool) (route *engine.Route, direct bool) {
	c := ch.conn
	for !ch.stopped {
		if route = c.route(bytesOf(p.Exchange), bytesOf(p.RoutingKey)); route == nil {
			return nil, false
		}
		direct = readable && route.Generation != nil && ch.mayGoDirect(route, p)
		if route.Hold() {
			return route, direct
		}
		c.watchForAlarm()
		c.registering = true
		err := c.askEngine(route.Await)
		c.registering = false
		switch {
		case err == nil, c.vhost.Blocked():
		case route.Queue == nil && controllog.IsPermanent(err):
			// The sidecar's account has no say in this vhost, so nothing is sharded here.
			return nil, false
		default:
			ch.fail(wire.BasicPublishID, err)
		}
	}
	return nil, false
}

func (ch *channel) mayGoDirect(route *engine.Route, p *publishing) bool {
	headers := ch.properties.Headers()
	if _, copied := headers.Get("CC"); copied {
		return false
	}
	if _, copied := headers.Get("BCC"); copied {
		return false
	}
	in := &ch.incoming
	if version := ch.conn.rights.version; in.cleared != route || in.clearedVersion != version {
		if !ch.conn.mayUse(route) {
			return false
		}
		in.cleared, in.clearedVersion = route, version
	}
	return route.Generation.Backend != routing.Stream || ch.brokerWouldAccept(p)
}

// mayUse checks the user's right to the logical name and, where the publish
// stays on the user's own channel, to the shards' exchanges.
func (c *connection) mayUse(route *engine.Route) bool {
	l := route.Queue.Layout()
	// Only the broker can apply topic permissions, which go by routing key.
	if l.ExchangeType == "topic" || c.rights.slowPath[route.Queue] || c.checkWrite(l.Exchange()) != nil {
		return false
	}
	if route.Generation.Backend == routing.Stream {
		return true
	}
	err := c.checkWrite(route.Exchange(0))
	if wire.HasCode(err, wire.AccessRefused) {
		remember(&c.rights.slowPath, route.Queue, true)
		route.Queue.NoGrant()
		return false
	}
	// A shard that is missing closes the channel, rather than have the inlet take
	// publishes that later ones would overtake.
	return true
}

// brokerWouldAccept makes the checks that the broker skips on the stream protocol.
func (ch *channel) brokerWouldAccept(p *publishing) bool {
	c, properties := ch.conn, &ch.properties
	if expiration := properties[wire.Expiration]; expiration != nil {
		if milliseconds, err := strconv.ParseInt(string(expiration), 10, 64); err != nil || milliseconds < 0 || milliseconds > maxExpiration {
			return false
		}
	}
	if headers := properties.Headers(); len(headers) > 0 && headers.Validate() != nil {
		return false
	}
	// Direct reply-to needs the broker to rewrite the address on the app's channel.
	if string(properties[wire.ReplyTo]) == "amq.rabbitmq.reply-to" {
		return false
	}
	if user := properties[wire.UserID]; user != nil && c.check(right{claimUserID, string(user)}, tryPublish(&p.Message)) != nil {
		return false
	}
	if len(p.Body) > max(alwaysAccepted, c.rights.largestBody) {
		return c.acceptsSize(p)
	}
	return true
}

// acceptsSize tries a body a little larger first, so that growing messages do
// not each cost a probe.
func (c *connection) acceptsSize(p *publishing) bool {
	const worthRoundingUp = 1 << 20
	if size := 2 * len(p.Body); size <= worthRoundingUp && !c.rights.nearSizeLimit {
		larger := wire.Message{Exchange: p.Exchange, Properties: wire.NoProperties, Body: make([]byte, size)}
		if c.onSpareChannel(tryPublish(&larger)) == nil {
			c.rights.largestBody = size
			return true
		}
		c.rights.nearSizeLimit = true
	}
	if c.onSpareChannel(tryPublish(&p.Message)) != nil {
		return false
	}
	c.rights.largestBody = len(p.Body)
	return true
}

// relayPublish publishes on the app's own channel of the broker.
func (ch *channel) relayPublish(exchange string, p *publishing, claim claim) {
	switch tx := ch.transaction; {
	case tx != nil && !tx.emulated:
		// The commit is the proof of arrival.
		if claim.route != nil {
			tx.claims = append(tx.claims, claim)
		}
	case ch.brokerConfirms || claim.route != nil:
		// Only a confirm proves arrival, so an app that uses none gets them unseen.
		ch.startBrokerConfirms()
		ch.confirms.add(claim, true)
	}
	ch.writePublish(exchange, &p.Message, p.mandatory)
}

func (ch *channel) startBrokerConfirms() {
	if !ch.brokerConfirms {
		ch.brokerConfirms = true
		ch.conn.broker.writeMethod(ch.id, &wire.ConfirmSelect{NoWait: true})
	}
}

func (ch *channel) writePublish(exchange string, m *wire.Message, mandatory bool) {
	out := ch.conn.broker.out()
	*out = wire.AppendPublish(*out, ch.id, exchange, m.RoutingKey, mandatory)
	*out = wire.AppendContent(*out, ch.id, m.Properties, m.Body, ch.conn.terms.frameMax)
}

func (ch *channel) writeToStream(route *engine.Route, p *publishing) {
	c := ch.conn
	shard, writer := route.Shard(&p.Message, &ch.properties), route.Writer()
	token := ch.confirms.add(ch.observed(route, shard, p), false)
	if !slices.Contains(c.unflushed, writer) {
		c.unflushed = append(c.unflushed, writer)
	}
	c.watchForAlarm()
	c.mu.Unlock()
	err := writer.Write(c.ctx, shard, &p.Message, &ch.properties, ch, token)
	c.mu.Lock()
	if err != nil {
		ch.confirmed([]uint64{token}, err)
	}
}

// Confirmed implements backend.Confirmer.
func (ch *channel) Confirmed(tokens []uint64, err error) {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	ch.confirmed(tokens, err)
}

func (ch *channel) confirmed(tokens []uint64, err error) {
	c := ch.conn
	for _, token := range tokens {
		ch.confirms.resolve(token, err == nil)
	}
	if err != nil && len(tokens) > 0 && !ch.confirms.knows(tokens[0]) && ch.transaction == nil {
		// An app without confirms has no other way to learn of the loss.
		c.abort(wire.Errorf(wire.InternalError, "shardproxy could not write to a stream: %v", err))
	}
	ch.confirms.report(ch.tellConfirm)
	c.kick(&c.app)
	c.progress.Broadcast()
}

// observed makes the claim of a publish to a shard.
func (ch *channel) observed(route *engine.Route, shard int, p *publishing) claim {
	c := ch.conn
	var span observe.Span
	if tracer := c.hooks.Tracer; tracer != nil {
		span = tracer.Publish(observe.Place{VHost: c.vhost.Name(), Queue: route.Queue.Layout().Name, Shard: shard}, &p.Message)
	}
	timed := c.hooks.ConfirmLatency != nil && ch.published%latencySample == 0
	if ch.published++; span == nil && !timed {
		return claim{route: route}
	}
	started := time.Now()
	return claim{route, func(stored bool) {
		if timed && stored {
			c.hooks.ConfirmLatency(c.vhost.Name(), route.Queue.Layout().Name, time.Since(started))
		}
		if span != nil {
			span.End(map[bool]string{true: "ack", false: "nack"}[stored])
		}
	}}
}

// selectConfirms handles confirm.select.
func (ch *channel) selectConfirms(frame wire.Frame, m *wire.ConfirmSelect) error {
	switch tx := ch.transaction; {
	case tx != nil && tx.emulated:
		return wire.Errorf(wire.PreconditionFailed, "cannot switch from tx to confirm mode")
	case tx == nil:
		ch.brokerConfirms = true
		ch.confirms.show()
	}
	return ch.relay(frame, m.NoWait)
}
