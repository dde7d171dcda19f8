package dropin_test

import (
	"fmt"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// Reporting a user with no grant on the shards once took the queue's lock under the
// connection's, while deliveries take them the other way round.
func TestUserWithFewRightsConsumesAndPublishesOnOneChannel(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		s.declareSharded(s.app(), "orders", nil)
		var history traffic.History
		stop := history.NewPublisher(s, s.sidecar.Dial(s), traffic.PublisherOptions{Queue: "orders"}).Start(s, 2000)
		user := s.vhost.NewUser(s, "^orders$", `^(orders|amq\.default)$`, "^orders$")
		for range 30 {
			app := connect(s.T, s.sidecar.URLAs(user))
			app.must(&wire.BasicQos{PrefetchCount: 1000})
			app.consume("orders")
			app.work(30)
			app.publishMany("", "orders", 1)
			app.hangUp()
		}
		rig.Check(s, "publish", stop())
		_, err := s.sidecar.Get("/healthz")
		rig.Check(s, "ask for the health", err)
	})
}

func TestUnfinishedPublishesShareOneLimit(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	s.restartWith("", map[string]any{"memory": "40MiB"})
	app := s.app()
	s.declareSharded(app, "orders", nil)
	begin := func(c *client, size int) {
		frames := wire.AppendPublish(nil, clientChannel, "", "orders", false)
		c.write(wire.AppendContentHeader(frames, clientChannel, wire.NoProperties, uint64(size)))
	}
	oversized := s.app()
	begin(oversized, 21<<20)
	if oversized.reply(); oversized.refusal.Code != wire.PreconditionFailed || !strings.Contains(oversized.refusal.Text, "memory") {
		t.Fatalf("an oversized header gets %v", oversized.refusal)
	}

	// Two transactions of 8 MiB leave no room for 5 MiB more, but small publishes pass.
	large := func(size int) wire.Message {
		return wire.Message{RoutingKey: "orders", Properties: wire.NoProperties, Body: make([]byte, size)}
	}
	holders := []*client{s.app(), s.app()}
	for _, holder := range holders {
		holder.must(wire.TxSelectID)
		holder.publish(large(8 << 20))
		holder.sync()
	}
	channel := rig.Channel(t, s.sidecar.Dial(t))
	rig.Check(t, "ask for confirms", channel.Confirm(false))
	confirms := channel.NotifyPublish(make(chan amqp.Confirmation, 1))
	go func() { _ = channel.Publish("", "orders", false, false, amqp.Publishing{Body: large(5 << 20).Body}) }()
	for round := range 20 {
		app.publishConfirmed(keyed("", "orders", "k", round))
	}
	if app.awaitCounts("orders", 20, 0); len(confirms) > 0 {
		t.Fatal("a publish went past the limit")
	}
	holders[0].must(wire.TxRollbackID)
	if !rig.Receive(t, confirms).Ack {
		t.Error("the publish that waited was refused")
	}
	holders[1].must(wire.TxCommitID)
	app.awaitCounts("orders", 22, 0)
}

// expectTimeout waits until the consumer is ended as this broker would end it.
func (s *site) expectTimeout(app *client, milliseconds int) {
	s.Helper()
	if s.vhost.Broker.AtLeast(4, 3, 0) {
		app.await("a cancel", func() bool { return len(app.cancels) == 1 })
		return
	}
	app.reply()
	want := fmt.Sprintf("PRECONDITION_FAILED - delivery acknowledgement on channel %d timed out. Timeout value used: %d ms.", clientChannel, milliseconds)
	if !strings.HasPrefix(app.refusal.Text, want) {
		s.Errorf("the channel was closed with %v", app.refusal)
	}
}

func (s *site) overstay(milliseconds int) {
	stuck := s.app()
	s.declareSharded(stuck, "orders", quorum)
	stuck.must(&wire.BasicQos{PrefetchCount: 1})
	stuck.consume("orders")
	stuck.publishConfirmed(series("", "orders", 1, 0, 2)...)
	stuck.take(1)
	other := s.app()
	other.consume("orders")
	s.expectTimeout(stuck, milliseconds)
	if done := other.work(2); !done[0].redelivered || string(done[0].Body) != "k0/0000" {
		s.Errorf("the key goes on with %s", done[0].Body)
	}
}

func TestConsumerThatOverstaysAPolicyIsEnded(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		s.setPolicy("timeout", "^orders$", 0, map[string]any{"consumer-timeout": 1000})
		s.overstay(1000)
	})
}

func TestOnABrokerWithSettingsOfItsOwn(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	node := rig.StartNode(t, rig.Options{
		Config:   "consumer_timeout = 1500\ndeprecated_features.permit.global_qos = false\ndeprecated_features.permit.transient_nonexcl_queues = false",
		Advanced: "{rabbit, [{channel_tick_interval, 500}]}",
	})
	on := func(name string, test func(*site)) {
		t.Run(name, func(t *testing.T) {
			s := &site{T: t, backend: "quorum", vhost: node.NewVHost(t)}
			s.sidecar = s.startSidecar(nil)
			test(s)
		})
	}
	on("the consumer timeout is learned", func(s *site) {
		if node.AtLeast(4, 3, 0) {
			s.Skip("this broker does not show its own")
		}
		s.overstay(1500)
	})
	on("global qos is each consumer's own", func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.publishConfirmed(series("", "orders", 30, 0, 30)...)
		app.must(&wire.BasicQos{PrefetchCount: 5, Global: true})
		for range 3 {
			app.must(&wire.BasicConsume{Queue: "orders"})
		}
		app.take(15)
		if left := app.inspect("orders").Messages; left != 15 {
			s.Errorf("%d are left", left)
		}
	})
	on("a transient queue of an exchange can be unsharded", func(s *site) {
		app := s.app()
		app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
		// An auto-delete queue stays internal, so the broker does not see this declare.
		app.must(&wire.QueueDeclare{Queue: "events", AutoDelete: true})
		app.publishConfirmed(series("events", "any", 8, 0, 10)...)
		s.command("unshard", "events")
		s.direct().awaitCounts("events", 10, 0)
	})
}
