package stream

import (
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"slices"
	"strconv"
	"testing"
	"time"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
	"go.uber.org/goleak"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestResendingStoresNoDuplicate(t *testing.T) {
	t.Parallel()
	for name, filter := range map[string]routing.Key{"sub-entries": nil, "filter values": routing.ByRoutingKey()} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, 1, func(g *routing.Generation) { g.Stream.Filter = filter })
			faulty, relay := f.relayed()
			log, p := watchLog(faulty), faulty.publisher()
			resent := log.saw("resending")
			for round := 0; round < 10 || !resent() && round < 100; round++ {
				p.numbered(0, 1, 1).confirm()
				p.numbered(0, 1000, 100).Flush()
				// Cuts land before, between and after the broker's write and its confirm.
				time.Sleep(time.Duration(round%10) * 500 * time.Microsecond)
				relay.Cut()
			}
			p.confirm()
			if !resent() || !slices.IsSorted(p.outcomes) {
				t.Fatal("nothing was resent, or confirms came out of order")
			}
			expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), run(0, int(p.sent)))
		})
	}
}

func TestLaterWriterReusesTheNameAndLosesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	first, beside := f.publisher(), f.publisher()
	first.numbered(0, 3, 1).confirm()
	first.Close()
	later := f.publisher()
	later.numbered(0, 3, 1).confirm()
	beside.numbered(0, 3, 1).confirm()
	if name := first.Writer.(*writer).name; later.Writer.(*writer).name != name || beside.Writer.(*writer).name == name {
		t.Fatal("names are not reused, or are shared")
	}
	expect(t, "stored", f.drainer(SourceOptions{}).toEnd(), run(0, 3), run(0, 3), run(0, 3))
}

func TestDeadBrokerFailsPublishesInOrderAndLeaksNothing(t *testing.T) {
	f := newFixture(t, 1)
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	rig.Step(t, func(step rig.T) {
		relay := rig.NewRelay(step, f.streamAddress())
		faulty := f.through(relay.Addr())
		defer faulty.client.Close()
		p := faulty.publisher(patience{refused: time.Second, stalled: time.Second})
		defer p.Close()
		source := faulty.source(SourceOptions{})
		defer source.Close()
		faulty.open(source, 0, true).awaitActive()
		p.numbered(0, 1, 1).confirm()

		relay.Silence()
		if p.numbered(0, 5000, 100).outcome() == nil || !slices.IsSorted(p.outcomes) {
			t.Fatal("publishes did not fail, or not in order")
		}
		p.numbered(0, 1, 1).Close()
		if p.outcome() == nil {
			t.Fatal("Close failed nothing")
		}
	})
}

func TestPartitionsShareConnections(t *testing.T) {
	t.Parallel()
	const shards = 12
	f := newFixture(t, shards)
	p, s := f.publisher(), f.source(SourceOptions{})
	s.(*source).client.readers.capacity = 5
	for shard := range shards {
		p.numbered(shard, 2, 1)
	}
	p.confirm()
	for shard := range shards {
		expect(t, "partition", f.open(s, shard, true).toEnd(), run(2*shard, 2*shard+2))
	}
	for set, want := range map[*linkSet]int{p.Writer.(*writer).client.writers: 1, s.(*source).client.readers: 3} {
		set.mu.Lock()
		if len(set.open) != want {
			t.Errorf("%s: %d connections, want %d", set.role, len(set.open), want)
		}
		set.mu.Unlock()
	}
}

func TestADeletedStreamLeavesItsNeighboursOnTheConnection(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 2)
	p, s := f.publisher(), f.source(SourceOptions{})
	p.numbered(0, 1, 1).numbered(1, 1, 1).confirm()
	doomed, neighbour := f.open(s, 0, false), f.open(s, 1, false)
	doomed.got(1)
	neighbour.got(1)
	_, err := rig.Channel(t, f.vhost.Dial(t)).QueueDelete(f.g.ShardName(0), false, false, false)
	rig.Check(t, "delete a partition", err)
	if doomed.ended() == nil {
		t.Error("the deleted partition's reader reports no fault")
	}
	p.numbered(1, 1, 1).confirm()
	expect(t, "the neighbour", neighbour.got(2), []int{1, 2})
	if !neighbour.Fresh() {
		t.Error("the neighbour has lost its connection")
	}
}

func TestIdlePublishersMakeRoomOnCrowdedConnections(t *testing.T) {
	t.Parallel()
	const shards = 6
	f := newFixture(t, shards)
	p := f.publisher()
	writers := p.Writer.(*writer).client.writers
	writers.capacity = 1
	for range 2 {
		for shard := range shards {
			p.numbered(shard, 1, 1)
		}
		p.confirm()
		rig.Eventually(t, "publishers give up their places", func() bool { return !writers.isCrowded() })
	}
	s := f.source(SourceOptions{})
	for shard := range shards {
		expect(t, "partition", f.open(s, shard, true).toEnd(), []int{shard, shards + shard})
	}
}

func TestAnyPasswordAndVHost(t *testing.T) {
	t.Parallel()
	vhost := rig.Shared(t).NewNamedVHost(t, "/a b+%41?#/"+rand.Text())
	f := newFixtureIn(t, vhost, 1)
	user := vhost.NewUser(t, ".*", ".*", ".*")
	const password = "p%zz:@/?# é+"
	rig.Check(t, "set the password", rig.Done(vhost.Management.PutUser(user.Name, rabbithole.UserSettings{Password: password})))
	f.client = f.newClient()
	endpoint := &f.client.options.Dialer.Endpoints[0]
	endpoint.User, endpoint.Password = user.Name, func() string { return password }
	f.roundTrip()
}

func (f *fixture) roundTrip() {
	f.t.Helper()
	_, _, err := f.client.Describe(f.t.Context(), f.g.Base)
	rig.Check(f.t, "describe", err)
	f.publisher().numbered(0, 100, 1000).confirm()
	expect(f.t, "read", f.drainer(SourceOptions{}).toEnd(), run(0, 100))
}

func TestOnAPrivateBroker(t *testing.T) {
	t.Parallel()
	node := rig.StartNode(t, rig.Options{
		TLS: true, Config: fmt.Sprintf("stream.frame_max = %d\nmax_message_size = %d", smallFrameMax, smallMessageMax),
	})
	testSmallFrames(t, node)
	t.Run("TLS", func(t *testing.T) {
		f := newFixtureIn(t, node.NewVHost(t), 1)
		f.client = f.newClient()
		options := &f.client.options
		options.Port, options.Dialer.Endpoints[0].TLS = node.TLSStreamPort, true
		options.Dialer.TLSConfig = func(string) (*tls.Config, error) { return node.Authority.ClientConfig(), nil }
		f.roundTrip()
	})
	t.Run("a disk alarm holds up writers and not readers", func(t *testing.T) {
		f := newFixtureIn(t, node.NewVHost(t), 1)
		p := f.publisher()
		p.numbered(0, 500, 1).confirm()
		node.DiskAlarm(t, true)
		rig.Eventually(t, "blocked", func() bool {
			p.numbered(0, 1, 1).Flush()
			return p.isBlocked()
		})
		c := f.drainer(SourceOptions{})
		c.got(500)
		node.DiskAlarm(t, false)
		p.confirm()
		rig.Eventually(t, "unblocked", func() bool { return !p.isBlocked() })
		expect(t, "stored", c.toEnd(), run(0, int(p.sent)))
	})
}

func TestLeaderChangeBehindMappedPorts(t *testing.T) {
	rig.OnlyLong(t, "needs a cluster")
	t.Parallel()
	cluster := rig.StartCluster(t, 3, rig.Options{})
	vhost := cluster.Nodes[0].NewVHost(t)
	var addresses []string
	for _, node := range cluster.Nodes {
		addresses = append(addresses, rig.NewRelay(t, "127.0.0.1:"+strconv.Itoa(node.StreamPort)).Addr())
	}
	f := newFixtureIn(t, vhost.On(cluster.Nodes[2]), 1, func(g *routing.Generation) { g.Stream.LeaderLocator = "client-local" })
	f = f.through(addresses...)
	p, c := f.publisher(), f.drainer(SourceOptions{})
	p.numbered(0, 1000, 100).confirm()
	c.toEnd()
	p.numbered(0, 20_000, 100).Flush()
	cluster.Nodes[2].Kill(t)
	p.numbered(0, 1000, 100).confirm()
	if c.ended() == nil {
		t.Fatal("the reader outlived the leader")
	}
	expect(t, "stored", f.drainer(SourceOptions{Position: "audit"}).toEnd(), run(0, int(p.sent)))
}
