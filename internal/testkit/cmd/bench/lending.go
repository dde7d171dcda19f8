package main

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	// lendingPrefetch makes each consumer work one message at a time, with none to spare.
	lendingPrefetch = 1
	zipfExponent    = 1.1
	zipfKeys        = 1000
)

// backlog is messages that wait for consumers, one on each sidecar.
type backlog struct {
	shards, consumers int
	// keys has one for each message.
	keys []string
}

func inTurn(keys []string, count int) (sequence []string) {
	for i := range count {
		sequence = append(sequence, keys[i%len(keys)])
	}
	return sequence
}

// zipf also counts the messages of the commonest key.
func zipf(count int) (keys []string, hottest int) {
	draw, counts := rand.NewZipf(rand.New(rand.NewPCG(1, 0)), zipfExponent, 1, zipfKeys-1), map[uint64]int{}
	for range count {
		key := draw.Uint64()
		counts[key]++
		keys, hottest = append(keys, strconv.FormatUint(key, 10)), max(hottest, counts[key])
	}
	return keys, hottest
}

func (b *bench) lending(t rig.T) {
	spread := make([]string, hotKeys)
	for i := range spread {
		spread[i] = strconv.Itoa(i)
	}
	skewed, hottest := zipf(b.count(2000))
	hot := backlog{hotShards, 12, inTurn(keysOfFirstShard(), b.count(4000))}
	few := backlog{4, 16, inTurn(spread, b.count(6000))}
	uneven := backlog{usualShards, 12, skewed}
	// No order of work beats one consumer that does nothing but the commonest key.
	bestForUneven := min(float64(uneven.consumers), float64(len(skewed))/float64(hottest))

	table := newTable("case", "path", "messages/s", "against the base")
	measure := func(l backlog, open func(backlog, rig.T, *rig.VHost) *workforce) (rates series) {
		rig.Step(t, func(t rig.T) {
			w := open(l, t, b.node.NewVHost(t))
			for range b.rounds {
				rates = append(rates, w.drain(t))
			}
			w.check(t)
		})
		return rates
	}
	one := measure(backlog{1, 1, inTurn(spread, b.count(250))}, backlog.onPlainQueue)
	best := one.pair(one, func(rate, _ float64) float64 { return rate * bestForUneven })
	for _, c := range []struct {
		backlog
		what, against string
		base          series
		target        float64
	}{
		{hot, "one hot shard, 12 sidecars", "one consumer", one, 10},
		{few, "4 shards, 16 sidecars", "a plain queue with 16 consumers", measure(few, backlog.onPlainQueue), 0.85},
		{uneven, "Zipf keys, 12 sidecars", "the best that order allows", best, 0.85},
	} {
		table.row(c.what, c.against, c.base, 1.0)
		for _, backend := range backends {
			rates := measure(c.backlog, func(l backlog, t rig.T, vhost *rig.VHost) *workforce { return l.onSidecars(t, vhost, backend) })
			table.row(c.what, backend+" shards", rates, rates.over(c.base))
			b.atLeast(c.target, "x", fmt.Sprintf("%s, against %s: %s", c.what, c.against, backend), rates.over(c.base))
		}
		rates := measure(c.backlog, backlog.onHashExchange)
		table.row(c.what, "hash exchange, single active consumers", rates, rates.over(c.base))
	}
	table.print()
}

// workforce is the consumers of a backlog, and its publisher.
type workforce struct {
	history   traffic.History
	consumers []*traffic.Consumer
	publisher *traffic.Publisher
	messages  int
	// unordered is for a path that promises no order.
	unordered bool
}

func (l backlog) hire(t rig.T, apps []*amqp.Connection, to traffic.PublisherOptions, queueOf func(app int) string) *workforce {
	w := &workforce{messages: len(l.keys)}
	for i, app := range apps {
		w.consumers = append(w.consumers, w.history.Consume(t, app, traffic.ConsumerOptions{Queue: queueOf(i), Prefetch: lendingPrefetch, Work: hotWork}))
	}
	to.KeyOf = func(seq int) string { return l.keys[seq%len(l.keys)] }
	w.publisher = w.history.NewPublisher(t, apps[0], to)
	return w
}

// drain publishes the backlog while the consumers stand still, and returns the messages a second from their start to the last ack.
func (w *workforce) drain(t rig.T) float64 {
	for _, consumer := range w.consumers {
		consumer.Pause()
	}
	w.publisher.Publish(t, w.messages)
	start := time.Now()
	for _, consumer := range w.consumers {
		consumer.Resume()
	}
	w.history.AwaitAll(t)
	return float64(w.messages) / time.Since(start).Seconds()
}

func (w *workforce) check(t rig.T) {
	if !w.unordered {
		w.history.Check(t)
	}
	w.history.CheckNoRepeats(t)
}

func (l backlog) dial(t rig.T, vhost *rig.VHost) (apps []*amqp.Connection) {
	for range l.consumers {
		apps = append(apps, vhost.Dial(t))
	}
	return apps
}

func theQueue(int) string { return name }

func (l backlog) onPlainQueue(t rig.T, vhost *rig.VHost) *workforce {
	apps := l.dial(t, vhost)
	rig.DeclareQueue(t, apps[0], name, nil)
	w := l.hire(t, apps, traffic.PublisherOptions{Queue: name}, theQueue)
	w.unordered = true
	return w
}

func (l backlog) onSidecars(t rig.T, vhost *rig.VHost, backend string) *workforce {
	var sidecars []*rig.Sidecar
	var apps []*amqp.Connection
	for range l.consumers {
		sidecar := queueSidecar(t, vhost, backend, l.shards)
		sidecars, apps = append(sidecars, sidecar), append(apps, sidecar.Dial(t))
	}
	w := l.hire(t, apps, traffic.PublisherOptions{Queue: name}, theQueue)
	rig.Eventually(t, "the pool has formed, and no member holds two shards", func() bool {
		pool := sidecars[0].Status(t)
		holders := slices.DeleteFunc(slices.Clone(pool.Members), func(m status.Member) bool { return m.Shards != 1 })
		return len(pool.Members) == l.consumers && len(holders) == l.shards && pool.Queues[0].Change == nil
	})
	return w
}

// onHashExchange gives each queue an active consumer of its own, which is the best that an operator can arrange.
func (l backlog) onHashExchange(t rig.T, vhost *rig.VHost) *workforce {
	apps := l.dial(t, vhost)
	channel := declareExchange(t, apps[0], "x-modulus-hash")
	queueOf := func(app int) string { return name + strconv.Itoa(app%l.shards) }
	for shard := range l.shards {
		rig.DeclareQueue(t, apps[0], queueOf(shard), amqp.Table{"x-single-active-consumer": true})
		rig.Check(t, "bind", channel.QueueBind(queueOf(shard), "", name, false, nil))
	}
	if l.shards == hotShards {
		// The exchange has a hash of its own, so the keys that share a shard go straight to one queue.
		// One consumer works them, and a part of them shows its rate.
		l.keys = l.keys[:len(l.keys)/16+1]
		return l.hire(t, apps, traffic.PublisherOptions{Queue: queueOf(0)}, queueOf)
	}
	return l.hire(t, apps, traffic.PublisherOptions{Exchange: name}, queueOf)
}
