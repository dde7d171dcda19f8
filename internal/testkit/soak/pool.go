package soak

import (
	"fmt"
	"strconv"
	"strings"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	nodes       = 3
	sidecars    = 4
	firstShards = 4
	// wanderer migrates. The other queues keep the backend that they are named for.
	wanderer = "wanderer"
)

var (
	backends   = []string{"classic", "quorum", "stream"}
	queueNames = []string{"classic", "quorum", "stream", wanderer}
)

// queue is a sharded queue and its traffic.
type queue struct {
	name string
	// kind is the type that the apps declare.
	kind    string
	history traffic.History
}

// member is a sidecar with its links to the nodes.
type member struct {
	*rig.Sidecar
	links  []*rig.Relay
	gossip *gossipLink
	// late counts by queue, over the sidecar's earlier lives.
	late map[string]int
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
		q, backend := &queue{name: name, kind: "quorum"}, name
		switch name {
		case wanderer:
			backend = "quorum"
		case "classic":
			q.kind = name
		}
		p.queues = append(p.queues, q)
		// The apps ack in batches, of more messages than a sidecar has keys.
		fmt.Fprintf(&policies, "- {queue: ^%s$, key: 'header:%s', shards: %d, backend: %s, order: key, arguments: {}}\n",
			name, traffic.KeyHeader, firstShards, backend)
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
	m := &member{gossip: newGossipLink(p.t), late: map[string]int{}}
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

// countLate adds the sidecar's counters of late messages, before they end with it.
func (m *member) countLate() {
	metrics, _ := m.Get("/metrics")
	for line := range strings.Lines(metrics) {
		for _, name := range queueNames {
			if strings.HasPrefix(line, "shardproxy_queue_late_total{") && strings.Contains(line, `queue="`+name+`"`) {
				count, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
				m.late[name] += int(count)
			}
		}
	}
}
