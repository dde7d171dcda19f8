// Command bench measures the sidecar beside its alternatives, on a private broker.
package main

import (
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// name is the queue, and the exchange, of every measurement.
const name = "bench"

var backends = []string{"classic", "quorum", "stream"}

type section struct {
	name, about string
	run         func(*bench, rig.T)
}

var sections = []section{
	{"throughput", "rates and CPU a message, publishing and then consuming", (*bench).throughput},
	{"bound", "publishing and consuming together, through a topic exchange", (*bench).bound},
	{"habits", "gets, a connection for each publish, and a new queue's first message", (*bench).habits},
	{"cluster", "each queue's and each node's part of the traffic, on three nodes", (*bench).cluster},
	{"latency", "the time for one lone publish to be confirmed", (*bench).latency},
	{"memory", "resident memory when idle, and with a stuck consumer", (*bench).memory},
	{"scaling", "the sidecar's CPU a message at ten times the size", (*bench).scaling},
	{"failover", "the longest delay of a message when shards change hands", (*bench).failover},
	{"cutover", "the longest delay of a confirm and a message during a reshard", (*bench).cutover},
	{"queues", "300 idle queues on two sidecars: connections, broker CPU and the cost of a declare", (*bench).queues},
	{"hotshard", "all traffic on one of 12 shards, with 8 ms of work a message", (*bench).hotShard},
	{"lending", "backlogs that one consumer on each of many sidecars works off, with 8 ms of work a message", (*bench).lending},
	{"stuck", "other keys' delay while one key of their shard is stuck with 100,000 messages of 1 KiB waiting", (*bench).stuck},
}

type bench struct {
	node   *rig.Node
	rounds int
	scale  float64
	goals  []goal
}

func main() {
	var b bench
	flag.IntVar(&b.rounds, "rounds", 3, "how many paired runs each median is taken over")
	flag.Float64Var(&b.scale, "scale", 1, "multiplies every duration and message count")
	sink := flag.String("sink", "", "only serve the endpoint that confirms and discards, at this `address`")
	flag.Usage = usage
	flag.Parse()
	if *sink != "" {
		fmt.Fprintln(os.Stderr, serveSink(*sink))
		os.Exit(1)
	}
	chosen, known := choose(flag.Args())
	if !known || b.rounds < 1 || b.scale <= 0 {
		usage()
		os.Exit(2)
	}
	os.Exit(rig.Run(func(t rig.T) { b.run(t, chosen) }))
}

func usage() {
	fmt.Fprintln(os.Stderr, "usage: bench [FLAG...] [SECTION...]")
	for _, s := range sections {
		fmt.Fprintf(os.Stderr, "  %-10s  %s\n", s.name, s.about)
	}
	flag.PrintDefaults()
}

func choose(names []string) (chosen []section, known bool) {
	if len(names) == 0 {
		return sections, true
	}
	for _, name := range names {
		i := slices.IndexFunc(sections, func(s section) bool { return s.name == name })
		if i < 0 {
			return nil, false
		}
		chosen = append(chosen, sections[i])
	}
	return chosen, true
}

func (b *bench) run(t rig.T, chosen []section) {
	if runtime.GOOS != "linux" {
		t.Fatalf("the benchmarks read CPU time and memory from /proc, so they need Linux")
	}
	rig.Binary(t)
	// The broker's own default, so that statistics cost what they do for users.
	b.node = rig.StartNode(t, rig.Options{Plugins: []string{"rabbitmq_sharding"}, Config: "collect_statistics_interval = 5000"})
	fmt.Printf("RabbitMQ %s, %d cores for broker, sidecar and app together; medians of %d rounds at scale %g.\n",
		b.node.Version(), runtime.NumCPU(), b.rounds, b.scale)
	for _, s := range chosen {
		fmt.Printf("\n== %s: %s\n", s.name, s.about)
		rig.Step(t, func(t rig.T) { s.run(b, t) })
	}
	printGoals(b.goals)
}

func (b *bench) count(full int) int { return max(1, int(float64(full)*b.scale)) }

func (b *bench) duration(full time.Duration) time.Duration {
	return time.Duration(float64(full) * b.scale)
}
