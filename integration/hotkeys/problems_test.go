package hotkeys_test

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/admin/operate"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func (o *orders) hasProblem(code string) bool {
	return slices.ContainsFunc(o.sidecar.Status(o.t).Problems, func(p status.PoolProblem) bool { return p.Code == code && p.Queue == "orders" })
}

// awaitProblem wants it in the status, the log and the metric that its alert goes by.
func (o *orders) awaitProblem(code string) {
	o.t.Helper()
	series := regexp.MustCompile(`(?m)^shardproxy_queue_problem\{code="` + code + `",.*queue="orders".*\} 1$`)
	rig.Eventually(o.t, "the problem "+code, func() bool {
		metrics, _ := o.sidecar.Get("/metrics")
		return o.hasProblem(code) && series.MatchString(metrics) && strings.Contains(o.sidecar.Log(), code)
	})
}

func (o *orders) awaitNoProblem(code string) {
	o.t.Helper()
	rig.Eventually(o.t, "the end of the problem "+code, func() bool { return !o.hasProblem(code) })
}

func (o *orders) doctorFinds(code string) bool {
	return strings.Contains(rig.TryCLI(o.t, o.command("doctor")...).Stdout, code)
}

func TestARequeueLoopIsUnhealthy(t *testing.T) {
	t.Parallel()
	o := newOrders(t, "classic", "shards: 2", nil)
	o.publishNamed(1, "poison")
	o.consume(1, traffic.ConsumerOptions{Prefetch: 1, Work: 50 * time.Millisecond, Decide: func(traffic.Delivery) traffic.Verdict { return traffic.Requeue }})
	o.awaitProblem(status.RequeueLoop)
	q := o.awaitStatus("the queue is unhealthy", func(q status.Queue) bool { return q.Health == status.HealthLooping })
	if m := q.Stuck[0]; m.Key != "poison" || m.MessageID != "m0" || m.Deliveries < 10 || m.Seconds < 5 || m.Consumer == "" || q.LagSeconds < 5 {
		t.Errorf("listed as %+v, with the oldest at %.1f s", m, q.LagSeconds)
	}
	operated[operate.Parking](o, "park", "--message-id", "m0")
	o.awaitNoProblem(status.RequeueLoop)
}

func TestMostlyKeylessTrafficIsAProblem(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 2", nil)
	o.publisher(traffic.PublisherOptions{Edit: func(_ traffic.Message, p *amqp.Publishing) { p.Headers = amqp.Table{"kye": "mistyped"} }}).Publish(t, 300)
	o.awaitProblem(status.MostlyKeyless)
	rig.Eventually(t, "doctor finds it", func() bool { return o.doctorFinds(status.MostlyKeyless) })
	o.publish(1000, "a", "b")
	o.awaitNoProblem(status.MostlyKeyless)
	rig.Eventually(t, "doctor is content", func() bool { return !o.doctorFinds(status.MostlyKeyless) })
}

func TestAutoAckAndBypassingConsumersAreProblems(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 2, order: strict", nil)
	consumer := o.consume(1, traffic.ConsumerOptions{AutoAck: true})[0]
	o.awaitProblem(status.AutoAck)
	consumer.Stop(t)
	o.awaitNoProblem(status.AutoAck)

	o.Consume(t, o.vhost.Dial(t), traffic.ConsumerOptions{Queue: "orders"})
	o.awaitProblem(status.DirectConsumers)
	if result := o.tryOperate("pause"); result.Code != 1 || !strings.Contains(result.Stderr, "bypass") {
		t.Errorf("a pause claims too much: %+v", result)
	}
}

func TestAHotKeyShowsWithNoConsumer(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	o := newOrders(t, "classic", "shards: 2", nil)
	o.publishNamed(200, "hot", "hot", "hot", "cold")
	o.awaitStatus("the hot key", func(q status.Queue) bool {
		return len(q.HotKeys) == 2 && q.HotKeys[0].Key == "hot" && q.HotKeys[0].Count == 150 && q.KeyedMessages == 200
	})
}

func TestLagIncludesTheInlet(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	// Under so low a length limit, messages stay in the inlet until a consumer comes.
	o := newOrders(t, "classic", "shards: 2", amqp.Table{"x-max-length": 100})
	o.awaitStatus("the first layout is complete", func(q status.Queue) bool { return len(q.Generations) == 1 })
	o.NewPublisher(t, o.vhost.Dial(t), traffic.PublisherOptions{Queue: "orders"}).Publish(t, 30)
	o.awaitStatus("the lag", func(q status.Queue) bool {
		return q.Lag == 30 && q.InletLag > 0 && q.Health == status.HealthNoConsumers
	})
	if result := o.tryOperate("peek"); !strings.Contains(result.Stdout, "wait in the inlet") {
		t.Errorf("peek: %+v", result)
	}
}

func TestImportedDefinitionsLeaveShardsThatAreReported(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	old := newOrders(t, "classic", "shards: 2", nil)
	oldShards := old.awaitStatus("the first layout is complete", func(q status.Queue) bool { return len(q.Generations) == 1 }).Generations[0]

	// Definitions hold the queues, and not what the control log says.
	o := &orders{t: t, vhost: rig.Shared(t).NewVHost(t), policy: old.policy}
	definitions, err := old.vhost.Management.ListVhostDefinitions(old.vhost.Name)
	rig.Check(t, "export", err)
	rig.Check(t, "import", rig.Done(o.vhost.Management.UploadVhostDefinitions(definitions, o.vhost.Name)))
	o.sidecar = o.anotherSidecar()
	rig.DeclareQueue(t, o.sidecar.Dial(t), "orders", nil)
	o.awaitProblem(status.OrphanShards)
	if !strings.Contains(o.sidecar.Log(), oldShards.ID) || !o.doctorFinds(oldShards.ID) || old.hasProblem(status.OrphanShards) {
		t.Errorf("the log or doctor does not name the generation %s, or its owner complains too", oldShards.ID)
	}
}
