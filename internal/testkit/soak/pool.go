package soak

import (
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	nodes       = 3
	sidecars    = 4
	firstShards = 4
	// The hot queue's traffic keeps hotLoad consumers busy, as far as maxHotWork for a message allows.
	hotLoad    = 1.3
	maxHotWork = 10 * time.Millisecond
	// wanderer and hot migrate. The other queues keep the backend that they are named for.
	wanderer = "wanderer"
	// hot has one shard, and more work than one consumer can do, so that its holder lends.
	hot = "hot"
)

var (
	backends   = []string{"classic", "quorum", "stream"}
	queueNames = []string{"classic", "quorum", "stream", wanderer, hot}
)

// queue is a sharded queue and its traffic.
type queue struct {
	name string
	// kind is the type that the apps declare.
	kind string
	// consumer shapes its consumers.
	consumer traffic.ConsumerOptions
	history  traffic.History
}

// member is a sidecar with its links to the nodes.
type member struct {
	*rig.Sidecar
	links  []*rig.Relay
	gossip *gossipLink
	// late and lent count by queue, over the sidecar's earlier lives.
	late, lent map[string]int
}

// pool is everything that a soak runs on.
type pool struct {
	t       rig.T
	cluster *rig.Cluster
	vhost   *rig.VHost
	members []*member
	queues  []*queue
	journal journal
	// covered is the status at the last check of coverage.
	covered status.Pool
}

func startPool(t rig.T, cluster *rig.Cluster, options Options) *pool {
	p := &pool{t: t, cluster: cluster, vhost: cluster.Nodes[0].NewVHost(t), journal: journal{progress: options.Progress}}
	var policies strings.Builder
	for _, name := range queueNames {
		// Acks in batches leave something unacked for each fault to hit.
		q := &queue{name: name, kind: "quorum", consumer: traffic.ConsumerOptions{Queue: name, Prefetch: 100, Batch: 20}}
		backend, shards := name, firstShards
		switch name {
		case hot:
			backend, shards = "stream", 1
			work := min(maxHotWork, time.Duration(hotLoad*float64(len(queueNames))/float64(options.PerSecond)*float64(time.Second)))
			q.consumer = traffic.ConsumerOptions{Queue: name, Prefetch: 5, Work: work}
		case wanderer:
			backend = "quorum"
		case "classic":
			q.kind = name
		}
		p.queues = append(p.queues, q)
		// The apps ack in batches, of more messages than a sidecar has keys.
		fmt.Fprintf(&policies, "- {queue: ^%s$, key: 'header:%s', shards: %d, backend: %s, order: key, arguments: {}}\n",
			name, traffic.KeyHeader, shards, backend)
	}
	for i := range sidecars {
		p.members = append(p.members, p.startMember(i, policies.String()))
	}
	for _, m := range p.members {
		m.AwaitReady(t)
	}
	return p
}

func (p *pool) startMember(index int, policies string) *member {
	m := &member{gossip: newGossipLink(p.t), late: map[string]int{}, lent: map[string]int{}}
	link := func(target string) string {
		m.links = append(m.links, rig.NewRelay(p.t, target))
		return m.links[len(m.links)-1].Addr()
	}
	var brokers, streams []string
	for i := range nodes {
		node := p.cluster.Nodes[(index+i)%nodes]
		brokers = append(brokers, p.vhost.URLAt(link(node.Address)))
		streams = append(streams, link(streamAddress(node)))
	}
	m.Sidecar = rig.StartSidecar(quiet{p.t}, p.vhost, rig.SidecarOptions{
		Name: "sidecar" + strconv.Itoa(index+1), Policies: policies, NoWait: true,
		Settings: map[string]any{
			"broker": brokers, "stream_addresses": streams, "grace": "1s", "heartbeat": nil,
			"gossip": m.gossip.inside.String(), "gossip_advertise": m.gossip.outside,
		},
	})
	return m
}

func streamAddress(node *rig.Node) string { return "127.0.0.1:" + strconv.Itoa(node.StreamPort) }

// keepCounts adds the sidecar's counters of late and lent messages, before they end with it.
func (m *member) keepCounts() {
	metrics, _ := m.Get("/metrics")
	for line := range strings.Lines(metrics) {
		metric, _, _ := strings.Cut(line, "{")
		counts := map[string]map[string]int{"shardproxy_queue_late_total": m.late, "shardproxy_shard_lent_total": m.lent}[metric]
		for _, name := range queueNames {
			if counts != nil && strings.Contains(line, `queue="`+name+`"`) {
				count, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
				counts[name] += int(count)
			}
		}
	}
}
