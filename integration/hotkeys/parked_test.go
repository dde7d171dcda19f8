package hotkeys_test

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/dlq"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func keysOf(parked []dlq.Summary) (keys []string) {
	for _, m := range parked {
		keys = append(keys, m.Key)
	}
	return keys
}

func (o *orders) limitDeliveries() {
	policy := rabbithole.OperatorPolicy{Pattern: ".*", ApplyTo: "quorum_queues", Definition: rabbithole.PolicyDefinition{"delivery-limit": 3}}
	rig.Check(o.t, "set an operator policy", rig.Done(o.vhost.Management.PutOperatorPolicy(o.vhost.Name, "limit", policy)))
}

// quorumParking makes the queue in which earlier releases park, and returns a way to park there.
func (o *orders) quorumParking(queue string) (park func(owner, key string)) {
	name, channel := layout.ParkingQueue(queue), rig.Channel(o.t, o.vhost.Dial(o.t))
	rig.DeclareQueue(o.t, o.vhost.Dial(o.t), name, amqp.Table{"x-queue-type": "quorum", "x-delivery-limit": int64(1<<31 - 1), "x-single-active-consumer": true})
	rig.Check(o.t, "declare", channel.ExchangeDeclare(name, "fanout", true, false, false, false, nil))
	rig.Check(o.t, "bind", channel.QueueBind(name, "", name, false, nil))
	rig.Check(o.t, "ask for confirms", channel.Confirm(false))
	return func(owner, key string) {
		death := amqp.Table{"queue": owner, "reason": "delivery_limit", "count": int64(1), "time": time.Now(), "exchange": "", "routing-keys": []any{owner}}
		confirmation, err := channel.PublishWithDeferredConfirm(name, owner, false, false, amqp.Publishing{
			Body: []byte(key), Headers: amqp.Table{"key": key, "x-shardproxy-key": key, "x-death": []any{death}},
		})
		if err != nil || !confirmation.Wait() {
			o.t.Fatalf("park: %v", err)
		}
	}
}

func TestParkedMessagesWithstandCatchAllPolicies(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1, max_deliveries: 1", nil)
	o.limitDeliveries()
	policy := rabbithole.Policy{Pattern: "parked", ApplyTo: "queues", Definition: rabbithole.PolicyDefinition{"expires": 500, "message-ttl": 1, "max-length": 1}}
	rig.Check(t, "set a policy", rig.Done(o.vhost.Management.PutPolicy(o.vhost.Name, "clean-up", policy)))
	o.publish(3, "a", "b", "c")
	o.park(3)
	rig.DeclareQueue(t, o.vhost.Dial(t), "not parked", nil)
	rig.Eventually(t, "a younger queue expires", func() bool {
		_, err := o.vhost.Management.GetQueue(o.vhost.Name, "not parked")
		return err != nil
	})

	before := o.parked()
	for range 4 {
		o.dlq("list", "orders")
		o.dlq("purge", "orders", "--key", "absent", "--yes")
	}
	if after := o.parked(); len(before) != 3 || !reflect.DeepEqual(after, before) {
		t.Fatalf("%+v became %+v", before, after)
	}
	o.consume(1, traffic.ConsumerOptions{})
	o.dlq("replay", "orders")
	o.AwaitAll(t)
	o.Check(t)
}

func TestTheQuorumQueueOfEarlierReleasesIsReadWhole(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "classic", "shards: 1, max_deliveries: 1", nil)
	o.limitDeliveries()
	park := o.quorumParking("orders")
	var want []string
	for n := range 200 {
		want = append(want, fmt.Sprint("old", n))
		park("orders", want[n])
	}
	o.publish(1, "new")
	o.park(1)

	direct := rig.Channel(t, o.vhost.Dial(t))
	interrupted := rig.StartCommand(t, o.command("dlq", "list", "orders")...)
	rig.Eventually(t, "the command has begun", func() bool {
		queue, err := direct.QueueDeclarePassive(layout.ParkingQueue("orders"), true, false, false, false, nil)
		return err == nil && queue.Messages < len(want)
	})
	interrupted.Signal(syscall.SIGINT)
	rig.Eventually(t, "the command ends", interrupted.Exited)
	for n := range 4 {
		// A sidecar of an earlier release is still at work.
		want = append(want, fmt.Sprint("late", n))
		park("orders", want[len(want)-1])
		if got := keysOf(o.parked("--limit", "0")); !slices.Equal(got, append(slices.Clone(want), "new")) {
			t.Fatalf("parked: %v", got)
		}
	}

	o.dlq("replay", "orders", "--key", "old7")
	d, found, err := rig.Channel(t, o.app).Get("orders", true)
	if err != nil || !found || string(d.Body) != "old7" || d.Headers["x-death"] == nil {
		t.Errorf("the replay gave %+v, %v", d, err)
	}
}

func TestLongNamesShareNoParkedMessages(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := &orders{t: t, vhost: rig.Shared(t).NewVHost(t), policy: `- {queue: "^q+[12]$", key: "header:key", backend: classic, shards: 1, max_deliveries: 1}`}
	o.sidecar = o.anotherSidecar()
	o.app = o.sidecar.Dial(t)
	names := []string{strings.Repeat("q", 254) + "1", strings.Repeat("q", 254) + "2"}
	park := o.quorumParking(names[0])
	for _, name := range names {
		rig.DeclareQueue(t, o.app, name, nil)
		park(name, "old"+name[254:])
		o.NewPublisher(t, o.app, traffic.PublisherOptions{Queue: name, KeyOf: inTurn([]string{"new" + name[254:]})}).Publish(t, 1)
		o.Consume(t, o.app, traffic.ConsumerOptions{Queue: name, Prefetch: 1, Decide: func(traffic.Delivery) traffic.Verdict { return traffic.Requeue }})
	}
	rig.Eventually(t, "both are parked", func() bool { return strings.Count(o.sidecar.Log(), "parked a message") == 2 })
	for _, name := range names {
		var listing struct{ Messages []dlq.Summary }
		rig.Check(t, "read the list", json.Unmarshal([]byte(o.dlq("list", name, "--json")), &listing))
		if got := keysOf(listing.Messages); !slices.Equal(got, []string{"old" + name[254:], "new" + name[254:]}) {
			t.Errorf("queue %s has %v", name[254:], got)
		}
	}
}
