package migration_test

import (
	"encoding/json"
	"errors"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	amqp "github.com/rabbitmq/amqp091-go"
	streamamqp "github.com/rabbitmq/rabbitmq-stream-go-client/pkg/amqp"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// The parts share one cluster, and the last one disables the plugin on it.
func TestShardingPlugin(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	cluster := rig.StartCluster(t, 3, rig.Options{Plugins: []string{"rabbitmq_sharding"}})
	if rig.Long() {
		t.Run("adoption", func(t *testing.T) { adoptThenLoseANode(t, cluster) })
		t.Run("held cut-over", func(t *testing.T) { holdTheCutOver(t, cluster) })
	}
	t.Run("manual", func(t *testing.T) { followTheManual(t, cluster) })
}

func (s *scene) setPluginPolicy(pattern string, perNode int) {
	rig.Check(s.t, "set the plugin's policy", rig.Done(s.vhost.Management.PutPolicy(s.vhost.Name, "sharding", rabbithole.Policy{
		Pattern: pattern, ApplyTo: "all", Definition: rabbithole.PolicyDefinition{"shards-per-node": perNode},
	})))
}

func declareExchange(t *testing.T, connection *amqp.Connection, exchange string) {
	rig.Check(t, "declare", rig.Channel(t, connection).ExchangeDeclare(exchange, "x-modulus-hash", true, false, false, false, nil))
}

// pluginScene has two of the plugin's queues on each node, and a sidecar that reaches only the first.
func pluginScene(t *testing.T, vhost *rig.VHost) *scene {
	s := newScene(t, vhost, 1, "exchange: ^orders$")
	s.setPluginPolicy("^ord", 2)
	declareExchange(t, vhost.Dial(t), name)
	rig.Eventually(t, "the plugin binds its queues", func() bool {
		bindings, err := vhost.Management.ListExchangeBindingsWithSource(vhost.Name, name)
		return err == nil && len(bindings) == 6
	})
	return s
}

func adoptThenLoseANode(t *testing.T, cluster *rig.Cluster) {
	s := pluginScene(t, cluster.Nodes[0].NewVHost(t))
	s.publisher(s.vhost.Dial(t), traffic.Confirms).Publish(t, 6000)
	s.setPluginPolicy("^ord", 1)
	before := s.queues()
	consumer := s.consume(0, false)
	s.verify()
	if after := s.queues(); len(after) != 6 || !slices.Equal(before, after) {
		t.Errorf("adoption changed the queues from %q to %q", before, after)
	}

	s.setPluginPolicy("ord", 1)
	if result := rig.TryCLI(t, s.arguments("migrate --to quorum")...); result.Code != 1 || !strings.Contains(result.Stderr, "start its pattern with ^") {
		t.Errorf("with a pattern that matches the shards too: exit %d, %q", result.Code, result.Stderr)
	}
	s.setPluginPolicy("^ord", 1)

	s.run("migrate --to quorum")
	consumer.Pause()
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 6000)
	cluster.Nodes[2].Stop(t)
	consumer.Resume()
	s.AwaitAll(t)
	s.Check(t)
	cluster.Start(t)
}

func holdTheCutOver(t *testing.T, cluster *rig.Cluster) {
	// Three heartbeats of silence would end a connection.
	hold := 7 * time.Second
	if rig.Long() {
		hold = 20 * time.Second
	}
	s := pluginScene(t, cluster.Nodes[0].NewVHost(t))
	app, err := amqp.DialConfig(s.sidecars[0].URL(), amqp.Config{Heartbeat: 2 * time.Second})
	rig.Check(t, "connect", err)
	defer app.Close()
	consumer := s.Consume(t, app, traffic.ConsumerOptions{Queue: name, Paused: true})
	s.load(app, traffic.Confirms, 1000)
	s.load(s.vhost.On(cluster.Nodes[1]).Dial(t), traffic.Confirms, 1000)
	command := s.start("migrate --to stream --shards 3")
	s.awaitChange()
	for began := time.Now(); time.Since(began) < hold; {
		s.awaitPublishes(200)
	}
	s.awaitOutput(command, "Waiting: ")
	consumer.Resume()
	s.succeed(command)
	s.flow()

	s.changeBehindBacklog("unshard", consumer)
	if g := s.layout().Generation; g.Backend != "plugin" || g.Shards != 6 {
		t.Errorf("unshard went to %d of %s, want the plugin's 6", g.Shards, g.Backend)
	}
	s.verify()
}

// manualCommands are the lines of the manual's shell examples.
func manualCommands(t *testing.T) []string {
	manual, err := os.ReadFile("../../docs/migrating.md")
	rig.Check(t, "read the manual", err)
	var lines []string
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)\n```").FindAllStringSubmatch(string(manual), -1) {
		lines = append(lines, strings.Split(block[1], "\n")...)
	}
	return lines
}

func followTheManual(t *testing.T, cluster *rig.Cluster) {
	s := pluginScene(t, cluster.Nodes[0].NewNamedVHost(t, "shop"))
	s.load(s.app(0), traffic.Confirms, 1000)
	consumer := s.consume(0, false)
	for _, line := range append(manualCommands(t), "shardproxy unshard orders --config shardproxy.yaml") {
		t.Log(line)
		arguments := strings.Fields(strings.Replace(line, "shardproxy.yaml", s.sidecars[0].ConfigFile, 1))
		switch {
		case arguments[0] == "rabbitmqctl":
			cluster.Nodes[0].Tool(t, arguments...)
		case arguments[0] == "rabbitmq-plugins":
			for _, node := range cluster.Nodes {
				node.Tool(t, arguments...)
			}
			declareExchange(t, s.app(0), name)
			s.flow()
			s.readNatively("shop-orders")
		case slices.Contains(arguments, "--finish"):
			s.finishUnderDirectLoad(cluster, arguments[1:])
			s.expect("stream", 6)
		default:
			s.succeed(rig.StartCommand(t, arguments[1:]...))
			s.flow()
		}
	}
	// The direct publisher may have had a message neither confirmed nor stored.
	s.stopLoad()
	s.AwaitConfirmed(t)
	s.Check(t)
	s.CheckNoRepeats(t)
	consumer.Stop(t)
	s.expectOnly(name, "shop-orders-")
}

func (s *scene) expectOnly(queue, keptPrefix string) {
	if queues := slices.DeleteFunc(s.queues(), func(q string) bool { return strings.HasPrefix(q, keptPrefix) }); !slices.Equal(queues, []string{queue}) {
		s.t.Errorf("the broker has %q beside the named stream", queues)
	}
}

// finishUnderDirectLoad interrupts --finish once, while a publisher goes
// straight to another node and opens a new channel whenever it loses one.
func (s *scene) finishUnderDirectLoad(cluster *rig.Cluster, arguments []string) {
	t, connection, done := s.t, s.vhost.On(cluster.Nodes[1]).Dial(s.t), make(chan struct{})
	var publishing sync.WaitGroup
	stop := sync.OnceFunc(func() { close(done); publishing.Wait() })
	defer stop()
	publishing.Go(func() {
		for {
			publisher, err := s.OpenPublisher(connection, traffic.PublisherOptions{Exchange: name, Window: 1, KeyOf: unordered})
			for err == nil {
				select {
				case <-done:
					return
				default:
					err = errors.Join(publisher.Send(1), publisher.Flush())
				}
			}
			if connection.IsClosed() {
				return
			}
		}
	})

	command := rig.StartCommand(t, arguments...)
	s.awaitOutput(command, "rabbitmqctl set_policy")
	command.Kill()
	command = rig.StartCommand(t, arguments...)
	s.awaitOutput(command, "rabbitmqctl set_policy")
	cluster.Nodes[0].Tool(t, "sh", "-c", regexp.MustCompile("rabbitmqctl .*").FindString(command.Log()))
	s.succeed(command)
	s.flow()
}

// unordered gives each message a key of its own.
func unordered(seq int) string { return "direct-" + strconv.Itoa(seq) }

// readNatively has the official stream client read the app's messages, in order for each key.
func (s *scene) readNatively(superStream string) {
	t, broker := s.t, s.vhost.Broker
	env, err := stream.NewEnvironment(stream.NewEnvironmentOptions().SetHost("127.0.0.1").SetPort(broker.StreamPort).
		SetVHost(s.vhost.Name).SetUser(broker.Admin.Name).SetPassword(broker.Admin.Password))
	rig.Check(t, "connect the stream client", err)
	defer env.Close()
	var mu sync.Mutex
	last := map[string]int{}
	consumer, err := env.NewSuperStreamConsumer(superStream, func(_ stream.ConsumerContext, raw *streamamqp.Message) {
		mu.Lock()
		defer mu.Unlock()
		var m traffic.Message
		if err := json.Unmarshal(raw.GetData(), &m); err != nil {
			t.Errorf("the stream client read %q", raw.GetData())
		} else if !strings.HasPrefix(m.Key, "direct-") {
			if m.Seq <= last[m.Key] {
				t.Errorf("the stream client read %v after number %d", m, last[m.Key])
			}
			last[m.Key] = m.Seq
		}
	}, stream.NewSuperStreamConsumerOptions().SetOffset(stream.OffsetSpecification{}.First()))
	rig.Check(t, "consume the super stream", err)
	defer consumer.Close()
	rig.Eventually(t, "the stream client reads every key", func() bool {
		mu.Lock()
		defer mu.Unlock()
		return len(last) == 64
	})
}
