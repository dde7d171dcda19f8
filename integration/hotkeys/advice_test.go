package hotkeys_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func advises(remedy status.Remedy) func(status.Queue) bool {
	return func(q status.Queue) bool { return q.Advice != nil && q.Advice.Remedy == remedy }
}

func TestHotKeysAreMergedAcrossThePool(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 2", nil)
	other := o.anotherSidecar()
	o.consume(1, traffic.ConsumerOptions{})
	o.Consume(t, other.Dial(t), traffic.ConsumerOptions{Queue: "orders"})
	rig.AwaitBalance(t, "orders", o.sidecar, other)
	first, second := keysOn(0, 2, 1)[0], keysOn(1, 2, 1)[0]
	o.publisher(traffic.PublisherOptions{KeyOf: func(seq int) string {
		return []string{first, first, first, second, second, fmt.Sprint("rare-", seq)}[seq%6]
	}}).Publish(t, 3000)
	o.AwaitAll(t)
	o.awaitStatus("the hot keys of both members", func(q status.Queue) bool {
		return len(q.HotKeys) >= 2 && slices.Equal(slices.Sorted(slices.Values([]string{q.HotKeys[0].Key, q.HotKeys[1].Key})),
			slices.Sorted(slices.Values([]string{first, second})))
	})
	if text := rig.CLI(t, "status", "--admin", other.AdminAddress); !strings.Contains(text, `"`+first+`"`) || !strings.Contains(text, `"`+second+`"`) {
		t.Errorf("status lacks a hot key:\n%s", text)
	}
}

func TestKeysAreShownOnlyAfterALogin(t *testing.T) {
	t.Parallel()
	const key, password = "ann@example.com", "hunter2"
	vhost := rig.Shared(t).NewVHost(t)
	o := &orders{t: t, vhost: vhost, sidecar: rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: `- {queue: orders, key: "header:key", shards: 2}`,
		Settings: map[string]any{"admin_password": password, "admin_login": "always", "log_level": "debug"},
	})}
	o.app = o.sidecar.Dial(t)
	rig.DeclareQueue(t, o.app, "orders", nil)
	consumer := o.Consume(t, o.app, traffic.ConsumerOptions{Queue: "orders", Paused: true})
	o.publisher(traffic.PublisherOptions{KeyOf: func(int) string { return key }}).Publish(t, 1200)
	o.awaitStatus("advice on a hidden key", func(q status.Queue) bool { return advises(status.FinerKey)(q) && q.HotKeys[0].Key == status.HiddenKey })

	ask := []string{"status", "--admin", o.sidecar.AdminAddress}
	anonymous, mistaken := rig.CLI(t, ask...), rig.CLI(t, append(ask, "--admin-password", password+"x")...)
	if !strings.Contains(anonymous, "--admin-password-file") || !strings.Contains(mistaken, "is not the sidecar's") {
		t.Errorf("the status does not say how to see keys:\n%s\n%s", anonymous, mistaken)
	}
	open := anonymous + mistaken
	for _, path := range []string{"/status.json", "/metrics", "/readyz", "/healthz"} {
		body, err := o.sidecar.Get(path)
		rig.Check(t, path, err)
		open += body
	}
	if strings.Contains(open, key) || strings.Contains(open+o.sidecar.Log(), password) {
		t.Errorf("a key or the password shows in:\n%s", open)
	}
	if text := rig.CLI(t, o.command("status")...); !strings.Contains(text, key) || strings.Contains(text, "hidden") {
		t.Errorf("with the password:\n%s", text)
	}

	reshard := rig.StartCommand(t, o.command("reshard", "orders", "--shards", "3", "--admin", o.sidecar.AdminAddress)...)
	rig.Eventually(t, "reshard names what it waits for", func() bool { return strings.Contains(reshard.Log(), "an app has held") })
	consumer.Resume()
	if code := reshard.Wait(t); code != 0 || strings.Contains(reshard.Log(), "hidden") {
		t.Errorf("reshard exited with %d:\n%s", code, reshard.Log())
	}
}

func TestManyKeysCallForConsumersAnywhere(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 2", nil)
	o.consume(2, traffic.ConsumerOptions{Prefetch: 1, Work: 100 * time.Millisecond})
	o.publish(4000, keysOn(0, 2, 400)...)
	o.awaitStatus("advice to add consumers", advises(status.MoreConsumers))

	other := o.anotherSidecar().Dial(t)
	for range 2 {
		o.Consume(t, other, traffic.ConsumerOptions{Queue: "orders", Prefetch: 1, Work: 100 * time.Millisecond})
	}
	o.awaitStatus("loans, and the same advice", func(q status.Queue) bool {
		return len(q.Generations[0].Shards[0].Loans) == 1 && advises(status.MoreConsumers)(q)
	})
	rig.Eventually(t, "the text shows the loans", func() bool {
		return strings.Contains(rig.CLI(t, "status", "--admin", o.sidecar.AdminAddress), "Shard 0 lends: ")
	})
}

func TestOneHotBuyerFromDetectionToADrainedBacklog(t *testing.T) {
	rig.NotCore(t)
	eachBackend(t, func(t *testing.T, backend string) {
		vhost := rig.Shared(t).NewVHost(t)
		o := &orders{t: t, vhost: vhost, policy: `- {queue: ^orders$, key: "header:buyer", shards: 12, backend: ` + backend + `}`}
		o.sidecar = o.anotherSidecar()
		o.app = o.sidecar.Dial(t)
		rig.DeclareQueue(t, o.app, "orders", nil)
		// The history's key is the order, of which the one buyer has many.
		publisher := o.publisher(traffic.PublisherOptions{Keys: 400, Edit: func(_ traffic.Message, p *amqp.Publishing) { p.Headers["buyer"] = "acme" }})
		publisher.Publish(t, 3000)
		var hurry atomic.Bool
		consumers := o.consume(16, traffic.ConsumerOptions{Prefetch: 2, Decide: func(traffic.Delivery) traffic.Verdict {
			if !hurry.Load() {
				time.Sleep(100 * time.Millisecond)
			}
			return traffic.Ack
		}})
		q := o.awaitStatus("one busy consumer, and advice for a finer key", func(q status.Queue) bool {
			return q.IdleConsumers == 15 && q.Health == status.HealthLagging && advises(status.FinerKey)(q)
		})
		if q.HotKeys[0].Key != "acme" {
			t.Errorf("the hot keys are %v", q.HotKeys)
		}

		filled := strings.NewReplacer("URL", vhost.URL(), "SPEC", "header:key").Replace(q.Advice.Command)
		reshard := rig.StartCommand(t, append(strings.Fields(filled)[1:], "--stream-port", fmt.Sprint(vhost.StreamPort()), "--management", vhost.Broker.ManagementURL)...)
		rig.Eventually(t, "all consumers work on the backlog", func() bool {
			_, busy := held(consumers)
			return busy == 16 || reshard.Exited()
		})
		if acked := o.Counts().Acked; reshard.Exited() || acked > 2000 {
			t.Fatalf("the backlog was not shared; %d were acked:\n%s", acked, reshard.Log())
		}
		publisher.Publish(t, 1200)
		hurry.Store(true)
		if code := reshard.Wait(t); code != 0 {
			t.Fatalf("reshard exited with %d:\n%s", code, reshard.Log())
		}
		o.AwaitAll(t)
		o.Check(t)
		o.CheckNoRepeats(t)
		o.awaitStatus("no lag, and every shard in use", func(q status.Queue) bool {
			shards := q.Generations[len(q.Generations)-1].Shards
			return q.Lag == 0 && q.Change == nil && !slices.ContainsFunc(shards, func(s status.Shard) bool { return s.Settled == 0 })
		})
	})
}

func TestAHotShardGetsAMemberToItself(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	const shards = 8
	o := newOrders(t, "classic", "shards: 8", nil)
	other := o.anotherSidecar()
	o.consume(1, traffic.ConsumerOptions{})
	o.Consume(t, other.Dial(t), traffic.ConsumerOptions{Queue: "orders"})
	rig.AwaitBalance(t, "orders", o.sidecar, other)
	stop := o.publisher(traffic.PublisherOptions{KeyOf: inTurn(keysOn(0, shards, 50))}).Start(t, 500)
	holders := func(q status.Queue) map[int]string {
		byShard := map[int]string{}
		for _, shard := range q.Generations[0].Shards {
			if shard.Role != status.RoleDraining && shard.Holder != "" {
				byShard[shard.Index] = shard.Holder
			}
		}
		return byShard
	}
	settled := holders(o.awaitStatus("the cool shards leave the hot one's holder", func(q status.Queue) bool {
		byShard := holders(q)
		beside := slices.DeleteFunc(slices.Collect(maps.Values(byShard)), func(holder string) bool { return holder != byShard[0] })
		return len(byShard) == shards && len(beside) == 1
	}))
	// The load is measured again meanwhile.
	o.awaitAcked(o.Counts().Acked + 3000)
	if now := holders(o.sidecar.Status(t).Queues[0]); !maps.Equal(now, settled) {
		t.Errorf("the shards moved from %v to %v", settled, now)
	}
	rig.Check(t, "publish", stop())
	o.AwaitAll(t)
	o.Check(t)
}
