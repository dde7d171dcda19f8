package clients_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

const shards = 4

func start(t *testing.T, kind, name, key, backend string) *rig.Sidecar {
	policies := fmt.Sprintf(`- {%s: ^%s$, key: %q, shards: %d, backend: %s}`, kind, name, key, shards, backend)
	return rig.StartSidecar(t, rig.Shared(t).NewVHost(t), rig.SidecarOptions{Policies: policies})
}

func published(t *testing.T, sidecar *rig.Sidecar, queue string) []int {
	var counts []int
	for _, shard := range sidecar.Shards(t, queue) {
		counts = append(counts, int(shard.Published))
	}
	return counts
}

// awaitPlacement wants the first orders on the shards of their customers' decimal text.
func awaitPlacement(t *testing.T, sidecar *rig.Sidecar, orders int) {
	t.Helper()
	want, placement := make([]int, shards), (&routing.Generation{Shards: shards}).Placement()
	for seq := range orders {
		want[placement.Shard(strconv.FormatInt(customerOf(seq), 10))]++
	}
	rig.Eventually(t, fmt.Sprint("the shards have got ", want), func() bool { return slices.Equal(published(t, sidecar, "orders"), want) })
}

func TestProgramsOutliveACrashOfTheSidecar(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, kind, key, backend string
		core                     bool
		command                  func(*testing.T) []string
	}{
		{"pika", "exchange", "header:customer", "stream", true, func(t *testing.T) []string { return python(t, "pika") }},
		{"aio-pika", "queue", "header:customer", "quorum", false, func(t *testing.T) []string { return python(t, "aio_pika") }},
		{"java", "queue", "header:customer", "stream", false, func(t *testing.T) []string { return java(t, "Orders") }},
		{"bunny", "exchange", "header:customer", "classic", false, bunny},
		{"php-amqplib", "queue", "header:customer", "quorum", true, php},
		{"amqplib", "queue", "header:customer", "classic", false, node("app.js")},
		{"amqp091-go", "queue", "header:customer", "stream", false, golang("go")},
		{"NestJS", "queue", "json:data.customer", "quorum", false, node("nest.js")},
		{"rascal", "queue", "header:customer", "classic", false, node("rascal.js")},
		{"Watermill", "queue", "json:customer", "quorum", false, golang("watermill")},
	} {
		if testing.Short() && !c.core {
			continue
		}
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			const crashAt, total = 60, 300
			command := c.command(t)
			sidecar := start(t, c.kind, "orders", c.key, c.backend)
			received := newTranscript(t)
			publisher := launch(t, newTranscript(t), command, "publish", sidecar.URL())
			consumers := []*program{launch(t, received, command, "consume", sidecar.URL()), launch(t, received, command, "consume", sidecar.URL())}
			// What is published while the real queue is still being taken over is read from there, and reaches no shard.
			rig.Eventually(t, "both consumers have started, on the shards", func() bool {
				queues := sidecar.Status(t).Queues
				return len(queues) == 1 && queues[0].Consumers == len(consumers) && len(queues[0].Generations) == 1
			})
			publisher.feed(t, 0, crashAt)
			awaitPlacement(t, sidecar, crashAt)
			publisher.feed(t, crashAt, total)
			received.await(t, "", crashAt+10)
			sidecar.Restart(t)
			publisher.finish(t)
			received.await(t, "", total)
			received.checkComplete(t, total)
			awaitEmpty(t, sidecar, "orders", len(consumers))
		})
	}
}

// With no crash to outlive, frameworks need none of their settings for order. They have rights on their own names only.
func TestFrameworksOnTheirDefaults(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	for _, c := range []struct {
		name, key string
		command   func(*testing.T) []string
	}{
		{"NestJS", "json:data.customer", node("nest.js")},
		{"rascal", "header:customer", node("rascal.js")},
		{"Watermill", "json:customer", golang("watermill")},
	} {
		backends := []string{"classic"}
		if rig.Long() {
			backends = rig.Backends(t)
		}
		for _, backend := range backends {
			t.Run(c.name+"/"+backend, func(t *testing.T) {
				t.Parallel()
				const total, own = 150, `^(orders|shop|amq\.default)$`
				command, vhost := c.command(t), rig.Shared(t).NewVHost(t)
				sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
					Policies: fmt.Sprintf(`- {queue: orders, key: %q, shards: %d, backend: %s, from: [shop]}`, c.key, shards, backend),
				})
				url, received := sidecar.URLAs(vhost.NewUser(t, own, own, own)), newTranscript(t)
				launch(t, received, command, "consume", url, "defaults")
				publisher := launch(t, newTranscript(t), command, "publish", url, "defaults")
				publisher.feed(t, 0, total)
				publisher.finish(t)
				received.await(t, "", total)
				received.checkComplete(t, total)
				awaitEmpty(t, sidecar, "orders", 1)
				if keyless := sidecar.Status(t).Queues[0].Keyless; keyless > 0 {
					t.Errorf("%d messages had no key", keyless)
				}
			})
		}
	}
}

// awaitEmpty waits until all consumers are back and have acked everything.
func awaitEmpty(t *testing.T, sidecar *rig.Sidecar, queue string, consumers int) {
	t.Helper()
	rig.Eventually(t, "the consumers are back, and nothing is unacked", func() bool {
		unacked := 0
		for _, shard := range sidecar.Shards(t, queue) {
			unacked += shard.Unacked + shard.Buffered
		}
		return unacked == 0 && sidecar.Status(t).Queues[0].Consumers == consumers
	})
}

// The worker changes its global prefetch for each countdown, holds those tasks
// unacked and acks the others around them. Its pool runs tasks side by side, so
// order is that in which the worker receives them.
func TestCeleryWorker(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"classic", "quorum", "stream"} {
		if testing.Short() && backend != "quorum" {
			continue
		}
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			const half, total, failingEvery = 50, 100, 10
			command := python(t, "celery")
			sidecar := start(t, "queue", "celery", "json:0.0", backend)
			env := []string{"env", "CELERY_BROKER_URL=" + sidecar.URL(), "PYTHONPATH=testdata"}
			worked := newTranscript(t)
			worker := []string{debianPython, "-B", "-m", "celery", "--app", "celery_app", "worker"}
			if rig.Shared(t).AtLeast(4, 3, 0) {
				// These features declare transient queues, which that broker refuses with or without a sidecar.
				env, worker = append(env, "NO_REMOTE_CONTROL=1"), append(worker, "--without-gossip", "--without-mingle")
			}
			launch(t, worked, env, worker...)
			send := func(from, to int) {
				producer := launch(t, newTranscript(t), env, command...)
				producer.feed(t, from, to)
				producer.finish(t)
				worked.await(t, "", to)
				worked.await(t, "retried", to/failingEvery)
			}
			// Celery asks for no confirms, so the crash waits until nothing is being published.
			send(0, half)
			sidecar.Restart(t)
			send(half, total)
			worked.await(t, "done", total)
			worked.checkComplete(t, total)
			awaitEmpty(t, sidecar, "celery", 1)
			if queue := sidecar.Status(t).Queues[0]; queue.Keyless > 0 {
				t.Errorf("%d tasks had no key", queue.Keyless)
			}
		})
	}
}

func TestBunnyCountsTheMessagesOfAllShards(t *testing.T) {
	t.Parallel()
	command := bunny(t)
	sidecar := start(t, "exchange", "orders", "header:customer", "classic")
	publisher := launch(t, newTranscript(t), command, "publish", sidecar.URL())
	publisher.feed(t, 0, 30)
	publisher.finish(t)
	count := newTranscript(t)
	launch(t, count, command, "count", sidecar.URL()).finish(t)
	if count.text() != "30\n" {
		t.Errorf("message_count is %q, want 30", count.text())
	}
}

// These tools do not advertise consumer_cancel_notify, and amqp-get does not consume at all.
func TestCommandLineTools(t *testing.T) {
	t.Parallel()
	need(t, "amqp-tools", "amqp-publish", "--help")
	const total = 20
	tool := []string{"env"}
	url := "--url=" + start(t, "queue", "orders", "json:customer", "quorum").URL()
	launch(t, newTranscript(t), tool, "amqp-declare-queue", url, "--queue=orders", "--durable").finish(t)
	publisher := launch(t, newTranscript(t), tool, "amqp-publish", url, "--routing-key=orders", "--line-buffered")
	publisher.feed(t, 0, total)
	publisher.finish(t)
	received := newTranscript(t)
	rig.Eventually(t, "amqp-get finds a message", func() bool { return launch(t, received, tool, "amqp-get", url, "--queue=orders").Wait(t) == 0 })
	launch(t, received, tool, "amqp-consume", url, "--queue=orders", fmt.Sprint("--count=", total-1), "cat").finish(t)
	received.checkComplete(t, total)
}

func TestJavaProgramForTheShardingPlugin(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	command := java(t, "Sharding")
	sidecar := rig.StartSidecar(t, rig.Shared(t).NewNamedVHost(t, "/mirror-java"), rig.SidecarOptions{
		Policies: `- {exchange: ^sharding_, vhost: /mirror-java, weights: [2, 1, 1]}`,
	})
	output := newTranscript(t)
	// From RabbitMQ 4.3 the broker refuses a transient queue, with or without a sidecar.
	durable := rig.Shared(t).AtLeast(4, 3, 0)
	launch(t, output, command, sidecar.URL(), strconv.FormatBool(durable)).finish(t)
	keys := strings.Fields(output.text())
	for key := range 3000 {
		if !slices.Contains(keys, strconv.Itoa(key)) {
			t.Fatalf("key %d is not among the %d that came", key, len(keys))
		}
	}
	var counts []int
	rig.Eventually(t, "the status counts them all", func() bool {
		counts = published(t, sidecar, "sharding_exchange")
		return len(counts) == 3 && counts[0]+counts[1]+counts[2] == 3000
	})
	for shard, want := range []int{1500, 750, 750} {
		if got := counts[shard]; got < want*9/10 || got > want*11/10 {
			t.Errorf("shard %d got %d messages, want about %d", shard, got, want)
		}
	}
}
