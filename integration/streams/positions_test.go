package streams_test

import (
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestTheNextHolderGetsTheOneUnackedMessage(t *testing.T) {
	t.Parallel()
	for _, killed := range []bool{false, true} {
		t.Run(map[bool]string{false: "hand-over", true: "SIGKILL"}[killed], func(t *testing.T) {
			t.Parallel()
			o := newOrders(t, "shards: 1, order: key")
			o.publish(100)
			first := consume(t, o.app, "orders", 100, nil)
			for range 100 {
				if d := first.next(); number(d) != 40 {
					rig.Check(t, "ack", d.Ack(false))
				}
			}
			o.awaitStatus("the acks", func(q status.Queue) bool { return q.Settled == 99 })
			other := o.anotherSidecar("backend: stream, shards: 1")
			if killed {
				o.sidecar.Kill()
			} else {
				rig.Check(t, "close", o.app.Close())
				o.sidecar.Stop(t)
			}
			o.app = other.Dial(t)
			o.publish(1)
			var again []int
			next := o.consume(nil)
			for d := next.take(1)[0]; number(d) != 100; d = next.take(1)[0] {
				if again = append(again, number(d)); !d.Redelivered {
					t.Errorf("%d came again with no flag", number(d))
				}
			}
			if !slices.Contains(again, 40) || !killed && len(again) > 1 {
				t.Errorf("these came again: %v", again)
			}
		})
	}
}

func TestATrickleOfAcksIsSaved(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	// Acks come faster than saves, so a timer that they reset would never fire.
	acks, pause, mayRepeat := 40, 100*time.Millisecond, 20
	if rig.Long() {
		acks, pause, mayRepeat = 60, time.Second, 2
	}
	o := newOrders(t, "shards: 1")
	o.publish(100)
	c := o.consume(nil)
	for range acks {
		time.Sleep(pause)
		c.take(1)
	}
	o.sidecar.Restart(t)
	o.app = o.sidecar.Dial(t)
	if resumed := number(o.consume(nil).next()); resumed > acks || resumed < acks-mayRepeat {
		t.Errorf("after %d acks it resumed at %d", acks, resumed)
	}
}

func TestSettingsReachTheBroker(t *testing.T) {
	t.Parallel()
	for settings, want := range map[string]map[string]any{
		"": {"x-queue-leader-locator": "balanced"},
		"max_age: PT10M30S, max_bytes: 20gb, segment_bytes: 64mb, leader_locator: client-local, filter_bytes: 32, replicas: 1": {
			"x-max-age": "630s", "x-max-length-bytes": 20e9, "x-stream-max-segment-size-bytes": 64e6,
			"x-queue-leader-locator": "client-local", "x-stream-filter-size-bytes": 32.0, "x-initial-cluster-size": 1.0,
		},
	} {
		o := newOrders(t, "shards: 2, "+settings)
		partition, err := o.vhost.Management.GetQueue(o.vhost.Name, o.sidecar.Shards(t, "orders")[1].Name)
		rig.Check(t, "look at a partition", err)
		if want["x-queue-type"] = "stream"; !reflect.DeepEqual(partition.Arguments, want) {
			t.Errorf("with %q a partition has %v", settings, partition.Arguments)
		}
	}
}

func (o *orders) awaitRetentionWarning() {
	rig.Eventually(o.t, "the warning", func() bool {
		return slices.ContainsFunc(o.sidecar.Status(o.t).Problems, func(p status.PoolProblem) bool { return p.Code == "retention-near" })
	})
}

func TestRetentionIsAnnouncedAndThenCounted(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1, max_age: 1s, segment_bytes: 50kb")
	o.publish(1)
	c := o.consume(nil)
	c.expect(0, 1)
	o.publish(1)
	rig.Check(t, "close", o.app.Close())
	// A sidecar looks a second after it starts, and then twice a minute.
	o.sidecar.Stop(t)
	o.sidecar.Restart(t)
	o.awaitRetentionWarning()
	if lag := o.lags("show")[""]; lag == 0 {
		t.Error("the warning came after the message had gone")
	}

	o.app = o.sidecar.Dial(t)
	rig.Eventually(t, "retention removes the first segment", func() bool {
		o.publish(3, func(_ int, p *amqp.Publishing) { p.Body = make([]byte, 60_000) })
		probe := o.consume(from("first"))
		defer probe.close()
		return number(probe.next()) > 1
	})
	o.consume(nil).next()
	o.awaitStatus("the count", func(q status.Queue) bool { return q.Overtaken > 0 })
}

func TestRetentionOfAnOldGenerationIsAnnounced(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1, max_age: 1s")
	o.publish(1)
	rig.StartCommand(t, o.args("reshard", "orders", "--shards", "2")...)
	o.awaitGeneration(2)
	o.sidecar.Restart(t)
	o.awaitRetentionWarning()
}

func TestAPurgeDoesNotOutliveItsPartition(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1")
	c := o.consume(nil)
	o.publish(50)
	c.expect(0, 50)
	_, err := c.channel.QueuePurge("orders", false)
	rig.Check(t, "purge", err)

	partition := o.sidecar.Shards(t, "orders")[0].Name
	rig.Check(t, "delete", rig.Done(o.vhost.Management.DeleteQueue(o.vhost.Name, partition)))
	rig.Eventually(t, "the partition is back", func() bool {
		_, err := o.vhost.Management.GetQueue(o.vhost.Name, partition)
		return err == nil
	})
	o.publish(60)
	c.expect(50, 110)
}

func TestPurgedMessagesAreNotCountedWhenAnOlderPositionIsSaved(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "shards: 1")
	o.awaitStatus("the take-over ends", func(q status.Queue) bool { return q.Change == nil && len(q.Generations) == 1 })
	o.publish(50)
	channel := rig.Channel(t, o.app)
	_, err := channel.QueuePurge("orders", false)
	rig.Check(t, "purge", err)

	// This is what a reader does that closes during the purge.
	env, partition := official(t, o.vhost), o.sidecar.Shards(t, "orders")[0].Name
	rig.Check(t, "save a position", env.StoreOffset("shardproxy", partition, 9))
	rig.Eventually(t, "the position is saved", func() bool {
		saved, _ := env.QueryOffset("shardproxy", partition)
		return saved == 9
	})
	o.publish(5)
	if queue, err := channel.QueueDeclarePassive("orders", true, false, false, false, nil); err != nil || queue.Messages != 5 {
		t.Errorf("%d messages are counted, with the error %v", queue.Messages, err)
	}
}

func TestDiskIsFreedOnlyWhenEveryGroupHasRead(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: `- {queue: orders, key: "header:key", backend: stream, shards: 2, segment_bytes: 20kb}`})
	app := sidecar.Dial(t)
	rig.DeclareQueue(t, app, "orders", nil)
	first := sidecar.Shards(t, "orders")[0].Name
	var history, audit traffic.History
	late := traffic.ConsumerOptions{Queue: "orders", Arguments: amqp.Table{"x-shardproxy-group": "audit"}, AutoAck: true}
	audit.Consume(t, app, late).Stop(t)
	history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
	history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders", Size: 1000}).Publish(t, 400)
	history.AwaitAll(t)
	history.Check(t)

	// A restart brings the next survey forward.
	rig.Check(t, "close", app.Close())
	sidecar.Stop(t)
	sidecar.Restart(t)
	rig.Eventually(t, "the status names the group that is behind", func() bool {
		return slices.ContainsFunc(sidecar.Status(t).Problems, func(p status.PoolProblem) bool { return p.Code == "disk-grows" && strings.Contains(p.Cause, "audit") })
	})
	app = sidecar.Dial(t)
	deliveries, err := rig.Channel(t, app).Consume("orders", "", true, false, false, false, late.Arguments)
	rig.Check(t, "consume", err)
	for range 400 {
		rig.Receive(t, deliveries)
	}
	rig.Check(t, "close", app.Close())
	sidecar.Stop(t)
	sidecar.Restart(t)
	rig.Eventually(t, "the old partitions are deleted", func() bool {
		_, err := vhost.Management.GetQueue(vhost.Name, first)
		return err != nil
	})

	var later traffic.History
	app = sidecar.Dial(t)
	later.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 50)
	later.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
	later.AwaitAll(t)
	later.Check(t)
}
