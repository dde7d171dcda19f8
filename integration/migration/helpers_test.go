// Package migration_test changes layouts under traffic, with the real commands.
package migration_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

func TestMain(m *testing.M) { rig.Main(m) }

const name = "orders"

// scene is one sharded queue, its sidecars and its traffic.
type scene struct {
	traffic.History
	t        *testing.T
	vhost    *rig.VHost
	policy   string
	sidecars []*rig.Sidecar
	// target says how publishers reach the queue.
	target traffic.PublisherOptions
	stops  []func() error
}

func newScene(t *testing.T, vhost *rig.VHost, sidecars int, policy string) *scene {
	s := &scene{t: t, vhost: vhost, policy: policy, target: traffic.PublisherOptions{Queue: name}}
	if strings.HasPrefix(policy, "exchange") {
		s.target = traffic.PublisherOptions{Exchange: name}
	}
	for range sidecars {
		s.addSidecar(rig.PatientHeartbeat)
	}
	return s
}

func (s *scene) addSidecar(heartbeat string) {
	s.sidecars = append(s.sidecars, rig.StartSidecar(s.t, s.vhost, rig.SidecarOptions{
		Policies: "- {" + s.policy + "}", Settings: map[string]any{"management": s.vhost.Broker.ManagementURL, "heartbeat": heartbeat},
	}))
}

// queueScene has a queue with three shards, declared as an app would.
func queueScene(t *testing.T, sidecars int, backend string, arguments amqp.Table) *scene {
	return declaredScene(t, sidecars, "backend: "+backend, arguments)
}

// pipelinedScene is for an app that holds several messages of one key.
func pipelinedScene(t *testing.T) *scene {
	return declaredScene(t, 1, "backend: classic, order: key", nil)
}

func declaredScene(t *testing.T, sidecars int, settings string, arguments amqp.Table) *scene {
	s := newScene(t, rig.Shared(t).NewVHost(t), sidecars, `queue: ^orders$, key: "header:key", shards: 3, `+settings)
	rig.DeclareQueue(t, s.app(0), name, arguments)
	s.awaitSettled()
	return s
}

func (s *scene) app(sidecar int) *amqp.Connection { return s.sidecars[sidecar].Dial(s.t) }

func (s *scene) publisher(connection *amqp.Connection, mode traffic.Mode) *traffic.Publisher {
	options := s.target
	options.Mode = mode
	return s.NewPublisher(s.t, connection, options)
}

// load leaves a backlog, and goes on publishing on the same channel.
func (s *scene) load(connection *amqp.Connection, mode traffic.Mode, backlog int) {
	publisher := s.publisher(connection, mode)
	publisher.Publish(s.t, backlog)
	s.stops = append(s.stops, publisher.Start(s.t, 100))
}

func (s *scene) consume(sidecar int, paused bool) *traffic.Consumer {
	return s.Consume(s.t, s.app(sidecar), traffic.ConsumerOptions{Queue: name, Paused: paused})
}

// flow waits until more messages have been both published and acked.
func (s *scene) flow() {
	s.t.Helper()
	sent := s.Counts().Sent
	s.Await(s.t, "new messages to be acked", func(c traffic.Counts) bool { return c.Acked >= sent+30 })
}

func (s *scene) stopLoad() {
	s.t.Helper()
	for _, stop := range s.stops {
		rig.Check(s.t, "publish", stop())
	}
	s.stops = nil
}

// verify ends the load, and fails on any loss, disorder or repeat.
func (s *scene) verify() {
	s.t.Helper()
	s.stopLoad()
	s.AwaitAll(s.t)
	s.Check(s.t)
	s.CheckNoRepeats(s.t)
	if nacked := s.Counts().Nacked; nacked > 0 {
		s.t.Errorf("%d publishes were refused", nacked)
	}
}

func (s *scene) arguments(line string) []string {
	command, flags, _ := strings.Cut(line, " ")
	return append([]string{command, name, "--broker", s.vhost.URL(), "--stream-port", strconv.Itoa(s.vhost.StreamPort()),
		"--management", s.vhost.Broker.ManagementURL}, strings.Fields(flags)...)
}

func (s *scene) start(line string) *rig.Command { return rig.StartCommand(s.t, s.arguments(line)...) }

func (s *scene) run(line string) string {
	s.t.Helper()
	return s.succeed(s.start(line))
}

func (s *scene) succeed(command *rig.Command) string {
	s.t.Helper()
	defer func() {
		if s.t.Failed() {
			s.t.Logf("the command wrote:\n%s", command.Log())
		}
	}()
	if code := command.Wait(s.t); code != 0 {
		s.t.Fatalf("the command exited %d", code)
	}
	return command.Log()
}

func (s *scene) awaitOutput(command *rig.Command, text string) {
	s.t.Helper()
	rig.Eventually(s.t, "the command says "+text, func() bool {
		exited := command.Exited()
		said := strings.Contains(command.Log(), text)
		if exited && !said {
			s.t.Fatalf("the command ended without saying %q:\n%s", text, command.Log())
		}
		return said
	})
}

func (s *scene) state() *layout.State {
	connection, err := s.vhost.Dialer().Connect(context.Background(), s.vhost.Name, "test")
	rig.Check(s.t, "connect", err)
	defer connection.Shutdown()
	state, err := controllog.Peek(context.Background(), connection)
	rig.Check(s.t, "read the control log", err)
	return state
}

func (s *scene) layout() *layout.Layout { return s.state().Layouts[name] }

// awaitChange waits until a change has opened and every sidecar has switched.
func (s *scene) awaitChange() {
	s.t.Helper()
	rig.Eventually(s.t, "the sidecars have switched", func() bool {
		old := s.layout().Old
		return old != nil && len(old.Writers) == 0
	})
}

func (s *scene) awaitSettled() {
	s.t.Helper()
	rig.Eventually(s.t, "the change is over", func() bool {
		state := s.state()
		return state.Layouts[name].Old == nil && state.Layouts[name].Swap == nil && len(state.Discarded) == 0
	})
}

// queues lists the broker's lasting queues, without the control log.
func (s *scene) queues() []string {
	// A key that was held during a change may have been set aside, and its side queue goes a little later.
	rig.Eventually(s.t, "no side queue is left", func() bool { return len(s.state().Sides()) == 0 })
	infos, err := s.vhost.Management.ListQueuesWithParametersIn(s.vhost.Name, map[string][]string{"disable_stats": {"true"}})
	rig.Check(s.t, "list queues", err)
	var names []string
	for _, info := range infos {
		if !info.Exclusive && !strings.HasPrefix(info.Name, controllog.Name) && info.Name != routing.DeadQueue {
			names = append(names, info.Name)
		}
	}
	slices.Sort(names)
	return names
}

// expect checks the layout, and that the broker has its queues and no others.
func (s *scene) expect(backend string, shards int) {
	s.t.Helper()
	l := s.layout()
	if got := fmt.Sprint(l.Generation.Backend, " ", l.Generation.Shards, " ", l.Old == nil); got != fmt.Sprint(backend, " ", shards, " ", true) {
		s.t.Fatalf("backend, shards and settled are %s, want %s %d true", got, backend, shards)
	}
	want := append(l.Generation.ShardNames(), l.Inlets...)
	for _, kept := range l.Kept {
		want = append(want, kept.ShardNames()...)
	}
	slices.Sort(want)
	if got := s.queues(); !slices.Equal(got, slices.Compact(want)) {
		s.t.Errorf("the broker has %q, want %q", got, want)
	}
}

// changeBehindBacklog runs a command while consumers hold back old messages
// and new ones arrive behind them.
func (s *scene) changeBehindBacklog(line string, consumers ...*traffic.Consumer) {
	s.t.Helper()
	for _, consumer := range consumers {
		consumer.Pause()
	}
	s.awaitPublishes(150)
	command := s.start(line)
	s.awaitChange()
	s.awaitPublishes(100)
	for _, consumer := range consumers {
		consumer.Resume()
	}
	s.succeed(command)
	s.flow()
}

func (s *scene) awaitPublishes(count int) {
	s.t.Helper()
	sent := s.Counts().Sent
	rig.Eventually(s.t, "publishing goes on", func() bool { return s.Counts().Sent >= sent+count })
}
