package faults_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

type alarm struct {
	set func(*rig.Node, rig.T, bool)
	// sparesStreams says that the broker goes on confirming stream publishes.
	sparesStreams bool
}

var (
	memoryAlarm = alarm{set: (*rig.Node).MemoryAlarm, sparesStreams: true}
	diskAlarm   = alarm{set: (*rig.Node).DiskAlarm}
)

const (
	alarmBacklog = 600
	alarmBudget  = 2 << 20
	// A flood is several times the budget.
	floodMessages = 256
	floodSize     = 32 << 10
	// The broker reads once more before it blocks a connection. These take several reads.
	doomedMessages = 32
)

// testAlarm takes all backends through one alarm, step by step.
func testAlarm(t *testing.T, node *rig.Node, a alarm) {
	var scenes []*alarmScene
	each := func(step func(*alarmScene)) {
		for _, s := range scenes {
			step(s)
		}
	}
	for _, backend := range backends {
		s := newAlarmScene(scoped{t, backend}, node.NewVHost(t))
		s.blocks = backend != "stream" || !a.sparesStreams
		scenes = append(scenes, s)
	}
	a.set(node, t, true)
	raised := true
	t.Cleanup(func() {
		if raised {
			a.set(node, t, false)
		}
	})
	each((*alarmScene).publishIntoTheAlarm)
	each((*alarmScene).acksTakeEffect)
	each((*alarmScene).sigtermMeetsItsDeadline)
	each((*alarmScene).aNewSidecarDrains)
	each((*alarmScene).nothingGotPast)
	a.set(node, t, false)
	raised = false
	each((*alarmScene).publishingGoesOn)
}

// alarmScene is a backlog and two sidecars with a publisher each. One sidecar
// stays, and the other is restarted during the alarm.
type alarmScene struct {
	t                scoped
	blocks           bool
	history          traffic.History
	staying, leaving *rig.Sidecar
	flood, doomed    *watchedPublisher
	flooded          chan error
	// confirmed is the count when the alarm began.
	confirmed int
}

type watchedPublisher struct {
	*traffic.Publisher
	blocked, unblocked atomic.Bool
}

func newAlarmScene(t scoped, vhost *rig.VHost) *alarmScene {
	// With so small a window, the backlog drains only if acks reach the broker.
	options := rig.SidecarOptions{
		Policies: policy(t.backend, 3, "prefetch: 10"), Settings: map[string]any{"memory": alarmBudget, "grace": "1s", "heartbeat": nil},
	}
	s := &alarmScene{t: t, staying: rig.StartSidecar(t, vhost, options), leaving: rig.StartSidecar(t, vhost, options)}
	app := s.leaving.Dial(t)
	rig.DeclareQueue(t, app, queue, nil)
	s.history.NewPublisher(t, app, traffic.PublisherOptions{Queue: queue}).Publish(t, alarmBacklog)
	rig.Check(t, "close", app.Close())
	s.flood, s.doomed = s.watch(s.staying), s.watch(s.leaving)
	s.confirmed = s.history.Counts().Confirmed
	return s
}

func (s *alarmScene) watch(sidecar *rig.Sidecar) *watchedPublisher {
	// While its write is stuck, this client times out on heartbeats that did arrive.
	app := rig.Dial(s.t, sidecar.URL()+"?heartbeat=600")
	p := &watchedPublisher{Publisher: s.history.NewPublisher(s.t, app, traffic.PublisherOptions{Queue: queue, Window: floodMessages, Size: floodSize})}
	notices := app.NotifyBlocked(make(chan amqp.Blocking, 1))
	go func() {
		for notice := range notices {
			p.blocked.Store(p.blocked.Load() || notice.Active)
			p.unblocked.Store(!notice.Active)
		}
	}()
	p.Publish(s.t, 10)
	return p
}

func (s *alarmScene) publishIntoTheAlarm() {
	s.flooded = make(chan error, 1)
	if !s.blocks {
		s.flood.Publish(s.t, 10)
		s.flooded <- nil
		return
	}
	go func() { s.flooded <- s.flood.Send(floodMessages) }()
	rig.Check(s.t, "publish", s.doomed.Send(doomedMessages))
	for _, p := range []*watchedPublisher{s.flood, s.doomed} {
		rig.Eventually(s.t, "the publisher gets connection.blocked", p.blocked.Load)
	}
}

func (s *alarmScene) acksTakeEffect() {
	acks := 0
	consumer := s.history.Consume(s.t, s.leaving.Dial(s.t), traffic.ConsumerOptions{
		Queue: queue, Prefetch: 5,
		Decide: func(traffic.Delivery) traffic.Verdict {
			if acks++; acks > alarmBacklog/2 {
				return traffic.Keep
			}
			return traffic.Ack
		},
	})
	s.history.Await(s.t, "half of the backlog is acked", func(c traffic.Counts) bool { return c.Acked == alarmBacklog/2 })
	consumer.Abandon()
}

func (s *alarmScene) sigtermMeetsItsDeadline() {
	// The grace is 1 s. This limit only tells an exit from a wait for the alarm to end.
	const deadline = 20 * time.Second
	began := time.Now()
	if s.leaving.Stop(s.t); time.Since(began) > deadline {
		s.t.Errorf("the sidecar took %s to exit", time.Since(began))
	}
	rig.Eventually(s.t, "the blocked publisher sees its connection close", s.doomed.Channel.IsClosed)
}

func (s *alarmScene) aNewSidecarDrains() {
	s.leaving.Restart(s.t)
	app := s.leaving.Dial(s.t)
	rig.DeclareQueue(s.t, app, queue, nil)
	s.history.Consume(s.t, app, traffic.ConsumerOptions{Queue: queue})
	s.history.Await(s.t, "the backlog is drained during the alarm", func(c traffic.Counts) bool { return c.Missing == 0 && c.Acked >= s.confirmed })
	// A stream saves the acks beyond a gap in the control log, which the alarm blocks.
	if counts := s.history.Counts(); counts.RepeatsAfterAck > 0 && s.t.backend != "stream" {
		s.t.Errorf("acks were lost: %+v", counts)
	}
}

func (s *alarmScene) nothingGotPast() {
	if !s.blocks {
		return
	}
	if counts := s.history.Counts(); counts.Confirmed > s.confirmed+floodMessages/2 || counts.Nacked > doomedMessages {
		s.t.Errorf("the alarm did not hold the publisher back: %+v", counts)
	}
	for _, member := range s.staying.Status(s.t).Members {
		if strings.HasPrefix(member.Name, s.staying.Name) && member.MemoryBytes > alarmBudget {
			s.t.Errorf("the sidecar holds %d bytes, with a budget of %d", member.MemoryBytes, alarmBudget)
		}
	}
}

func (s *alarmScene) publishingGoesOn() {
	if s.blocks {
		rig.Eventually(s.t, "the publisher gets connection.unblocked", s.flood.unblocked.Load)
	}
	rig.Check(s.t, "publish through the alarm", <-s.flooded)
	s.flood.Publish(s.t, 10)
	s.history.AwaitConfirmed(s.t)
	s.history.Check(s.t)
	if counts := s.history.Counts(); counts.Confirmed < counts.Sent-doomedMessages {
		s.t.Errorf("the staying publisher lacks confirms: %+v", counts)
	}
}
