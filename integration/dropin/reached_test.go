package dropin_test

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// bound is a setting that messages run into, by its name in a policy.
type bound struct{ setting, overflow string }

// perMessage stands for the expiration property, which is reached under a queue TTL that is not.
const perMessage = "expiration"

// bounds are taken in turn by seed. The first six have each setting and each overflow mode.
var bounds = []bound{
	{"max-length", "drop-head"}, {"max-length-bytes", "reject-publish"}, {"max-length", "reject-publish-dlx"},
	{setting: "message-ttl"}, {setting: perMessage}, {setting: "delivery-limit"},
	{"max-length", "reject-publish"}, {"max-length-bytes", "drop-head"}, {"max-length-bytes", "reject-publish-dlx"},
}

const paddedBody = 1024

// limitCase is one seed's queue, and the messages that take it past its bound.
type limitCase struct {
	bound
	// limit is in messages, milliseconds or requeues.
	limit int
	// decisive gives the limit, and each of looser gives a wider one.
	decisive provenance
	looser   []provenance
	// deadLettering also gives the overflow mode.
	deadLettering provenance
	queueType     string
	// rekeyed gives dead letters a routing key of their own.
	rekeyed bool
	// exchange is "" or the one that the queue is bound to, which from names in the sidecar's policy.
	exchange string
	from     bool
	// busy has a consumer hold the first message while the queue fills, which draws others into the shards.
	busy, restricted bool
	publishers       int
	// doomed of the messages expire, or fail each time.
	messages, doomed int
}

func generateLimitCase(seed uint64) limitCase {
	r := &run{random: rand.New(rand.NewPCG(seed, 2))}
	c := limitCase{
		bound:    bounds[(seed-1)%uint64(len(bounds))],
		decisive: pick(r, byArgument, byPolicy, byOperator, byCatchAllPolicy, byCatchAll), deadLettering: pick(r, byArgument, byPolicy),
		queueType: pick(r, "classic", "quorum"), rekeyed: r.oneIn(2), exchange: pick(r, "", "amq.topic"), from: r.oneIn(2),
		restricted: r.oneIn(2), publishers: pick(r, 1, 2), messages: 12, doomed: 2 + r.random.IntN(6),
	}
	// A queue has one policy and one operator policy, so a second of either kind would hide the first.
	policy, operator := byPolicy, pick(r, byOperator, byCatchAll)
	switch c.decisive {
	case byCatchAllPolicy:
		policy = c.decisive
		c.deadLettering = pick(r, byArgument, policy)
	case byOperator, byCatchAll:
		operator = c.decisive
	}
	for _, other := range []provenance{byArgument, policy, operator} {
		if wanted := r.oneIn(3); wanted && other != c.decisive {
			c.looser = append(c.looser, other)
		}
	}
	switch c.setting {
	case "message-ttl":
		c.limit, c.doomed = pick(r, 1, 50, 300), c.messages
	case perMessage:
		c.limit = pick(r, 1, 50, 300)
	case "delivery-limit":
		c.limit, c.queueType = pick(r, 1, 2, 3), "quorum"
	default:
		c.limit, c.busy, c.doomed = pick(r, 5, 12, 40), r.oneIn(2), 0
		c.messages = c.limit + 8 + r.random.IntN(5)
	}
	if c.overflow == "reject-publish-dlx" {
		// Quorum queues lack this mode.
		c.queueType = "classic"
	}
	return c
}

// settings returns those of one origin, by their names in a policy.
func (c limitCase) settings(from provenance) map[string]any {
	settings, name, value := map[string]any{}, c.setting, c.limit
	switch name {
	case perMessage:
		name, value = "message-ttl", unreachedLimit
	case "max-length-bytes":
		value *= paddedBody
	}
	if from == c.decisive {
		settings[name] = value
	} else if slices.Contains(c.looser, from) {
		settings[name] = value + unreachedLimit
	}
	if from == c.deadLettering {
		settings["dead-letter-exchange"] = "dlx"
		if c.rekeyed {
			settings["dead-letter-routing-key"] = "gone"
		}
		if c.overflow != "" {
			settings["overflow"] = c.overflow
		}
	}
	return settings
}

// apply comes before the sidecar starts, which then need not notice a change of policy.
func (c limitCase) apply(s *site) {
	// This spares the dead letters, also in shardproxy.dead, where queue-settings.md says that a limit loses them.
	const own, all = "^orders$", `^(?!(shardproxy\.)?dead$)`
	for from, pattern := range map[provenance]string{byPolicy: own, byCatchAllPolicy: all, byOperator: own, byCatchAll: all} {
		switch definition := c.settings(from); {
		case len(definition) == 0:
		case from == byPolicy || from == byCatchAllPolicy:
			s.setPolicy("settings", pattern, 0, definition)
		default:
			s.setOperatorPolicy(pattern, definition)
		}
	}
	if c.from {
		s.policies = fromPolicies
	}
}

// message has a key that only its own connection uses, since order holds within a channel.
func (c limitCase) message(number int, user rig.User) wire.Message {
	more := []func(*wire.Properties){with(wire.UserID, user.Name), with(wire.MessageID, fmt.Sprint("m", number)), with(wire.DeliveryMode, "\x02")}
	switch {
	case c.setting == perMessage && number < c.doomed:
		// These come first, as an ordinary queue expires only what is at its head.
		more = append(more, with(wire.Expiration, fmt.Sprint(c.limit)))
	case c.setting == "delivery-limit" && number < 2*c.doomed && number%2 == 1:
		more = append(more, withHeaders("poison", true))
	case number%3 == 0:
		more = append(more, with(wire.Expiration, "3600000"))
	}
	m := keyed(c.exchange, "orders", fmt.Sprint("k", number%4), number, more...)
	m.Body = append(m.Body, bytes.Repeat([]byte(" "), paddedBody-len(m.Body))...)
	return m
}

// fate is what has become of one message.
type fate struct {
	refused bool
	// deliveries and deadLetters are as their readers saw them.
	deliveries, deadLetters string
}

func nameOf(m wire.Message) string { return string(bytes.TrimRight(m.Body, " ")) }

// unpadded also drops a count of 0, which some versions show and others do not, and the given headers.
func unpadded(d delivery, without ...string) delivery {
	properties := d.Parsed()
	properties[wire.Headers] = nil
	for name, value := range d.headers().All() {
		if count, isCount := d.headers().Integer(string(name)); !slices.Contains(without, string(name)) && (!isCount || count != 0) {
			properties[wire.Headers] = wire.Table(properties[wire.Headers]).Append(string(name), value)
		}
	}
	d.Properties, d.Body = properties.Append(nil), []byte(nameOf(d.Message))
	return d
}

// play runs the case on one side, and returns each message's fate. Every wait is for
// something that must come, so a stall of the machine changes nothing.
func (c limitCase) play(r *trial, user rig.User) map[string]*fate {
	app, reader := r.appAs(user), r.direct()
	r.declareDeadLetters(reader)
	reader.must(&wire.BasicConsume{Queue: "dead", NoAck: true})
	if app.declare("orders", append(asArguments(c.settings(byArgument)), table("x-queue-type", c.queueType)...)); r.sharded {
		r.awaitSharded("orders")
	}
	app.must(&wire.QueueBind{Queue: "orders", Exchange: "amq.topic", RoutingKey: "#"})
	app.must(&wire.BasicQos{PrefetchCount: 1})

	var publishers []*client
	for range c.publishers {
		publishers = append(publishers, r.appAs(user))
	}
	fates, due := map[string]*fate{}, 0
	for number := range c.messages {
		// A quorum queue takes all that is under way when it fills, so each publish waits for its answer.
		m := c.message(number, user)
		refused := publishers[number%c.publishers].publishConfirmed(m) > 0
		fates[nameOf(m)] = &fate{refused: refused}
		if !refused || c.overflow == "reject-publish-dlx" {
			due++
		}
		if c.busy && number == 0 {
			app.consume("orders")
			app.await("the first delivery", func() bool { return len(app.deliveries) > 0 })
		}
	}
	if c.expires() {
		reader.await("all that must expire", func() bool { return len(reader.deliveries) >= c.doomed })
	}
	if !c.busy {
		app.consume("orders")
	}

	var acked []delivery
	reader.await("an ack or a dead letter for each message", func() bool {
		for app.sync() && len(app.deliveries) > 0 {
			d := unpadded(app.take(1)[0])
			fates[string(d.Body)].deliveries += fmt.Sprintf("\n    %s, redelivered %t", seen(d, "orders"), d.redelivered)
			if _, poison := d.headers().Get("poison"); poison {
				giveBack["reject"](app, d)
			} else {
				acked = append(acked, d)
				app.ack(d)
			}
		}
		return len(acked)+len(reader.deliveries) >= due
	})
	checkOrder(r.T, acked)
	if app.awaitCounts("orders", 0, 1); len(app.deliveries) > 0 {
		r.Errorf("%s came after all were accounted for", nameOf(app.deliveries[0].Message))
	}
	reader.awaitCounts("dead", 0, 1)
	for _, d := range reader.deliveries {
		d = unpadded(d, "x-shardproxy-origin")
		fates[string(d.Body)].deadLetters += "\n    " + describeDeadLetter(d, c.restricted)
	}
	return fates
}

func (c limitCase) expires() bool { return c.setting == "message-ttl" || c.setting == perMessage }

// spare is how far queue-settings.md lets the total pass a length limit: by a twentieth in the
// shards, and by what one reader holds, which is no more than that.
func (c limitCase) spare() int {
	if c.overflow == "" {
		return 0
	}
	return 2 * max(1, c.limit/20)
}

func (c limitCase) compare(t *testing.T, got, want map[string]*fate) {
	var reached int
	var spared []string
	for _, name := range slices.Sorted(maps.Keys(want)) {
		g, w := *got[name], *want[name]
		removed := w.refused || w.deadLetters != ""
		if removed {
			reached++
		}
		switch {
		case g == w:
		case removed && c.spare() > 0 && !g.refused && g.deadLetters == "" && g.deliveries != "":
			spared = append(spared, name)
		default:
			t.Errorf("%s on an ordinary queue:\n  %+v\nand on the sharded one:\n  %+v", name, w, g)
		}
	}
	if reached <= c.spare() {
		t.Errorf("only %d messages ran into the ordinary queue's %s, which proves nothing", reached, c.setting)
	}
	if len(spared) > c.spare() {
		t.Errorf("the sharded queue kept %q past its limit of %d", spared, c.limit)
	}
}

// TestDifferentialAtTheLimits takes an ordinary queue and a sharded one, each in a vhost of
// its own, past a generated limit or TTL. Each message must meet the same fate on both.
func TestDifferentialAtTheLimits(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	first, count := seeds(t)
	for seed := first; seed < first+count; seed++ {
		backends := []string{"classic", "quorum", "stream"}
		if count > 1 && !rig.Long() {
			// To save time, each seed gets one backend.
			backends = backends[seed%3:][:1]
		}
		for _, backend := range backends {
			t.Run(fmt.Sprint(backend, "/seed=", seed), func(t *testing.T) {
				t.Parallel()
				c := generateLimitCase(seed)
				t.Logf("%+v", c)
				plain, sharded := &site{T: t, vhost: rig.Shared(t).NewVHost(t)}, newSite(t, backend, c.apply)
				c.apply(plain)
				user := plain.vhost.Broker.Admin
				if c.restricted {
					const own, write, read = `^orders$`, `^(orders|dlx|amq\.(default|topic))$`, `^(orders|amq\.topic)$`
					user = plain.vhost.NewUser(t, own, write, read)
					sharded.vhost.Grant(t, user, own, write, read)
				}
				want := c.play(&trial{site: plain}, user)
				c.compare(t, c.play(&trial{site: sharded, sharded: true}, user), want)
			})
		}
	}
}
