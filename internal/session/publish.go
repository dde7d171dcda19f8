package session

import (
	"errors"
	"slices"
	"time"
	"unsafe"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/controllog"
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
	// movePoll is how often a publish looks whether the move that it waits for has ended.
	movePoll = 20 * time.Millisecond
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
	// viaInlet lists the queues that the channel's publishes reach by the inlet.
	viaInlet map[*publish.Queue]bool
	// usedBindings is set once the broker has routed one of its publishes by bindings.
	usedBindings bool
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
	// observer is nil unless telemetry follows this publish.
	observer func(stored bool)
}

func (h routeHold) end(stored bool) {
	h.route.Release()
	if h.observer != nil {
		h.observer(stored)
	}
}

func bytesOf(text string) []byte { return unsafe.Slice(unsafe.StringData(text), len(text)) }

// forward sends a whole publish on its way.
func (ch *publisher) forward(p *publishing) {
	properties := &ch.properties
	readable := wire.ParseProperties(p.Properties, properties) == nil
	if readable && origin.Strip(properties) {
		p.Properties = properties.Append(nil)
	}
	route, direct := ch.takeRoute(p, readable)
	switch {
	case !ch.isOpen():
		if route != nil {
			route.Release()
		}
	case !direct:
		if route != nil && route.Generation != nil {
			route.Queue.Counters.Bypassed.Add(1)
		}
		if route != nil && readable {
			if key := route.InletKey(p.Exchange); key != "" {
				addBlindCopy(p, properties, key)
			}
		}
		ch.relayPublish(p.Exchange, p, routeHold{route: route})
	case route.NeedsWriter():
		ch.writeToStream(route, p)
	default:
		shard := ch.place(route, p)
		ch.relayPublish(route.Exchange(shard), p, ch.observed(route, shard, p))
	}
	*properties = wire.Properties{}
}

// place picks the shard of a publish, and starts the clock of one that can expire.
func (ch *publisher) place(route *publish.Route, p *publishing) (shard int) {
	shard = route.Shard(&p.Message, &ch.properties)
	if route.StartClock(&ch.properties) {
		p.Properties = ch.properties.Append(nil)
	}
	return shard
}

// takeRoute holds the publish's route, if it has one. Unless direct is set, the
// publish goes to the exchange that the app named, and the broker takes it into
// the inlet or refuses it in its own words.
func (ch *publisher) takeRoute(p *publishing, readable bool) (route *publish.Route, direct bool) {
	c := ch.conn
	for ch.isOpen() {
		route = c.route(bytesOf(p.Exchange), bytesOf(p.RoutingKey))
		straight := route != nil && route.IsStraight(p.Exchange)
		if !straight && p.Exchange != "" && (route == nil || !route.IsHashed()) {
			ch.keepToBindings()
		}
		if route == nil {
			return nil, false
		}
		if route.Paused() {
			c.await(movePoll, func() bool { return !ch.isOpen() })
			continue
		}
		direct = straight && readable && ch.mayGoDirect(route, p)
		if route.Generation != nil && !direct {
			ch.keepToInlet(route.Queue)
		}
		if route.Hold() {
			return route, direct
		}
		c.watchForAlarm()
		c.registering = true
		err := c.callUnlocked(route.Await)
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

// relayPublish publishes on the app's own channel of the broker.
func (ch *publisher) relayPublish(exchange string, p *publishing, hold routeHold) {
	switch tx := ch.transaction; {
	case tx != nil && !tx.emulated:
		// The commit is the proof of arrival.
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

func (ch *publisher) writeToStream(route *publish.Route, p *publishing) {
	c := ch.conn
	shard, writer := ch.place(route, p), route.Writer()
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
func (ch *publisher) Confirmed(tokens []uint64, err error) {
	ch.conn.mu.Lock()
	defer ch.conn.mu.Unlock()
	ch.confirmed(tokens, err)
}

func (ch *publisher) confirmed(tokens []uint64, err error) {
	c := ch.conn
	for _, token := range tokens {
		if errors.Is(err, backend.ErrGone) && ch.confirms.pending.at(token) != nil {
			ch.confirms.pending.at(token).hold.route.Queue.Repair()
		}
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

// observed makes the hold of a publish to a shard.
func (ch *publisher) observed(route *publish.Route, shard int, p *publishing) routeHold {
	c := ch.conn
	var span observe.Span
	if tracer := c.hooks.Tracer; tracer != nil {
		span = tracer.Publish(observe.Place{VHost: c.vhost.Name, Queue: route.Queue.Name, Shard: shard}, &p.Message)
	}
	timed := c.hooks.ConfirmLatency != nil && ch.published%latencySample == 0
	ch.published++
	if span == nil && !timed {
		return routeHold{route: route}
	}
	started := time.Now()
	return routeHold{route, func(stored bool) {
		if timed && stored {
			c.hooks.ConfirmLatency(c.vhost.Name, route.Queue.Name, time.Since(started))
		}
		if span != nil {
			span.End(map[bool]string{true: "ack", false: "nack"}[stored])
		}
	}}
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
	if l := q.Layout(); ch.usedBindings && l.HasRealQueue() {
		// A refusal closes the channel, as it would over the request itself.
		_ = ch.call(&wire.QueueDeclare{Queue: l.Name, Passive: true}, nil)
	}
}
