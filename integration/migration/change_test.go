package migration_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

var modes = []traffic.Mode{traffic.Confirms, traffic.NoConfirms, traffic.Transactions}

func TestEveryPairOfBackendsUnderLoad(t *testing.T) {
	t.Parallel()
	limits := amqp.Table{"x-message-ttl": 600_000, "x-max-length": 100_000, "x-overflow": "reject-publish"}
	for label, tour := range map[string]struct {
		backends  []string
		arguments amqp.Table
	}{
		"upwards":   {[]string{"classic", "quorum", "stream", "classic"}, nil},
		"downwards": {[]string{"classic", "stream", "quorum", "classic"}, limits},
	} {
		t.Run(label, func(t *testing.T) {
			t.Parallel()
			if tour.arguments != nil {
				rig.NotCore(t)
			}
			s := queueScene(t, 2, tour.backends[0], tour.arguments)
			for i, mode := range modes {
				s.load(s.app(i%2), mode, 500)
			}
			consumers := []*traffic.Consumer{s.consume(0, true), s.consume(1, true)}
			for i, backend := range tour.backends[1:] {
				s.changeBehindBacklog(fmt.Sprintf("migrate --to %s --shards %d", backend, 2+i), consumers...)
				s.expect(backend, 2+i)
			}
			s.run("migrate --finish")
			if kept := s.layout().Kept; len(kept) > 0 {
				t.Errorf("--finish kept %v", kept)
			}
			s.expect("classic", 4)
			s.verify()
		})
	}
}

func TestReshardUnderLoad(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	for backend, steps := range map[string][]string{
		"classic": {"--shards 6", "--weights 3,1", "--shards 2 --key json:key"},
		"quorum":  {"--shards 2"},
		"stream":  {"--shards 4", "--shards 2 --key json:key"},
	} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			s := queueScene(t, 2, backend, nil)
			for i, mode := range modes {
				s.load(s.app(i%2), mode, 300)
			}
			consumers := []*traffic.Consumer{s.consume(0, true), s.consume(1, true)}
			for _, step := range steps {
				s.changeBehindBacklog("reshard "+step, consumers...)
			}
			s.expect(backend, 2)
			if g := s.layout().Generation; backend == "classic" && fmt.Sprint(g.Weights, g.Key) != "[3 1] json:key" {
				t.Errorf("weights and key are %v and %v", g.Weights, g.Key)
			}
			s.verify()
		})
	}
}

func TestFinerKeySpreadsTheBacklogAtOnce(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newScene(t, rig.Shared(t).NewVHost(t), 1, `queue: ^orders$, key: "routing-key", shards: 3`)
	rig.DeclareQueue(t, s.app(0), name, nil)
	s.load(s.app(0), traffic.Confirms, 1000)
	command := s.start("reshard --key header:key --finer")
	s.awaitChange()
	// By the old key, one consumer would get all of it.
	consumers := []*traffic.Consumer{s.consume(0, true), s.consume(0, true)}
	consumers[1].Resume()
	rig.Eventually(t, "both consumers get old messages", func() bool { return consumers[0].Held() > 0 && consumers[1].Received() > 0 })
	consumers[0].Resume()
	s.succeed(command)
	s.verify()
}

func TestShardsThatEatTheEndMark(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	for label, arguments := range map[string]amqp.Table{
		"TTL 0": {"x-message-ttl": 0}, "full": {"x-max-length": 3, "x-overflow": "reject-publish"},
	} {
		t.Run(label, func(t *testing.T) {
			t.Parallel()
			s := queueScene(t, 1, "classic", arguments)
			s.publisher(s.app(0), traffic.NoConfirms).Publish(t, 100)
			s.consume(0, false)
			s.run("migrate --to quorum")
			s.expect("quorum", 3)
			s.Check(t)
		})
	}
}

func TestAChangeNeedsNoSidecar(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "quorum", nil)
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 10)
	consumer := s.consume(0, false)
	s.AwaitAll(t)
	consumer.Stop(t)
	s.run("migrate --to stream")
	s.sidecars[0].Kill()
	s.run("migrate --to classic --shards 2")
	s.run("reshard --shards 5")
	s.expect("classic", 5)
}

func TestReshardReadsBrokerPoliciesAndKeepsTheShards(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	before := s.layout().Generation.ID
	if output := s.run("reshard"); !strings.Contains(output, "Nothing to change") || s.layout().Generation.ID != before {
		t.Fatalf("with the same policies:\n%s", output)
	}
	// A sidecar would follow the policy by itself.
	s.sidecars[0].Kill()
	rig.Check(t, "set a policy", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, "ttl", rabbithole.Policy{
		Pattern: "^orders$", ApplyTo: "queues", Definition: rabbithole.PolicyDefinition{"message-ttl": 60_000},
	})))
	if output := s.run("reshard"); !strings.Contains(output, "x-message-ttl: 60000, was unset") {
		t.Errorf("the plan lacks the TTL:\n%s", output)
	}
	s.run("reshard --max-deliveries 4")
	if l := s.layout(); l.MaxDeliveries != 4 || l.Generation.ID != before || layout.SettingsOf(l.Arguments).TTL != time.Minute {
		t.Errorf("max_deliveries is %d in generation %s with %v, want 4 in %s", l.MaxDeliveries, l.Generation.ID, l.Arguments.Decoded(), before)
	}
}

func TestUnshardAndBack(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "stream", amqp.Table{"x-message-ttl": 600_000})
	s.load(s.app(0), traffic.Confirms, 500)
	consumer := s.consume(0, true)
	s.changeBehindBacklog("unshard", consumer)
	rig.DeclareQueue(t, s.app(0), name, amqp.Table{"x-message-ttl": 600_000})
	s.expect("plain", 1)
	s.changeBehindBacklog("migrate --to quorum --shards 2", consumer)
	s.expect("quorum", 2)
	s.changeBehindBacklog("unshard", consumer)
	s.run("migrate --finish")
	s.verify()
	consumer.Stop(t)
	s.workStraight(amqp.Table{"x-message-ttl": 600_000})
}

// workStraight has an app use the queue with no sidecar left.
func (s *scene) workStraight(arguments amqp.Table) {
	s.t.Helper()
	channel := rig.Channel(s.t, s.vhost.Dial(s.t))
	rig.Eventually(s.t, "the sidecars have passed on the last acks, and left", func() bool {
		info, err := channel.QueueDeclarePassive(name, true, false, false, false, nil)
		rig.Check(s.t, "count", err)
		return info.Consumers == 0
	})
	for _, sidecar := range s.sidecars {
		sidecar.Kill()
	}
	if queues := s.queues(); len(queues) != 1 || queues[0] != name {
		s.t.Errorf("the broker has %q", queues)
	}
	var history traffic.History
	app := s.vhost.Dial(s.t)
	rig.DeclareQueue(s.t, app, name, arguments)
	history.NewPublisher(s.t, app, s.target).Publish(s.t, 100)
	history.Consume(s.t, app, traffic.ConsumerOptions{Queue: name})
	history.AwaitAll(s.t)
	history.Check(s.t)
	history.CheckNoRepeats(s.t)
}

func TestUnshardMovesAnExchangesBindings(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newScene(t, rig.Shared(t).NewVHost(t), 1, `exchange: ^orders$, shards: 3`)
	// A queue that expires keeps its internal inlet.
	app, arguments := s.app(0), amqp.Table{"x-queue-type": "quorum", "x-expires": 600_000}
	channel := rig.Channel(t, app)
	rig.Check(t, "declare", channel.ExchangeDeclare(name, "fanout", true, false, false, false, nil))
	rig.DeclareQueue(t, app, name, arguments)
	rig.Check(t, "bind", channel.QueueBind(name, "*", "amq.topic", false, nil))
	s.awaitSettled()
	s.load(app, traffic.Confirms, 500)
	s.target.Exchange = "amq.topic"
	direct := s.publisher(s.vhost.Dial(t), traffic.Confirms)
	direct.Publish(t, 2000)
	consumer := s.consume(0, true)
	s.changeBehindBacklog("unshard", consumer)
	direct.Publish(t, 200)
	// A binding is moved by making the new one first, so a publish of that moment comes twice.
	s.stopLoad()
	s.AwaitAll(t)
	s.Check(t)
	consumer.Stop(t)
	s.workStraight(arguments)
}

func TestConsumersThatArriveWhileAStreamBecomesQueues(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	billing := amqp.Table{"x-shardproxy-group": "billing"}
	for label, arguments := range map[string]amqp.Table{"the same group": billing, "no group": nil} {
		t.Run(label, func(t *testing.T) {
			t.Parallel()
			s := queueScene(t, 1, "stream", nil)
			s.Consume(t, s.app(0), traffic.ConsumerOptions{Queue: name, Arguments: billing}).Stop(t)
			publisher := s.publisher(s.app(0), traffic.Confirms)
			publisher.Publish(t, 200)
			command := s.start("migrate --to classic")
			s.awaitChange()
			publisher.Publish(t, 200)
			consumer := s.Consume(t, s.app(0), traffic.ConsumerOptions{Queue: name, Arguments: arguments})
			s.succeed(command)
			s.AwaitAll(t)
			consumer.Stop(t)
			s.Consume(t, s.app(0), traffic.ConsumerOptions{Queue: name, Arguments: arguments})
			publisher.Publish(t, 50)
			s.verify()
		})
	}
}

func TestReshardWithoutTheFileKeepsThePolicysArguments(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newScene(t, rig.Shared(t).NewVHost(t), 1, `queue: ^orders$, key: "header:key", shards: 1, arguments: {x-dead-letter-exchange: dead}`)
	rig.DeclareQueue(t, s.app(0), name, nil)
	s.awaitSettled()
	if output := s.run("reshard --shards 2"); s.layout().Arguments.Text("x-dead-letter-exchange") != "dead" {
		t.Errorf("the shards lost their dead-letter exchange:\n%s", output)
	}
}

func TestDispatchSettingsChangeUnderConsumersAndDuringAChange(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := pipelinedScene(t)
	consumer := s.Consume(t, s.app(0), traffic.ConsumerOptions{Queue: name, Prefetch: -1, Paused: true})
	s.run("reshard --order strict --retry-delay 1s")
	rig.Eventually(t, "the sidecar has the new order", func() bool { return s.sidecars[0].Status(t).Queues[0].Order == "strict" })
	s.target.KeyOf = func(int) string { return "only" }
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 5)
	// Any other change would soon set the waiting key aside, and go on without it.
	change := s.start("reshard --key json:key")
	s.awaitChange()
	rig.Eventually(t, "one message is in flight", func() bool { return consumer.Held() == 1 })

	follower := s.start("reshard --order key --retry-delay 0s --max-deliveries 4")
	rig.Eventually(t, "all are in flight", func() bool { return consumer.Held() == 5 })
	consumer.Resume()
	s.succeed(change)
	s.succeed(follower)
	if l := s.layout(); l.MaxDeliveries != 4 || l.RetryDelay != 0 {
		t.Errorf("max_deliveries is %d and retry_delay %s", l.MaxDeliveries, l.RetryDelay)
	}
	s.verify()
}
