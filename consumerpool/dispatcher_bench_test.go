package consumerpool

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

// carousel keeps a fixed number of messages going round: each that is acked
// arrives again with a new key.
type carousel struct {
	*bench
	keys      uint64
	random    *rand.PCG
	delivered chan *Message
}

func newCarousel(t testing.TB, shards, keys, consumers int) *carousel {
	const inFlight, prefetch = 4000, 20
	c := &carousel{
		bench: newBench(t, routing.OrderKey, shards), keys: uint64(keys),
		random: rand.NewPCG(1, 1), delivered: make(chan *Message, inFlight),
	}
	for range consumers {
		c.Attach(&Consumer{Outlet: c, Prefetch: prefetch})
	}
	c.Advance(c.now)
	for range inFlight {
		c.arrive(new(Message))
	}
	c.Advance(c.now)
	c.turn(10 * inFlight)
	return c
}

func (c *carousel) Offer(m *Message) bool {
	c.delivered <- m
	return true
}

func (c *carousel) arrive(m *Message) {
	*m = Message{Key: 1 + c.random.Uint64()%c.keys}
	r := c.readers[m.Key%uint64(len(c.readers))]
	r.acked = r.acked[:0]
	r.Activated()
	r.Receive(m, c.now)
}

func (c *carousel) turn(messages int) {
	for range messages {
		m := <-c.delivered
		c.Settle(Settlement{m, Acked}, c.now)
		c.arrive(m)
		c.Advance(c.now)
	}
}

func TestDispatchAllocatesNothing(t *testing.T) {
	c := newCarousel(t, 8, 1000, 8)
	const messages = 10000
	// A table still grows now and then.
	if allocations := testing.AllocsPerRun(1, func() { c.turn(messages) }); allocations > messages/100 {
		t.Errorf("%.0f allocations for %d messages", allocations, messages)
	}
}

// BenchmarkDispatch reports a message's cost from arrival to ack, and its ratio
// to that of a small pool that takes turns with it.
func BenchmarkDispatch(b *testing.B) {
	const lap = 1000
	timed := func(c *carousel) time.Duration {
		start := time.Now()
		c.turn(lap)
		return time.Since(start)
	}
	for _, size := range [][3]int{{80, 1000, 8}, {8, 10000, 8}, {8, 1000, 80}} {
		b.Run(fmt.Sprintf("shards=%d/keys=%d/consumers=%d", size[0], size[1], size[2]), func(b *testing.B) {
			small, large := newCarousel(b, 8, 1000, 8), newCarousel(b, size[0], size[1], size[2])
			// The quickest lap is the one that nothing else on the machine disturbed.
			base, grown := time.Hour, time.Hour
			b.ReportAllocs()
			for b.Loop() {
				base, grown = min(base, timed(small)), min(grown, timed(large))
			}
			b.ReportMetric(float64(grown)/lap, "ns/message")
			b.ReportMetric(float64(grown)/float64(base), "x-small")
		})
	}
}
