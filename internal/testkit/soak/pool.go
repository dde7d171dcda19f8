package soak

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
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
	maxHotWork = 15 * time.Millisecond
	// maxLag keeps a round from waiting long for a backlog that a busy machine works off slowly.
	maxLag = 8 * time.Second

	wanderer = "wanderer"
	// orders has the usual set-up of site.go.
	orders = "orders"
	// hot has one shard, and more work than one consumer can do, so that its holder lends.
	hot = "hot"
	// stuck has a key that hangs now and then.
	stuck = "stuck"
)

var (
	backends = []string{"classic", "quorum", "stream"}
	// migrants change their backend. The other queues keep the one that they are named for.
	migrants   = []string{wanderer, orders, hot, stuck}
	queueNames = slices.Concat(backends, migrants)
)

// queue is a sharded queue and its traffic.
type queue struct {
	name string
	// kind is the type that the apps declare.
	kind string
	// policy is the inside of the sidecars' policy, as the release reads it too.
	policy string
	// target and consumer shape its apps.
	target   traffic.PublisherOptions
	consumer traffic.ConsumerOptions
	history  traffic.History
	// maxBacklog is how many undelivered messages make its publishers hold back.
	maxBacklog int
}

// member is a sidecar with its links to the nodes.
type member struct {
	*rig.Sidecar
	// appURL has the account of its apps.
	appURL string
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
	options Options
	// account is the sidecars', and user the apps'.
	account, user rig.User
	// current is set once no sidecar runs the release.
	current atomic.Bool
	// released closes when the stuck key may go on.
	released atomic.Pointer[chan struct{}]
	// covered is the status at the last check of coverage.
	covered status.Pool
}

func startPool(t rig.T, cluster *rig.Cluster, options Options) *pool {
	p := &pool{t: t, cluster: cluster, vhost: cluster.Nodes[0].NewVHost(t), journal: journal{progress: options.Progress}, options: options}
	p.setUp()
	if options.Release == "" {
		p.leaveRelease()
	}
	for _, name := range queueNames {
		p.queues = append(p.queues, p.newQueue(name))
	}
	for i := range sidecars {
		p.members = append(p.members, p.startMember(i))
	}
	for _, m := range p.members {
		m.AwaitReady(t)
	}
	return p
}

func (p *pool) newQueue(name string) *queue {
	// Acks in batches leave something unacked for each fault to hit. A batch has more messages than a sidecar has keys, so it needs order: key.
	q := &queue{
		name: name, kind: "quorum", target: traffic.PublisherOptions{Queue: name, Keys: keys},
		consumer: traffic.ConsumerOptions{Queue: name, Prefetch: 100, Batch: 20},
	}
	q.maxBacklog = int(p.rateOf(name) * maxLag.Seconds())
	backend, shards, order := "quorum", firstShards, "key"
	switch name {
	case "classic":
		backend, q.kind = name, name
	case "stream":
		backend = name
	case hot:
		backend, shards = "stream", 1
		work := min(maxHotWork, time.Duration(hotLoad/p.rateOf(name)*float64(time.Second)))
		q.consumer = traffic.ConsumerOptions{Queue: name, Prefetch: 5, Decide: func(traffic.Delivery) traffic.Verdict {
			// The release does not lend, so its backlog would only grow.
			if p.current.Load() {
				time.Sleep(work)
			}
			return traffic.Ack
		}}
	case orders:
		order, q.target = "strict", traffic.PublisherOptions{Exchange: events, Keys: keys, Edit: p.markOrder}
		q.consumer = traffic.ConsumerOptions{Queue: name, Prefetch: 20, Async: true, Decide: p.handleOrder}
	case stuck:
		order, shards, q.maxBacklog = "strict", minShards, q.maxBacklog+p.options.StuckBacklog
		q.consumer = traffic.ConsumerOptions{Queue: name, Prefetch: 20, Async: true, Decide: p.handleStuck}
	}
	q.policy = fmt.Sprintf("queue: ^%s$, key: 'header:%s', shards: %d, backend: %s, order: %s", name, traffic.KeyHeader, shards, backend, order)
	return q
}

// trafficShares give more to the backends that cost the broker less, so that faults meet a busy one and not a swamped one.
var trafficShares = map[string]float64{"stream": 0.45, "classic": 0.2, orders: 0.11, "quorum": 0.06, wanderer: 0.06, hot: 0.06, stuck: 0.06}

// rateOf is a queue's messages a second.
func (p *pool) rateOf(name string) float64 { return trafficShares[name] * float64(p.options.PerSecond) }

func (p *pool) queue(name string) *queue { return p.queues[slices.Index(queueNames, name)] }

// policies are arguments of a sidecar. The release does not know "from".
func (p *pool) policies(binary string) []string {
	var list []string
	for _, q := range p.queues {
		if q.target.Exchange != "" && binary == "" {
			list = append(list, "{"+q.policy+", from: ["+q.target.Exchange+"]}")
		} else {
			list = append(list, "{"+q.policy+"}")
		}
	}
	return []string{"--policies", "[" + strings.Join(list, ", ") + "]"}
}

func (p *pool) startMember(index int) *member {
	m := &member{gossip: newGossipLink(p.t), late: map[string]int{}, lent: map[string]int{}}
	link := func(target string) string {
		m.links = append(m.links, rig.NewRelay(p.t, target))
		return m.links[len(m.links)-1].Addr()
	}
	var brokers, streams []string
	for i := range nodes {
		node := p.cluster.Nodes[(index+i)%nodes]
		brokers = append(brokers, rig.URL(link(node.Address), p.account, p.vhost.Name))
		streams = append(streams, link(streamAddress(node)))
	}
	m.Sidecar = rig.StartSidecar(quiet{p.t}, p.vhost, rig.SidecarOptions{
		Name: "sidecar" + strconv.Itoa(index+1), Binary: p.options.Release, Args: p.policies(p.options.Release), NoWait: true,
		Settings: map[string]any{
			"broker": brokers, "stream_addresses": streams, "grace": "1s", "heartbeat": nil, "memory": p.options.Memory,
			"gossip": m.gossip.inside.String(), "gossip_advertise": m.gossip.outside,
		},
	})
	// An app with rights on the shards publishes to them on its own channel, so one sidecar's apps are administrators.
	m.appURL = m.URLAs(p.user)
	if index == 1 {
		m.appURL = m.URL()
	}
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
