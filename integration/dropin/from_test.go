package dropin_test

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// fromPolicies has the queues "orders" and "orders2" skip the inlet, and shards "audit" with no `from`.
const fromPolicies = `
- {queue: "^orders", key: "header:key", shards: 3, backend: %[1]s, order: key, from: [x0, x1, amq.topic]}
- {queue: audit, key: "header:key", shards: 2, backend: %[1]s, order: key}`

func withFrom(s *site) { s.policies = fromPolicies }

// newFromSite binds "orders" to amq.topic.
func newFromSite(t *testing.T, backend string) (*site, *client) {
	s := newSite(t, backend, withFrom)
	app := s.app()
	s.declareSharded(app, "orders", nil)
	app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "order.#"})
	return s, app
}

// awaitStraight publishes until a message goes straight to its shard, and returns the number after the last.
func (s *site) awaitStraight(publisher *client, number int) int {
	s.Helper()
	before := s.status("orders").Inflow.Straight
	rig.Eventually(s, "a publish skips the inlet", func() bool {
		publisher.publishConfirmed(series("amq.topic", "order.new", 4, number, number+8)...)
		number += 8
		return s.status("orders").Inflow.Straight > before
	})
	return number
}

func TestAQuietQueueLeavesTheHotTrafficStraight(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"classic", "quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			s, app := newFromSite(t, backend)
			s.declareSharded(app, "audit", nil)
			app.declare("plain", nil)
			app.must(&wire.QueueBind{Queue: "audit", Exchange: "amq.topic", RoutingKey: "user.*"})
			app.must(&wire.QueueBind{Queue: "plain", Exchange: "amq.topic", RoutingKey: "*.cancelled"})
			// The first sidecar forwards, so receipts must cross to the second. With no gossip, the inlet stays there.
			s.direct().publishConfirmed(keyed("", "orders", "first", 0))
			rig.Eventually(t, "the inlet is forwarded", func() bool { return s.status("orders").InletForwarded == 1 })
			s.sidecar = s.startSidecar(map[string]any{"gossip": "off"})
			publisher := connect(t, s.sidecar.URLAs(s.vhost.NewUser(s, "", `^amq\.topic$`, "")))

			const burst, rare = 500, 50
			first, total := s.awaitStraight(publisher, 0), 0
			// A receipt that is late on a busy machine sends the rest of a burst through the inlet.
			rig.Eventually(t, "most of a burst goes straight", func() bool {
				before := s.status("orders").Inflow.Straight
				var messages []wire.Message
				for number := first + total; number < first+total+burst; number++ {
					routingKey := cmp.Or(map[int]string{0: "order.cancelled", 7: "user.new"}[number%rare], "order.new")
					messages = append(messages, keyed("amq.topic", routingKey, fmt.Sprint("k", number%3), number))
				}
				publisher.publishConfirmed(messages...)
				total += burst
				return s.status("orders").Inflow.Straight-before > burst/2
			})
			for queue, count := range map[string]int{"orders": 1 + first + total - total/rare, "audit": total / rare, "plain": total / rare} {
				reader := connect(t, app.url)
				reader.consume(queue)
				got := reader.work(count)
				checkOrder(t, got)
				reader.awaitCounts(queue, 0, 1)
				if last := got[len(got)-1]; last.Exchange != "amq.topic" || strings.Contains(string(last.Properties), "shardproxy") || len(reader.deliveries) > 0 {
					t.Errorf("%s got %d more, and last %+v", queue, len(reader.deliveries), last)
				}
			}
		})
	}
}

func TestABindHasReachedEverySidecarWhenItIsAnswered(t *testing.T) {
	t.Parallel()
	s, publisher := newFromSite(t, "classic")
	// This sidecar has no policy, and no gossip.
	binder := connect(t, rig.StartSidecar(t, s.vhost, rig.SidecarOptions{Settings: map[string]any{"gossip": "off"}}).URL())
	binder.declare("plain", nil)
	binder.must(&wire.ExchangeDeclare{Exchange: "copies", Type: "fanout"})
	binder.must(&wire.QueueBind{Queue: "plain", Exchange: "copies"})
	number, copies, returns := s.awaitStraight(publisher, 0), uint32(0), 0
	binder.inspect("orders")
	step := func(change wire.Method, copied, returned bool) {
		t.Helper()
		binder.must(change)
		publisher.publishConfirmed(keyed("amq.topic", "order.new", "k", number))
		number++
		if copied {
			copies++
		}
		if returned {
			returns++
		}
		if got := binder.inspect("plain").Messages; got != copies || len(publisher.returns) != returns {
			t.Fatalf("after %T%+v there are %d copies and %d returns, want %d and %d", change, change, got, len(publisher.returns), copies, returns)
		}
	}
	for range 3 {
		step(&wire.QueueBind{Queue: "plain", Exchange: "amq.topic", RoutingKey: "#"}, true, false)
		step(&wire.QueueUnbind{Queue: "plain", Exchange: "amq.topic", RoutingKey: "#"}, false, false)
		step(&wire.ExchangeBind{Destination: "copies", Source: "amq.topic", RoutingKey: "*.new"}, true, false)
		step(&wire.ExchangeUnbind{Destination: "copies", Source: "amq.topic", RoutingKey: "*.new"}, false, false)
		step(&wire.QueueUnbind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "order.#"}, false, true)
		step(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "order.#"}, false, false)
		number = s.awaitStraight(publisher, number)
	}
	publisher.consume("orders")
	checkOrder(t, publisher.work(number-returns))

	s.direct().must(&wire.QueueBind{Queue: "plain", Exchange: "amq.topic", RoutingKey: "#"})
	rig.Eventually(t, "a bind past the sidecars is noticed", func() bool {
		publisher.publishConfirmed(keyed("amq.topic", "order.new", "k", number))
		return binder.inspect("plain").Messages > copies
	})
}

func TestOrderHoldsWhileTheBindingsCannotBeRead(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s, _ := newFromSite(t, "quorum")
	s.sidecar.Kill()
	api := rig.NewRelay(t, strings.TrimPrefix(s.vhost.Broker.ManagementURL, "http://"))
	s.sidecar = s.startSidecar(map[string]any{"management": "http://" + api.Addr()})
	var history traffic.History
	history.Consume(t, s.sidecar.Dial(t), traffic.ConsumerOptions{Queue: "orders"})
	publisher := history.NewPublisher(t, s.sidecar.Dial(t), traffic.PublisherOptions{Exchange: "amq.topic", Queue: "order.new", Keys: 4})
	stop := publisher.Start(t, 500)
	awaitMore := func(what string, count func(status.Inflow) uint64) {
		before := count(s.status("orders").Inflow)
		rig.Eventually(t, what, func() bool { return count(s.status("orders").Inflow) > before+100 })
	}
	awaitMore("publishes go straight", func(i status.Inflow) uint64 { return i.Straight })
	api.Refuse()
	awaitMore("publishes take the inlet", func(i status.Inflow) uint64 { return i.ViaInlet })
	s.awaitProblem("bindings-unknown", "orders", "amq.topic")
	api.Heal()
	awaitMore("publishes go straight again", func(i status.Inflow) uint64 { return i.Straight })
	rig.Check(t, "publish", stop())
	history.AwaitAll(t)
	history.Check(t)
	if cause := s.problem("bindings-unknown", "orders"); cause != "" {
		t.Errorf("the problem stays: %s", cause)
	}
}

func TestTopicPermissionsHoldOnTheStraightWay(t *testing.T) {
	t.Parallel()
	s, app := newFromSite(t, "classic")
	user := s.vhost.NewUser(s, "", `^amq\.topic$`, "")
	rig.Check(t, "set topic permissions", rig.Done(s.vhost.Management.UpdateTopicPermissionsIn(s.vhost.Name, user.Name,
		rabbithole.TopicPermissions{Exchange: "amq.topic", Write: `^order\.(?!secret)`, Read: ".*"})))
	publisher := connect(t, s.sidecar.URLAs(user))
	sent := s.awaitStraight(publisher, 0)
	var messages []wire.Message
	for ; len(messages) < 200; sent++ {
		messages = append(messages, keyed("amq.topic", fmt.Sprint("order.", sent), "k", sent, with(wire.UserID, user.Name)))
	}
	publisher.publishConfirmed(messages...)

	var reasons []wire.Error
	for _, c := range []*client{connect(t, s.vhost.URLAs(user)), connect(t, s.sidecar.URLAs(user))} {
		c.publish(keyed("amq.topic", "order.secret", "k", sent))
		reasons = append(reasons, c.refused(wire.AccessRefused))
	}
	if reasons[0] != reasons[1] {
		t.Errorf("the broker says %v, and the sidecar %v", reasons[0], reasons[1])
	}
	app.awaitCounts("orders", uint32(sent), 0)
	app.consume("orders")
	got := app.work(sent)
	checkOrder(t, got)
	if !slices.ContainsFunc(got, func(d delivery) bool { return string(d.property(wire.UserID)) == user.Name }) {
		t.Error("no delivery has its user_id")
	}
}

func TestStatusPrintsTheLineThatEndsTheInletsTraffic(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s, app := newFromSite(t, "classic")
	app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.direct", RoutingKey: "new"})
	app.publishConfirmed(series("", "orders", 4, 0, 30)...)
	app.publishConfirmed(series("amq.direct", "new", 4, 30, 40)...)
	rig.Eventually(t, "the status has the share and the line", func() bool {
		text := rig.CLI(t, "status", "--admin", s.sidecar.AdminAddress)
		return strings.Contains(text, "Inlet: 25% of") && strings.Contains(text, `from: ["amq.direct", "amq.topic", "x0", "x1"]`)
	})
}
