package upgrade_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/dlq"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	policies = `
- {queue: ^(orders|limited)$, key: "header:key", shards: 3, backend: %[1]s}
- {queue: ^jobs$, key: "header:key", shards: 3, backend: %[1]s, max_deliveries: 2}
- {exchange: ^(events|hashed)$, key: "header:key", shards: 3, backend: %[1]s}`

	backlog = 2000
	// Until the pool is upgraded, each message takes this long, so that the backlog lasts.
	work = 20 * time.Millisecond
	// Of each publisher's orders, one in so many is rejected.
	rejectEvery = 13
)

// flow is a queue with steady traffic.
type flow struct {
	traffic.History
	name      string
	arguments amqp.Table
	// exchange is "" for the default one.
	exchange, exchangeType string
}

// site is a vhost, its traffic, and what its apps have done.
type site struct {
	*testing.T
	backend string
	vhost   *rig.VHost
	flows   []*flow
	jobs    traffic.History
	// upgraded ends the slow work.
	upgraded atomic.Bool

	mu sync.Mutex
	// rejected says of each rejected order whether it went through a sidecar of the present tree.
	rejected map[traffic.Message]bool
}

// pod is a sidecar with an app that declares, consumes and publishes everything.
type pod struct {
	*rig.Sidecar
	site       *site
	current    bool
	app        *amqp.Connection
	consumers  []*traffic.Consumer
	publishers []func() error
}

func newSite(t *testing.T, backend string) *site {
	s := &site{T: t, backend: backend, vhost: rig.Shared(t).NewVHost(t), rejected: map[traffic.Message]bool{}, flows: []*flow{
		{name: "orders", exchange: "shop", exchangeType: "topic", arguments: amqp.Table{"x-queue-type": "quorum"}},
		{name: "limited", arguments: amqp.Table{"x-message-ttl": int32(3_600_000), "x-max-length": int32(50_000)}},
		{name: "events", exchange: "events", exchangeType: "topic"},
		{name: "hashed", exchange: "hashed", exchangeType: routing.ModulusHash},
	}}
	policy := rabbithole.Policy{Pattern: "^orders$", ApplyTo: "queues", Definition: map[string]any{"dead-letter-exchange": "amq.fanout"}}
	rig.Check(t, "set a policy", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, "dead", policy)))
	direct := s.vhost.Dial(t)
	rig.DeclareQueue(t, direct, "dead", nil)
	rig.Check(t, "bind", rig.Channel(t, direct).QueueBind("dead", "", "amq.fanout", false, nil))
	return s
}

// startPod runs the present tree when binary is "".
func (s *site) startPod(binary string) *pod {
	p := &pod{site: s, current: binary == "", Sidecar: rig.StartSidecar(s, s.vhost, rig.SidecarOptions{
		Binary: binary, Policies: fmt.Sprintf(policies, s.backend), Settings: map[string]any{"gossip": rig.FreeAddress(s)},
	})}
	p.app = p.Dial(s)
	p.declare()
	return p
}

func (p *pod) declare() {
	s := p.site
	channel := rig.Channel(s, p.app)
	for _, f := range s.flows {
		if f.exchange != "" {
			rig.Check(s, "declare "+f.exchange, channel.ExchangeDeclare(f.exchange, f.exchangeType, true, false, false, false, nil))
		}
		// An app of the sharding plugin declares no queue.
		if f.exchangeType != routing.ModulusHash {
			rig.DeclareQueue(s, p.app, f.name, f.arguments)
		}
		if f.exchangeType == "topic" {
			rig.Check(s, "bind "+f.name, channel.QueueBind(f.name, "*", f.exchange, false, nil))
		}
	}
	rig.DeclareQueue(s, p.app, "jobs", nil)
}

func (p *pod) publisher(f *flow) *traffic.Publisher {
	options := traffic.PublisherOptions{Exchange: f.exchange}
	if f.exchange == "" {
		options.Queue = f.name
	}
	return f.NewPublisher(p.site, p.app, options)
}

// serve returns when the app has had messages from every queue.
func (p *pod) serve() {
	s := p.site
	for _, f := range s.flows {
		p.publishers = append(p.publishers, p.publisher(f).Start(s, 20))
		p.consumers = append(p.consumers, f.Consume(s, p.app, traffic.ConsumerOptions{
			Queue: f.name, Prefetch: 5, Decide: func(d traffic.Delivery) traffic.Verdict { return p.handle(f, d) },
		}))
	}
	for i, consumer := range p.consumers {
		rig.Eventually(s, p.Name+" gets its share of "+s.flows[i].name, func() bool { return consumer.Received() > 5*rejectEvery })
	}
}

func (p *pod) handle(f *flow, d traffic.Delivery) traffic.Verdict {
	s := p.site
	if d.Exchange != f.exchange || d.Expiration != "" || strings.Contains(fmt.Sprint(d.Headers), routing.HeaderPrefix) {
		s.Errorf("%s gave %v of %s with exchange %q, expiration %q and headers %v", p.Name, d.Message, f.name, d.Exchange, d.Expiration, d.Headers)
	}
	if !s.upgraded.Load() {
		time.Sleep(work)
	}
	if f.name != "orders" || d.Seq%rejectEvery != 0 {
		return traffic.Ack
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.rejected[d.Message] = p.current
	return traffic.Reject
}

func (p *pod) stopPublishing() {
	for _, stop := range p.publishers {
		rig.Check(p.site, "publish through "+p.Name, stop())
	}
}

func (p *pod) stop() {
	p.stopPublishing()
	for _, consumer := range p.consumers {
		consumer.Stop(p.site)
	}
	rig.Check(p.site, "close an app", p.app.Close())
	p.Stop(p.site)
}

// park fails on one new job until the sidecar gives up on it.
func (p *pod) park() {
	s, parked := p.site, func() int { return strings.Count(p.Log(), "parked a message") }
	before := parked()
	consumer := s.jobs.Consume(s, p.app, traffic.ConsumerOptions{Queue: "jobs", Decide: func(traffic.Delivery) traffic.Verdict { return traffic.Requeue }})
	s.jobs.NewPublisher(s, p.app, traffic.PublisherOptions{Queue: "jobs"}).Publish(s, 1)
	rig.Eventually(s, p.Name+" parks a job", func() bool { return parked() > before })
	consumer.Stop(s)
}

func (p *pod) parked() []dlq.Summary {
	var listing struct{ Messages []dlq.Summary }
	rig.Check(p.site, "read the list", json.Unmarshal([]byte(rig.CLI(p.site, "dlq", "list", "jobs", "--json", "--config", p.ConfigFile)), &listing))
	return listing.Messages
}

func TestRollingUpgrade(t *testing.T) {
	old := buildRelease(t)
	for _, backend := range []string{"classic", "quorum", "stream"} {
		t.Run(backend, func(t *testing.T) {
			s := newSite(t, backend)
			pods := []*pod{s.startPod(old), s.startPod(old), s.startPod(old)}
			for _, f := range s.flows {
				pods[0].publisher(f).Publish(t, backlog)
			}
			pods[0].park()
			for _, p := range pods {
				p.serve()
			}
			for i, p := range pods {
				if baked := s.shardsWithLimits(); backend != "stream" && len(baked) != 3 {
					t.Fatalf("with %d sidecars upgraded, these shards have limits: %q", i, baked)
				}
				p.stop()
				pods[i] = s.startPod("")
				pods[i].serve()
				if i == 0 {
					// Each release parks one in a mixed pool, the older after the list has moved its queue.
					pods[0].park()
					pods[0].parked()
					pods[1].park()
					pods[1].declare()
				}
			}
			s.upgraded.Store(true)

			rig.Eventually(t, "the shards with limits are replaced", func() bool {
				return len(s.shardsWithLimits()) == 0 && !slices.ContainsFunc(pods[0].Status(t).Queues, func(q status.Queue) bool { return q.Change != nil })
			})
			for _, f := range s.flows {
				pods[0].publisher(f).Publish(t, 200)
			}
			for _, p := range pods {
				p.stopPublishing()
			}
			s.checkFlows()
			s.checkDeadLetters()
			s.checkBindings()
			s.checkReplay(pods[0], 3)
			if problems := pods[0].Status(t).Problems; len(problems) > 0 {
				t.Errorf("the upgraded pool has problems: %+v", problems)
			}
			if report := rig.CLI(t, "doctor", "--config", pods[0].ConfigFile); !strings.Contains(report, "Warnings: 0") {
				t.Errorf("doctor says:\n%s", report)
			}
		})
	}
}

func (s *site) shardsWithLimits() (names []string) {
	queues, err := s.vhost.Management.ListQueuesIn(s.vhost.Name)
	rig.Check(s, "list the queues", err)
	for _, q := range queues {
		if strings.HasPrefix(q.Name, routing.Stem("limited")) && (q.Arguments["x-message-ttl"] != nil || q.Arguments["x-max-length"] != nil) {
			names = append(names, q.Name)
		}
	}
	return names
}

func (s *site) countRejected() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.rejected)
}

func (s *site) checkFlows() {
	for _, f := range s.flows {
		f.Await(s, "all of "+f.name+" is settled", func(c traffic.Counts) bool {
			return c.Acked == c.Sent || f.name == "orders" && c.Acked+s.countRejected() == c.Sent
		})
		s.Logf("%s: %+v", f.name, f.Counts())
		f.Check(s)
		f.CheckNoRepeats(s)
	}
}

func (s *site) checkDeadLetters() {
	letters, err := rig.Channel(s, s.vhost.Dial(s)).Consume("dead", "", true, false, false, false, nil)
	rig.Check(s, "consume the dead letters", err)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.Logf("%d orders were rejected", len(s.rejected))
	for len(s.rejected) > 0 {
		select {
		case letter := <-letters:
			var m traffic.Message
			rig.Check(s, "read a dead letter", json.Unmarshal(letter.Body, &m))
			current, rejected := s.rejected[m]
			delete(s.rejected, m)
			// The release shows a shard's name and a header of its own.
			plain := letter.Headers["x-first-death-queue"] == "orders" && !strings.Contains(fmt.Sprint(letter.Headers), routing.HeaderPrefix)
			if !rejected || current && !plain {
				s.Fatalf("%v, rejected: %t, is a dead letter with the headers %v", m, rejected, letter.Headers)
			}
		case <-time.After(rig.Patience):
			s.Fatalf("these dead letters never came: %v", s.rejected)
		}
	}
}

// checkBindings wants the exchange's name to have a real queue, which gets only what the app has bound.
func (s *site) checkBindings() {
	bindings, err := s.vhost.Management.ListExchangeBindingsWithSource(s.vhost.Name, "events")
	rig.Check(s, "list the bindings", err)
	if len(bindings) != 1 || bindings[0].Destination != "events" || bindings[0].RoutingKey != "*" {
		s.Errorf("the exchange has the bindings %+v", bindings)
	}
}

func (s *site) checkReplay(p *pod, count int) {
	if parked := p.parked(); len(parked) != count {
		s.Fatalf("want %d parked jobs: %+v", count, parked)
	}
	s.jobs.Consume(s, p.app, traffic.ConsumerOptions{Queue: "jobs"})
	rig.CLI(s, "dlq", "replay", "jobs", "--config", p.ConfigFile)
	s.jobs.AwaitAll(s)
	s.jobs.Check(s)
	if parked := p.parked(); len(parked) > 0 {
		s.Errorf("still parked: %+v", parked)
	}
}

func TestShardsWithLimitsAreReplacedUnderALaterCatchAllTTL(t *testing.T) {
	old, s := buildRelease(t), newSite(t, "quorum")
	first := s.startPod(old)
	first.stop()
	policy := rabbithole.OperatorPolicy{Pattern: ".*", ApplyTo: "queues", Definition: map[string]any{"message-ttl": 600_000}}
	rig.Check(t, "set a policy", rig.Done(s.vhost.Management.PutOperatorPolicy(s.vhost.Name, "all", policy)))
	rig.Eventually(t, "the shards show their limits", func() bool { return len(s.shardsWithLimits()) == 3 })
	s.startPod("")
	rig.Eventually(t, "the shards with limits are replaced", func() bool { return len(s.shardsWithLimits()) == 0 })
}
