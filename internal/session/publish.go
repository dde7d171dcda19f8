package session

import (
	"errors"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/bindings"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/support/observe"
)

const (
	// maxUnconfirmed is how many publishes a channel may have on their way.
	maxUnconfirmed = 1 << 16
	// One in this many sharded publishes has its confirm timed.
	latencySample = 16
)

// publisher is the part of a channel that takes the app's publishes.
type publisher struct {
	*channel
	incoming incoming
	// current and properties are the publish in hand, kept here to save allocations.
	current    publishing
	properties wire.Properties
	published  uint64
	confirms   confirms
	// brokerConfirms is set once the broker's channel is in confirm mode.
	brokerConfirms bool
	transaction    *transaction

	// targets lists the sharded queues of the publish in hand.
	targets []target
	router  bindings.Router
	ways    ways
	// cleared is the route that the user's rights were last checked for. With viaWriter,
	// straight publishes take the sidecar's writer, and not the app's own channel.
	cleared        *publish.Route
	clearedVersion uint64
	viaWriter      bool
}

func (ch *publisher) discardAll() {
	ch.discardIncoming()
	if ch.transaction != nil {
		ch.transaction.discard(ch.conn)
	}
}

func (ch *publisher) tellConfirm(settle wire.Settle) {
	if ch.state != channelClosed {
		out := ch.out()
		*out = settle.Append(*out, ch.id)
	}
}

// routeHold keeps a route from being reported as left until a publish is confirmed.
type routeHold struct {
	route *publish.Route
	// straight is set for a publish to a shard, and key is then its target's hash.
	straight bool
	key      uint64
	// others are the holds of the same publish on further queues.
	others []routeHold
	// observer is nil unless telemetry follows this publish.
	observer func(stored bool)
}

func (h routeHold) end(stored bool) {
	h.route.Release()
	if h.observer != nil {
		h.observer(stored)
	}
	for _, other := range h.others {
		other.end(stored)
	}
}

// forward sends a whole publish on its way.
func (ch *publisher) forward(p *publishing) {
	properties := &ch.properties
	readable := wire.ParseProperties(p.Properties, properties) == nil
	if readable && origin.Strip(properties) {
		p.Properties = properties.Append(nil)
	}
	switch plan := ch.planPublish(p, readable); {
	case !ch.isOpen():
	case plan.way != publish.Straight:
		ch.sendToBroker(p, plan, readable)
	case ch.viaWriter:
		ch.sendByWriters(p)
	default:
		t := &ch.targets[0]
		shard := t.route.Shard(t.key)
		t.route.Pack(&p.Message, properties, false)
		ch.relayPublish(t.route.Exchange(shard), p, ch.straightHold(t, shard, p))
	}
	clear(ch.targets)
	*properties = wire.Properties{}
}

// sendToBroker leaves a publish to the exchange that the app named. The broker
// takes it into the inlets of its targets, or refuses it in its own words.
func (ch *publisher) sendToBroker(p *publishing, plan plan, readable bool) {
	ch.noteInlet(p, plan)
	if plan.named != nil && readable {
		if key := plan.named.InletKey(p.Exchange); key != "" {
			addBlindCopy(p, &ch.properties, key)
		}
	}
	ch.relayPublish(p.Exchange, p, routeHold{route: plan.named})
}

// relayPublish publishes on the app's own channel of the broker.
func (ch *publisher) relayPublish(exchange string, p *publishing, hold routeHold) {
	switch tx := ch.transaction; {
	case tx != nil && !tx.emulated:
		// The commit is the proof of arrival.
		tx.uncommitted = true
		if hold.route != nil {
			tx.holds = append(tx.holds, hold)
		}
	case ch.brokerConfirms || hold.route != nil:
		// Only a confirm proves arrival, so an app that uses none gets them unseen.
		ch.startBrokerConfirms()
		ch.confirms.add(hold, true)
	}
	ch.writePublish(exchange, &p.Message, p.mandatory)
}

func (ch *publisher) startBrokerConfirms() {
	if !ch.brokerConfirms {
		ch.brokerConfirms = true
		ch.conn.broker.writeMethod(ch.id, &wire.ConfirmSelect{NoWait: true})
	}
}

func (ch *publisher) writePublish(exchange string, m *wire.Message, mandatory bool) {
	out := ch.conn.broker.out()
	*out = wire.AppendPublish(*out, ch.id, exchange, m.RoutingKey, mandatory)
	*out = wire.AppendContent(*out, ch.id, m.Properties, m.Body, ch.conn.terms.FrameMax)
}

// sendByWriters publishes with the sidecar's account. The app gets one confirm, when every target has the message.
func (ch *publisher) sendByWriters(p *publishing) {
	c := ch.conn
	var hold routeHold
	for i := range ch.targets {
		t := &ch.targets[i]
		t.shard = t.route.Shard(t.key)
		if own := ch.straightHold(t, t.shard, p); i == 0 {
			hold = own
		} else {
			hold.others = append(hold.others, own)
		}
	}
	token := ch.confirms.add(hold, false)
	c.watchForAlarm()
	for i, t := range ch.targets {
		message, properties, writer := &p.Message, &ch.properties, t.route.Writer()
		if i < len(ch.targets)-1 {
			message, properties = new(*message), new(*properties)
		}
		if !slices.Contains(c.unflushed, writer) {
			c.unflushed = append(c.unflushed, writer)
		}
		c.mu.Unlock()
		t.route.Pack(message, properties, true)
		err := writer.Write(c.ctx, t.shard, message, properties, ch, token)
		c.mu.Lock()
		if err != nil {
			ch.confirmed([]uint64{token}, err)
		}
	}
}

// Confirmed implements backend.Confirmer.
func (ch *publisher) Confirmed(tokens []uint64, err error) {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	ch.confirmed(tokens, err)
}

func (ch *publisher) confirmed(tokens []uint64, err error) {
	for _, token := range tokens {
		if p := ch.confirms.pending.at(token); p != nil && (errors.Is(err, backend.ErrGone) || errors.Is(err, backend.ErrUnroutable)) {
			for _, hold := range append(p.hold.others, p.hold) {
				hold.route.Queue.Repair()
			}
		}
		ch.confirms.resolve(token, err == nil)
	}
	if len(tokens) > 0 {
		ch.reportVerdicts(tokens[0], err)
	}
}

// doubt holds back the confirm of a publish that a layout change may have left behind, until the control log has told.
func (ch *publisher) doubt(token uint64, hold *routeHold) (taken bool) {
	isInDoubt := func(h routeHold) bool { return !h.route.IsSurelyInTime() }
	if !isInDoubt(*hold) && !slices.ContainsFunc(hold.others, isInDoubt) {
		return false
	}
	routes := []*publish.Route{hold.route}
	for _, other := range hold.others {
		routes = append(routes, other.route)
	}
	publish.Verify(routes, func(err error) {
		ch.conn.mu.Lock()
		defer ch.conn.mu.Unlock()
		ch.confirms.conclude(token, err == nil)
		ch.reportVerdicts(token, err)
	})
	return true
}

// reportVerdicts follows the verdicts on some publishes, from this one on.
func (ch *publisher) reportVerdicts(first uint64, err error) {
	c := ch.conn
	if err != nil && !ch.confirms.knows(first) && ch.transaction == nil {
		// An app without confirms has no other way to learn of the loss.
		c.abort(wire.Errorf(wire.InternalError, "shardproxy could not write to a shard: %v", err))
	}
	ch.confirms.report(ch.tellConfirm)
	c.kick(&c.app)
	c.progress.Broadcast()
}

// straightHold makes the hold of a publish to a shard.
func (ch *publisher) straightHold(t *target, shard int, p *publishing) routeHold {
	c, route := ch.conn, t.route
	hold := routeHold{route: route, straight: true, key: t.hash}
	t.order.straightBy, ch.ways.wentStraight = route, true
	route.Queue.Counters.Straight.Add(1)
	var span observe.Span
	if tracer := c.hooks.Tracer; tracer != nil {
		span = tracer.Publish(observe.Place{VHost: c.vhost.Name, Queue: route.Queue.Name, Shard: shard}, &p.Message)
	}
	timed := c.hooks.ConfirmLatency != nil && ch.published%latencySample == 0
	ch.published++
	if span == nil && !timed {
		return hold
	}
	started := time.Now()
	hold.observer = func(stored bool) {
		if timed && stored {
			c.hooks.ConfirmLatency(c.vhost.Name, route.Queue.Name, time.Since(started))
		}
		if span != nil {
			span.End(map[bool]string{true: "ack", false: "nack"}[stored])
		}
	}
	return hold
}

// selectConfirms handles confirm.select.
func (ch *publisher) selectConfirms(frame wire.Frame, m *wire.ConfirmSelect) error {
	switch tx := ch.transaction; {
	case tx != nil && tx.emulated:
		return wire.Errorf(wire.PreconditionFailed, "cannot switch from tx to confirm mode")
	case tx == nil:
		ch.brokerConfirms = true
		ch.confirms.show()
	}
	return ch.relay(frame, m.NoWait)
}

// awaitPublishes lets a count or a purge see what the channel has published.
func (ch *publisher) awaitPublishes() {
	ch.conn.await(confirmTimeout, func() bool { return ch.confirms.holding == 0 })
}

// awaitArrivals is awaitPublishes for a request that the broker will not see. A publish
// that bindings route has no confirm to wait for, but the real queue takes it before it answers.
func (ch *publisher) awaitArrivals(q *control.Queue) {
	ch.awaitPublishes()
	if l := q.Layout(); ch.ways.viaBroker > 0 && l.HasRealQueue() {
		// A refusal closes the channel, as it would over the request itself.
		_ = ch.call(&wire.QueueDeclare{Queue: l.Name, Passive: true}, nil)
	}
}
