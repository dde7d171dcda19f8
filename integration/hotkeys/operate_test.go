package hotkeys_test

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/operate"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// tryOperate runs a command on the queue with nothing but the broker's address.
func (o *orders) tryOperate(command string, flags ...string) rig.Result {
	o.t.Helper()
	return rig.TryCLI(o.t, o.operateArgs(command, flags...)...)
}

func (o *orders) operateArgs(command string, flags ...string) []string {
	return append([]string{command, "orders", "--broker", o.vhost.URL(), "--stream-port", fmt.Sprint(o.vhost.StreamPort()), "--patience", "40s"}, flags...)
}

func operated[T any](o *orders, command string, flags ...string) (result T) {
	o.t.Helper()
	rig.Check(o.t, "read what "+command+" prints", json.Unmarshal([]byte(rig.CLI(o.t, o.operateArgs(command, append(flags, "--json")...)...)), &result))
	return result
}

// publishNamed sends count messages with these keys in turn. Their ids are m0, m1 and so on.
func (o *orders) publishNamed(count int, keys ...string) {
	o.awaitStatus("the first layout is complete", func(q status.Queue) bool { return len(q.Generations) == 1 })
	o.publisher(traffic.PublisherOptions{
		KeyOf: inTurn(keys), Edit: func(m traffic.Message, p *amqp.Publishing) { p.MessageId = fmt.Sprint("m", m.Seq) },
	}).Publish(o.t, count)
}

func idsOf(messages []operate.Message) (ids []string) {
	for _, m := range messages {
		ids = append(ids, m.MessageID)
	}
	return ids
}

// app is a consumer whose every step the test takes itself.
type app struct {
	t          *testing.T
	channel    *amqp.Channel
	deliveries <-chan amqp.Delivery
}

func (o *orders) manual(tag string, prefetch int, arguments amqp.Table) *app {
	a := &app{t: o.t, channel: rig.Channel(o.t, o.app)}
	rig.Check(o.t, "qos", a.channel.Qos(prefetch, 0, false))
	var err error
	a.deliveries, err = a.channel.Consume("orders", tag, false, false, false, false, arguments)
	rig.Check(o.t, "consume", err)
	return a
}

func (a *app) hold(id string) amqp.Delivery {
	a.t.Helper()
	d := rig.Receive(a.t, a.deliveries)
	if d.MessageId != id {
		a.t.Fatalf("got %s, want %s", d.MessageId, id)
	}
	return d
}

func (a *app) ack(ids ...string) {
	a.t.Helper()
	for _, id := range ids {
		rig.Check(a.t, "ack", a.hold(id).Ack(false))
	}
}

func TestPeekLeavesNoTrace(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 2, prefetch: 10", amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": 1})
		first, second := keysOn(0, 2, 2), keysOn(1, 2, 1)
		o.publishNamed(90, first[0], first[1], second[0])

		look := operated[operate.Look](o, "peek", "--limit", "4")
		if ids := idsOf(look.Messages); !slices.Equal(ids, []string{"m0", "m1", "m2", "m5"}) || look.Messages[1].Key != first[1] {
			t.Errorf("the first look: %+v", look)
		}
		// The key's messages reach far beyond the reader's usual window, and no sidecar runs.
		o.sidecar.Kill()
		look = operated[operate.Look](o, "peek", "--key", first[1], "--limit", "100")
		if ids := idsOf(look.Messages); len(ids) != 30 || ids[0] != "m1" || ids[29] != "m88" || len(look.Shards) != 1 || len(look.Limited()) > 0 {
			t.Errorf("the look for one key: %v, %+v", ids, look.Coverage)
		}

		o.sidecar.Restart(t)
		o.app = o.sidecar.Dial(t)
		consumer := o.consume(1, traffic.ConsumerOptions{Prefetch: 1, Paused: true, Decide: func(d traffic.Delivery) traffic.Verdict {
			if d.Redelivered || len(d.Headers) != 1 {
				t.Errorf("%v comes flagged (%t), or with the headers %v", d.Message, d.Redelivered, d.Headers)
			}
			return traffic.Ack
		}})[0]
		o.awaitStatus("both shards are read", func(q status.Queue) bool {
			return consumer.Held() == 1 && q.Generations[0].Shards[0].Role.Reads() && q.Generations[0].Shards[1].Role.Reads()
		})
		look = operated[operate.Look](o, "peek", "--limit", "100")
		unacked := slices.DeleteFunc(slices.Clone(look.Messages), func(m operate.Message) bool { return m.State != status.Unacked })
		if len(look.Messages) != 90 || len(unacked) != 1 || rig.NameOf(unacked[0].Member) != o.sidecar.Name || unacked[0].Consumer == "" {
			t.Errorf("with a consumer, of %d these are unacked: %+v", len(look.Messages), unacked)
		}
		consumer.Resume()
		o.AwaitAll(t)
		o.Check(t)
		o.CheckNoRepeats(t)
	})
}

func TestPeekSaysHowFarItLooked(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1, prefetch: 10", nil)
	o.publishNamed(40, "\x1b[2J\nforged")
	text := o.tryOperate("peek", "--limit", "2").Stdout
	if strings.Contains(text, "\x1b") || !strings.Contains(text, `\x1b[2J\nforged`) || !strings.Contains(text, "Listed 2 of") || !strings.Contains(text, "It did not reach") {
		t.Errorf("peek printed:\n%s", text)
	}
	for code, refused := range map[int][][]string{
		1: {{"park"}, {"park", "--message-id", "absent"}, {"pause", "--group", "audit"}},
		2: {{"pause", "--key", ""}, {"park", "--first"}, {"peek", "--limit", "0"}, {"park", "--key", strings.Repeat("k", 1025)}},
	} {
		for _, args := range refused {
			if result := o.tryOperate(args[0], args[1:]...); result.Code != code {
				t.Errorf("%.40v: %+v", args, result)
			}
		}
	}
	o.consume(1, traffic.ConsumerOptions{})
	o.AwaitAll(t)
	o.Check(t)
}

func TestAHungMessageIsShownAndParked(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 2", nil)
		o.publishNamed(3, "stuck")
		hung := o.manual("the-hung-one", 1, nil)
		held := hung.hold("m0")
		other := o.manual("the-other-one", 1, nil)

		stuck := o.awaitStatus("the message is listed", func(q status.Queue) bool { return len(q.Stuck) > 0 }).Stuck[0]
		if stuck.Key != "stuck" || stuck.MessageID != "m0" || stuck.Consumer != "the-hung-one" || rig.NameOf(stuck.Member) != o.sidecar.Name ||
			stuck.Seconds < 5 || stuck.Deliveries != 1 {
			t.Errorf("listed as %+v", stuck)
		}
		if text := rig.CLI(t, "status", "--admin", o.sidecar.AdminAddress); !regexp.MustCompile(`"stuck" +m0 +\d +unacked +the-hung-one`).MatchString(text) {
			t.Errorf("status printed:\n%s", text)
		}
		if dry := operated[operate.Parking](o, "park", "--dry-run"); dry.Message.MessageID != "m0" || len(o.parked()) > 0 {
			t.Errorf("the dry run: %+v", dry)
		}

		if done := operated[operate.Parking](o, "park"); done.Parked != 1 || done.Message.MessageID != "m0" {
			t.Errorf("parked %+v", done)
		}
		other.ack("m1", "m2")
		rig.Check(t, "cancel", other.channel.Cancel("the-other-one", false))
		rig.Check(t, "the late ack", held.Ack(false))
		if parked := o.parked(); len(parked) != 1 || !parked[0].OnRequest || parked[0].Key != "stuck" {
			t.Errorf("the parking queue has %+v", parked)
		}
		o.dlq("replay", "orders")
		hung.ack("m0")
		o.awaitStatus("nothing is left", func(q status.Queue) bool { return q.Lag == 0 && len(q.Stuck) == 0 })
	})
}

func TestAKeysBacklogIsParkedAndReplayedInOrder(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 1, prefetch: 10", nil)
		o.publishNamed(150, "unattended", "held", "other")
		if dry := operated[operate.Parking](o, "park", "--key", "unattended", "--dry-run"); dry.Parked != 50 || len(o.parked()) > 0 {
			t.Errorf("the dry run: %+v", dry)
		}
		if done := operated[operate.Parking](o, "park", "--key", "unattended"); done.Parked != 50 {
			t.Errorf("with no consumer: %+v", done)
		}

		consumer := o.manual("", 1, nil)
		held := consumer.hold("m1")
		if done := operated[operate.Parking](o, "park", "--key", "held"); done.Parked != 50 {
			t.Errorf("with a consumer: %+v", done)
		}
		rig.Check(t, "the late nack", held.Nack(false, true))
		for i := 2; i < 150; i += 3 {
			if d := consumer.hold(fmt.Sprint("m", i)); d.Redelivered || d.Ack(false) != nil {
				t.Fatalf("%s is flagged, or cannot be acked", d.MessageId)
			}
		}
		o.dlq("replay", "orders")
		for _, first := range []int{0, 1} {
			for i := first; i < 150; i += 3 {
				consumer.ack(fmt.Sprint("m", i))
			}
		}
		o.awaitStatus("nothing is left", func(q status.Queue) bool { return q.Lag == 0 })
	})
}

func TestAKilledParkStopsParking(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1", nil)
	o.publishNamed(1, "kept")
	// The note is what a command leaves behind that is killed.
	inquiry := layout.Inquiry{Token: "token", Queue: "orders", Parks: true}
	channel := rig.Channel(t, o.vhost.Dial(t))
	consumer := o.manual("", 1, nil)
	held := consumer.hold("m0")
	for _, record := range []layout.Record{layout.Register{Writer: "dead"}, inquiry.Record("dead")} {
		body, err := layout.Encode(record, "")
		rig.Check(t, "encode", err)
		rig.Check(t, "append", channel.PublishWithContext(t.Context(), controllog.Name, "", false, false, amqp.Publishing{Body: body}))
	}
	if look := operated[operate.Look](o, "peek"); look.Matching != 1 || len(o.parked()) > 0 {
		t.Errorf("the message is gone: %+v", look)
	}
	rig.Check(t, "ack", held.Ack(false))
}

func (o *orders) awaitPaused(lag int64) {
	o.t.Helper()
	o.awaitStatus("the backlog shows as paused", func(q status.Queue) bool {
		return q.Health == status.HealthPaused && q.Lag == lag && q.Consumers > 0 && q.Advice == nil
	})
	rig.Eventually(o.t, "no sign of trouble", func() bool {
		isFalse := func(p status.PoolProblem) bool { return p.Code != status.PolicyDiffers }
		return o.sidecar.Ready() && !slices.ContainsFunc(o.sidecar.Status(o.t).Problems, isFalse)
	})
}

func TestAPausedQueueOutlastsARestartAndALayoutChange(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 2", nil)
		o.consume(1, traffic.ConsumerOptions{})
		if dry := operated[operate.Pausing](o, "pause", "--dry-run"); !dry.Changed || len(dry.Pauses) != 1 {
			t.Errorf("the dry run: %+v", dry)
		}
		keys := keysOn(0, 1, 9)
		o.publishNamed(10, keys...)
		o.awaitStatus("all is settled", func(q status.Queue) bool { return q.Settled == 10 })
		operated[operate.Pausing](o, "pause")
		o.awaitStatus("the readers have closed", func(q status.Queue) bool {
			return !slices.ContainsFunc(q.Generations[0].Shards, func(s status.Shard) bool { return s.Role != status.RoleNone })
		})
		o.publish(20, keys...)
		o.awaitPaused(20)
		if _, got, err := rig.Channel(t, o.app).Get("orders", true); got || err != nil {
			t.Errorf("basic.get got a message (%t), or: %v", got, err)
		}
		if result := rig.TryCLI(t, o.command("unshard", "orders")...); result.Code != 1 || !strings.Contains(result.Stderr, "resume") {
			t.Errorf("unshard: %+v", result)
		}

		o.sidecar.Restart(t)
		o.app = o.sidecar.Dial(t)
		o.consume(1, traffic.ConsumerOptions{})
		reshard := rig.StartCommand(t, o.command("reshard", "orders", "--shards", "3")...)
		o.awaitStatus("the change waits for the pause", func(q status.Queue) bool {
			return q.Change != nil && strings.Contains(fmt.Sprint(q.Change.Blockers), "resume")
		})
		o.publish(20, keys...)
		o.awaitPaused(40)
		if acked := o.Counts().Acked; acked != 10 {
			t.Errorf("%d messages were delivered during the pause", acked-10)
		}

		operated[operate.Pausing](o, "resume")
		o.AwaitAll(t)
		o.Check(t)
		if code := reshard.Wait(t); code != 0 {
			t.Errorf("reshard: %s", reshard.Log())
		}
	})
}

func TestAPausedKeyWaitsAlone(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 1", nil)
		if done := operated[operate.Pausing](o, "pause", "--key", "paused"); !done.Changed {
			t.Errorf("pause: %+v", done)
		}
		o.awaitStatus("the pause shows", func(q status.Queue) bool { return len(q.Pauses) == 1 && q.Pauses[0].Key == "paused" })
		o.publishNamed(4, "paused", "other")
		consumer := o.manual("first", 1, nil)
		consumer.ack("m1", "m3")
		o.awaitPaused(2)

		// The shard goes to a sidecar that started after the pause.
		first := o.sidecar
		o.sidecar = o.anotherSidecar()
		rig.Check(t, "close", o.app.Close())
		first.Stop(t)
		o.app = o.sidecar.Dial(t)
		consumer = o.manual("second", 1, nil)
		o.publishNamed(1, "other")
		consumer.ack("m0")
		look := operated[operate.Look](o, "peek", "--key", "paused")
		if len(look.Messages) != 2 || look.Messages[0].State != status.Paused || look.Messages[0].Deliveries != 0 {
			t.Errorf("the look: %+v", look)
		}
		if done := operated[operate.Pausing](o, "resume"); done.Changed || len(done.Pauses) != 1 {
			t.Errorf("a resume of the queue: %+v", done)
		}
		operated[operate.Pausing](o, "resume", "--key", "paused")
		consumer.ack("m0", "m2")
	})
}

func TestAStreamsGroupsAreOperatedApart(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "stream", "shards: 1", nil)
	billing := o.manual("", 1, amqp.Table{"x-shardproxy-group": "billing"})
	audit := o.manual("", 1, amqp.Table{"x-shardproxy-group": "audit"})
	rig.Eventually(t, "both groups are known", func() bool { return strings.Contains(o.tryOperate("peek").Stderr, `["audit" "billing"]`) })
	operated[operate.Pausing](o, "pause", "--group", "audit")
	rig.Eventually(t, "the sidecar has heard of the pause", func() bool { return o.sidecar.Status(t).Queues[0].IsPaused() })
	o.publisher(traffic.PublisherOptions{
		KeyOf: inTurn([]string{"a", "b"}), Edit: func(m traffic.Message, p *amqp.Publishing) { p.MessageId = fmt.Sprint("m", m.Seq) },
	}).Publish(t, 4)
	billing.ack("m0", "m1", "m2", "m3")

	if done := operated[operate.Parking](o, "park", "--group", "audit", "--key", "a"); done.Parked != 2 {
		t.Errorf("parked %+v", done)
	}
	if look := operated[operate.Look](o, "peek", "--group", "audit"); !slices.Equal(idsOf(look.Messages), []string{"m1", "m3"}) {
		t.Errorf("the look: %+v", look)
	}
	operated[operate.Pausing](o, "resume", "--group", "audit")
	audit.ack("m1", "m3")
	o.dlq("replay", "orders")
	audit.ack("m0", "m2")
	o.publisher(traffic.PublisherOptions{Edit: func(_ traffic.Message, p *amqp.Publishing) { p.MessageId = "last" }}).Publish(t, 1)
	billing.ack("last")
}

// The policy's limit applies to the shards too, so each reading that is handed back would use some of it up.
func TestOperatingTheUsualQueueWithFewRights(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := &orders{t: t, vhost: rig.Shared(t).NewVHost(t), policy: `- {queue: ^orders$, key: "header:key", shards: 1}`}
	rig.Check(t, "set a policy", rig.Done(o.vhost.Management.PutPolicy(o.vhost.Name, "all", rabbithole.Policy{
		Pattern: ".*", ApplyTo: "quorum_queues", Definition: rabbithole.PolicyDefinition{"delivery-limit": 1, "dead-letter-exchange": "amq.fanout"},
	})))
	o.sidecar = o.anotherSidecar()
	o.app = o.sidecar.Dial(t)
	rig.DeclareQueue(t, o.app, "orders", amqp.Table{"x-queue-type": "quorum"})
	o.publishNamed(6, "a", "b")
	const own = `^shardproxy\.|^orders$`
	account := o.vhost.URLAs(o.vhost.NewUser(t, own, own+`|^amq\.default$`, own))
	for range 3 {
		if look := operated[operate.Look](o, "peek", "--broker", account); len(look.Messages) != 6 {
			t.Fatalf("the look: %+v", look)
		}
	}
	if done := operated[operate.Parking](o, "park", "--key", "a", "--first", "--broker", account); done.Parked != 1 || len(o.parked()) != 1 {
		t.Errorf("parked %+v", done)
	}
	consumer := o.manual("", 1, nil)
	for i := 1; i < 6; i++ {
		if d := consumer.hold(fmt.Sprint("m", i)); d.Redelivered || len(d.Headers) != 1 || d.Ack(false) != nil {
			t.Errorf("%s comes flagged (%t), or with the headers %v", d.MessageId, d.Redelivered, d.Headers)
		}
	}
}

func TestAPausedKeyOutlastsAChangeOfKey(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1", nil)
	operated[operate.Pausing](o, "pause", "--key", "paused")
	rig.CLI(t, o.command("reshard", "orders", "--key", "property:message-id")...)
	o.awaitStatus("the new key", func(q status.Queue) bool { return len(q.Pauses) == 1 && q.Generations[0].Key != "header:key" })
	o.publishNamed(4, "paused", "other")
	consumer := o.manual("", 1, nil)
	consumer.ack("m1", "m3")
	operated[operate.Pausing](o, "resume", "--key", "paused")
	consumer.ack("m0", "m2")
}

func TestALargeBacklogIsParkedWhileOtherKeysFlow(t *testing.T) {
	rig.OnlyLong(t, "it moves 20,000 messages")
	eachBackend(t, func(t *testing.T, backend string) {
		const messages = 20_000
		o := newOrders(t, backend, "shards: 1, order: key", nil)
		operated[operate.Pausing](o, "pause", "--key", "bad")
		o.publisher(traffic.PublisherOptions{KeyOf: inTurn([]string{"bad", "good"}), Size: 1000, Window: 1000}).Publish(t, messages)
		o.consume(1, traffic.ConsumerOptions{})
		if done := operated[operate.Parking](o, "park", "--key", "bad", "--patience", "15s"); done.Parked != messages/2 {
			t.Errorf("parked %+v", done)
		}
		operated[operate.Pausing](o, "resume", "--key", "bad")
		o.dlq("replay", "orders")
		o.AwaitAll(t)
		o.Check(t)
	})
}
