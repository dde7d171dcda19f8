package pool_test

import (
	"strings"
	"syscall"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const heldAtStop = 20

// startHolding returns a member whose app holds messages of every shard, with more behind them.
func (p *pool) startHolding() (*member, *traffic.Consumer) {
	m := p.start()
	consumer := m.consume(traffic.ConsumerOptions{Prefetch: heldAtStop, Paused: true})
	publisher := m.publisher()
	publisher.Publish(p, heldAtStop)
	rig.Eventually(p, "a full window", func() bool { return consumer.Held() == heldAtStop })
	publisher.Publish(p, 10*heldAtStop)
	return m, consumer
}

func (m *member) terminate() {
	m.pool.Helper()
	m.Signal(syscall.SIGTERM)
	m.awaitStatus("the sidecar is stopping", func(s status.Pool) bool {
		for _, listed := range s.Members {
			if rig.NameOf(listed.Name) == m.Name {
				return listed.Stopping
			}
		}
		return false
	})
}

func (m *member) awaitCleanExit() {
	m.pool.Helper()
	if code := m.Wait(m.pool); code != 0 {
		m.pool.Errorf("%s exited with %d", m.Name, code)
	}
}

func TestSidecarOutlastsAnAppThatIsSignalledWithIt(t *testing.T) {
	t.Parallel()
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 4).pipelined()
		p.common["grace"] = "5m"
		leaver, finishing := p.startHolding()
		standby := p.start()
		successor := standby.consume(traffic.ConsumerOptions{})
		leaver.terminate()
		throughout(t, sized(2*time.Second, 15*time.Second), "the sidecar serves its app and keeps its shards", func() bool {
			return !leaver.Exited() && !leaver.app.IsClosed() && successor.Received() == 0
		})
		finishing.Resume()
		// The shards move while the app is still there.
		p.AwaitAll(t)
		if got := finishing.Received(); got != heldAtStop {
			t.Errorf("the app got %d messages after the signal", got-heldAtStop)
		}
		rig.Check(t, "close", leaver.app.Close())
		leaver.app = leaver.Dial(t)
		leaver.publisher().Publish(t, 1)
		rig.Check(t, "close", leaver.app.Close())
		leaver.awaitCleanExit()
		p.finishWithoutRepeats()
	})
}

func TestGraceEndsTheWaitForAnAppThatStays(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 4).pipelined()
		p.common["grace"] = "1s"
		leaver, _ := p.startHolding()
		closed := leaver.app.NotifyClose(make(chan *amqp.Error, 1))
		p.start().consume(traffic.ConsumerOptions{})
		leaver.Stop(t)
		if reason := <-closed; reason == nil || reason.Code != amqp.ConnectionForced {
			t.Errorf("the app was closed with %v", reason)
		}
		p.finish()
		if repeats := p.Counts().Repeats; repeats != heldAtStop {
			t.Errorf("%d messages came again, want the %d that were unacked", repeats, heldAtStop)
		}
	})
}

func TestAppMayConnectJustAfterTheSignal(t *testing.T) {
	extra(t)
	p := newPool(t, "classic", 1)
	m := p.start()
	rig.Check(t, "close", m.app.Close())
	m.awaitStatus("no app is connected", func(s status.Pool) bool { return s.Members[0].Connections == 0 })
	m.Signal(syscall.SIGTERM)
	rig.Eventually(t, "the sidecar is stopping", func() bool { return strings.Contains(m.Log(), "stopping") })
	m.app = m.Dial(t)
	m.publisher().Publish(t, 1)
	rig.Check(t, "close", m.app.Close())
	m.awaitCleanExit()
}
