package main

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const (
	fromLine   = ", from: [" + name + "]"
	eightApps  = "classic shards with from, 8 consumers"
	viaHashing = "hash exchange, 8 classic queues"
)

func plainBound(backend string) string { return "plain " + backend + " queue" }
func byDefault(backend string) string  { return backend + " shards by default" }
func withFrom(backend string) string   { return backend + " shards with from" }
func pipelined(backend string) string  { return withFrom(backend) + ", order key" }

// queueType is that of the app's own queue, which is also what the backend is compared with.
func queueType(backend string) string {
	if backend == "stream" {
		return "classic"
	}
	return backend
}

// declareBound makes the usual set-up, as an app would at its start.
func declareBound(t rig.T, channel *amqp.Channel, queue, backend string) {
	rig.Check(t, "declare the exchange", channel.ExchangeDeclare(name, "topic", true, false, false, false, nil))
	_, err := channel.QueueDeclare(queue, true, false, false, false, amqp.Table{amqp.QueueTypeArg: queueType(backend)})
	rig.Check(t, "declare the queue", err)
	rig.Check(t, "bind", channel.QueueBind(queue, "#", name, false, nil))
}

func boundQueue(backend string) func(rig.T, *rig.VHost) endpoint {
	return func(t rig.T, vhost *rig.VHost) endpoint {
		declareBound(t, rig.Channel(t, vhost.Dial(t)), name, backend)
		return endpoint{url: vhost.URL()}
	}
}

func boundPolicy(backend, more string) string {
	return fmt.Sprintf("- {queue: ^%s, key: routing-key, backend: %s%s}", name, backend, more)
}

// boundShards has a user with rights on the app's own names alone.
func boundShards(backend, more string) func(rig.T, *rig.VHost) endpoint {
	return func(t rig.T, vhost *rig.VHost) endpoint {
		sidecar := rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: boundPolicy(backend, more)})
		const own = `^` + name + `|^amq\.default$`
		url := sidecar.URLAs(vhost.NewUser(t, own, own, own))
		declareBound(t, rig.Channel(t, rig.Dial(t, url)), name, backend)
		return endpoint{url: url, proxy: sidecar.Process}
	}
}

func (b *bench) bound(t rig.T) {
	all := []path{{plainBound("classic"), boundQueue("classic"), 1}, {plainBound("quorum"), boundQueue("quorum"), 1}}
	for _, backend := range backends {
		all = append(all, path{byDefault(backend), boundShards(backend, ""), 1}, path{withFrom(backend), boundShards(backend, fromLine), 1})
	}
	for _, size := range []int{100, kibibyte} {
		paths := append(slices.Clone(all), path{pipelined("quorum"), boundShards("quorum", fromLine+", order: key"), 1},
			path{pipelined("stream"), boundShards("stream", fromLine+", order: key"), 1})
		if size == kibibyte {
			paths = append(paths, path{viaHashing, pluginShards, usualShards}, path{eightApps, boundShards("classic", fromLine), usualShards})
		}
		results := b.together(t, paths, size)
		against := func(limit float64, path, base string) {
			if results[path] != nil {
				b.atLeast(limit, "x", fmt.Sprintf("%d bytes: %s, against: %s", size, path, base), results[path].rate.over(results[base].rate))
			}
		}
		for _, backend := range backends {
			plain, limits := plainBound(queueType(backend)), [2]float64{0.47, 0.9}
			if backend == "stream" {
				limits = [2]float64{0.85, 2.5}
				b.atMost(1.0/6, "x", fmt.Sprintf("%d bytes: %s, broker CPU", size, withFrom(backend)), results[withFrom(backend)].brokerCPU.over(results[plain].brokerCPU))
			}
			against(limits[0], byDefault(backend), plain)
			against(limits[1], withFrom(backend), plain)
			if results[pipelined(backend)] != nil {
				against(0.9, withFrom(backend), pipelined(backend))
			}
		}
		against(0.95, eightApps, viaHashing)
	}
}

// together times each path from the first publish to the last ack, with publisher and consumers on two connections.
func (b *bench) together(t rig.T, paths []path, size int) map[string]*phase {
	results := map[string]*phase{}
	for range b.rounds {
		for _, p := range paths {
			results[p.name] = cmp.Or(results[p.name], &phase{})
			rig.Step(t, func(t rig.T) {
				a := connect(t, p.open(t, b.node.NewVHost(t)), load{size, usualKeys, 1, p.consumers})
				consuming := rig.Dial(t, a.url)
				await := a.startConsumers(t, func(int) *amqp.Connection { return consuming })
				warmUp := a.publishFor(t, 50*time.Millisecond)
				await(warmUp)
				b.measure(t, a.proxy, results[p.name], func() int {
					count := a.publishFor(t, b.duration(time.Second))
					await(warmUp + count)
					return count
				})
			})
		}
	}
	fmt.Println()
	table := newTable(fmt.Sprintf("%d-byte messages", size), "messages/s", "broker µs", "sidecar µs")
	for _, p := range paths {
		table.row(p.name, results[p.name].rate, results[p.name].brokerCPU, results[p.name].proxyCPU)
	}
	table.print()
	return results
}
