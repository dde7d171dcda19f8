package main

import (
	"strconv"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	// With fewer keys one shard counts as hot, and the pool then shares the shards by load, not evenly.
	probeKeys = 512
	probeRate = 2000
	// A round freezes one sidecar and kills two, since a worst case needs several samples.
	trialsPerRound = 3
	// heartbeatMillis is the sidecar's default.
	heartbeatMillis = 2000
)

// probe keeps steady traffic on every shard, and notes the longest waits for a
// confirm and for a first delivery. A pause shows as such a wait.
type probe struct {
	history traffic.History
	stop    func() error

	mu      sync.Mutex
	sentAt  []time.Time
	newest  map[string]int
	longest waits
}

type waits struct{ confirm, delivery time.Duration }

// startProbe publishes and consumes through sidecar.
func startProbe(t rig.T, sidecar *rig.Sidecar) *probe {
	p := &probe{newest: map[string]int{}}
	p.consume(t, sidecar)
	publisher := p.history.NewPublisher(t, sidecar.Dial(t),
		traffic.PublisherOptions{Queue: name, Keys: probeKeys, Window: probeRate, Edit: p.sent})
	go p.watch(publisher.Channel.NotifyPublish(make(chan amqp.Confirmation, probeRate)))
	p.stop = publisher.Start(t, probeRate)
	return p
}

func (p *probe) consume(t rig.T, sidecar *rig.Sidecar) {
	p.history.Consume(t, sidecar.Dial(t), traffic.ConsumerOptions{Queue: name, Prefetch: prefetch, Decide: p.delivered})
}

func (p *probe) sent(traffic.Message, *amqp.Publishing) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sentAt = append(p.sentAt, time.Now())
}

func (p *probe) watch(confirms <-chan amqp.Confirmation) {
	for confirm := range confirms {
		p.mu.Lock()
		p.longest.confirm = max(p.longest.confirm, time.Since(p.sentAt[confirm.DeliveryTag-1]))
		p.mu.Unlock()
	}
}

func (p *probe) delivered(d traffic.Delivery) traffic.Verdict {
	p.mu.Lock()
	defer p.mu.Unlock()
	if d.Seq > p.newest[d.Key] {
		p.newest[d.Key] = d.Seq
		p.longest.delivery = max(p.longest.delivery, d.At.Sub(p.sentAt[d.Seq]))
	}
	return traffic.Ack
}

// catchUp waits until each key has delivered a message sent after the call, and
// returns the longest waits since the last call.
func (p *probe) catchUp(t rig.T) (longest waits) {
	mark := p.history.Counts().Sent
	rig.Eventually(t, "every key flows", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, seq := range p.newest {
			if seq < mark {
				return false
			}
		}
		return len(p.newest) == probeKeys
	})
	p.mu.Lock()
	defer p.mu.Unlock()
	longest, p.longest = p.longest, waits{}
	return longest
}

// during returns the longest waits that event caused.
func (p *probe) during(t rig.T, event func()) waits {
	p.catchUp(t)
	event()
	return p.catchUp(t)
}

func (p *probe) finish(t rig.T) {
	rig.Check(t, "publish", p.stop())
	p.history.AwaitConfirmed(t)
	p.history.Check(t)
}

func (b *bench) failover(t rig.T) {
	table := newTable("backend", "hand-over median ms", "worst", "SIGKILL median ms", "worst", "SIGSTOP median ms", "worst")
	for _, backend := range backends {
		var handovers, kills, freezes series
		rig.Step(t, func(t rig.T) {
			vhost := b.node.NewVHost(t)
			stayer := queueSidecar(t, vhost, backend, usualShards)
			p := startProbe(t, stayer)
			for trial := range b.rounds * trialsPerRound {
				visitor := queueSidecar(t, vhost, backend, usualShards)
				joined := p.during(t, func() {
					p.consume(t, visitor)
					rig.AwaitBalance(t, name, stayer, visitor)
				})
				// The first sidecar needs a moment to line up again as a standby.
				time.Sleep(b.duration(time.Second))
				handovers = append(handovers, in(time.Millisecond, joined.delivery))
				if trial%trialsPerRound == 0 {
					freezes = append(freezes, in(time.Millisecond, p.during(t, visitor.Freeze).delivery))
					visitor.Kill()
				} else {
					kills = append(kills, in(time.Millisecond, p.during(t, visitor.Kill).delivery))
				}
			}
			p.finish(t)
		})
		table.row(backend, handovers, handovers.quantile(1), kills, kills.quantile(1), freezes, freezes.quantile(1))
		b.atMost(1000, " ms", "failover gap after SIGKILL: "+backend, kills)
		b.atMost(3*heartbeatMillis, " ms", "failover gap after SIGSTOP: "+backend, freezes)
	}
	table.print()
}

func (b *bench) cutover(t rig.T) {
	table := newTable("backend", "publishers median ms", "worst", "consumers median ms", "worst")
	for _, backend := range backends {
		var publishers, consumers series
		rig.Step(t, func(t rig.T) {
			vhost := b.node.NewVHost(t)
			first, second := queueSidecar(t, vhost, backend, usualShards), queueSidecar(t, vhost, backend, usualShards)
			p := startProbe(t, first)
			p.consume(t, second)
			for round := range b.rounds {
				rig.AwaitBalance(t, name, first, second)
				shards := []int{12, usualShards}[round%2]
				longest := p.during(t, func() {
					rig.CLI(t, "reshard", name, "--broker", vhost.URL(), "--stream-port", strconv.Itoa(vhost.StreamPort()),
						"--management", vhost.Broker.ManagementURL, "--shards", strconv.Itoa(shards))
				})
				publishers = append(publishers, in(time.Millisecond, longest.confirm))
				consumers = append(consumers, in(time.Millisecond, longest.delivery))
			}
			p.finish(t)
		})
		table.row(backend, publishers, publishers.quantile(1), consumers, consumers.quantile(1))
		b.atMost(100, " ms", "cut-over pause for publishers: "+backend, publishers)
		b.atMost(1000, " ms", "cut-over pause for consumers: "+backend, consumers)
	}
	table.print()
}
