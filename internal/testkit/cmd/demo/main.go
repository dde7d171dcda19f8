// Command demo puts a backlog on one shard, adds pods until it melts, kills the
// shard's holder meanwhile, and checks that nothing was lost or reordered.
package main

import (
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	queue   = "orders"
	shards  = 8
	keys    = 400
	backlog = 3000
	work    = 8 * time.Millisecond
)

func main() {
	backend := flag.String("backend", "stream", "classic, quorum or stream")
	flag.Parse()
	os.Exit(rig.Run(func(t rig.T) { run(t, *backend) }))
}

// pod is a sidecar with an ordinary app beside it.
type pod struct {
	*rig.Sidecar
	consumer *traffic.Consumer
}

func run(t rig.T, backend string) {
	fmt.Println("Starting RabbitMQ.")
	broker := rig.Shared(t)
	vhost := broker.NewVHost(t)
	policy := fmt.Sprintf("- {queue: ^%s$, key: 'header:%s', shards: %d, backend: %s}", queue, traffic.KeyHeader, shards, backend)
	fmt.Printf("RabbitMQ %s is at %s. The policy is:\n  %s\n\n", broker.Version(), broker.Address, policy)

	var history traffic.History
	var pods []pod
	add := func(names ...string) {
		var sidecars []*rig.Sidecar
		for _, name := range names {
			sidecars = append(sidecars, rig.StartSidecar(t, vhost, rig.SidecarOptions{Name: name, Policies: policy}))
		}
		for _, sidecar := range sidecars {
			app := sidecar.Dial(t)
			rig.DeclareQueue(t, app, queue, nil)
			pods = append(pods, pod{sidecar, history.Consume(t, app, traffic.ConsumerOptions{Queue: queue, Prefetch: 1, Work: work})})
		}
	}
	add("a")
	hot := keysOfFirstShard()
	history.NewPublisher(t, pods[0].Dial(t), traffic.PublisherOptions{Queue: queue, KeyOf: func(seq int) string { return hot[seq%keys] }}).Publish(t, backlog)
	fmt.Printf("%d messages over %d keys wait in %q, all on shard 0. Each takes an app %s.\n", backlog, keys, queue, work)
	printRates(t, &history, pods)

	fmt.Println("Adding five pods, each with a sidecar and one consumer. Nothing else changes.")
	add("b", "c", "d", "e", "f")
	rig.Eventually(t, "every pod has work", func() bool {
		return !slices.ContainsFunc(pods, func(p pod) bool { return p.consumer.Received() == 0 })
	})
	rig.AwaitBalance(t, queue, sidecarsOf(pods)...)
	printRates(t, &history, pods)

	holder := rig.NameOf(pods[0].Shards(t, queue)[0].Holder)
	fmt.Printf("Sidecar %s holds shard 0, and lends its keys to the others. Killing it with SIGKILL.\n", holder)
	for _, p := range pods {
		if p.Name == holder {
			p.Kill()
		}
	}
	history.AwaitAll(t)
	history.Check(t)
	if counts := history.Counts(); !t.Failed() {
		fmt.Printf("The backlog is gone. %d messages were confirmed and %d delivered: none lost, every key in order.\n", counts.Confirmed, counts.Delivered)
		fmt.Printf("%d came again after the kill, flagged as redelivered.\n", counts.Repeats)
	}
}

func sidecarsOf(pods []pod) (sidecars []*rig.Sidecar) {
	for _, p := range pods {
		sidecars = append(sidecars, p.Sidecar)
	}
	return sidecars
}

func keysOfFirstShard() (found []string) {
	placement := (&routing.Generation{Shards: shards}).Placement()
	for n := 0; len(found) < keys; n++ {
		if key := fmt.Sprint("order-", n); placement.Shard(key) == 0 {
			found = append(found, key)
		}
	}
	return found
}

func printRates(t rig.T, history *traffic.History, pods []pod) {
	history.Await(t, "messages flow", func(counts traffic.Counts) bool { return counts.Acked > 0 })
	before := make([]int, len(pods))
	for i, p := range pods {
		before[i] = p.consumer.Received()
	}
	time.Sleep(time.Second)
	total := 0
	fmt.Printf("\n  %3s  %s\n", "pod", "messages/s")
	for i, p := range pods {
		handled := p.consumer.Received() - before[i]
		total += handled
		fmt.Printf("  %3s  %10d\n", p.Name, handled)
	}
	fmt.Printf("  %3s  %10d, with %d left\n\n", "all", total, backlog-history.Counts().Acked)
}
