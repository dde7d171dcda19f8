// Package streams_test holds sidecars to what streams add for apps that know
// only queues: groups, offsets, retention, filters and native clients beside them.
package streams_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func TestMain(m *testing.M) { rig.Main(m) }

// orders is a sharded queue of that name, keyed by the header "key". Its
// messages are the numbers from 0.
type orders struct {
	t       *testing.T
	vhost   *rig.VHost
	sidecar *rig.Sidecar
	app     *amqp.Connection
	sent    int
}

func policy(settings string) string {
	return `- {queue: ^orders$, key: "header:key", ` + settings + `}`
}

func newOrders(t *testing.T, settings string) *orders {
	return startOrders(t, rig.Shared(t).NewVHost(t), rig.SidecarOptions{Policies: policy("backend: stream, " + settings)}, nil)
}

func startOrders(t *testing.T, vhost *rig.VHost, options rig.SidecarOptions, arguments amqp.Table) *orders {
	o := &orders{t: t, vhost: vhost, sidecar: rig.StartSidecar(t, vhost, options)}
	o.app = o.sidecar.Dial(t)
	rig.DeclareQueue(t, o.app, "orders", arguments)
	return o
}

func (o *orders) anotherSidecar(settings string) *rig.Sidecar {
	return rig.StartSidecar(o.t, o.vhost, rig.SidecarOptions{Policies: policy(settings)})
}

const keys = 10

func (o *orders) publish(count int, edits ...func(n int, p *amqp.Publishing)) {
	o.t.Helper()
	channel := rig.Channel(o.t, o.app)
	rig.Check(o.t, "confirms", channel.Confirm(false))
	confirms := channel.NotifyPublish(make(chan amqp.Confirmation, count))
	for range count {
		p := amqp.Publishing{Headers: amqp.Table{"key": strconv.Itoa(o.sent % keys)}, MessageId: strconv.Itoa(o.sent)}
		for _, edit := range edits {
			edit(o.sent, &p)
		}
		rig.Check(o.t, "publish", channel.Publish("", "orders", false, false, p))
		o.sent++
	}
	for range count {
		if !rig.Receive(o.t, confirms).Ack {
			o.t.Fatal("a publish was refused")
		}
	}
	rig.Check(o.t, "close", channel.Close())
}

func (o *orders) args(args ...string) []string { return append(args, "--config", o.sidecar.ConfigFile) }

func (o *orders) cli(args ...string) string {
	o.t.Helper()
	return rig.CLI(o.t, o.args(args...)...)
}

// lags runs an offsets command, and adds up each group's lag.
func (o *orders) lags(args ...string) map[string]int {
	o.t.Helper()
	var table struct {
		Partitions []struct {
			Group string
			Lag   int
		}
	}
	rig.Check(o.t, "read the offsets", json.Unmarshal([]byte(o.cli(slices.Concat([]string{"offsets"}, args, []string{"orders", "--json"})...)), &table))
	lags := map[string]int{}
	for _, p := range table.Partitions {
		lags[p.Group] += p.Lag
	}
	return lags
}

func (o *orders) awaitStatus(what string, holds func(status.Queue) bool) {
	o.t.Helper()
	rig.Eventually(o.t, what, func() bool { return slices.ContainsFunc(o.sidecar.Status(o.t).Queues, holds) })
}

func (o *orders) awaitGeneration(shards int) {
	o.t.Helper()
	rig.Eventually(o.t, fmt.Sprint(shards, " shards"), func() bool { return len(o.sidecar.Shards(o.t, "orders")) == shards })
}

type consumer struct {
	t          *testing.T
	channel    *amqp.Channel
	deliveries <-chan amqp.Delivery
}

func group(name string) amqp.Table { return amqp.Table{"x-shardproxy-group": name} }

func from(place any) amqp.Table { return amqp.Table{"x-stream-offset": place} }

func (o *orders) consume(arguments amqp.Table) *consumer {
	return consume(o.t, o.app, "orders", 10, arguments)
}

func consume(t *testing.T, connection *amqp.Connection, queue string, prefetch int, arguments amqp.Table) *consumer {
	t.Helper()
	c := &consumer{t: t, channel: rig.Channel(t, connection)}
	rig.Check(t, "qos", c.channel.Qos(prefetch, 0, false))
	var err error
	c.deliveries, err = c.channel.Consume(queue, "", false, false, false, false, arguments)
	rig.Check(t, "consume", err)
	return c
}

func (c *consumer) next() amqp.Delivery {
	c.t.Helper()
	return rig.Receive(c.t, c.deliveries)
}

func (c *consumer) take(count int) (taken []amqp.Delivery) {
	c.t.Helper()
	for range count {
		d := c.next()
		rig.Check(c.t, "ack", d.Ack(false))
		taken = append(taken, d)
	}
	return taken
}

func number(d amqp.Delivery) int {
	n, _ := strconv.Atoi(d.MessageId)
	return n
}

// expect takes the messages from first up to end, each once and in order by key.
func (c *consumer) expect(first, end int) []amqp.Delivery {
	c.t.Helper()
	taken, last := c.take(end-first), map[int]int{}
	for _, d := range taken {
		n := number(d)
		if before, seen := last[n%keys]; n < first || n >= end || seen && n <= before {
			c.t.Fatalf("got message %d while expecting %d to %d; the last of each key: %v", n, first, end-1, last)
		}
		last[n%keys] = n
	}
	return taken
}

func (c *consumer) close() { rig.Check(c.t, "close", c.channel.Close()) }
