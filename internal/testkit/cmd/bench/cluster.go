package main

import (
	"maps"
	"net/url"
	"slices"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const clusterNodes = 3

// cluster runs a sidecar and an app on each of three nodes. They share the machine, so only shares say anything.
func (b *bench) cluster(t rig.T) {
	nodes := rig.StartCluster(t, clusterNodes, rig.Options{}).Nodes
	table := newTable("backend", "% through the inlet", "% on the busiest shard", "% on the busiest node's shards", "% of CPU on the busiest node")
	for _, backend := range backends {
		rig.Step(t, func(t rig.T) {
			vhost := nodes[0].NewVHost(t)
			var sidecars []*rig.Sidecar
			for _, node := range nodes {
				sidecars = append(sidecars, rig.StartSidecar(t, vhost.On(node), rig.SidecarOptions{Policies: boundPolicy(backend, fromLine)}))
			}
			declareBound(t, rig.Channel(t, sidecars[0].Dial(t)), name, backend)
			cpu := b.loadCluster(t, nodes, sidecars)

			queue, byNode := sidecars[0].Status(t).Queues[0], map[string]float64{}
			var byShard series
			for _, shard := range sidecars[0].Shards(t, name) {
				info, err := vhost.Management.GetQueueWithParameters(vhost.Name, shard.Name, url.Values{"disable_stats": {"true"}})
				rig.Check(t, "find a shard's node", err)
				byNode[info.Node] += float64(shard.Published)
				byShard = append(byShard, float64(shard.Published))
			}
			onNode := series(slices.Collect(maps.Values(byNode))).largestShare()
			table.row(backend, 100*queue.Inflow.InletShare(), byShard.largestShare(), onNode, cpu.largestShare())
			b.atMost(25, "%", "traffic on the busiest queue of a cluster: "+backend, series{max(byShard.largestShare(), 100*queue.Inflow.InletShare())})
			b.atMost(67, "%", "traffic on the busiest node's shards: "+backend, series{onNode})
		})
	}
	table.print()
}

// loadCluster returns each node's CPU time while all the apps publish and consume.
func (b *bench) loadCluster(t rig.T, nodes []*rig.Node, sidecars []*rig.Sidecar) (cpu series) {
	var history traffic.History
	for _, sidecar := range sidecars {
		history.Consume(t, sidecar.Dial(t), traffic.ConsumerOptions{Queue: name, Prefetch: prefetch})
	}
	rig.AwaitBalance(t, name, sidecars...)
	for _, node := range nodes {
		cpu = append(cpu, -node.CPU(t).Seconds())
	}
	for _, sidecar := range sidecars {
		options := traffic.PublisherOptions{Exchange: name, Keys: usualKeys, Window: unconfirmed}
		history.NewPublisher(t, sidecar.Dial(t), options).Publish(t, b.count(10_000))
	}
	history.AwaitAll(t)
	history.Check(t)
	for i, node := range nodes {
		cpu[i] += node.CPU(t).Seconds()
	}
	return cpu
}

// largestShare is the largest figure's percentage of the sum.
func (s series) largestShare() float64 {
	var sum float64
	for _, figure := range s {
		sum += figure
	}
	return 100 * slices.Max(s) / sum
}
