package stream

import (
	"errors"
	"fmt"
	"strconv"
	"testing"

	"github.com/shardproxy/shardproxy/routing"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func (f *fixture) finalCount() (int64, error) {
	shards := f.shards()
	shards.Final = true
	backlogs, err := f.client.Count(f.t.Context(), shards, "", shards.All())
	return backlogs[0].Messages, err
}

// Chunks from a named writer have a trailer, and those with filter values a filter.
func TestCatchingUpReadsPastEveryKindOfChunk(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1, func(g *routing.Generation) { g.Stream.Filter = routing.ByRoutingKey() })
	l, err := f.client.queries.forStream(t.Context(), f.g.ShardName(0))
	rig.Check(t, "connect", err)
	defer l.release()
	rig.Check(t, "catch up with an empty stream", l.catchUp(t.Context(), f.g.ShardName(0)))
	p := f.publisher()
	for range 5 {
		p.numbered(0, 20, 10).confirm()
		rig.Check(t, "catch up", l.catchUp(t.Context(), f.g.ShardName(0)))
	}
	if count, err := f.finalCount(); count != 100 || err != nil {
		t.Errorf("%d messages: %v", count, err)
	}
	c := f.drainer(SourceOptions{})
	expect(t, "stored", c.toEnd(), run(0, 100))
	c.release(allSeen)
	if count, err := f.finalCount(); count != 0 || err != nil {
		t.Errorf("%d messages are left: %v", count, err)
	}
}

func TestAReplicaThatLagsShowsNoEnd(t *testing.T) {
	rig.OnlyLong(t, "needs a cluster")
	t.Parallel()
	cluster := rig.StartCluster(t, 3, rig.Options{})
	leader, replica := cluster.Nodes[0], cluster.Nodes[2]
	f := newFixtureIn(t, leader.NewVHost(t), 1, func(g *routing.Generation) { g.Stream.LeaderLocator = "client-local" })
	far := f.through("127.0.0.1:" + strconv.Itoa(replica.StreamPort))
	p := f.publisher()
	p.numbered(0, 10, 10).confirm()
	c := far.drainer(SourceOptions{})
	expect(t, "replicated", c.toEnd(), run(0, 10))
	rig.Eventually(t, "the position is saved", func() bool { return f.position("").Messages == 0 })

	feed := func(action string) {
		leader.Ctl(t, "eval", fmt.Sprintf(`[_] = [sys:%s(P) || {_, P, _, _} <- supervisor:which_children(osiris_replica_reader_sup),
			lists:any(fun(E) -> is_pid(E) andalso node(E) =:= '%s' end, tuple_to_list(sys:get_state(P)))].`, action, replica.Name))
	}
	feed("suspend")
	p.numbered(0, 10, 10).confirm()
	if lagging := far.position("").Messages; lagging != 0 {
		t.Fatalf("the replica shows %d messages, so it does not lag", lagging)
	}
	c.locked(func() { c.ends = 0 })
	c.FindEnd()
	if count, err := far.finalCount(); !errors.Is(err, errReplicaLags) {
		t.Errorf("the replica's final count is %d: %v", count, err)
	}
	if err := c.ended(); !errors.Is(err, errReplicaLags) || c.ends > 0 {
		t.Errorf("the reader reported %d ends: %v", c.ends, err)
	}
	feed("resume")
	expect(t, "what lagged", far.drainer(SourceOptions{}).toEnd(), run(10, 20))
}
