package faults_test

import (
	"fmt"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// closeScene has apps that publish with and without confirms until they are told to stop.
type closeScene struct {
	t       scoped
	sidecar *rig.Sidecar
	history traffic.History
	closes  []chan *amqp.Error
}

func newCloseScene(t scoped, vhost *rig.VHost, settings map[string]any, heartbeat time.Duration) *closeScene {
	s := &closeScene{t: t, sidecar: rig.StartSidecar(t, vhost, rig.SidecarOptions{Policies: policy(t.backend, 3, ""), Settings: settings})}
	rig.DeclareQueue(t, s.sidecar.Dial(t), queue, nil)
	for _, mode := range []traffic.Mode{traffic.Confirms, traffic.NoConfirms} {
		app := rig.Dial(t, fmt.Sprintf("%s?heartbeat=%d", s.sidecar.URL(), int(heartbeat.Seconds())))
		s.closes = append(s.closes, app.NotifyClose(make(chan *amqp.Error, 1)))
		publisher := s.history.NewPublisher(t, app, traffic.PublisherOptions{Queue: queue, Mode: mode})
		publisher.Publish(t, 10)
		publisher.Start(t, 20)
	}
	return s
}

func (s *closeScene) appsAreClosed() {
	for _, closed := range s.closes {
		rig.Eventually(s.t, "the app learns that the broker is gone", func() bool { return len(closed) > 0 })
		if reason := <-closed; reason.Code != amqp.ConnectionForced {
			s.t.Errorf("the app was closed with %v, want 320", reason)
		}
	}
}

func (s *closeScene) nothingIsLost() {
	s.sidecar.AwaitReady(s.t)
	s.history.NewPublisher(s.t, s.sidecar.Dial(s.t), traffic.PublisherOptions{Queue: queue}).Publish(s.t, 100)
	s.history.Consume(s.t, s.sidecar.Dial(s.t), traffic.ConsumerOptions{Queue: queue})
	s.history.AwaitConfirmed(s.t)
	s.history.CheckUnderFaults(s.t)
}

func testMaintenance(t *testing.T, node *rig.Node) {
	var scenes []*closeScene
	for _, backend := range backends {
		scenes = append(scenes, newCloseScene(scoped{t, backend}, node.NewVHost(t), nil, time.Minute))
	}
	node.Maintenance(t, true)
	for _, s := range scenes {
		s.appsAreClosed()
	}
	node.Maintenance(t, false)
	for _, s := range scenes {
		s.nothingIsLost()
	}
}

func TestSilentLinkClosesTheApps(t *testing.T) {
	t.Parallel()
	broker := rig.Shared(t)
	link, streams := rig.NewRelay(t, broker.Address), rig.NewRelay(t, fmt.Sprintf("127.0.0.1:%d", broker.StreamPort))
	var scenes []*closeScene
	for _, backend := range backends {
		vhost := broker.NewVHost(t)
		settings := map[string]any{"broker": vhost.URLAt(link.Addr()), "stream_addresses": streams.Addr(), "heartbeat": nil}
		scenes = append(scenes, newCloseScene(scoped{t, backend}, vhost, settings, 3*time.Second))
	}
	link.Silence()
	streams.Silence()
	for _, s := range scenes {
		s.appsAreClosed()
	}
	link.Heal()
	streams.Heal()
	for _, s := range scenes {
		s.nothingIsLost()
	}
}
