package dropin_test

import (
	"fmt"
	"regexp"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// operations lists every call on a queue, which is published to through exchange.
func operations(queue, exchange string) map[string]func(*client) {
	deadLettering := table("x-dead-letter-exchange", "amq.fanout")
	call := func(method wire.Method) func(*client) { return func(c *client) { c.call(method) } }
	return map[string]func(*client){
		"declare": call(&wire.QueueDeclare{Queue: queue, Durable: true, Arguments: deadLettering}),
		"passive": call(&wire.QueueDeclare{Queue: queue, Passive: true}),
		"bind":    call(&wire.QueueBind{Queue: queue, Exchange: "amq.direct"}),
		"unbind":  call(&wire.QueueUnbind{Queue: queue, Exchange: "amq.direct"}),
		"consume": call(&wire.BasicConsume{Queue: queue}),
		"get":     call(&wire.BasicGet{Queue: queue}),
		"purge":   call(&wire.QueuePurge{Queue: queue}),
		// The queue has a consumer, so this is refused at the latest for that.
		"delete":             call(&wire.QueueDelete{Queue: queue, IfUnused: true}),
		"publish":            func(c *client) { c.publishMany(exchange, queue, 1) },
		"publish as another": func(c *client) { c.publishMany(exchange, queue, 1, with(wire.UserID, "nobody")) },
		"publish in a transaction": func(c *client) {
			c.call(wire.TxSelectID)
			c.publishMany(exchange, queue, 1)
			c.call(wire.TxCommitID)
		},
	}
}

// Each user has the same grants in a vhost with no sidecar, whose answers count.
func TestNoNewRights(t *testing.T) {
	eachBackend(t, func(s *site) {
		const names, internal = `^(orders|events|amq\..*)$`, `^shardproxy\.`
		plain := s.vhost.Broker.NewVHost(s)
		kinds := map[string]string{"orders": "", "events": "events"}
		owners := []*client{connect(s.T, plain.URL()), s.app()}
		for _, owner := range owners {
			owner.must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout", Durable: true})
			for queue, exchange := range kinds {
				operations(queue, exchange)["declare"](owner)
				owner.must(&wire.BasicConsume{Queue: queue, NoAck: true})
			}
		}
		owners[0].must(&wire.QueueBind{Queue: "events", Exchange: "events"})
		s.awaitSharded("orders")
		s.awaitSharded("events")

		vhostNames := regexp.MustCompile(plain.Name + "|" + s.vhost.Name)
		outcome := func(app *client, operation func(*client)) string {
			defer app.reopen()
			if operation(app); app.sync() {
				app.closeChannel()
				return "allowed"
			}
			return vhostNames.ReplaceAllString(fmt.Sprintf("%+v", *app.refusal), "V")
		}
		everyGrant := [][3]string{{"", internal, ""}, {names, "", ""}, {"", names, ""}, {"", "", names}, {names, "", names}, {names, names, names}}
		if testing.Short() {
			everyGrant = everyGrant[:1]
		}
		for _, grants := range everyGrant {
			user := s.vhost.NewUser(s, grants[0], grants[1], grants[2])
			plain.Grant(s, user, grants[0], grants[1], grants[2])
			ordinary, sharded := connect(s.T, plain.URLAs(user)), connect(s.T, s.sidecar.URLAs(user))
			for queue, exchange := range kinds {
				for name, operation := range operations(queue, exchange) {
					if want, got := outcome(ordinary, operation), outcome(sharded, operation); got != want {
						s.Errorf("%s on %s with grants %q:\n got %s\nwant %s", name, queue, grants, got, want)
					}
				}
			}
		}
	})
}

// With an exchange policy, the sidecar's account declares what dead-letters.
func TestFirstDeclareNeedsTheRightToDeadLetter(t *testing.T) {
	t.Parallel()
	s := newSite(t, "classic")
	s.app().must(&wire.ExchangeDeclare{Exchange: "events", Type: "fanout"})
	app := connect(t, s.sidecar.URLAs(s.vhost.NewUser(t, "^events$", "^events$", "^events$")))
	operations("events", "events")["declare"](app)
	app.refused(wire.AccessRefused)
}

func TestTopicPermissionsHold(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(s *site) {
		// The sidecar sees no declare, and must find the type by itself.
		s.direct().must(&wire.ExchangeDeclare{Exchange: "events", Type: "topic", Durable: true})
		owner := s.app()
		owner.consume("events")
		s.awaitSharded("events")
		user := s.vhost.NewUser(s, "", ".*", "")
		rig.Check(s, "set topic permissions", rig.Done(s.vhost.Management.UpdateTopicPermissionsIn(s.vhost.Name, user.Name,
			rabbithole.TopicPermissions{Exchange: "events", Write: "^(eu.*)?$"})))
		app := connect(s.T, s.sidecar.URLAs(user))
		app.publishMany("events", "eu.order", 1)
		owner.take(1)
		app.publishMany("events", "us.order", 1)
		app.refused(wire.AccessRefused)
	})
}

// The sidecar's grants are those of docs/compatibility.md, and the app's cover
// only the names that it always had.
func TestNarrowestGrants(t *testing.T) {
	rig.NotCore(t)
	eachPipelinedBackend(t, func(s *site) {
		s.sidecar.Kill()
		const names = `^(orders|events|dlx|dead|amq\.default)$`
		account := s.vhost.NewUser(s, `^shardproxy\.|^(orders|events)$`, `^shardproxy\.|^(orders|events|dlx|amq\.default)$`, `^shardproxy\.|^(orders|events)$`)
		s.sidecar = s.startSidecar(map[string]any{"broker": s.vhost.URLAs(account)})
		app := connect(s.T, s.sidecar.URLAs(s.vhost.NewUser(s, names, names, names)))
		s.declareDeadLetters(app)
		app.must(&wire.ExchangeDeclare{Exchange: "events", Type: "x-modulus-hash", Durable: true})
		for queue, exchange := range map[string]string{"orders": "", "events": "events"} {
			s.declareSharded(app, queue, table("x-dead-letter-exchange", "dlx"))
			app.publishMany(exchange, queue, 5)
			app.awaitCounts(queue, 5, 0)
			app.must(&wire.QueuePurge{Queue: queue})
			app.must(&wire.BasicConsume{Queue: queue, Exclusive: true})
			app.publishMany(exchange, queue, 100)
			got := app.take(100)
			checkOrder(s.T, got)
			app.reject(got[0])
			app.awaitCounts("dead", 1, 0)
			if forwarded := s.status(queue).InletForwarded; forwarded > 0 {
				s.Errorf("%d publishes to %s took the inlet", forwarded, queue)
			}
			app.must(&wire.QueueDelete{Queue: queue})
			app.must(&wire.QueuePurge{Queue: "dead"})
		}
	})
}

func TestForgeriesHaveNoEffect(t *testing.T) {
	eachPipelinedBackend(t, func(s *site) {
		app := s.app()
		s.declareSharded(app, "orders", nil)
		app.consume("orders")
		user := s.vhost.NewUser(s, "", `^amq\.default$`, "")
		outsider := connect(s.T, s.vhost.URLAs(user))

		// The default exchange reaches any queue, the control log's stream too.
		record, err := layout.Encode(layout.Delete{Ref: layout.Ref{Queue: "orders", Generation: s.status("orders").Generations[0].ID}}, "")
		rig.Check(s, "encode", err)
		outsider.must(&wire.ConfirmSelect{})
		claimed := wire.Properties{wire.Headers: table("x-exchange", controllog.Name, "x-routing-key", "")}
		for _, properties := range [][]byte{wire.NoProperties, claimed.Append(nil)} {
			outsider.publish(wire.Message{RoutingKey: controllog.Name, Properties: properties, Body: record})
			outsider.await("the confirm", func() bool { return len(outsider.confirms) > 0 })
			outsider.confirms = nil
		}
		// A new layout takes the sidecar past those records.
		s.declareSharded(app, "orders-later", nil)
		if len(app.cancels) > 0 || s.status("orders").Name == "" {
			s.Fatal("a forged record deleted the queue")
		}

		forged := keyed("trusted", "orders", "k", 1, with(wire.UserID, "admin"), withHeaders(routing.HeaderPrefix+"group", "other"))
		var properties wire.Properties
		rig.Check(s, "parse", wire.ParseProperties(forged.Properties, &properties))
		origin.Carrier{Secret: []byte("a guess"), Queue: "orders"}.Wrap(&forged, &properties, true)
		properties[wire.Headers] = properties.Headers().Append(routing.HeaderPrefix+"mark", wire.String("end"))
		forged.Exchange, forged.Properties = "", properties.Append(nil)
		for _, publisher := range []*client{app, outsider} {
			publisher.publish(forged)
			if d := app.take(1)[0]; d.Exchange != "" || d.property(wire.UserID) != nil || d.headers().HasPrefixed(routing.HeaderPrefix) {
				s.Errorf("the forgery came from %q with %q", d.Exchange, d.Properties)
			}
		}
	})
}
