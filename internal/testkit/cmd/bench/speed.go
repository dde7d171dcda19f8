package main

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const usualKeys = 1000

// phase has the figures of publishing or of consuming. CPU is in µs a message.
type phase struct{ rate, brokerCPU, proxyCPU series }

type flow struct{ publish, consume phase }

func (f *flow) brokerCPU() series { return f.publish.brokerCPU.plus(f.consume.brokerCPU) }
func (f *flow) proxyCPU() series  { return f.publish.proxyCPU.plus(f.consume.proxyCPU) }

// flows keeps a flow for each name.
type flows map[string]*flow

func (f flows) of(name string) *flow {
	if f[name] == nil {
		f[name] = &flow{}
	}
	return f[name]
}

// measure adds a round to into. Work returns how many messages it moved.
func (b *bench) measure(t rig.T, proxy *rig.Process, into *phase, work func() int) {
	brokerBefore := b.node.CPU(t)
	var proxyBefore time.Duration
	if proxy != nil {
		proxyBefore = proxy.CPU(t)
	}
	start := time.Now()
	count := float64(work())
	into.rate = append(into.rate, count/time.Since(start).Seconds())
	into.brokerCPU = append(into.brokerCPU, in(time.Microsecond, b.node.CPU(t)-brokerBefore)/count)
	if proxy != nil {
		into.proxyCPU = append(into.proxyCPU, in(time.Microsecond, proxy.CPU(t)-proxyBefore)/count)
	}
}

// fillAndDrain publishes for a time in a fresh vhost, and then consumes it all.
func (b *bench) fillAndDrain(t rig.T, open func(rig.T, *rig.VHost) endpoint, l load, duration time.Duration, into *flow) {
	rig.Step(t, func(t rig.T) {
		a := connect(t, open(t, b.node.NewVHost(t)), l)
		// First publishes pay for elections, registration and connections.
		warmUp := a.publishFor(t, 20*time.Millisecond)
		var count int
		b.measure(t, a.proxy, &into.publish, func() int {
			count = a.publishFor(t, b.duration(duration))
			return count
		})
		if l.consumers > 0 {
			b.measure(t, a.proxy, &into.consume, func() int {
				a.consume(t, warmUp+count)
				return warmUp + count
			})
		}
	})
}

func (b *bench) throughput(t rig.T) {
	all := paths(t, "classic")
	small := b.compare(t, all, 100, 1500*time.Millisecond)
	b.compare(t, all, 1024, 700*time.Millisecond)

	stream, classic := small.of(sharded("stream")), small.of(direct("classic"))
	b.atLeast(2.5, "x", "stream shards against one classic queue: publish rate", stream.publish.rate.over(classic.publish.rate))
	b.atLeast(2.5, "x", "stream shards against one classic queue: consume rate", stream.consume.rate.over(classic.consume.rate))
	b.atMost(1.0/6, "x", "stream shards against one classic queue: broker CPU", stream.brokerCPU().over(classic.brokerCPU()))
	b.atLeast(0.85, "x", "stream shards against confirm and discard: publish rate", stream.publish.rate.over(small.of(viaSink).publish.rate))
	b.atMost(1.25, "x", "relay against HAProxy: CPU a message", small.of(viaRelay).proxyCPU().over(small.of(viaHAProxy("classic")).proxyCPU()))
	ours, plugin := small.of(sharded("classic")), small.of(viaPlugin)
	b.atLeast(0.9, "x", "classic shards against the plugin: publish rate", ours.publish.rate.over(plugin.publish.rate))
	b.atLeast(0.9, "x", "classic shards against the plugin: consume rate", ours.consume.rate.over(plugin.consume.rate))
}

func (b *bench) compare(t rig.T, all []path, bytes int, duration time.Duration) flows {
	results := flows{}
	for range b.rounds {
		for _, p := range all {
			b.fillAndDrain(t, p.open, load{bytes, usualKeys, 1, p.consumers}, duration, results.of(p.name))
		}
	}
	fmt.Println()
	table := newTable(fmt.Sprintf("%d-byte messages", bytes), "publish/s", "broker µs", "proxy µs", "consume/s", "broker µs", "proxy µs")
	for _, p := range all {
		publish, consume := results.of(p.name).publish, results.of(p.name).consume
		table.row(p.name, publish.rate, publish.brokerCPU, publish.proxyCPU, consume.rate, consume.brokerCPU, consume.proxyCPU)
	}
	table.print()
	return results
}

func (b *bench) latency(t rig.T) {
	all := paths(t, backends...)
	// Eight queues cost the broker more than one does. One shard shows the hop alone.
	oneShard := func(backend string) string { return "sidecar, 1 " + backend + " shard" }
	for _, backend := range backends {
		all = append(all, path{oneShard(backend), sidecarShards(backend, 1), 0})
	}
	var apps []*app
	for _, p := range all {
		a := connect(t, p.open(t, b.node.NewVHost(t)), load{100, usualKeys, 1, 0})
		a.publishFor(t, 20*time.Millisecond)
		apps = append(apps, a)
	}
	medians, tails := map[string]series{}, map[string]series{}
	for range b.rounds {
		// The differences are tens of microseconds, so the paths take short turns.
		// The broker is still busy with one turn in the next, so their order varies.
		const turn = 20
		times := make([]series, len(all))
		for range b.count(100) {
			for _, i := range rand.Perm(len(apps)) {
				for range turn {
					times[i] = append(times[i], in(time.Microsecond, apps[i].publishOne(t, len(times[i]))))
				}
			}
		}
		for i, p := range all {
			medians[p.name] = append(medians[p.name], times[i].median())
			tails[p.name] = append(tails[p.name], times[i].quantile(0.99))
		}
	}
	table := newTable("100-byte messages", "median µs", "99th percentile µs")
	for _, p := range all {
		table.row(p.name, medians[p.name], tails[p.name])
	}
	table.print()

	added := func(path, backend string) series { return medians[path].minus(medians[direct(backend)]) }
	base := func(backend string) series { return added(viaHAProxy(backend), backend) }
	b.atMost(1.5, "x", "added latency against HAProxy's: relay", added(viaRelay, "classic").over(base("classic")))
	for _, backend := range backends {
		b.atMost(1.5, "x", "added latency against HAProxy's: 1 "+backend+" shard", added(oneShard(backend), backend).over(base(backend)))
		b.atMost(1.5, "x", "added latency against HAProxy's: 8 "+backend+" shards", added(sharded(backend), backend).over(base(backend)))
	}
}

func (b *bench) scaling(t rig.T) {
	const base = "8 shards, 1,000 keys, 4 connections, 4 consumers"
	shapes := []struct {
		name   string
		shards int
		load   load
	}{
		{base, usualShards, load{100, usualKeys, 4, 4}},
		{"ten times the shards", 10 * usualShards, load{100, usualKeys, 4, 4}},
		{"ten times the keys", usualShards, load{100, 10 * usualKeys, 4, 4}},
		{"ten times the connections", usualShards, load{100, usualKeys, 40, 4}},
		{"ten times the consumers", usualShards, load{100, usualKeys, 4, 40}},
	}
	table := newTable("backend", "shape", "publish µs", "consume µs")
	for _, backend := range []string{"classic", "stream"} {
		results := flows{}
		for range b.rounds {
			for _, s := range shapes {
				b.fillAndDrain(t, sidecarShards(backend, s.shards), s.load, 800*time.Millisecond, results.of(s.name))
			}
		}
		for _, s := range shapes {
			f := results.of(s.name)
			table.row(backend, s.name, f.publish.proxyCPU, f.consume.proxyCPU)
			if s.name != base {
				b.atMost(1.5, "x", "sidecar CPU a message at "+s.name+": "+backend, f.proxyCPU().over(results.of(base).proxyCPU()))
			}
		}
	}
	table.print()
}
