package stream

import (
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/amqp"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

// counter is a confirmer and a sink that only counts down.
type counter struct {
	*sync.WaitGroup
	reader chan backend.Reader
	ids    []uint64
}

func (c *counter) Confirmed(tokens []uint64, _ error) { c.Add(-len(tokens)) }
func (c *counter) Subscribed()                        {}
func (c *counter) ReachedEnd()                        {}
func (c *counter) Closed(error)                       {}

func (c *counter) Deliver(batch []backend.Delivery) {
	c.ids = c.ids[:0]
	for i := range batch {
		c.ids = append(c.ids, batch[i].ID)
	}
	reader := <-c.reader
	reader.Ack(c.ids)
	c.reader <- reader
	c.Add(-len(batch))
}

// measure reports this process's CPU time for each of b.N messages.
func measure(b *testing.B, work func(left *sync.WaitGroup)) {
	cpu := func() int64 {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		return usage.Utime.Nano() + usage.Stime.Nano()
	}
	var left sync.WaitGroup
	left.Add(b.N)
	b.ReportAllocs()
	b.ResetTimer()
	b.StartTimer()
	before := cpu()
	work(&left)
	left.Wait()
	b.StopTimer()
	b.ReportMetric(float64(cpu()-before)/float64(b.N), "cpu-ns/op")
}

func benchFixture(b *testing.B) *fixture {
	return newFixture(b, 8, func(g *routing.Generation) { g.Prefetch = 1000 })
}

func (f *fixture) fill(count int, left *sync.WaitGroup) {
	properties := wire.Properties{wire.DeliveryMode: {2}, wire.ContentType: []byte("text/plain")}
	m := wire.Message{RoutingKey: "orders", Properties: properties.Append(nil), Body: make([]byte, 100)}
	w, to := f.publisher(), &counter{WaitGroup: left}
	for i := range count {
		if err := w.Write(f.t.Context(), i%f.g.Shards, &m, &properties, to, 0); err != nil {
			f.t.Fatal(err)
		}
		if i%20 == 0 {
			w.Flush()
		}
	}
	w.Flush()
}

func BenchmarkPublish(b *testing.B) {
	b.Run("ours", func(b *testing.B) {
		f := benchFixture(b)
		measure(b, func(left *sync.WaitGroup) { f.fill(b.N, left) })
	})
	b.Run("library", func(b *testing.B) {
		f := benchFixture(b)
		env := f.official()
		measure(b, func(left *sync.WaitGroup) {
			var producers []*stream.Producer
			for _, name := range f.g.ShardNames() {
				producer, err := env.NewProducer(name, stream.NewProducerOptions().SetSubEntrySize(100).SetConfirmationTimeOut(time.Minute))
				rig.Check(b, "make a producer", err)
				confirms := producer.NotifyPublishConfirmation()
				go func() {
					for statuses := range confirms {
						left.Add(-len(statuses))
					}
				}()
				producers = append(producers, producer)
			}
			// It is spared the encoding.
			m := rawMessage{amqp.NewMessage(nil), string(make([]byte, 190))}
			for i := range b.N {
				_ = producers[i%len(producers)].Send(m)
			}
		})
	})
}

func BenchmarkRead(b *testing.B) {
	filled := func(b *testing.B) *fixture {
		f := benchFixture(b)
		measure(b, func(left *sync.WaitGroup) { f.fill(b.N, left) })
		return f
	}
	b.Run("ours", func(b *testing.B) {
		f := filled(b)
		source := f.source(SourceOptions{})
		measure(b, func(left *sync.WaitGroup) {
			for shard := range f.g.Shards {
				sink := &counter{WaitGroup: left, reader: make(chan backend.Reader, 1)}
				sink.reader <- source.Open(shard, sink)
			}
		})
	})
	b.Run("library", func(b *testing.B) {
		f := filled(b)
		env := f.official()
		measure(b, func(left *sync.WaitGroup) {
			for _, name := range f.g.ShardNames() {
				_, err := env.NewConsumer(name, func(stream.ConsumerContext, *amqp.Message) { left.Done() },
					stream.NewConsumerOptions().SetOffset(stream.OffsetSpecification{}.First()))
				rig.Check(b, "consume", err)
			}
		})
	})
}
