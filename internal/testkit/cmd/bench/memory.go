package main

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	kibibyte = 1 << 10
	mebibyte = 1 << 20

	// settleTime lets start-up work end, and readers fill what they will.
	settleTime = 2 * time.Second
)

func (b *bench) memory(t rig.T) {
	var idle, each series
	for range b.rounds {
		rig.Step(t, func(t rig.T) {
			alone, perConnection := b.idleMemory(t)
			idle, each = append(idle, alone/mebibyte), append(each, perConnection/kibibyte)
		})
	}
	table := newTable("state", "MiB")
	table.row("idle", idle)
	b.atMost(30, " MiB", "memory of an idle sidecar", idle)
	b.atMost(64, " KiB", "memory of each idle connection", each)
	for _, backend := range backends {
		rig.Step(t, func(t rig.T) {
			peak := series{b.stuckMemory(t, backend) / mebibyte}
			table.row("peak with a stuck consumer: "+backend, peak)
			b.atMost(200, " MiB", "memory with a stuck consumer and a backlog: "+backend, peak)
		})
	}
	table.print()
}

func (b *bench) idleMemory(t rig.T) (alone, perConnection float64) {
	sidecar := queueSidecar(t, b.node.NewVHost(t), "classic", usualShards)
	resident := func() float64 {
		time.Sleep(b.duration(settleTime / 2))
		now, _ := sidecar.Memory(t)
		return float64(now)
	}
	alone = resident()
	connections := b.count(400)
	for range connections {
		rig.Channel(t, sidecar.Dial(t))
	}
	return alone, (resident() - alone) / float64(connections)
}

// stuckMemory is the peak while 2 GiB are published on 32 shards, and then
// offered to a consumer that never acks.
func (b *bench) stuckMemory(t rig.T, backend string) float64 {
	const size = 128 * kibibyte
	sidecar := queueSidecar(t, b.node.NewVHost(t), backend, 32)
	var history traffic.History
	publisher := history.NewPublisher(t, sidecar.Dial(t), traffic.PublisherOptions{Queue: name, Keys: usualKeys, Size: size})
	publisher.Publish(t, b.count(2048*mebibyte/size))
	consumer := history.Consume(t, sidecar.Dial(t), traffic.ConsumerOptions{Queue: name, Paused: true})
	rig.Eventually(t, "the consumer is offered messages", func() bool { return consumer.Held() > 0 })

	// The peak is taken once it has stopped growing.
	var last int64
	for {
		time.Sleep(b.duration(settleTime))
		_, peak := sidecar.Memory(t)
		if peak-last < mebibyte {
			return float64(peak)
		}
		last = peak
	}
}
