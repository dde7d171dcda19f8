package hotkeys_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strings"
	"sync/atomic"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/dlq"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func (o *orders) dlq(args ...string) string {
	o.t.Helper()
	return rig.CLI(o.t, o.command(append([]string{"dlq"}, args...)...)...)
}

func (o *orders) parked(flags ...string) []dlq.Summary {
	o.t.Helper()
	var listing struct{ Messages []dlq.Summary }
	rig.Check(o.t, "read the list", json.Unmarshal([]byte(o.dlq(append([]string{"list", "orders", "--json"}, flags...)...)), &listing))
	return listing.Messages
}

// park has a consumer fail on all that there is, until the sidecar has parked that many.
func (o *orders) park(total uint64) {
	o.t.Helper()
	consumer := o.consume(1, traffic.ConsumerOptions{Prefetch: 1, Decide: func(traffic.Delivery) traffic.Verdict { return traffic.Requeue }})[0]
	o.awaitParked(total)
	consumer.Stop(o.t)
}

func TestReplayRestoresTheMessagesAndTheirTries(t *testing.T) {
	eachBackend(t, func(t *testing.T, backend string) {
		o := newOrders(t, backend, "shards: 3, max_deliveries: 2", nil)
		user := o.vhost.NewUser(t, ".*", ".*", ".*")
		rig.Check(t, "bind", rig.Channel(t, o.app).QueueBind("orders", "#", "amq.topic", false, nil))
		o.NewPublisher(t, rig.Dial(t, o.sidecar.URLAs(user)), traffic.PublisherOptions{
			Exchange: "amq.topic", Keys: 4, Edit: func(_ traffic.Message, p *amqp.Publishing) { p.UserId = user.Name },
		}).Publish(t, 12)
		o.park(12)
		for _, m := range o.parked() {
			if m.Exchange != "amq.topic" || m.RoutingKey != m.Key || m.Deliveries != 2 || m.Shard == "" || m.ParkedAt.IsZero() {
				t.Fatalf("parked as %+v", m)
			}
		}

		tries, last := map[int]int{}, map[string]int{}
		o.consume(1, traffic.ConsumerOptions{Prefetch: 1, Decide: func(d traffic.Delivery) traffic.Verdict {
			if d.Exchange != "amq.topic" || d.RoutingKey != d.Key || d.UserId != user.Name || d.Seq < last[d.Key] ||
				strings.Contains(fmt.Sprint(d.Headers), "x-shardproxy") {
				t.Errorf("%v came back as %+v", d.Message, d.Delivery)
			}
			last[d.Key] = d.Seq
			if tries[d.Seq]++; tries[d.Seq] == 1 {
				return traffic.Requeue
			}
			return traffic.Ack
		}})
		o.dlq("replay", "orders")
		o.AwaitAll(t)
		o.Check(t)
		if parked := o.parked(); len(parked) > 0 {
			t.Errorf("still parked: %+v", parked)
		}
	})
}

func TestLookingChangesNothingAndPicksAreExact(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	const hostile = "\x1b[2J\nforged"
	o := newOrders(t, "classic", "shards: 1, max_deliveries: 1", nil)
	if parked := o.parked(); parked == nil || len(parked) > 0 {
		t.Errorf("before any failure the list is %v", parked)
	}
	keys := keysOn(0, 1, 59)
	o.publish(1, hostile)
	o.publish(len(keys), keys...)
	o.park(60)

	before := o.parked()
	if len(before) != 60 || before[0].Key != hostile || before[59].Key != keys[58] || len(o.parked("--limit", "7")) != 7 {
		t.Fatalf("parked: %+v", before)
	}
	for _, text := range []string{o.dlq("list", "orders"), o.dlq("show", "orders", "1")} {
		if strings.Contains(text, "\x1b") || !strings.Contains(text, `\x1b[2J\nforged`) {
			t.Errorf("the key is not shown as text:\n%s", text)
		}
	}
	var shown struct {
		Body    []byte
		Headers map[string]any
	}
	rig.Check(t, "read the message", json.Unmarshal([]byte(o.dlq("show", "orders", "3", "--json")), &shown))
	if !strings.Contains(string(shown.Body), keys[1]) || shown.Headers["key"] != keys[1] {
		t.Errorf("message 3 is %s with %v", shown.Body, shown.Headers)
	}
	for code, refused := range map[int][][]string{
		1: {{"show", "orders", "61"}, {"list", "unknown"}},
		2: {{"purge", "orders"}, {"show", "orders", "0"}, {"replay", "orders", "--limit", "-1"}},
	} {
		for _, args := range refused {
			if result := rig.TryCLI(t, o.command(append([]string{"dlq"}, args...)...)...); result.Code != code {
				t.Errorf("%v: %+v", args, result)
			}
		}
	}
	if after := o.parked(); !reflect.DeepEqual(after, before) {
		t.Fatalf("looking changed the parking queue to %+v", after)
	}

	o.dlq("purge", "orders", "--key", keys[30], "--yes")
	o.dlq("replay", "orders", "--key", keys[20])
	o.dlq("replay", "orders", "--limit", "2")
	o.consume(1, traffic.ConsumerOptions{})
	o.awaitAcked(3)
	if left := o.parked(); len(left) != 56 || left[0].Key != keys[1] || left[19].Key != keys[21] || left[28].Key != keys[31] {
		t.Errorf("left: %+v", left)
	}
	o.dlq("purge", "orders", "--yes")
	if left := o.parked(); len(left) > 0 || o.Counts().Acked != 3 {
		t.Errorf("%d were acked, and these are left: %+v", o.Counts().Acked, left)
	}
}

func TestReplayEndsWhenTheMessagesFailAgain(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1, max_deliveries: 1", nil)
	o.publish(250, "bad")
	var tries atomic.Int32
	o.consume(1, failing(&tries))
	o.awaitParked(250)
	o.dlq("replay", "orders")
	if o.awaitParked(500); len(o.parked("--limit", "0")) != 250 || tries.Load() != 500 {
		t.Errorf("after %d tries, %d are parked", tries.Load(), len(o.parked("--limit", "0")))
	}
}

func TestAKilledReplayLosesNothing(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	const parked = 2000
	o := newOrders(t, "classic", "shards: 4, max_deliveries: 1", nil)
	o.publish(1, "bad")
	o.park(1)
	o.quorumParking("orders")
	direct := o.vhost.Dial(t)
	o.NewPublisher(t, direct, traffic.PublisherOptions{Exchange: layout.ParkingQueue("orders"), Window: 1000}).Publish(t, parked-1)
	var outcome dlq.Outcome
	rig.Check(t, "read the outcome", json.Unmarshal([]byte(o.dlq("replay", "orders", "--key", "absent", "--json")), &outcome))
	if outcome != (dlq.Outcome{Parked: parked}) {
		t.Errorf("a replay of nothing: %+v", outcome)
	}

	o.consume(1, traffic.ConsumerOptions{Prefetch: 500, Batch: 100})
	replay := rig.StartCommand(t, o.command("dlq", "replay", "orders")...)
	o.awaitAcked(1)
	replay.Kill()
	o.dlq("replay", "orders")
	o.AwaitAll(t)
	o.Check(t)
	if left := o.parked(); len(left) > 0 {
		t.Errorf("%d or more are still parked", len(left))
	}
}

func TestReplayIntoAnOrdinaryQueue(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1, max_deliveries: 1", nil)
	rig.Check(t, "bind", rig.Channel(t, o.app).QueueBind("orders", "#", "amq.topic", false, nil))
	o.publish(1, "direct")
	o.park(1)
	o.NewPublisher(t, o.app, traffic.PublisherOptions{Exchange: "amq.topic", KeyOf: inTurn([]string{"routed"})}).Publish(t, 1)
	o.park(2)
	_, err := rig.Channel(t, o.app).QueueDelete("orders", false, false, false)
	rig.Check(t, "delete", err)
	if result := rig.TryCLI(t, o.command("dlq", "replay", "orders")...); result.Code != 1 || !strings.Contains(result.Stderr, "does not exist") {
		t.Errorf("with no queue: %+v", result)
	}
	rig.DeclareQueue(t, o.vhost.Dial(t), "orders", nil)
	o.dlq("replay", "orders")
	if first, second := o.take("orders"), o.take("orders"); first.Exchange != "" || first.RoutingKey != "orders" || second.RoutingKey != "routed" {
		t.Errorf("got %+v and %+v", first, second)
	}
}
