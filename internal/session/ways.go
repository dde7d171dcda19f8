package session

import (
	"bytes"
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
)

// ways keeps a channel's order of each key, whether its publishes go straight or through an inlet; see publish.Order.
type ways struct {
	orders map[orderKey]*order
	// viaBroker numbers the publishes that the broker has routed.
	viaBroker uint64
	// unknown is the latest of those that may have reached any queue, and byTable the latest
	// that a table followed, under that version of the bindings.
	unknown, byTable, version uint64
	// wentStraight says that a straight publish has come after the unknown one.
	wentStraight bool
}

// orderKey has the priority, since an inlet keeps its order only within one.
type orderKey struct {
	queue    *publish.Queue
	priority uint8
}

type order struct {
	publish.Order
	// route is the latest that was looked up, and straightBy the latest that was taken.
	route, straightBy *publish.Route
}

func (w *ways) orderOf(route *publish.Route, priority []byte) *order {
	key := orderKey{queue: route.Queue}
	if len(priority) > 0 {
		key.priority = priority[0]
	}
	o := w.orders[key]
	if o == nil {
		if len(w.orders) >= maxRemembered {
			// The table is about to start afresh.
			w.unknown = w.viaBroker
		}
		o = &order{route: route}
		remember(&w.orders, key, o)
	}
	if o.route != route {
		o.route = route
		o.Rekeyed()
	}
	o.Unknown(w.unknown)
	return o
}

// followVersion covers a binding that the broker had before the table did.
func (w *ways) followVersion(version uint64) {
	if version != w.version {
		w.version, w.unknown = version, max(w.unknown, w.byTable)
	}
}

// chooseWay fills in the plan's way. It returns false when it has waited for a receipt, and the publish must be planned again.
func (ch *publisher) chooseWay(p *publishing, plan *plan, readable bool) bool {
	takingOver := slices.ContainsFunc(ch.targets, func(t target) bool { return t.route.AwaitsRealQueue() })
	plan.forced = plan.reach != reachesTargets || !readable || takingOver || !ch.mayGoStraight(p, plan.table)
	if plan.forced {
		plan.way = publish.FollowInlet
	}
	var awaited *order
	for i := range ch.targets {
		t := &ch.targets[i]
		isClear := t.hash == 0 || t.order.IsClear(t.hash)
		if isClear || plan.forced {
			continue
		}
		awaited, plan.way = t.order, max(plan.way, t.order.Behind(t.hash, time.Now()))
	}
	if plan.way == publish.AwaitReceipt && !ch.hasUncommitted() {
		ch.conn.await(publish.ReceiptPatience, func() bool { return !awaited.IsWaiting() || !ch.isOpen() })
		return false
	}
	if plan.way != publish.Straight {
		ch.awaitStraight(plan.reach)
	}
	return true
}

// hasUncommitted reports whether the broker holds publishes back for a commit, so that waiting for them is no use.
func (ch *publisher) hasUncommitted() bool {
	return ch.transaction != nil && ch.transaction.uncommitted
}

// leaveToBindings is for a publish that passes unseen, and so may reach any inlet.
func (ch *publisher) leaveToBindings() {
	ch.awaitStraight(reachesAny)
	ch.ways.viaBroker++
	ch.ways.unknown = ch.ways.viaBroker
}

// passHeader looks at the content header of a publish that passes unseen. A CC or
// BCC header can take it to any queue, also through the default exchange.
func (ch *publisher) passHeader(frame wire.Frame) {
	if !bytes.Contains(frame.Payload(), []byte("CC")) {
		return
	}
	var properties wire.Properties
	_, encoded, err := wire.ParseContentHeader(frame)
	if cmp.Or(err, wire.ParseProperties(encoded, &properties)) == nil && properties.HasCopies() {
		ch.leaveToBindings()
	}
}

// awaitStraight lets the straight publishes arrive that one through the inlets could overtake.
func (ch *publisher) awaitStraight(reach reach) {
	await := func(conflicts func(*routeHold) bool) {
		ch.conn.await(0, func() bool { return !ch.confirms.hasStraight(conflicts) || !ch.isOpen() })
	}
	if reach == reachesAny {
		if ch.ways.wentStraight {
			ch.ways.wentStraight = false
			await(func(*routeHold) bool { return true })
			for _, o := range ch.ways.orders {
				ch.awaitForwarders(o)
			}
		}
		return
	}
	for _, t := range ch.targets {
		if t.hash != 0 && !t.order.LastTookInlet(t.hash) {
			await(func(h *routeHold) bool {
				return h.route.Queue == t.route.Queue && (h.key == t.hash || h.route != t.route)
			})
			ch.awaitForwarders(t.order)
		}
	}
}

// awaitForwarders follows straight publishes to a new generation. A forwarder that has
// yet to learn of it would put the next publish into the old one, which is read first.
func (ch *publisher) awaitForwarders(o *order) {
	if route := o.straightBy; route != nil && !route.IsKnownToAll() && !ch.hasUncommitted() {
		// After a minute the publish goes ahead, as the writer that it waits for is not forwarding either.
		_ = ch.conn.callUnlocked(func(ctx context.Context) error {
			return ch.conn.vhost.Await(ctx, func(*layout.State) bool { return route.IsKnownToAll() })
		})
	}
}

// noteInlet takes note of a publish that the broker is to route, and has it ask for a receipt if that is due.
func (ch *publisher) noteInlet(p *publishing, plan plan) {
	c, w := ch.conn, &ch.ways
	w.viaBroker++
	number := w.viaBroker
	if plan.reach == reachesAny {
		w.unknown = number
	} else if plan.table != nil {
		w.byTable = number
	}
	asks := plan.way != publish.FollowInlet
	for _, t := range ch.targets {
		t.route.Queue.Counters.Bypassed.Add(1)
		if t.hash != 0 {
			t.order.TookInlet(t.hash, number, plan.forced)
		}
		asks = asks && t.route.MayAskReceipt(&ch.properties)
	}
	if !asks {
		return
	}
	receipt := publish.NewReceipt(c.vhost.VHost, &p.Message, &ch.properties)
	for _, t := range ch.targets {
		t.order.Asked(number, time.Now())
		receipt.Expect(t.route, func(sameGeneration bool) {
			c.mu.Lock()
			defer c.mu.Unlock()
			t.order.Answered(number, sameGeneration)
			c.progress.Broadcast()
		})
	}
}
