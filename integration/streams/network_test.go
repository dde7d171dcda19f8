package streams_test

import (
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

func streamAddress(b *rig.Broker) string { return fmt.Sprint("127.0.0.1:", b.StreamPort) }

// behind reaches streams by one address alone: nothing listens on the stream port.
func behind(t *testing.T, vhost *rig.VHost, address, settings string) *orders {
	return startOrders(t, vhost, rig.SidecarOptions{
		Policies: policy("backend: stream, " + settings),
		Settings: map[string]any{"stream_addresses": []string{address}, "stream_port": rig.FreePort(t)},
	}, nil)
}

func TestACutConnectionStoresNoDuplicate(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewVHost(t)
	relay := rig.NewRelay(t, streamAddress(vhost.Broker))
	o := behind(t, vhost, relay.Addr(), "shards: 3")
	var history traffic.History
	stop := history.NewPublisher(t, o.app, traffic.PublisherOptions{Queue: "orders", Window: 500}).Start(t, 20_000)
	for range 8 {
		before := history.Counts().Confirmed
		rig.Eventually(t, "more confirms", func() bool { return history.Counts().Confirmed > before+500 })
		relay.Cut()
	}
	rig.Check(t, "publish", stop())
	history.Consume(t, o.app, traffic.ConsumerOptions{Queue: "orders", Prefetch: 500, Batch: 100})
	history.AwaitAll(t)
	rig.Eventually(t, "the end of the stream", func() bool { return o.lags("show")[""] == 0 })
	history.Check(t)
	history.CheckNoRepeats(t)
	if nacked := history.Counts().Nacked; nacked > 0 {
		t.Errorf("%d publishes were refused", nacked)
	}
}

// roundRobin is a load balancer that gives each connection to the next target.
func roundRobin(t *testing.T, targets []string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	rig.Check(t, "listen", err)
	var running sync.WaitGroup
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(to, from)
		_ = to.Close()
	}
	running.Go(func() {
		for turn := 0; ; turn++ {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			server, err := net.Dial("tcp", targets[turn%len(targets)])
			if err != nil {
				_ = client.Close()
				continue
			}
			running.Go(func() { pipe(server, client) })
			running.Go(func() { pipe(client, server) })
		}
	})
	t.Cleanup(func() {
		_ = listener.Close()
		running.Wait()
	})
	return listener.Addr().String()
}

func TestAClusterBehindALoadBalancer(t *testing.T) {
	rig.NotCore(t)
	t.Parallel()
	// With one replica each, a partition can be read on its own node only.
	nodes, settings := 2, "shards: 4, replicas: 1"
	leaderChange := rig.Long()
	if leaderChange {
		nodes, settings = 3, "shards: 6"
	}
	cluster := rig.StartCluster(t, nodes, rig.Options{Config: "stream.advertised_host = unreachable.invalid"})
	var targets []string
	for _, node := range cluster.Nodes {
		targets = append(targets, streamAddress(node.Broker))
	}
	o := behind(t, cluster.Nodes[0].NewVHost(t), roundRobin(t, targets), settings)
	var history traffic.History
	stop := history.NewPublisher(t, o.app, traffic.PublisherOptions{Queue: "orders"}).Start(t, 2000)
	confirmed := func(count int) {
		history.Await(t, "confirms", func(c traffic.Counts) bool { return c.Confirmed > count })
	}
	if confirmed(1000); strings.Contains(o.sidecar.Log(), "cannot reach a stream's leader") {
		t.Error("the sidecar did not find every leader")
	}
	if leaderChange {
		cluster.Nodes[2].Kill(t)
		confirmed(history.Counts().Confirmed + 2000)
	}
	rig.Check(t, "publish", stop())
	history.Consume(t, o.app, traffic.ConsumerOptions{Queue: "orders"})
	history.AwaitAll(t)
	history.Check(t)
	history.CheckNoRepeats(t)
}
