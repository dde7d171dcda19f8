package main

import (
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	stuckKey     = "stuck"
	stuckBacklog = 100_000
	// The other keys use about half of one consumer's time.
	othersRate    = 60
	stuckPrefetch = 10
)

// others is steady traffic on the keys that share a queue with the stuck one.
type others struct {
	history   traffic.History
	publisher *traffic.Publisher
	mu        sync.Mutex
	delays    series
}

func startOthers(t rig.T, apps []*amqp.Connection) *others {
	o := &others{}
	for _, app := range apps {
		o.history.Consume(t, app, traffic.ConsumerOptions{Queue: name, Prefetch: stuckPrefetch, Work: hotWork, Decide: o.note})
	}
	o.publisher = o.history.NewPublisher(t, apps[0], traffic.PublisherOptions{Queue: name, Keys: hotKeys, Edit: func(_ traffic.Message, p *amqp.Publishing) {
		p.Headers["sent"] = time.Now().UnixNano()
	}})
	return o
}

func (o *others) note(d traffic.Delivery) traffic.Verdict {
	if d.Key == stuckKey {
		return traffic.Keep
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.delays = append(o.delays, in(time.Millisecond, d.At.Sub(time.Unix(0, d.Headers["sent"].(int64)))))
	return traffic.Ack
}

// measure returns the delays of those that arrive during a period of traffic.
func (o *others) measure(t rig.T, period time.Duration) (delays series) {
	stop := o.publisher.Start(t, othersRate)
	time.Sleep(period)
	rig.Check(t, "publish", stop())
	o.mu.Lock()
	defer o.mu.Unlock()
	delays, o.delays = o.delays, nil
	return delays
}

func (o *others) stick(t rig.T, app *amqp.Connection, count int) {
	options := traffic.PublisherOptions{Queue: name, Size: 1024, Window: 1000, KeyOf: func(int) string { return stuckKey }}
	o.history.NewPublisher(t, app, options).Publish(t, count)
}

func (b *bench) stuck(t rig.T) {
	table := newTable("path", "p99 ms, none stuck", "one stuck", "ratio", "s until a key behind the backlog arrives")
	period, count := b.duration(6*time.Second), b.count(stuckBacklog)
	tails := func(t rig.T, o *others) (p99 series) {
		for range b.rounds {
			p99 = append(p99, o.measure(t, period).quantile(0.99))
		}
		return p99
	}
	for _, backend := range backends {
		rig.Step(t, func(t rig.T) {
			vhost := b.node.NewVHost(t)
			first, second := queueSidecar(t, vhost, backend, 1), queueSidecar(t, vhost, backend, 1)
			apps := []*amqp.Connection{first.Dial(t), second.Dial(t)}
			o := startOthers(t, apps)
			o.measure(t, period/3)
			free := tails(t, o)

			o.stick(t, apps[0], count)
			began, acked := time.Now(), o.history.Counts().Acked
			o.publisher.Publish(t, 1)
			o.history.Await(t, "another key arrives", func(c traffic.Counts) bool { return c.Acked > acked })
			passed := time.Since(began).Seconds()
			o.measure(t, period/3)
			blocked := tails(t, o)
			o.history.Check(t, traffic.NoLoss)
			table.row(backend+" shard", free, blocked, blocked.over(free), passed)
			b.atMost(2, "x", "other keys' delay beside a stuck one: "+backend, blocked.over(free))
		})
	}
	rig.Step(t, func(t rig.T) {
		vhost := b.node.NewVHost(t)
		apps := []*amqp.Connection{vhost.Dial(t), vhost.Dial(t)}
		rig.DeclareQueue(t, apps[0], name, amqp.Table{"x-single-active-consumer": true})
		o := startOthers(t, apps)
		free := tails(t, o)
		o.stick(t, apps[0], count)
		var blocked any = "none arrives"
		if delays := o.measure(t, period); len(delays) > 0 {
			blocked = delays.quantile(0.99)
		}
		table.row("a hash exchange's queue, single active consumer", free, blocked, "", "")
	})
	table.print()
}
