package telemetry_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"
	trace "go.opentelemetry.io/proto/otlp/trace/v1"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const policies = `[{queue: "^orders$", key: "header:key", shards: 6}]`

func TestMain(m *testing.M) { rig.Main(m) }

// publish waits for the confirms.
func publish(t *testing.T, app *amqp.Connection, count int, headers func(i int) amqp.Table) {
	t.Helper()
	channel := rig.Channel(t, app)
	rig.Check(t, "selecting confirms", channel.Confirm(false))
	confirms := channel.NotifyPublish(make(chan amqp.Confirmation, count))
	for i := range count {
		rig.Check(t, "publishing", channel.PublishWithContext(t.Context(), "", "orders", false, false, amqp.Publishing{Headers: headers(i)}))
	}
	rig.Eventually(t, "the confirms", func() bool { return len(confirms) == count })
}

func consume(t *testing.T, app *amqp.Connection) {
	t.Helper()
	deliveries, err := rig.Channel(t, app).Consume("orders", "", false, false, false, false, nil)
	rig.Check(t, "consuming", err)
	go func() {
		for delivery := range deliveries {
			_ = delivery.Ack(false)
		}
	}()
}

func TestCollectorGetsConnectedSpansAndCorrectCounts(t *testing.T) {
	const traced, keyless, appSpan = 100, 7, "00000000000000aa"
	for _, backend := range []string{"classic", "stream"} {
		t.Run(backend, func(t *testing.T) {
			collector, byHTTP, byGRPC := startReceiver(t)
			vhost, policies := rig.Shared(t).NewVHost(t), strings.Replace(policies, "}", ", backend: "+backend+"}", 1)
			sender := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policies, Env: byHTTP}).Dial(t)
			rig.DeclareQueue(t, sender, "orders", nil)
			consume(t, rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policies, Env: byGRPC}).Dial(t))
			publish(t, sender, keyless, func(int) amqp.Table { return nil })
			publish(t, sender, traced, func(i int) amqp.Table {
				return amqp.Table{"key": i, "traceparent": fmt.Sprintf("00-%032x-%s-01", i+1, appSpan)}
			})

			for name, want := range map[string]int{
				"shardproxy.shard.published": traced + keyless, "messaging.client.sent.messages": traced + keyless,
				"shardproxy.shard.delivered": traced + keyless, "messaging.client.consumed.messages": traced + keyless,
				"shardproxy.shard.settled": traced + keyless, "shardproxy.queue.keyless": keyless,
			} {
				rig.Eventually(t, fmt.Sprintf("%s to be %d", name, want), func() bool { return collector.total(name) == want })
			}
			rig.Eventually(t, "a confirm latency", func() bool { return collector.total("messaging.client.operation.duration") > 0 })
			rig.Eventually(t, "three spans for each message", func() bool { return len(collector.received()) == 3*traced })
			spans := map[string]*trace.Span{}
			for _, span := range collector.received() {
				spans[fmt.Sprintf("%x %s", span.GetTraceId(), span.GetName())] = span
			}
			for i := range traced {
				step := func(name string) *trace.Span { return spans[fmt.Sprintf("%032x %s orders", i+1, name)] }
				sent, delivered, settled := step("publish"), step("deliver"), step("settle")
				const shard, outcome = "messaging.destination.partition.id", "shardproxy.outcome"
				got := fmt.Sprintf("%x %x %x %s %s %s", sent.GetParentSpanId(), delivered.GetParentSpanId(), settled.GetParentSpanId(),
					attribute(delivered.GetAttributes(), shard), attribute(sent.GetAttributes(), outcome), attribute(settled.GetAttributes(), outcome))
				if want := fmt.Sprintf("%s %s %x %s ack ack", appSpan, appSpan, delivered.GetSpanId(), attribute(sent.GetAttributes(), shard)); got != want {
					t.Fatalf("message %d: parents, shard and outcomes are %q, want %q", i, got, want)
				}
			}
		})
	}
}

func TestReadinessWaitsForTheBrokerButNotForPeers(t *testing.T) {
	vhost := rig.Shared(t).NewVHost(t)
	link := rig.NewRelay(t, vhost.Broker.Address)
	link.Refuse()
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policies, NoWait: true, Settings: map[string]any{
		"broker": []string{vhost.URLAt(link.Addr())}, "join": []string{rig.FreeAddress(t)},
	}})
	rig.Eventually(t, "the status to name the broker", func() bool {
		document, _ := sidecar.Get("/status.json")
		return strings.Contains(document, "control-log-unavailable")
	})
	if _, err := sidecar.Get("/healthz"); err != nil || sidecar.Ready() {
		t.Fatalf("with no broker it must be alive and not ready; /healthz gave %v", err)
	}
	link.Heal()
	sidecar.AwaitReady(t)
	link.Refuse()
	rig.Eventually(t, "readiness to end with the broker", func() bool { return !sidecar.Ready() })
}

func TestAnyMemberShowsTheWholePool(t *testing.T) {
	const messages = 60
	vhost := rig.Shared(t).NewVHost(t)
	var sidecars []*rig.Sidecar
	for range 3 {
		sidecars = append(sidecars, rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policies}))
	}
	shows := func(what string, condition func(status.Queue) bool) {
		t.Helper()
		for _, sidecar := range sidecars {
			rig.Eventually(t, sidecar.Name+" to show "+what, func() bool {
				pool := sidecar.Status(t)
				return len(pool.Members) == len(sidecars) && slices.ContainsFunc(pool.Queues, condition)
			})
		}
	}
	app := sidecars[0].Dial(t)
	rig.DeclareQueue(t, app, "orders", nil)
	publish(t, app, messages, func(int) amqp.Table { return amqp.Table{"key": "big-buyer"} })
	shows("a backlog with no consumers", func(q status.Queue) bool { return q.Health == status.HealthNoConsumers && q.Lag == messages })

	for _, sidecar := range sidecars {
		consume(t, sidecar.Dial(t))
	}
	rig.AwaitBalance(t, "orders", sidecars...)
	shows("a drained backlog and its hot key", func(q status.Queue) bool {
		return q.Health == status.HealthOK && q.Lag == 0 && q.Published == messages && q.Settled == messages &&
			len(q.HotKeys) == 1 && q.HotKeys[0].Key == "big-buyer"
	})
	text := rig.CLI(t, "status", "--admin", sidecars[1].AdminAddress)
	for _, want := range []string{sidecars[0].Name, sidecars[2].Name, "orders (vhost", "big-buyer"} {
		if !strings.Contains(text, want) {
			t.Errorf("status lacks %s:\n%s", want, text)
		}
	}
	watch := rig.StartCommand(t, "status", "--watch", "--admin", sidecars[2].AdminAddress)
	rig.Eventually(t, "--watch to show rates", func() bool { return strings.Contains(watch.Log(), " 0/s") })
}
