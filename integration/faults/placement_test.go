package faults_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const exchange = "events"

// testPlacement publishes every key through two sidecars, before and after all
// is restarted, and then reads the shards with no sidecar.
func testPlacement(t *testing.T, node *rig.Node) {
	keys, vhost := effort(500, 10_000), node.NewVHost(t)
	var policies string
	for _, backend := range backends {
		policies += fmt.Sprintf("- {exchange: ^%s-%s$, backend: %[2]s, shards: 5}\n", exchange, backend)
	}
	options := rig.SidecarOptions{Policies: policies}
	sidecars := []*rig.Sidecar{rig.StartSidecar(t, vhost, options), rig.StartSidecar(t, vhost, options)}
	random, histories := rand.New(rand.NewPCG(1, 0)), make([]traffic.History, len(backends))
	publishAll := func(shuffle bool) {
		for _, sidecar := range sidecars {
			app := sidecar.Dial(t)
			steps := topology(rig.Channel(t, app))
			if shuffle {
				random.Shuffle(len(steps), func(i, j int) { steps[i], steps[j] = steps[j], steps[i] })
			}
			for _, step := range steps {
				rig.Check(t, "declare", step())
			}
			for i, backend := range backends {
				histories[i].NewPublisher(t, app, traffic.PublisherOptions{Exchange: exchange + "-" + backend, Keys: keys}).Publish(t, keys)
			}
		}
	}
	publishAll(false)
	node.Stop(t)
	node.Start(t)
	for _, sidecar := range sidecars {
		sidecar.Restart(t)
	}
	publishAll(true)

	for i, backend := range backends {
		checkPlacement(scoped{t, backend}, &histories[i], vhost, sidecars[0], 4*keys)
	}
}

func topology(channel *amqp.Channel) (steps []func() error) {
	for _, backend := range backends {
		name := exchange + "-" + backend
		steps = append(steps,
			func() error { return channel.ExchangeDeclare(name, "x-modulus-hash", true, false, false, false, nil) },
			func() error {
				_, err := channel.QueueDeclare(name, true, false, false, false, nil)
				return err
			},
			func() error { return channel.QueueBind(name, "1", name, false, nil) },
			func() error { return channel.ExchangeBind(name, "2", "amq.direct", false, nil) },
		)
	}
	return steps
}

// checkPlacement gives each shard a consumer that keeps all it gets, so a key in
// two shards breaks the rule of one holder.
func checkPlacement(t scoped, history *traffic.History, vhost *rig.VHost, sidecar *rig.Sidecar, messages int) {
	options := traffic.ConsumerOptions{Prefetch: messages, Paused: true}
	if t.backend == "stream" {
		options.Arguments = amqp.Table{"x-stream-offset": "first"}
	}
	var consumers []*traffic.Consumer
	for _, shard := range sidecar.Shards(t, exchange+"-"+t.backend) {
		options.Queue = shard.Name
		consumers = append(consumers, history.Consume(t, vhost.Dial(t), options))
	}
	history.Await(t, "the shards are read", func(c traffic.Counts) bool { return c.Delivered == messages })
	history.Check(t)
	history.CheckNoRepeats(t)
	for shard, consumer := range consumers {
		if consumer.Received() == 0 {
			t.Errorf("shard %d has no key", shard)
		}
	}
}
