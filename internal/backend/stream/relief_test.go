package stream

import (
	"testing"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// A consumer that is active and reads nothing, with the mark of a node that is not running, is what a lost node leaves.
func TestAStandbyRelievesAReaderWhoseNodeIsDown(t *testing.T) {
	t.Parallel()
	checkRelief(t, func(string) uint64 { return nodeMark("lost:5552") })
}

func TestAStandbyRelievesALostReaderWhoseNodeIsBack(t *testing.T) {
	t.Parallel()
	checkRelief(t, func(running string) uint64 { return nodeMark(running) | markLost })
}

func checkRelief(t *testing.T, lostMark func(running string) uint64) {
	f := newFixture(t, 1)
	stream := f.g.ShardName(0)
	conn, err := f.client.dial(t.Context(), anyNode, "lost reader")
	rig.Check(t, "dial", err)
	defer conn.Close()
	turns := make(chan bool, 1)
	lost, err := conn.Subscribe(t.Context(), streamwire.Request{
		Stream: stream, From: streamwire.Next, Subscriber: new(headerList), Turn: func(active bool) { turns <- active },
		Properties: map[string]string{"single-active-consumer": "true", "name": defaultGroup},
	})
	rig.Check(t, "subscribe", err)
	rig.Receive(t, turns)
	lost.Begin(streamwire.Next)
	conn.StoreOffset(defaultGroup+nodeSuffix, stream, lostMark(conn.Node))
	rig.Check(t, "store the mark", conn.Sync(t.Context()))

	expectMark := func(want uint64) {
		t.Helper()
		if mark, _, err := conn.QueryOffset(t.Context(), defaultGroup+nodeSuffix, stream); err != nil || mark != want {
			t.Errorf("the mark is %x, not %x: %v", mark, want, err)
		}
	}

	// This one is first in line, and takes no part in the relief.
	promoted := f.holder(SourceOptions{OlderPeers: func() bool { return true }})
	relief := f.holder(SourceOptions{})
	publisher := f.publisher()
	publisher.numbered(0, 50, 10).confirm()
	got := relief.got(50)
	relief.Ack(ids(got))
	expectMark(lostMark(conn.Node) | markLost)
	rig.Check(t, "give up the lost reader", lost.Cancel(t.Context()))

	publisher.numbered(0, 50, 10).confirm()
	got = relief.toEnd()
	expect(t, "the relief", got, run(0, 100))
	promoted.locked(func() {
		if promoted.active {
			t.Error("two readers have the partition")
		}
	})
	relief.Ack(ids(got[50:80]))
	relief.release(got[80].ID)
	expect(t, "its successor", promoted.toEnd(), run(80, 100))
	expectMark(nodeMark(conn.Node))
}
