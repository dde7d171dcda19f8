package mainjob_test

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// shardCounts reads each shard's depth straight from the broker.
func shardCounts(t *testing.T, vhost *rig.VHost, sidecar *rig.Sidecar, queue string) (counts []int, total int) {
	direct := rig.Channel(t, vhost.Dial(t))
	for _, shard := range sidecar.Shards(t, queue) {
		state, err := direct.QueueDeclarePassive(shard.Name, true, false, false, false, nil)
		rig.Check(t, "count "+shard.Name, err)
		counts, total = append(counts, state.Messages), total+state.Messages
	}
	return counts, total
}

func TestClassicShardingProgramRunsWithoutThePlugin(t *testing.T) {
	const name, messages = "sharding_exchange", 3000
	vhost := rig.Shared(t).NewNamedVHost(t, "/mirror")
	sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{
		Policies: `- {exchange: ^sharding_, vhost: /mirror, priority: 1, shards: 3, weights: [2, 1, 1]}`,
	})
	channel := rig.Channel(t, sidecar.Dial(t))
	rig.Check(t, "declare the exchange", channel.ExchangeDeclare(name, "x-modulus-hash", false, false, false, false, nil))
	for key := range messages {
		rig.Check(t, "publish", channel.Publish(name, strconv.Itoa(key), false, false, amqp.Publishing{Body: []byte("hello")}))
	}
	// From RabbitMQ 4.3 the broker refuses a transient queue, with or without a sidecar.
	durable := vhost.Broker.AtLeast(4, 3, 0)
	queue, err := channel.QueueDeclare(name, durable, false, false, false, nil)
	if err != nil || queue.Name != name || queue.Messages != messages {
		t.Fatalf("the declare answered %+v, %v", queue, err)
	}
	counts, _ := shardCounts(t, vhost, sidecar, name)
	for shard, want := range []float64{1500, 750, 750} {
		if math.Abs(float64(counts[shard])-want) > want/10 {
			t.Errorf("the shards hold %v, want about 1500, 750 and 750", counts)
		}
	}

	deliveries, err := channel.Consume(name, "", true, false, false, false, nil)
	rig.Check(t, "consume", err)
	seen := map[string]bool{}
	for range messages {
		delivery := rig.Receive(t, deliveries)
		if seen[delivery.RoutingKey] || delivery.Exchange != name || string(delivery.Body) != "hello" || delivery.Headers != nil {
			t.Fatalf("unexpected delivery %+v", delivery)
		}
		seen[delivery.RoutingKey] = true
	}
}

func TestEveryKeySourcePlacesKeysAsTheStreamClientsDo(t *testing.T) {
	vectors := rig.HashVectors(t)
	vhost, sidecar := start(t, `
- {exchange: ^by-routing-key$, shards: 8}
- {exchange: ^by-header$, shards: 8, key: ["header:absent", "header:id"]}
- {exchange: ^by-property$, shards: 8, key: "property:correlation-id", backend: quorum}
- {exchange: ^by-json$, shards: 8, key: "json:order.no"}`)
	channel, direct := rig.Channel(t, sidecar.Dial(t)), rig.Channel(t, vhost.Dial(t))
	for name, keyed := range map[string]func(key string) (string, amqp.Publishing){
		"by-routing-key": func(key string) (string, amqp.Publishing) { return key, amqp.Publishing{} },
		"by-header": func(key string) (string, amqp.Publishing) {
			return "k", amqp.Publishing{Headers: amqp.Table{"id": key}}
		},
		"by-property": func(key string) (string, amqp.Publishing) { return "k", amqp.Publishing{CorrelationId: key} },
		"by-json": func(key string) (string, amqp.Publishing) {
			body, _ := json.Marshal(map[string]any{"order": map[string]string{"no": key}})
			return "k", amqp.Publishing{Body: body}
		},
	} {
		rig.Check(t, "declare", channel.ExchangeDeclare(name, "x-modulus-hash", true, false, false, false, nil))
		want := map[string]int{}
		for _, vector := range vectors {
			if vector.Key != "" && len(vector.Key) <= 255 {
				routingKey, publishing := keyed(vector.Key)
				publishing.MessageId, want[vector.Key] = vector.Key, vector.Partition["8"]
				rig.Check(t, "publish", channel.Publish(name, routingKey, false, false, publishing))
			}
		}
		queue, err := channel.QueueDeclarePassive(name, true, false, false, false, nil)
		if err != nil || queue.Messages != len(want) {
			t.Fatalf("%s holds %d of %d messages: %v", name, queue.Messages, len(want), err)
		}
		counts, _ := shardCounts(t, vhost, sidecar, name)
		for index, shard := range sidecar.Shards(t, name) {
			deliveries, err := direct.Consume(shard.Name, "", true, false, false, false, nil)
			rig.Check(t, "read a shard", err)
			for range counts[index] {
				if key := rig.Receive(t, deliveries).MessageId; want[key] != index {
					t.Errorf("%s put %q on shard %d, want %d", name, key, index, want[key])
				}
			}
		}
	}
}

func TestKeylessMessagesAreSpreadAndCounted(t *testing.T) {
	vhost, sidecar := start(t, ordersPolicy, "classic")
	app := sidecar.Dial(t)
	rig.DeclareQueue(t, app, "orders", nil)
	var history traffic.History
	history.NewPublisher(t, app, traffic.PublisherOptions{
		Queue: "orders", Edit: func(_ traffic.Message, p *amqp.Publishing) { p.Headers = nil },
	}).Publish(t, 400)
	if counts, _ := shardCounts(t, vhost, sidecar, "orders"); fmt.Sprint(counts) != "[100 100 100 100]" {
		t.Errorf("the shards hold %v", counts)
	}
	rig.Eventually(t, "status to count them", func() bool { return sidecar.Status(t).Queues[0].Keyless == 400 })
}

func TestInstalledBinaryWorksFromFlagsOrVariablesAlone(t *testing.T) {
	rig.NotCore(t)
	folder := rig.TempDir(t)
	install := exec.Command("make", "-C", "../..", "install")
	install.Env = append(os.Environ(), "GOBIN="+folder)
	if output, err := install.CombinedOutput(); err != nil {
		t.Fatalf("make install: %v\n%s", err, output)
	}
	for _, style := range []string{"flags", "variables"} {
		t.Run(style, func(t *testing.T) {
			vhost, address := rig.Shared(t).NewVHost(t), rig.FreeAddress(t)
			run := exec.Command(filepath.Join(folder, "shardproxy"), "run")
			run.Dir, run.Env = folder, []string{}
			for _, setting := range [][3]string{
				{"broker", "BROKER", vhost.URL()}, {"listen", "LISTEN", address}, {"admin", "ADMIN", "off"}, {"gossip", "GOSSIP", "off"},
				{"management", "MANAGEMENT", vhost.Broker.ManagementURL}, {"queue", "QUEUE", "orders"}, {"key", "KEY", "header:key"}, {"shards", "SHARDS", "8"},
			} {
				if style == "flags" {
					run.Args = append(run.Args, "--"+setting[0], setting[2])
				} else {
					run.Env = append(run.Env, "SHARDPROXY_"+setting[1]+"="+setting[2])
				}
			}
			rig.StartProcess(t, run)
			rig.Eventually(t, "the sidecar to listen", func() bool { return rig.Listening(address) })

			app := rig.Dial(t, vhost.URLAt(address))
			rig.DeclareQueue(t, app, "orders", nil)
			var history traffic.History
			history.NewPublisher(t, app, traffic.PublisherOptions{Queue: "orders"}).Publish(t, 500)
			inlet, err := rig.Channel(t, vhost.Dial(t)).QueueDeclarePassive("orders", true, false, false, false, nil)
			if err != nil || inlet.Messages != 0 {
				t.Errorf("the messages did not go to shards: %+v, %v", inlet, err)
			}
			history.Consume(t, app, traffic.ConsumerOptions{Queue: "orders"})
			history.AwaitAll(t)
			history.Check(t)
		})
	}
}
