package main

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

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
	hot := backlog{hotShards, 12, inTurn(keysOfFirstShard(), b.count(6000))}
	few := backlog{4, 16, inTurn(spread, b.count(8000))}
	uneven := backlog{usualShards, 12, skewed}
	// No order of work beats one consumer that does nothing but the commonest key.
	bestForUneven := min(float64(uneven.consumers), float64(len(skewed))/float64(hottest))

	table := newTable("case", "path", "messages/s", "against the base")
	measure := func(drain func(rig.T, *rig.VHost) float64) (rates series) {
		for range b.rounds {
			rig.Step(t, func(t rig.T) { rates = append(rates, drain(t, b.node.NewVHost(t))) })
		}
		return rates
	}
	one := measure(backlog{1, 1, inTurn(spread, b.count(250))}.onPlainQueue)
	best := one.pair(one, func(rate, _ float64) float64 { return rate * bestForUneven })
	for _, c := range []struct {
		backlog
		what, against string
		base          series
		target        float64
	}{
		{hot, "one hot shard, 12 sidecars", "one consumer", one, 10},
		{few, "4 shards, 16 sidecars", "a plain queue with 16 consumers", measure(few.onPlainQueue), 0.85},
		{uneven, "Zipf keys, 12 sidecars", "the best that order allows", best, 0.85},
	} {
		table.row(c.what, c.against, c.base, 1.0)
		for _, backend := range backends {
			rates := measure(func(t rig.T, vhost *rig.VHost) float64 { return c.onSidecars(t, vhost, backend) })
			table.row(c.what, backend+" shards", rates, rates.over(c.base))
			b.atLeast(c.target, "x", fmt.Sprintf("%s, against %s: %s", c.what, c.against, backend), rates.over(c.base))
		}
		rates := measure(c.onHashExchange)
		table.row(c.what, "hash exchange, single active consumers", rates, rates.over(c.base))
	}
	table.print()
}

// drain starts the consumers, each on its queue, and returns the messages a second from then
// until the last ack. With a limit it stops there, for a path that is too slow to wait for.
func (l backlog) drain(t rig.T, history *traffic.History, apps []*amqp.Connection, queueOf func(app int) string, limit time.Duration) float64 {
	start := time.Now()
	for i, app := range apps {
		history.Consume(t, app, traffic.ConsumerOptions{Queue: queueOf(i), Prefetch: lendingPrefetch, Work: hotWork})
	}
	history.Await(t, "the backlog is gone", func(c traffic.Counts) bool { return c.Acked == len(l.keys) || limit > 0 && time.Since(start) > limit })
	return float64(history.Counts().Acked) / time.Since(start).Seconds()
}

func (l backlog) publish(t rig.T, history *traffic.History, connection *amqp.Connection, to traffic.PublisherOptions) {
	to.KeyOf = func(seq int) string { return l.keys[seq] }
	history.NewPublisher(t, connection, to).Publish(t, len(l.keys))
}

func (l backlog) dial(t rig.T, vhost *rig.VHost) (apps []*amqp.Connection) {
	for range l.consumers {
		apps = append(apps, vhost.Dial(t))
	}
	return apps
}

func theQueue(int) string { return name }

func (l backlog) onPlainQueue(t rig.T, vhost *rig.VHost) float64 {
	var history traffic.History
	apps := l.dial(t, vhost)
	rig.DeclareQueue(t, apps[0], name, nil)
	l.publish(t, &history, apps[0], traffic.PublisherOptions{Queue: name})
	return l.drain(t, &history, apps, theQueue, 0)
}

func (l backlog) onSidecars(t rig.T, vhost *rig.VHost, backend string) float64 {
	var history traffic.History
	var sidecars []*rig.Sidecar
	var apps []*amqp.Connection
	for range l.consumers {
		sidecar := queueSidecar(t, vhost, backend, l.shards)
		sidecars, apps = append(sidecars, sidecar), append(apps, sidecar.Dial(t))
	}
	for _, sidecar := range sidecars {
		rig.Eventually(t, "the pool has formed", func() bool { return len(sidecar.Status(t).Members) == len(sidecars) })
	}
	l.publish(t, &history, apps[0], traffic.PublisherOptions{Queue: name})
	rate := l.drain(t, &history, apps, theQueue, 0)
	history.Check(t)
	history.CheckNoRepeats(t)
	return rate
}

// onHashExchange gives each queue its own active consumer, which is the best that an operator can arrange.
func (l backlog) onHashExchange(t rig.T, vhost *rig.VHost) float64 {
	var history traffic.History
	apps := l.dial(t, vhost)
	channel := declareExchange(t, apps[0], "x-modulus-hash")
	queueOf := func(shard int) string { return name + strconv.Itoa(shard) }
	for shard := range l.shards {
		rig.DeclareQueue(t, apps[0], queueOf(shard), amqp.Table{"x-single-active-consumer": true})
		rig.Check(t, "bind", channel.QueueBind(queueOf(shard), "", name, false, nil))
	}
	var limit time.Duration
	if l.shards == hotShards {
		// The exchange has a hash of its own, so the keys that are all on one shard go straight to one queue.
		l.publish(t, &history, apps[0], traffic.PublisherOptions{Queue: queueOf(0)})
		limit = 2 * time.Second
	} else {
		l.publish(t, &history, apps[0], traffic.PublisherOptions{Exchange: name})
	}
	return l.drain(t, &history, apps, func(app int) string { return queueOf(app % l.shards) }, limit)
}
