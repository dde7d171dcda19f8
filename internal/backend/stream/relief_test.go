package stream

import (
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// lostReader is active and reads nothing, which is what a lost node leaves.
type lostReader struct {
	*streamwire.Subscription
	t      *testing.T
	conn   *streamwire.Conn
	stream string
}

func newLostReader(t *testing.T, f *fixture) *lostReader {
	conn, err := f.client.dial(t.Context(), anyNode, "lost reader")
	rig.Check(t, "dial", err)
	t.Cleanup(conn.Close)
	lost, turns := &lostReader{t: t, conn: conn, stream: f.g.ShardName(0)}, make(chan bool, 1)
	lost.Subscription, err = conn.Subscribe(t.Context(), streamwire.Request{
		Stream: lost.stream, From: streamwire.Next, Subscriber: new(headerList), Turn: func(active bool) { turns <- active },
		Properties: map[string]string{"single-active-consumer": "true", "name": defaultGroup},
	})
	rig.Check(t, "subscribe", err)
	rig.Receive(t, turns)
	lost.Begin(streamwire.Next)
	return lost
}

func (l *lostReader) setMark(mark uint64) {
	l.conn.StoreOffset(defaultGroup+nodeSuffix, l.stream, mark)
	rig.Check(l.t, "store the mark", l.conn.Sync(l.t.Context()))
}

func (l *lostReader) mark() uint64 {
	mark, _, err := l.conn.QueryOffset(l.t.Context(), defaultGroup+nodeSuffix, l.stream)
	rig.Check(l.t, "read the mark", err)
	return mark
}

func TestAStandbyRelievesAReaderWhoseNodeIsDown(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	lost := newLostReader(t, f)
	lost.setMark(nodeMark("lost:5552"))
	checkRelief(t, f, lost)
}

func TestAStandbyRelievesALostReaderWhoseNodeIsBack(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	lost := newLostReader(t, f)
	lost.setMark(seenDown(nodeMark(lost.conn.Node), time.Now()))
	checkRelief(t, f, lost)
}

func checkRelief(t *testing.T, f *fixture, lost *lostReader) {
	// This one is first in line, and takes no part in the relief.
	promoted := f.holder(SourceOptions{OlderPeers: func() bool { return true }})
	relief := f.holder(SourceOptions{})
	publisher := f.publisher()
	publisher.numbered(0, 50, 10).confirm()
	got := relief.got(50)
	relief.Ack(ids(got))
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
	if mark := lost.mark(); mark != nodeMark(lost.conn.Node) {
		t.Errorf("the mark is %x", mark)
	}
}

func TestAStandbyNotesALostNodeWithoutABacklog(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	lost := newLostReader(t, f)
	lost.setMark(nodeMark("lost:5552"))
	f.holder(SourceOptions{})
	rig.Eventually(t, "the mark says that its node is down", func() bool { return wasJustDown(lost.mark(), time.Now()) })
}

func TestANodeCountsAsJustDownForAMinuteOrTwo(t *testing.T) {
	for _, second := range []int{0, 30, 59} {
		at, plain := time.Date(2030, 1, 1, 12, 0, second, 0, time.UTC), nodeMark("lost:5552")
		mark := seenDown(plain, at)
		if plainMark(mark) != plain || wasJustDown(plain, at) {
			t.Errorf("%x is not the mark %x with a minute added", mark, plain)
		}
		if !wasJustDown(mark, at.Add(time.Minute)) || wasJustDown(mark, at.Add(2*time.Minute)) {
			t.Errorf("a mark from %s does not last for one to two minutes", at)
		}
	}
}
