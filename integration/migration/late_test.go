package migration_test

import (
	"slices"
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// The links of a sidecar fall silent with publishes on them, and heal when a change has gone on without it.
func TestAWriterThatWasTakenForDeadGetsNothingConfirmedLate(t *testing.T) {
	t.Parallel()
	for _, backend := range rig.Backends(t) {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			s := queueScene(t, 1, backend, nil)
			links := []*rig.Relay{rig.NewRelay(t, s.vhost.Broker.Address), rig.NewRelay(t, "127.0.0.1:"+strconv.Itoa(s.vhost.StreamPort()))}
			cutOff := rig.StartSidecar(t, s.vhost, rig.SidecarOptions{Policies: "- {" + s.policy + "}", Settings: map[string]any{
				"broker": []string{s.vhost.URLAt(links[0].Addr())}, "stream_addresses": []string{links[1].Addr()}, "heartbeat": nil, "gossip": "off",
			}})
			publisher := s.publisher(cutOff.Dial(t), traffic.Confirms)
			// On a machine that stalls, so short a heartbeat may fail some of these too.
			_ = publisher.Send(30)
			_ = publisher.Flush()
			s.publisher(s.app(0), traffic.Confirms).Publish(t, 30)
			for _, link := range links {
				link.Silence()
			}
			confirmed := s.Counts().Confirmed
			_ = publisher.Send(30)

			// With no consumer, the old shards are still there when the links heal.
			command := s.start("reshard --shards 2")
			s.awaitChange()
			for _, link := range links {
				link.Heal()
			}
			_ = publisher.Flush()
			// A sidecar that has lost its lease by the time it reads a publish keeps that for the new shards.
			late := int64(s.Counts().Confirmed - confirmed)
			rig.Eventually(t, "what was confirmed late is in the new shards", func() bool {
				var backlog int64
				for _, shard := range s.sidecars[0].Shards(t, name) {
					backlog += shard.Backlog
				}
				return backlog >= late
			})
			s.consume(0, false)
			s.succeed(command)
			s.AwaitConfirmed(t)
			s.CheckUnderFaults(t)
			t.Logf("%+v", s.Counts())
		})
	}
}

func TestALeakedLifeQueueDelaysAChangeOnlyForAWhile(t *testing.T) {
	t.Parallel()
	s := queueScene(t, 1, "classic", nil)
	s.pretendWriter(layout.WriterName("leaked", 1, 100*time.Millisecond))
	s.run("reshard --shards 2")
	s.expect("classic", 2)
}

// pretendWriter registers a writer whose life queue exists, and which does nothing else.
func (s *scene) pretendWriter(writer string) {
	channel := rig.Channel(s.t, s.vhost.Dial(s.t))
	_, err := channel.QueueDeclare(controllog.LifeQueue(writer), false, false, true, false, nil)
	rig.Check(s.t, "declare", err)
	s.appendRecord(layout.Register{Writer: writer})
	rig.Eventually(s.t, "it is registered", func() bool { return slices.Contains(s.state().Writers, writer) })
}

func (s *scene) appendRecord(record layout.Record) {
	body, err := layout.Encode(record, "")
	rig.Check(s.t, "encode", err)
	rig.Check(s.t, "append", rig.Channel(s.t, s.vhost.Dial(s.t)).Publish(controllog.Name, "", false, false, amqp.Publishing{Body: body}))
}
