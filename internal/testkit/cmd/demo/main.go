// Command demo runs ordinary AMQP apps through three sidecars, kills one of them
// under load, and checks that nothing was lost or reordered.
package main

import (
	"flag"
	"fmt"
	"os"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	queue     = "orders"
	shards    = 9
	keys      = 500
	perSecond = 2000
	// phase is how many messages pass before the kill, and again after it.
	phase = 5000
)

func main() {
	backend := flag.String("backend", "stream", "classic, quorum or stream")
	flag.Parse()
	os.Exit(rig.Run(func(t rig.T) { run(t, *backend) }))
}

func run(t rig.T, backend string) {
	fmt.Println("Starting RabbitMQ and three sidecars.")
	broker := rig.Shared(t)
	vhost := broker.NewVHost(t)
	policy := fmt.Sprintf("- {queue: ^%s$, key: 'header:%s', shards: %d, backend: %s}", queue, traffic.KeyHeader, shards, backend)
	fmt.Printf("RabbitMQ %s is at %s. The policy is:\n  %s\n\n", broker.Version(), broker.Address, policy)

	var history traffic.History
	var pool []*rig.Sidecar
	for _, name := range []string{"a", "b", "c"} {
		sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Name: name, Policies: policy})
		app := sidecar.Dial(t)
		rig.DeclareQueue(t, app, queue, nil)
		history.Consume(t, app, traffic.ConsumerOptions{Queue: queue})
		pool = append(pool, sidecar)
		fmt.Printf("An ordinary app consumes %q through sidecar %s at %s.\n", queue, name, sidecar.Address)
	}
	rig.AwaitBalance(t, queue, pool...)

	fmt.Printf("Another publishes %d messages a second over %d keys.\n", perSecond, keys)
	publisher := history.NewPublisher(t, pool[0].Dial(t), traffic.PublisherOptions{Queue: queue, Keys: keys, Window: perSecond})
	stop := publisher.Start(t, perSecond)
	awaitPhase(t, &history)
	before := pool[0].Shards(t, queue)
	printShards(before, before)

	fmt.Println("Killing sidecar c with SIGKILL, under load.")
	pool[2].Kill()
	awaitPhase(t, &history)
	rig.AwaitBalance(t, queue, pool[:2]...)
	rig.Check(t, "publish", stop())
	history.AwaitAll(t)
	printShards(before, pool[0].Shards(t, queue))

	history.Check(t)
	if counts := history.Counts(); !t.Failed() {
		fmt.Printf("%d messages were confirmed and %d delivered: none lost, every key in order.\n", counts.Confirmed, counts.Delivered)
		fmt.Printf("%d came again after the kill, flagged as redelivered.\n", counts.Repeats)
	}
}

func awaitPhase(t rig.T, history *traffic.History) {
	goal := history.Counts().Delivered + phase
	history.Await(t, "messages flow", func(counts traffic.Counts) bool { return counts.Delivered >= goal })
}

func printShards(before, now []status.Shard) {
	fmt.Printf("\n  %5s  %9s  %s\n", "shard", "published", "read by")
	for i, shard := range now {
		holder := rig.NameOf(shard.Holder)
		if was := rig.NameOf(before[i].Holder); was != holder {
			holder += " (was " + was + ")"
		}
		fmt.Printf("  %5d  %9d  %s\n", shard.Index, shard.Published, holder)
	}
	fmt.Println()
}
