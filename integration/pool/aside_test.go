package pool_test

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	stuckKey = "stuck"
	// behind is about three times what fits into smallMemory.
	behind      = 1500
	smallMemory = "2MB"
)

// stuck is a queue whose first member has a consumer that hangs on the first message of stuckKey.
type stuck struct {
	*pool
	first *member
	hung  *traffic.Consumer
	// ofKey sends more of that key.
	ofKey *traffic.Publisher
}

func (p *pool) hang(first *member, options traffic.PublisherOptions) *stuck {
	p.Helper()
	options.Queue, options.Size, options.KeyOf = queue, 1000, func(int) string { return stuckKey }
	s := &stuck{pool: p, first: first, ofKey: p.NewPublisher(p, first.app, options)}
	s.hung = first.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
	s.ofKey.Publish(p, 1)
	p.awaitHeld(s.hung, 1)
	return s
}

// setAside leaves a backlog of the stuck key in a side queue, with 20 other keys delivered from behind it.
func (p *pool) setAside() *stuck {
	p.Helper()
	p.common["memory"] = smallMemory
	s := p.hang(p.start(), traffic.PublisherOptions{})
	s.ofKey.Publish(p, behind)
	s.first.send(numbered(20)...)
	other := s.first.consume(traffic.ConsumerOptions{Prefetch: 1})
	p.awaitAcked(20)
	s.awaitSetAside(s.first, behind)
	other.Stop(p)
	return s
}

func (s *stuck) awaitSetAside(at *member, count int) {
	s.Helper()
	at.awaitStatus(fmt.Sprint(count, " are set aside"), func(pool status.Pool) bool {
		q := pool.Queues[0]
		return len(q.SetAside) == 1 && q.SetAside[0].Lag == int64(count) && q.Lag == int64(count+1)
	})
}

func (s *stuck) awaitNoSideQueue(at *member) {
	s.Helper()
	at.awaitStatus("nothing is set aside", func(pool status.Pool) bool { return len(pool.Queues[0].SetAside) == 0 })
}

func (m *member) count() int {
	m.pool.Helper()
	channel := rig.Channel(m.pool, m.app)
	defer channel.Close()
	shown, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil)
	rig.Check(m.pool, "count", err)
	return shown.Messages
}

func TestOtherKeysFlowPastABacklogThatDoesNotFit(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 1)
		waiting := sized(behind, 1_000_000)
		if !rig.Long() {
			p.common["memory"] = smallMemory
		}
		s := p.hang(p.start(), traffic.PublisherOptions{Window: 1000})
		var seen journal
		s.first.consume(traffic.ConsumerOptions{Prefetch: 10, Decide: seen.ack})
		s.ofKey.Publish(t, waiting)
		s.first.send(numbered(20)...)
		p.awaitAcked(20)
		s.awaitSetAside(s.first, waiting)
		rig.Eventually(t, "a declare counts them", func() bool { return s.first.count() == waiting })
		if used := s.first.Status(t).Members[0].MemoryBytes; used > 1<<20 {
			t.Errorf("%d bytes are still held", used)
		}

		// The key's traffic goes on while its side queue is read and ended.
		stop := s.ofKey.Start(t, 50)
		s.hung.Resume()
		p.awaitAcked(waiting)
		s.awaitNoSideQueue(s.first)
		rig.Check(t, "publish", stop())
		s.ofKey.Publish(t, 5)
		p.finishWithoutRepeats()
		if flagged := seen.count(func(d traffic.Delivery) bool { return d.Redelivered }); flagged > 0 {
			t.Errorf("%d messages were flagged that no app had seen", flagged)
		}
	})
}

// A stream has one position, which the message that hangs keeps back.
func TestACrashBehindAHungMessageRepeatsNoBacklog(t *testing.T) {
	extra(t)
	p := newPool(t, "stream", 1)
	s := p.hang(p.start(), traffic.PublisherOptions{})
	s.first.consume(traffic.ConsumerOptions{})
	p.NewPublisher(t, s.first.app, traffic.PublisherOptions{Queue: queue}).Publish(t, 3000)
	p.awaitAcked(3000)
	bystander := p.start(settings{"gossip": "off"})
	rig.Eventually(t, "the acks are saved", func() bool { return bystander.count() <= 1010 })
	s.first.Kill()
	bystander.send("last")
	bystander.consume(traffic.ConsumerOptions{})
	p.finish()
	if repeats := p.Counts().Repeats; repeats > 1010 {
		t.Errorf("%d messages came again", repeats)
	}
}

// The usual set-up: a topic exchange, a quorum queue, and a policy whose delivery limit applies to our queues too.
// The stuck key also leaves the forwarder short of memory, which must not cost the inlet its order.
func TestASideQueueShowsInNoMessage(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 1)
		p.policy, p.started = strings.Replace(p.policy, ", arguments: {}", "", 1), 1
		p.common["memory"] = smallMemory
		rig.Check(t, "set a policy", rig.Done(p.vhost.Management.PutPolicy(p.vhost.Name, "all", rabbithole.Policy{
			Pattern: ".*", ApplyTo: "queues", Definition: rabbithole.PolicyDefinition{"delivery-limit": 1000},
		})))
		m := p.start()
		rig.DeclareQueue(t, m.app, queue, amqp.Table{"x-queue-type": "quorum"})
		rig.Check(t, "bind", rig.Channel(t, m.app).QueueBind(queue, "#", "amq.topic", false, nil))
		m.awaitOpen(1)
		s := p.hang(m, traffic.PublisherOptions{Exchange: "amq.topic", Edit: func(_ traffic.Message, publishing *amqp.Publishing) {
			publishing.UserId, publishing.Expiration = p.vhost.Broker.Admin.Name, "3600000"
		}})
		s.ofKey.Publish(t, behind)
		var seen journal
		m.consume(traffic.ConsumerOptions{Decide: seen.ack})
		s.awaitSetAside(m, behind)
		s.hung.Resume()
		p.finishWithoutRepeats()
		var changed []string
		all := seen.count(func(d traffic.Delivery) bool {
			if d.Exchange != "amq.topic" || d.RoutingKey != queue || len(d.Headers) != 1 || d.UserId == "" || d.Expiration != "3600000" {
				changed = append(changed, fmt.Sprint(d.Seq, d.Exchange, d.RoutingKey, d.Headers, d.UserId, d.Expiration))
			}
			return true
		})
		if all == 0 || len(changed) > 0 {
			t.Errorf("of %d messages, %d were changed on their way: %q", all, len(changed), changed[:min(3, len(changed))])
		}
	})
}

func TestAKeyThatIsSetAsideOutlastsItsHolder(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		s := newPool(t, backend, 1).setAside()
		s.first.Kill()
		next := s.start()
		next.send(stuckKey, "waiting")
		var seen journal
		// It has room for both keys, since they have no order among them.
		again := next.consume(traffic.ConsumerOptions{Prefetch: 2, Paused: true, Decide: seen.ack})
		s.awaitHeld(again, 2)
		next.send("other")
		next.consume(traffic.ConsumerOptions{Prefetch: 1, Decide: seen.ack})
		rig.Eventually(t, "another key flows", func() bool { return seen.count(func(d traffic.Delivery) bool { return d.Key == "other" }) == 1 })
		if early := seen.count(func(d traffic.Delivery) bool { return d.Key == stuckKey }); early > 0 {
			t.Errorf("%d messages overtook the one that hung", early)
		}
		again.Resume()
		s.finish()
	})
}

func TestPurgeAndDeleteReachASideQueue(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		s := newPool(t, backend, 1).setAside()
		channel := rig.Channel(t, s.first.app)
		if purged, err := channel.QueuePurge(queue, false); err != nil || purged != behind {
			t.Errorf("purged %d of %d: %v", purged, behind, err)
		}
		s.awaitSetAside(s.first, 0)
		side := s.first.Status(t).Queues[0].SetAside[0].Name
		_, err := channel.QueueDelete(queue, false, false, false)
		rig.Check(t, "delete", err)
		direct := s.vhost.Dial(t)
		rig.Eventually(t, "the side queue is deleted", func() bool {
			probe := rig.Channel(t, direct)
			defer probe.Close()
			_, err := probe.QueueDeclarePassive(side, true, false, false, false, nil)
			return err != nil
		})
	})
}

func TestAHungMessageHoldsUpOnlyItsKeyInALayoutChange(t *testing.T) {
	extra(t)
	for _, change := range [][2]string{{"quorum", "quorum"}, {"classic", "stream"}, {"stream", "stream"}, {"stream", "classic"}} {
		t.Run(change[0]+" to "+change[1], func(t *testing.T) {
			t.Parallel()
			p := newPool(t, change[0], 2)
			s := p.hang(p.start(), traffic.PublisherOptions{})
			s.ofKey.Publish(t, 3)
			var seen journal
			s.first.consume(traffic.ConsumerOptions{Prefetch: 5, Decide: seen.ack})
			command := []string{"reshard", queue}
			if change[0] != change[1] {
				command = []string{"migrate", queue, "--to", change[1]}
			}
			changing := rig.StartCommand(t, append(command, "--shards", "3", "--config", s.first.ConfigFile)...)
			s.first.awaitStatus("the change has begun", func(pool status.Pool) bool { return len(pool.Queues[0].Generations) == 2 })
			s.ofKey.Publish(t, 3)
			p.NewPublisher(t, s.first.app, traffic.PublisherOptions{Queue: queue, Keys: 97}).Publish(t, 500)
			p.awaitAcked(500)
			if early := seen.count(func(d traffic.Delivery) bool { return d.Key == stuckKey }); early > 0 {
				t.Errorf("%d messages overtook the one that hangs", early)
			}
			s.hung.Resume()
			p.finishWithoutRepeats()
			s.awaitNoSideQueue(s.first)
			if code := changing.Wait(t); code != 0 {
				t.Errorf("the command exited with %d: %s", code, changing.Log())
			}
		})
	}
}

func TestAHungMessageHoldsUpOnlyItsKeyInATakeOver(t *testing.T) {
	extra(t)
	for _, kind := range []string{"classic", "quorum"} {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			p := newPool(t, kind, 2)
			p.started = 1
			direct := &member{pool: p, app: p.vhost.Dial(t)}
			rig.DeclareQueue(t, direct.app, queue, amqp.Table{"x-queue-type": kind})
			direct.send(stuckKey, stuckKey)
			m := p.start()
			hung := m.consume(traffic.ConsumerOptions{Prefetch: 1, Paused: true})
			p.awaitHeld(hung, 1)
			m.consume(traffic.ConsumerOptions{Prefetch: 5})
			// The end of the backlog is found within a moment, so most of these come behind it.
			stops := []func() error{direct.publisher().Start(t, 50), m.publisher().Start(t, 50)}
			p.awaitAcked(300)
			hung.Resume()
			m.awaitOpen(1)
			for _, stop := range stops {
				rig.Check(t, "publish", stop())
			}
			p.finishWithoutRepeats()
		})
	}
}

func TestUnshardingMovesASideQueueInOrder(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		s := newPool(t, backend, 1).setAside()
		s.hung.Abandon()
		s.ofKey.Publish(t, 5)
		s.first.Kill()
		rig.CLI(t, "unshard", queue, "--config", s.first.ConfigFile)
		var seen journal
		s.Consume(t, s.vhost.Dial(t), traffic.ConsumerOptions{Queue: queue, Decide: seen.ack})
		s.AwaitAll(t)
		// A message that is moved is a new one to the broker, so it cannot be flagged.
		s.Check(t, traffic.Flagged)
		if first := seen.count(func(d traffic.Delivery) bool { return d.Key == stuckKey && d.Seq == 0 && d.DeliveryTag <= 21 }); first != 1 {
			t.Error("the message that hung did not come first")
		}
	})
}

// The first member cannot hand its shards over, whether the pool grows or it is told to stop. So it lends their other keys.
func TestAHungMessageHoldsUpOnlyItsKeyInAHandOver(t *testing.T) {
	extra(t)
	p := newPool(t, "quorum", 2)
	// With these, no time limit can end the wait for the hung messages.
	p.common["handover_timeout"], p.common["grace"] = "10m", "10m"
	first := p.start()
	hung := first.consume(traffic.ConsumerOptions{Prefetch: 2, Paused: true})
	first.send(p.keys(1)...)
	p.awaitHeld(hung, 2)
	second := p.start()
	second.consume(traffic.ConsumerOptions{Prefetch: 1})
	awaitPool(first, second)
	second.send(numbered(50)...)
	p.awaitAcked(50)

	first.Signal(syscall.SIGTERM)
	second.awaitStatus("the first is stopping", func(pool status.Pool) bool {
		return slices.ContainsFunc(pool.Members, func(m status.Member) bool { return m.Stopping })
	})
	second.send(numbered(50)...)
	p.awaitAcked(100)
	hung.Resume()
	awaitShares([]*member{second})
	p.finishWithoutRepeats()
}
