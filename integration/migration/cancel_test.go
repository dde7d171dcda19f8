package migration_test

import (
	"encoding/json"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/admin/migration"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
	"github.com/shardproxy/shardproxy/routing"
)

// awaitGenerations waits until so many are on their way out, and every sidecar has switched.
func (s *scene) awaitGenerations(olds int) {
	s.t.Helper()
	rig.Eventually(s.t, "the sidecars have switched", func() bool {
		l := s.layout()
		return len(l.Olds()) == olds && len(l.AwaitedWriters()) == 0
	})
}

func (s *scene) expectReplaced(command *rig.Command) {
	s.t.Helper()
	if code := command.Wait(s.t); code != 1 || !strings.Contains(command.Log(), "cancelled or superseded") {
		s.t.Errorf("the earlier command exited %d:\n%s", code, command.Log())
	}
}

func TestCancellingAndSupersedingWithNoConsumer(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	publisher := s.publisher(s.app(0), traffic.Confirms)
	publisher.Publish(t, 100)
	first := s.start("migrate --to stream --shards 2")
	s.awaitGenerations(1)
	publisher.Publish(t, 100)
	second := s.start("migrate --to quorum --shards 2 --supersede")
	s.awaitGenerations(2)
	s.expectReplaced(first)
	publisher.Publish(t, 100)

	var plan migration.Plan
	before := s.layout()
	rig.Check(t, "parse the plan", json.Unmarshal([]byte(rig.CLI(t, s.arguments("cancel --dry-run --json")...)), &plan))
	if plan.Action != "cancel" || plan.To.Backend != routing.Classic || plan.To.Shards != 3 || plan.Backlog == 0 || s.layout().Generation.ID != before.Generation.ID {
		t.Errorf("the plan is %+v", plan)
	}
	s.run("cancel")
	s.expectReplaced(second)
	publisher.Publish(t, 100)
	if again := s.run("cancel"); !strings.Contains(again, "Nothing to change") {
		t.Errorf("a second cancel wrote:\n%s", again)
	}

	s.consume(0, false)
	s.awaitSettled()
	s.expect("classic", 3)
	s.verify()
}

func TestCancellingUnderTraffic(t *testing.T) {
	t.Parallel()
	for _, line := range []string{"unshard", "reshard --shards 6"} {
		t.Run(line, func(t *testing.T) {
			if line != "unshard" {
				rig.NotCore(t)
			}
			t.Parallel()
			s := queueScene(t, 1, "classic", nil)
			consumer := s.consume(0, true)
			s.load(s.app(0), traffic.Confirms, 200)
			rig.Eventually(t, "the app holds a message", func() bool { return consumer.Held() > 0 })
			command := s.start(line)
			s.awaitGenerations(1)
			s.awaitPublishes(50)
			s.run("cancel")
			s.expectReplaced(command)
			s.awaitPublishes(50)
			consumer.Resume()
			s.awaitSettled()
			s.expect("classic", 3)
			s.verify()
		})
	}
}

func TestUnshardingInPlaceOfAChangeNeedsNoConsumer(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	publisher := s.publisher(s.app(0), traffic.Confirms)
	publisher.Publish(t, 100)
	first := s.start("reshard --shards 2")
	s.awaitGenerations(1)
	publisher.Publish(t, 100)
	s.run("unshard --supersede")
	s.expectReplaced(first)
	s.expect("plain", 1)
	s.Consume(t, s.vhost.Dial(t), traffic.ConsumerOptions{Queue: name})
	s.verify()
}

func TestCancellingATakeOverWaitsForItsBacklog(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newScene(t, rig.Shared(t).NewVHost(t), 1, `queue: ^orders$, key: "header:key", shards: 3`)
	direct := s.vhost.Dial(t)
	rig.DeclareQueue(t, direct, name, nil)
	s.publisher(direct, traffic.Confirms).Publish(t, 100)
	rig.DeclareQueue(t, s.app(0), name, nil)
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 100)
	command := s.start("cancel")
	s.awaitOutput(command, "the command must keep running")
	s.consume(0, false)
	s.succeed(command)
	s.awaitSettled()
	s.expect("plain", 1)
	s.verify()
}

func TestCancellingAChangeThatHasNotOpened(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	before := s.layout()
	spec := before.Spec
	spec.Generation.ID = "0halfway"
	spec.Generation.Base = routing.Stem(name) + spec.Generation.ID
	rig.DeclareQueue(t, s.vhost.Dial(t), spec.Generation.ShardName(0), nil)
	s.appendRecord(layout.Propose{Proposal: &layout.Proposal{Queue: name, From: before.Generation.ID, Spec: spec, At: time.Now()}})
	rig.Eventually(t, "it is proposed", func() bool { return len(s.state().Proposals) == 1 })
	s.run("cancel")
	s.awaitSettled()
	s.expect("classic", 3)
	if state := s.state(); len(state.Proposals) > 0 || !reflect.DeepEqual(state.Layouts[name].Generation, before.Generation) {
		t.Errorf("the state is %+v", state)
	}
}

func TestSupersedingIsRefusedBesideTheFirstRelease(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 10)
	s.start("reshard --shards 2")
	s.awaitGenerations(1)
	// This is how the first release names a writer.
	s.pretendWriter("older.1")
	if result := rig.TryCLI(t, s.arguments("cancel")...); result.Code != 1 || !strings.Contains(result.Stderr, "upgrade them first") {
		t.Errorf("exit %d, %q", result.Code, result.Stderr)
	}
}
