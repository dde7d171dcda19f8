package session

import (
	"context"
	"hash/maphash"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/bindings"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/routing"
)

// movePoll is how often a publish looks whether the move that it waits for has ended.
const movePoll = 20 * time.Millisecond

// target is a sharded queue that a publish reaches.
type target struct {
	route *publish.Route
	order *order
	// key is the message's, and hash is 0 when it has no order.
	key   string
	hash  uint64
	shard int
}

// reach says how much is known of where a publish goes.
type reach uint8

const (
	// reachesAny is for a publish that bindings may take to any queue.
	reachesAny reach = iota
	// reachesMore needs the broker, but reaches no sharded queue beside its targets.
	reachesMore
	reachesTargets
)

// plan is where a publish goes, and by which way.
type plan struct {
	reach reach
	way   publish.Way
	// named is the route of the name that the publish is addressed to, if that has one.
	named *publish.Route
	// table is set when the targets were found by bindings.
	table *bindings.Table
	// forced says that the publish could not have gone straight.
	forced bool
}

// planPublish fills in the targets, waits until the publish keeps its key's order, and holds the routes that it needs.
func (ch *publisher) planPublish(p *publishing, readable bool) plan {
	for ch.isOpen() {
		plan, found := ch.findTargets(p, readable)
		if !found {
			continue
		}
		if chosen := ch.chooseWay(p, &plan, readable); !chosen {
			continue
		}
		if held := ch.holdRoutes(&plan); held {
			return plan
		}
	}
	return plan{}
}

// findTargets returns false when it has waited for something, and must be called again.
func (ch *publisher) findTargets(p *publishing, readable bool) (_ plan, found bool) {
	c := ch.conn
	ch.targets = ch.targets[:0]
	route := c.route(bytesOf(p.Exchange), bytesOf(p.RoutingKey))
	watched, copied := c.vhost.Bindings.Exchange(p.Exchange), readable && ch.properties.HasCopies()
	if watched != nil && readable && !copied && route == nil {
		return ch.followBindings(p, watched)
	}
	if route != nil && (route.Paused() || route.AwaitsForwarders() && !ch.hasUncommitted()) {
		c.await(movePoll, func() bool { return !ch.isOpen() })
		return plan{}, false
	}
	result := plan{reach: reachesMore, named: route}
	switch {
	case copied:
		result.reach = reachesAny
	case route != nil && route.IsStraight(p.Exchange):
		result.reach = reachesTargets
	case p.Exchange != "" && (route == nil || !route.IsHashed()):
		result.reach = reachesAny
	}
	if route != nil && route.Generation != nil {
		ch.addTarget(route, p, readable)
	}
	return result, true
}

// followBindings routes a publish to an exchange that a policy names under `from`.
func (ch *publisher) followBindings(p *publishing, watched *bindings.Watched) (_ plan, found bool) {
	c := ch.conn
	table := watched.Table()
	if table == nil {
		return plan{reach: reachesAny}, !c.awaitTable(watched)
	}
	ch.ways.followVersion(c.vhost.Bindings.Version())
	queues, sure := ch.router.Route(table, p.RoutingKey, ch.properties.Headers())
	if !sure {
		return plan{reach: reachesAny}, true
	}
	result := plan{reach: reachesTargets, table: table}
	if len(queues) == 0 {
		result.reach = reachesMore
	}
	for _, name := range queues {
		q := c.vhost.Queue(name)
		if q == nil && !strings.HasPrefix(name, routing.Prefix) || q != nil && q.Layout().Unsharded() {
			result.reach = reachesMore
			continue
		}
		var route *publish.Route
		if q != nil {
			route = q.Publishing.Route()
		}
		if route == nil || route.Generation == nil {
			// It is an internal inlet, or a queue that has no shards for now. Neither has a key to go by.
			ch.targets = ch.targets[:0]
			return plan{reach: reachesAny}, true
		}
		if !slices.Contains(q.From, p.Exchange) {
			result.reach = reachesMore
		}
		if !slices.ContainsFunc(ch.targets, func(t target) bool { return t.route.Queue == route.Queue }) {
			ch.addTarget(route, p, true)
		}
	}
	return result, true
}

// awaitTable reports whether it has waited for the bindings to be read.
func (c *connection) awaitTable(watched *bindings.Watched) bool {
	loading, left := watched.Load()
	if left <= 0 {
		return false
	}
	_ = c.callUnlocked(func(ctx context.Context) error {
		select {
		case <-loading:
		case <-time.After(left):
		case <-ctx.Done():
		}
		return nil
	})
	return true
}

var keySeed = maphash.MakeSeed()

func (ch *publisher) addTarget(route *publish.Route, p *publishing, readable bool) {
	t := target{route: route, order: ch.ways.orderOf(route, ch.properties[wire.Priority])}
	if readable {
		t.key = route.Key(&p.Message, &ch.properties)
	}
	if t.key != "" && route.Queue.Layout().Order != routing.OrderNone {
		t.hash = maphash.String(keySeed, t.key) | 1
	}
	ch.targets = append(ch.targets, t)
}

// holdRoutes holds those of a straight publish's targets, or else the named one. It
// returns false when it has waited for one, and the publish must be planned again.
func (ch *publisher) holdRoutes(plan *plan) bool {
	if !ch.isOpen() {
		return false
	}
	if plan.way != publish.Straight {
		return ch.holdNamed(plan)
	}
	for i, t := range ch.targets {
		if t.route.Hold() {
			continue
		}
		for _, held := range ch.targets[:i] {
			held.route.Release()
		}
		ch.awaitRoute(t.route)
		return false
	}
	return true
}

func (ch *publisher) holdNamed(plan *plan) bool {
	if plan.named == nil {
		return true
	}
	if held := plan.named.Hold(); held {
		return true
	}
	notSharded := ch.awaitRoute(plan.named)
	plan.named = nil
	return notSharded
}

// awaitRoute waits until holding a route is worth another try. It reports whether the
// sidecar's account has no say in this vhost, so that nothing is sharded here.
func (ch *publisher) awaitRoute(route *publish.Route) (notSharded bool) {
	c := ch.conn
	c.watchForAlarm()
	c.registering = true
	err := c.callUnlocked(route.Await)
	c.registering = false
	switch {
	case err == nil, c.vhost.Blocked():
	case route.Queue == nil && controllog.IsPermanent(err):
		return true
	default:
		ch.fail(wire.BasicPublishID, err)
	}
	return false
}
