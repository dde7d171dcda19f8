package main

import (
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	hotShards    = 12
	hotKeys      = 400
	hotConsumers = 16
	hotPrefetch  = 10
	hotWork      = 8 * time.Millisecond
)

func (b *bench) hotShard(t rig.T) {
	table := newTable("backend", "1 consumer, messages/s", "16 consumers, messages/s")
	for _, backend := range backends {
		var one, many series
		for range b.rounds {
			rig.Step(t, func(t rig.T) { one = append(one, drainHotShard(t, b.node, backend, 1, b.count(125))) })
			rig.Step(t, func(t rig.T) { many = append(many, drainHotShard(t, b.node, backend, hotConsumers, b.count(4000))) })
		}
		table.row(backend, one, many)
		b.atLeast(12, "x", "one hot shard, 16 consumers against one: "+backend, many.over(one))
	}
	table.print()
}

// drainHotShard returns the rate at which a backlog on one shard is worked off,
// from the first delivery on.
func drainHotShard(t rig.T, node *rig.Node, backend string, consumers, count int) float64 {
	sidecar := queueSidecar(t, node.NewVHost(t), backend, hotShards)
	keys := keysOfFirstShard()
	var history traffic.History
	keyOf := func(seq int) string { return keys[seq%len(keys)] }
	history.NewPublisher(t, sidecar.Dial(t), traffic.PublisherOptions{Queue: name, KeyOf: keyOf}).Publish(t, count)

	var start time.Time
	connection := sidecar.Dial(t)
	for i := range consumers {
		history.Consume(t, connection, traffic.ConsumerOptions{Queue: name, Prefetch: hotPrefetch, Work: hotWork})
		if i == 0 {
			history.Await(t, "the first delivery", func(c traffic.Counts) bool { return c.Delivered > 0 })
			start = time.Now()
		}
	}
	history.AwaitAll(t)
	elapsed := time.Since(start)
	history.Check(t)
	return float64(count) / elapsed.Seconds()
}

func keysOfFirstShard() []string {
	placement := (&routing.Generation{Shards: hotShards}).Placement()
	var keys []string
	for n := 0; len(keys) < hotKeys; n++ {
		if key := strconv.Itoa(n); placement.Shard(key) == 0 {
			keys = append(keys, key)
		}
	}
	return keys
}
