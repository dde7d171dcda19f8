package migration_test

import (
	"encoding/json"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/migration"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/inlet"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func TestGrowingPastAPausedSidecar(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	s.addSidecar("2s")
	s.load(s.app(0), traffic.Confirms, 1000)
	paused := s.publisher(s.app(1), traffic.Confirms)
	paused.Publish(t, 500)

	s.sidecars[1].Freeze()
	// These wait in its socket, and are the first thing that it sees.
	rig.Check(t, "publish", paused.Send(50))
	command := s.start("reshard --shards 4")
	s.awaitChange()
	old := s.layout().Old.Generation.ShardNames()
	before := s.ready(old)
	s.sidecars[1].Thaw()
	rig.Check(t, "publish after the pause", paused.Flush())
	if after := s.ready(old); after != before {
		t.Errorf("the old shards went from %d messages to %d", before, after)
	}
	s.stops = append(s.stops, paused.Start(t, 100))
	consumer := s.consume(0, false)
	s.succeed(command)
	s.changeBehindBacklog("reshard --shards 12", consumer)
	s.expect("classic", 12)
	s.verify()
}

func (s *scene) ready(queues []string) (messages int) {
	channel := rig.Channel(s.t, s.vhost.Dial(s.t))
	for _, queue := range queues {
		info, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil)
		rig.Check(s.t, "count", err)
		messages += info.Messages
	}
	return messages
}

func TestThePoolFinishesForTheDead(t *testing.T) {
	t.Parallel()
	for from, to := range map[string]string{"quorum": "stream", "stream": "classic"} {
		t.Run(from, func(t *testing.T) {
			if from == "stream" {
				rig.NotCore(t)
			}
			t.Parallel()
			s := queueScene(t, 2, from, nil)
			survivor, doomed := s.consume(0, true), s.consume(1, true)
			rig.AwaitBalance(t, name, s.sidecars...)
			s.load(s.app(0), traffic.Confirms, 1000)
			s.publisher(s.app(1), traffic.Confirms).Publish(t, 500)
			command := s.start("migrate --to " + to)
			s.awaitChange()
			command.Kill()
			doomed.Disown()
			s.sidecars[1].Kill()
			survivor.Resume()
			s.awaitSettled()
			s.expect(to, 3)
			s.flow()
			s.stopLoad()
			s.AwaitAll(t)
			s.Check(t)
		})
	}
}

func TestFollowingRivalsAndForce(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := pipelinedScene(t)
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 300)
	lines := []string{"reshard --shards 4", "reshard --shards 5"}
	rivals := []*rig.Command{s.start(lines[0]), s.start(lines[1])}
	rig.Eventually(t, "a rival gives up", func() bool { return slices.ContainsFunc(rivals, (*rig.Command).Exited) })
	lost := slices.IndexFunc(rivals, (*rig.Command).Exited)
	if loser := rivals[lost]; loser.Wait(t) != 1 || !strings.Contains(loser.Log(), "another layout change") {
		t.Fatalf("the loser wrote:\n%s", loser.Log())
	}
	s.awaitOutput(rivals[1-lost], "Waiting: 300 old messages wait for a consumer")
	rivals[1-lost].Kill()

	consumer := s.Consume(t, s.app(0), traffic.ConsumerOptions{Queue: name, Prefetch: -1, Paused: true})
	again := s.start(lines[1-lost] + " --admin " + s.sidecars[0].AdminAddress)
	s.awaitOutput(again, "already under way")
	s.awaitOutput(again, "Waiting: an app has held a message")
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 100)
	if held := consumer.Held(); held != 300 {
		t.Fatalf("%d messages were delivered, want only the 300 old ones", held)
	}
	forced := s.start("reshard --force")
	rig.Eventually(t, "the new messages are delivered too", func() bool { return consumer.Held() == 400 })
	consumer.Resume()
	s.succeed(forced)
	if output := s.succeed(again); strings.Contains(output, "\x1b") || !strings.Contains(output, "Draining: 300 messages left") {
		t.Errorf("in a pipe the command wrote:\n%q", output)
	}
	s.expect("classic", 5-lost)
	s.verify()
}

func TestImpossibleRequestsAndDryRunsChangeNothing(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "stream", nil)
	for _, group := range []string{"billing", "shipping"} {
		var own traffic.History
		own.Consume(t, s.app(0), traffic.ConsumerOptions{Queue: name, Arguments: amqp.Table{"x-shardproxy-group": group}}).Stop(t)
	}
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 100)
	layoutBefore, queuesBefore := s.layout(), s.queues()
	for line, want := range map[string]string{
		"migrate --to quorum":    "each read the whole stream",
		"unshard":                "each read the whole stream",
		"reshard --weights 2,1":  "streams take no weights",
		"reshard --shards 0":     "--shards",
		"reshard --key nonsense": "--key",
		"migrate --to floppy":    "--to must be",
		"reshard --shards 4 --stream-name " + layoutBefore.Generation.Base: "cannot be changed",
	} {
		if result := rig.TryCLI(t, s.arguments(line)...); result.Code == 0 || !strings.Contains(result.Stderr, want) {
			t.Errorf("%s: exit %d, %q; want a failure with %q", line, result.Code, result.Stderr, want)
		}
	}
	var plan migration.Plan
	rig.Check(t, "parse the plan", json.Unmarshal([]byte(rig.CLI(t, s.arguments("reshard --shards 5 --max-age 2D --dry-run --json")...)), &plan))
	if plan.Action != "change" || len(plan.Made) != 5 || plan.Backlog != 200 || len(plan.Grants) == 0 || !strings.Contains(plan.Meaning[0], "48h") {
		t.Errorf("the plan is %+v", plan)
	}
	if !reflect.DeepEqual(s.layout(), layoutBefore) || !slices.Equal(s.queues(), queuesBefore) {
		t.Errorf("the layout or the queues have changed: %+v, %q", s.layout(), s.queues())
	}

	unused := &scene{t: t, vhost: rig.Shared(t).NewVHost(t)}
	result := rig.TryCLI(t, unused.arguments("reshard --shards 4")...)
	queues, err := unused.vhost.Management.ListQueuesIn(unused.vhost.Name)
	if result.Code != 1 || !strings.Contains(result.Stderr, "no sharded queue") || len(queues) > 0 || err != nil {
		t.Errorf("in an unused vhost: exit %d, %q, %d queues, %v", result.Code, result.Stderr, len(queues), err)
	}
}

func TestASidecarThatCannotFollowTheLogLetsGo(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	s.consume(0, false)
	s.publisher(s.app(0), traffic.Confirms).Publish(t, 100)
	s.AwaitAll(t)
	queues, channel := append(s.layout().Generation.ShardNames(), name), rig.Channel(t, s.vhost.Dial(t))
	rig.Check(t, "append", channel.Publish(controllog.Name, "", false, false, amqp.Publishing{Body: []byte(`{"v":99}`)}))
	rig.Eventually(t, "neither a shard nor the inlet has a reader", func() bool {
		return !slices.ContainsFunc(queues, func(queue string) bool {
			info, err := channel.QueueDeclarePassive(queue, true, false, false, false, nil)
			rig.Check(t, "count", err)
			return info.Consumers > 0
		})
	})
}

func TestALateMessageIsDeliveredAndCounted(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	shards, direct := s.layout().Generation.ShardNames(), s.vhost.Dial(t)
	// A held message keeps one old shard from its end, and so the others from being cut off.
	s.NewPublisher(t, direct, traffic.PublisherOptions{Exchange: shards[0], KeyOf: func(int) string { return "held" }}).Publish(t, 1)
	consumer := s.consume(0, true)
	command := s.start("reshard --shards 2")
	s.awaitChange()
	rig.Eventually(t, "an empty shard is drained", func() bool { return s.layout().Old.Done("", 1) == layout.Drained })
	s.NewPublisher(t, direct, traffic.PublisherOptions{Exchange: shards[1], KeyOf: func(int) string { return "late" }}).Publish(t, 1)
	consumer.Resume()
	s.succeed(command)
	s.verify()
	rig.Eventually(t, "it is counted", func() bool { return s.sidecars[0].Status(t).Queues[0].Late == 1 })
}

func TestThePoolFinishesASwapForTheDead(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	s := newScene(t, rig.Shared(t).NewVHost(t), 2, `exchange: ^orders$, shards: 2`)
	app, direct := s.app(0), s.vhost.Dial(t)
	rig.Check(t, "declare", rig.Channel(t, app).ExchangeDeclare(name, "fanout", true, false, false, false, nil))
	s.awaitSettled()
	publisher := s.publisher(direct, traffic.Confirms)
	publisher.Publish(t, 300)
	rig.Eventually(t, "the inlet is forwarded", func() bool { return s.ready(s.layout().Generation.ShardNames()) == 300 })
	// A consumer that bypasses the sidecars keeps the swap from ending.
	stranger := s.Consume(t, direct, traffic.ConsumerOptions{Queue: s.layout().Inlets[0]})
	command := s.start("unshard")
	rig.Eventually(t, "the old inlet is sealed", func() bool { swap := s.layout().Swap; return swap != nil && swap.Sealed })
	command.Kill()
	s.sidecars[1].Kill()
	publisher.Publish(t, 300)
	stranger.Stop(t)
	s.awaitSettled()
	s.expect("classic", 2)
	s.consume(0, false)
	s.run("unshard")
	s.expect("plain", 1)
	s.verify()
}

// The test holds the fence, as a sidecar does that has stalled just before it binds the inlet.
func TestASlowBinderLeavesNoSecondInletBound(t *testing.T) {
	t.Parallel()
	s := newScene(t, rig.Shared(t).NewVHost(t), 2, `exchange: ^orders$, shards: 2`)
	declare := func(channel *amqp.Channel) error {
		return channel.ExchangeDeclare(name, "fanout", true, false, false, false, nil)
	}
	first, second, direct := rig.Channel(t, s.app(0)), rig.Channel(t, s.app(1)), s.vhost.Dial(t)
	rig.Check(t, "declare", declare(first))
	s.awaitSettled()
	old, stalled := s.layout().Inlets[0], s.vhost.Dial(t)
	rig.Eventually(t, "the fence is free", func() bool {
		_, err := rig.Channel(t, stalled).QueueDeclare(inlet.BindingFence(old), false, false, true, false, nil)
		return err == nil
	})

	// The second sidecar is about to bind the old inlet when the swap begins.
	answers, began := make(chan error, 2), time.Now()
	go func() { answers <- declare(second) }()
	go func() {
		_, err := first.QueueDeclare(name, true, false, false, false, nil)
		answers <- err
	}()
	rig.Eventually(t, "the swap has begun", func() bool { l := s.layout(); return l.Swap != nil || l.HasRealQueue() })
	publisher := s.publisher(direct, traffic.Confirms)
	// Once the bindings had moved, these would be forwarded only after the swap.
	for sent := 1; sent <= 20; sent++ {
		publisher.Publish(t, 1)
		rig.Eventually(t, "the message is forwarded", func() bool { return s.ready(s.layout().Generation.ShardNames()) == sent })
	}
	if s.layout().Swap == nil && time.Since(began) < rabbit.TurnPatience {
		t.Error("the swap did not wait for the stalled sidecar")
	}

	rig.Check(t, "end the stall", stalled.Close())
	rig.Check(t, "declare", errors.Join(rig.Receive(t, answers), rig.Receive(t, answers)))
	publisher.Publish(t, 100)
	s.awaitSettled()
	s.consume(0, false)
	s.verify()
	s.CheckNoRepeats(t)
}
