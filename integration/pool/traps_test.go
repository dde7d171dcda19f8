package pool_test

import (
	"slices"
	"strings"
	"testing"

	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

// Each test here has an app or an operator do something that would spoil a
// hand-over if it reached the broker.

// A quorum queue prefers the standby with the larger prefetch, and lets a consumer of
// higher priority take over. Readers start with the whole of a window this small.
func TestReadersIgnoreLocalPrefetchAndPriority(t *testing.T) {
	extra(t)
	p := newPool(t, "quorum", 1)
	p.common["gossip"] = "off"
	p.policy = strings.Replace(p.policy, "}}", "}, prefetch: 15}", 1)
	first := p.start()
	holder := first.consume(traffic.ConsumerOptions{Prefetch: 3})
	first.awaitCovered()
	p.policy = strings.Replace(p.policy, "prefetch: 15", "prefetch: 5", 1)
	second := p.start()
	rival := second.consume(traffic.ConsumerOptions{Prefetch: 500, Arguments: amqp.Table{"x-priority": 10}})
	shard := first.Shards(t, queue)[0].Name
	first.awaitStatus("both readers have the logged prefetch", func(status.Pool) bool {
		consumers, err := p.vhost.Management.ListConsumersIn(p.vhost.Name)
		rig.Check(t, "list the consumers", err)
		var prefetches []int
		for _, consumer := range consumers {
			if consumer.Queue.Name == shard {
				prefetches = append(prefetches, consumer.PrefetchCount)
			}
		}
		return slices.Equal(prefetches, []int{15, 15})
	})
	first.publisher().Publish(t, 200)
	p.finishWithoutRepeats()
	if rival.Received() > 0 {
		t.Errorf("the standby got %d messages, and the reader %d", rival.Received(), holder.Received())
	}
}

// A quorum queue would put a message that was requeued behind those still held.
func TestRequeueBeforeACrashKeepsItsPlace(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 1).pipelined()
		p.common["gossip"] = "off"
		doomed := p.start()
		p.NewPublisher(t, doomed.app, traffic.PublisherOptions{Queue: queue, Keys: 1}).Publish(t, 6)
		holder := doomed.consume(traffic.ConsumerOptions{Prefetch: 3, Decide: func(d traffic.Delivery) traffic.Verdict {
			if d.Seq == 0 && !d.Redelivered {
				return traffic.Requeue
			}
			return traffic.Keep
		}})
		rig.Eventually(t, "the requeued message is back", func() bool { return holder.Received() == 4 })
		var seen journal
		heir := p.start()
		heir.consume(traffic.ConsumerOptions{Decide: seen.ack})
		heir.awaitStandby()
		doomed.Kill()
		p.finish()
		for i, d := range seen.all() {
			if d.Seq != i {
				t.Errorf("message %d came in place %d", d.Seq, i)
			}
		}
	})
}

// On basic.cancel the broker promotes a standby past the unacked messages.
func TestCancelledConsumerKeepsItsShardUntilItAcks(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 1)
		a := p.start()
		// With one key, there is nothing that the newcomer could borrow.
		p.NewPublisher(t, a.app, traffic.PublisherOptions{Queue: queue, Keys: 1}).Publish(t, 20)
		channel := rig.Channel(t, a.app)
		rig.Check(t, "qos", channel.Qos(1, 0, false))
		deliveries, err := channel.Consume(queue, "holder", false, false, false, false, nil)
		rig.Check(t, "consume", err)
		held := <-deliveries
		b := p.start()
		var seen journal
		newcomer := b.consume(traffic.ConsumerOptions{Decide: seen.ack})
		b.awaitStandby()
		rig.Check(t, "cancel", channel.Cancel("holder", false))
		throughout(t, 3*time.Second, "the newcomer has nothing", func() bool { return newcomer.Received() == 0 })
		rig.Check(t, "ack", held.Ack(false))
		p.Await(t, "the rest has moved", func(c traffic.Counts) bool { return c.Acked >= 19 })
		for i, d := range seen.all() {
			if d.Seq != i+1 {
				t.Errorf("message %d came in place %d", d.Seq, i+1)
			}
		}
	})
}

// Only a delivery tells a reader that it is active, so an idle pool must get
// its readers in the right order without one.
func TestIdlePoolIsBalancedBeforeTheFirstMessage(t *testing.T) {
	extra(t)
	eachBackend(t, func(t *testing.T, backend string) {
		p := newPool(t, backend, 6)
		members, consumers := p.startConsuming(3, traffic.ConsumerOptions{})
		awaitShares(members)
		// Nothing shows when the last standby has stepped behind its owner.
		throughout(t, 3*time.Second, "the pool is whole", func() bool { return len(members[0].Status(t).Members) == 3 })
		members[0].awaitCovered()
		for i, consumer := range consumers {
			if got := consumer.Received(); got != 2 {
				t.Errorf("%s got the probes of %d shards", members[i].Name, got)
			}
		}
	})
}

// When a reader's node freezes, the broker never tells the reader that it lost the shard.
func TestShardLeavesAReaderWhoseNodeFails(t *testing.T) {
	if !sized(false, true) {
		t.Skip("the cluster takes a minute to give up a frozen node; set TEST_LONG=1")
	}
	t.Parallel()
	for _, fault := range []string{"kill", "freeze"} {
		t.Run(fault, func(t *testing.T) {
			// A node that was killed can refuse to read streams for a minute after its boot.
			nodes := rig.StartCluster(t, 3, rig.Options{}).Nodes
			p := newPoolOn(t, nodes[0].Broker, "quorum", 2).pipelined()
			p.common["gossip"] = "off"
			heir := p.start()
			doomed := p.start(settings{"heartbeat": nil, "broker": []string{p.vhost.On(nodes[2]).URL()}})
			holder := doomed.consume(traffic.ConsumerOptions{Paused: true})
			heir.publisher().Publish(t, 200)
			rig.Eventually(t, "a full window", func() bool { return holder.Held() == 50 })
			successor := heir.consume(traffic.ConsumerOptions{})
			heir.awaitStandby()
			holder.Disown()
			if fault == "kill" {
				nodes[2].Kill(t)
				defer nodes[2].Start(t)
			} else {
				nodes[2].Freeze(t)
				defer nodes[2].Thaw(t)
			}
			timed(t, "taken over", func() {
				rig.Within(t, 3*rig.Patience, "the heir has it all", func() bool { return successor.Received() == 200 })
			})
			holder.Resume()
			throughout(t, 2*time.Second, "the old reader dispatches nothing", func() bool { return holder.Received() == 50 })
			p.finish()
		})
	}
}

// doomedInlet is a quorum queue that is forwarded through a node which is to be killed, and consumed through another.
type doomedInlet struct {
	traffic.History
	vhost, shard string
	direct       *traffic.Publisher
	successor    *rig.Sidecar
}

func newDoomedInlet(t *testing.T, survivor, doomed *rig.Node, management string) *doomedInlet {
	vhost := survivor.NewVHost(t)
	start := func(node *rig.Node) *rig.Sidecar {
		return rig.StartSidecar(t, vhost, rig.SidecarOptions{
			Policies: `- {queue: ^bound$, key: "header:key", shards: 2, arguments: {}}`,
			Settings: map[string]any{"broker": []string{vhost.On(node).URL()}, "management": management, "gossip": "off", "heartbeat": nil},
		})
	}
	i, forwarder := &doomedInlet{vhost: vhost.Name}, start(doomed)
	rig.DeclareQueue(t, forwarder.Dial(t), "bound", amqp.Table{"x-queue-type": "quorum"})
	i.direct = i.NewPublisher(t, vhost.Dial(t), traffic.PublisherOptions{Queue: "bound"})
	rig.Eventually(t, "the inlet is forwarded", func() bool {
		i.direct.Publish(t, 1)
		return forwarder.Status(t).Queues[0].InletForwarded > 0
	})
	i.successor = start(survivor)
	i.Consume(t, i.successor.Dial(t), traffic.ConsumerOptions{Queue: "bound"})
	i.AwaitAll(t)
	i.shard = i.successor.Shards(t, "bound")[0].Name
	return i
}

// The broker goes on taking the readers on a lost node for active, for a minute, and
// counts a forwarder there as a consumer until the node is back.
func TestQueuesFlowAgainAfterANodeIsKilled(t *testing.T) {
	rig.OnlyLong(t, "kills a node of a cluster")
	t.Parallel()
	nodes := rig.StartCluster(t, 3, rig.Options{}).Nodes
	survivor, doomed := nodes[0], nodes[2]

	streams := newPoolOn(t, survivor.Broker, "stream", 6)
	readers := []*member{streams.start(settings{"heartbeat": nil}), streams.start(settings{"heartbeat": nil})}
	for _, m := range readers {
		m.consume(traffic.ConsumerOptions{})
	}
	readers[0].awaitCovered()

	inlets := map[string]*doomedInlet{
		"a replica on that node": newDoomedInlet(t, survivor, doomed, survivor.ManagementURL),
		"no replica there":       newDoomedInlet(t, survivor, doomed, survivor.ManagementURL),
	}
	survivor.Tool(t, "rabbitmq-queues", "delete_member", "--vhost", inlets["no replica there"].vhost, "bound", doomed.Name)
	if survivor.AtLeast(4, 2, 0) {
		inlets["no management API"] = newDoomedInlet(t, survivor, doomed, "off")
	}

	doomed.Kill(t)
	defer doomed.Start(t)
	killedAt := time.Now()
	readers[0].publisher().Publish(t, 200)
	rig.Eventually(t, "every partition is read", func() bool { return streams.MissingBefore(time.Now()) == 0 })
	t.Logf("the partitions flowed again after %s", time.Since(killedAt))
	if !strings.Contains(readers[0].Log()+readers[1].Log(), "in place of a reader whose node is down") && survivor.AtLeast(4, 1, 2) {
		t.Error("no reader was relieved")
	}

	stops := []func() error{readers[1].publisher().Start(t, 50)}
	for name, i := range inlets {
		i.direct.Publish(t, 50)
		i.AwaitConfirmed(t)
		t.Logf("with %s, the inlet flowed again after %s", name, time.Since(killedAt))
		stops = append(stops, i.direct.Start(t, 50))
	}

	// Traffic goes on until the broker has promoted readers of its own.
	throughout(t, 60*time.Second, "the bound queues keep their shards", func() bool {
		for name, i := range inlets {
			if i.successor.Shards(t, "bound")[0].Name != i.shard {
				t.Logf("the queue with %s has lost them", name)
				return false
			}
		}
		return true
	})
	for _, stop := range stops {
		rig.Check(t, "publish", stop())
	}
	streams.AwaitConfirmed(t)
	streams.CheckUnderFaults(t)
	for _, i := range inlets {
		i.AwaitConfirmed(t)
		i.CheckUnderFaults(t)
	}
	t.Logf("streams: %+v", streams.Counts())
}

// The broker waits out its minute for a lost reader even if that reader's node returns.
func TestPartitionsChangeHandsAfterAKilledNodeIsBack(t *testing.T) {
	rig.OnlyLong(t, "kills a node of a cluster")
	t.Parallel()
	nodes := rig.StartCluster(t, 3, rig.Options{}).Nodes
	if !nodes[0].AtLeast(4, 1, 2) {
		t.Skip("this broker promotes another reader at once")
	}
	p := newPoolOn(t, nodes[0].Broker, "stream", 6)
	first := p.start(settings{"heartbeat": nil})
	first.consume(traffic.ConsumerOptions{})
	first.awaitCovered()
	readAll := func(m *member) {
		m.publisher().Publish(t, 200)
		rig.Eventually(t, "every partition is read", func() bool { return p.MissingBefore(time.Now()) == 0 })
	}
	nodes[2].Kill(t)
	killedAt := time.Now()
	readAll(first)
	nodes[2].Start(t)
	first.Stop(t)

	second := p.start(settings{"heartbeat": nil})
	second.consume(traffic.ConsumerOptions{})
	readAll(second)
	t.Logf("the second sidecar had read all %s after the kill", time.Since(killedAt))
	if !strings.Contains(second.Log(), "in place of a reader whose node is down") {
		t.Error("the second sidecar waited for the broker")
	}
	p.AwaitConfirmed(t)
	p.CheckUnderFaults(t)
}

func TestASidecarServesThroughANodeWithNoControlLog(t *testing.T) {
	rig.OnlyLong(t, "starts a cluster")
	t.Parallel()
	nodes := rig.StartCluster(t, 2, rig.Options{}).Nodes
	p := newPoolOn(t, nodes[0].Broker, "quorum", 2)
	p.start().consume(traffic.ConsumerOptions{})
	nodes[0].Tool(t, "rabbitmq-streams", "delete_replica", "--vhost", p.vhost.Name, controllog.Name, nodes[1].Name)
	url := p.vhost.On(nodes[1]).URL()
	p.start(settings{"broker": []string{url}, "management": nodes[1].ManagementURL}).publisher().Publish(t, 100)
	rig.CLI(t, "reshard", queue, "--shards", "3", "--broker", url, "--management", nodes[1].ManagementURL)
	p.finish()
}
