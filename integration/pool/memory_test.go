package pool_test

import (
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// The broker drops a connection on which a write has waited for 30 s.
func TestStalledAppOutlastsTheBrokersSendTimeout(t *testing.T) {
	rig.OnlyLong(t, "waits out the broker's send timeout")
	t.Parallel()
	const size, messages, window = 256 << 10, 240, 4
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			p := newPool(t, backend, 2)
			p.common["memory"] = "8MiB"
			m := p.start()
			p.NewPublisher(t, m.app, traffic.PublisherOptions{Queue: queue, Size: size, Window: 8}).Publish(t, messages)
			consumer := m.consume(traffic.ConsumerOptions{Prefetch: window, Paused: true})
			rig.Eventually(t, "a full window", func() bool { return consumer.Held() == window })
			throughout(t, sized(38*time.Second, 100*time.Second), "memory is bounded", func() bool {
				time.Sleep(time.Second)
				return m.Status(t).Members[0].MemoryBytes < 8<<20
			})
			if strings.Contains(m.Log(), "did not fit the memory budget") {
				t.Error("messages were read twice")
			}
			consumer.Resume()
			p.finishWithoutRepeats()
		})
	}
}
