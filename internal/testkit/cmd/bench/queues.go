package main

import (
	"fmt"
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const (
	manyQueues = 300
	// calmTime lets the looks that follow a change die down, and idleTime covers a whole survey.
	calmTime, idleTime = 40 * time.Second, 30 * time.Second
)

// queuesCost is what many idle queues cost.
type queuesCost struct {
	connections int
	// The broker's CPU is in percent of a core, and the declares are in milliseconds.
	attended, unattended, alone float64
	early, late                 float64
}

func (b *bench) queues(t rig.T) {
	table := newTable("shards", "connections", "broker % with consumers", "with none", "with no sidecar", "early declare ms", "late")
	for _, backend := range backends {
		rig.Step(t, func(t rig.T) {
			c := b.idleQueues(t, backend)
			table.row(backend, c.connections, c.attended, c.unattended, c.alone, c.early, c.late)
			b.atMost(20, "", "broker connections of a sidecar with many queues: "+backend, series{float64(c.connections)})
			b.atMost(2, "x", "idle broker CPU with a consumer of each queue on each sidecar, against the shards alone: "+backend, series{c.attended}.over(series{c.alone}))
			b.atMost(2, "x", "idle broker CPU with no consumers, against the shards alone: "+backend, series{c.unattended}.over(series{c.alone}))
			b.atMost(1.5, "x", "a late declare against an early one: "+backend, series{c.late}.over(series{c.early}))
		})
	}
	table.print()
}

// idleQueues has a broker of its own, so that no other queue adds to the CPU.
func (b *bench) idleQueues(t rig.T, backend string) (c queuesCost) {
	node := rig.StartNode(t, rig.Options{Config: "collect_statistics_interval = 5000"})
	vhost := node.NewVHost(t)
	var sidecars []*rig.Sidecar
	for range 2 {
		sidecars = append(sidecars, rig.StartSidecar(t, vhost, rig.SidecarOptions{
			Policies: fmt.Sprintf("- {queue: ^%s, key: 'header:key', shards: %d, backend: %s}", name, usualShards, backend), Settings: map[string]any{"heartbeat": nil},
		}))
	}
	names := make([]string, b.count(manyQueues))
	var declares series
	app := sidecars[0].Dial(t)
	for i := range names {
		names[i] = name + strconv.Itoa(i)
		began := time.Now()
		rig.DeclareQueue(t, app, names[i], nil)
		declares = append(declares, in(time.Millisecond, time.Since(began)))
	}
	tenth := max(1, len(names)/10)
	c.early, c.late = declares[:tenth].median(), declares[len(names)-tenth:].median()

	idle := func() float64 {
		time.Sleep(b.duration(calmTime))
		before, began := node.CPU(t), time.Now()
		time.Sleep(b.duration(idleTime))
		for _, sidecar := range sidecars {
			c.connections = max(c.connections, len(sidecar.BrokerConnections(t)))
		}
		return 100 * float64(node.CPU(t)-before) / float64(time.Since(began))
	}
	c.unattended = idle()
	for _, sidecar := range sidecars {
		channel := rig.Channel(t, sidecar.Dial(t))
		for _, queue := range names {
			_, err := channel.Consume(queue, "", true, false, false, false, nil)
			rig.Check(t, "consume", err)
		}
	}
	c.attended = idle()
	for _, sidecar := range sidecars {
		sidecar.Kill()
	}
	sidecars = nil
	c.alone = idle()
	return c
}
