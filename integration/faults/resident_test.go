package faults_test

import (
	"fmt"
	"runtime"
	"strconv"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// BenchmarkResidentSize measures a sidecar's peak with the default budget, while
// consumers are stuck on backlogs of several shapes, and then drain them.
func BenchmarkResidentSize(b *testing.B) {
	if runtime.GOOS != "linux" {
		b.Skip("it reads /proc")
	}
	for _, backend := range backends {
		for _, c := range []struct{ queues, shards, size, messages int }{
			{queues: 1, shards: 2, size: 100, messages: 100_000},
			{queues: 1, shards: 2, size: 4 << 20, messages: 64},
			{queues: 1, shards: 128, size: 16 << 10, messages: 16_000},
			{queues: 16, shards: 2, size: 32 << 10, messages: 1600},
		} {
			b.Run(fmt.Sprintf("%s/queues=%d/shards=%d/bytes=%d", backend, c.queues, c.shards, c.size), func(b *testing.B) {
				sidecar := rig.StartSidecar(b, rig.Shared(b).NewVHost(b), rig.SidecarOptions{Policies: fmt.Sprintf(
					`- {queue: ^q, key: "header:key", arguments: {}, backend: %s, shards: %d, prefetch: 65535}`, backend, c.shards)})
				app, histories := sidecar.Dial(b), make([]traffic.History, c.queues)
				var consumers []*traffic.Consumer
				for i := range histories {
					name := "q" + strconv.Itoa(i)
					rig.DeclareQueue(b, app, name, nil)
					options := traffic.PublisherOptions{Queue: name, Keys: 5000, Size: c.size, Window: 2000}
					histories[i].NewPublisher(b, app, options).Publish(b, c.messages)
					consumers = append(consumers, histories[i].Consume(b, app, traffic.ConsumerOptions{Queue: name, Batch: 25, Paused: true}))
				}
				var held int64
				for last := int64(-1); held != last; time.Sleep(2 * time.Second) {
					last, held = held, sidecar.Status(b).Members[0].MemoryBytes
				}
				_, stuck := sidecar.Memory(b)
				for _, consumer := range consumers {
					consumer.Resume()
				}
				for i := range histories {
					histories[i].AwaitAll(b)
					histories[i].Check(b)
				}
				_, drained := sidecar.Memory(b)
				b.ReportMetric(0, "ns/op")
				b.ReportMetric(float64(held>>20), "MiB-held")
				b.ReportMetric(float64(stuck>>20), "MiB-stuck")
				b.ReportMetric(float64(drained>>20), "MiB-draining")
			})
		}
	}
}
