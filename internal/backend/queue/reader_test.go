package queue

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestMessagesArriveIntactOverASlicedLink(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 2, 10), nil)
		var properties wire.Properties
		properties[wire.ContentType] = []byte("text/plain")
		properties[wire.Headers] = wire.Table{}.Append("small", wire.Value{Type: 'b', Data: []byte{7}})
		bodies := [][]byte{nil, []byte("x"), bytes.Repeat([]byte("0123456789"), 30_000)}
		for _, body := range bodies {
			m := &wire.Message{RoutingKey: "key", Properties: properties.Append(nil), Body: body}
			rig.Check(t, "publish", b.publisher.PublishAndWait(t.Context(), b.g.ShardName(1), m))
		}
		dialer, relay := b.relayedDialer()
		relay.Slice(61)
		for i, got := range b.memberWith(dialer).open(1).awaitDeliveries(3).deliveries {
			if got.Exchange != b.g.ShardName(1) || got.RoutingKey != "key" || got.Redelivered ||
				!bytes.Equal(got.Body, bodies[i]) || !bytes.Equal(got.Properties, properties.Append(nil)) {
				t.Errorf("message %d changed: %q %q %q, %d bytes", i, got.Exchange, got.RoutingKey, got.Properties, len(got.Body))
			}
		}
	})
}

func TestHandOverKeepsOrderAndLosesNoAck(t *testing.T) {
	const prefetch, burst, rounds = 300, 200, 4
	everyQueue(t, prefetch, func(b *bed) {
		b.fill(0, 0, rounds*burst+prefetch, nil)
		members := []*member{b.member(), b.member()}
		active := members[0].subscribe(0)
		for round := range rounds {
			active.expect(span(round*burst, round*burst+prefetch))
			standby := members[(round+1)%2].subscribe(0)
			if standby.now().active {
				b.Fatal("two readers are active")
			}
			active.ackUpTo(burst)
			active.release()
			active = standby
		}
		active.expect(span(rounds*burst, rounds*burst+prefetch))
		if !active.now().deliveries[0].Redelivered {
			b.Error("a message that was handed back is not flagged")
		}
	})
}

func TestBurstOfAcksOnAnEmptyQueueSurvivesClose(t *testing.T) {
	const messages = 500
	everyQueue(t, messages, func(b *bed) {
		b.fill(0, 0, messages, nil)
		reader := b.member().open(0)
		reader.awaitDeliveries(messages)
		reader.ackUpTo(messages - 1)
		reader.release()
		b.member().open(0).expect([]int{messages - 1})
	})
}

func TestAcksBeyondAGapLeaveTheGap(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 1, 10), nil)
		b.fill(0, 0, 8, nil)
		first := b.member().open(0)
		got := first.awaitDeliveries(8).deliveries
		first.Ack([]uint64{got[4].ID, got[1].ID})
		first.Reject(got[2].ID)
		first.Ack([]uint64{got[6].ID, got[0].ID, got[0].ID, 999})
		first.release()
		b.member().open(0).expect([]int{3, 5, 7})
		rig.Eventually(t, "one dead letter", func() bool {
			shown, err := b.topology.Inspect(t.Context(), routing.DeadQueue)
			return err == nil && shown.Messages == 1
		})
	})
}

func TestMessagesOutliveTheDefaultDeliveryLimit(t *testing.T) {
	t.Parallel()
	b := newBed(t, generation(routing.Quorum, 1, 3), wire.Table{}.Append("x-delivery-limit", wire.Long(2)))
	b.fill(0, 0, 6, nil)
	m := b.member()
	for range 25 {
		reader := m.open(0)
		reader.expect(span(0, 3))
		reader.release()
	}
}

func TestStandbyFollowsAKilledReader(t *testing.T) {
	everyQueue(t, 20, func(b *bed) {
		b.fill(0, 0, 50, nil)
		dialer, relay := b.relayedDialer()
		doomed := b.memberWith(dialer).open(0)
		doomed.awaitDeliveries(20)
		standby := b.member().subscribe(0)
		relay.Cut()
		standby.expect(span(0, 20))
		if doomed.awaitClosed() == nil || doomed.Fresh() {
			b.Error("the lost reader reports no fault")
		}
		doomed.subscribe(0)
	})
}

func TestSilencedReaderIsStaleBeforeItsSuccessorStarts(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 1, 20), nil)
		b.fill(0, 0, 50, nil)
		dialer, relay := b.relayedDialer()
		frozen := b.memberWith(dialer).open(0)
		frozen.awaitDeliveries(20)
		standby := b.member().subscribe(0)
		relay.Silence()
		standby.awaitDeliveries(1)
		if frozen.Fresh() {
			t.Error("both readers may dispatch")
		}
		standby.expect(span(0, 20))
		if err := frozen.awaitClosed(); !errors.Is(err, amqpconn.ErrStale) {
			t.Errorf("closed with %v", err)
		}
	})
}

func TestMissingAndDeletedQueuesAreGone(t *testing.T) {
	everyQueue(t, 5, func(b *bed) {
		b.fill(0, 0, 1, nil)
		m := b.member()
		reader := m.open(0)
		reader.awaitDeliveries(1)
		rig.Check(b, "delete", b.backend.Delete(b.Context(), &b.g))
		// The broker may cancel its consumers before it forgets the queue.
		if err := reader.awaitClosed(); !errors.Is(err, backend.ErrGone) && !errors.Is(err, errCancelled) {
			b.Errorf("the deleted queue's reader closed with %v", err)
		}
		if err := m.open(0).awaitClosed(); !errors.Is(err, backend.ErrGone) {
			b.Errorf("the missing queue's reader closed with %v", err)
		}
	})
}

func TestSpentBudgetPausesReadsButNotHeartbeatsOrClose(t *testing.T) {
	const size, messages, limit = 512 << 10, 24, 4 << 20
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 2, 100), nil)
		b.fill(0, 0, messages, make([]byte, size))
		b.fill(1, 0, 2, nil)
		b.budget = budget.New(limit)
		b.g.Prefetch = smallWindow
		m := b.member()
		m.Source.(*source).overflowed.Store(true)
		small := m.open(1)
		small.awaitDeliveries(2)
		large := m.open(0)
		rig.Eventually(t, "a spent budget", func() bool { return !m.account.HasRoom() })
		for end := time.Now().Add(3*b.vhost.Dialer().Heartbeat + time.Second); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
			if used := b.budget.Used(); used > limit/2+2*size || !large.Fresh() {
				t.Fatalf("during the pause: %d bytes held, closed with %v", used, large.now().err)
			}
		}
		small.Ack([]uint64{small.now().deliveries[0].ID})
		small.release()
		b.member().open(1).expect([]int{1})
		large.ackUpTo(messages)
		large.expect(span(0, messages))
	})
}

func TestPausedReaderNoticesALostConnection(t *testing.T) {
	t.Parallel()
	b := newBed(t, generation(routing.Classic, 1, smallWindow), nil)
	b.fill(0, 0, 4, make([]byte, 512<<10))
	b.budget = budget.New(1)
	dialer, relay := b.relayedDialer()
	m := b.memberWith(dialer)
	m.Source.(*source).overflowed.Store(true)
	reader := m.open(0)
	reader.awaitDeliveries(1)
	relay.Cut()
	if reader.awaitClosed() == nil || reader.Fresh() {
		t.Error("the reader reports no fault")
	}
}

func TestFenceGoesToTheWaitingStandby(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	isActive := func(h heard) bool { return h.active }
	here := b.member()
	holder := here.open(0)
	holder.await("the fence", isActive)
	standby := b.member().subscribe(0)
	holder.Close(0)
	reopened := here.subscribe(0)
	standby.await("the fence", isActive)
	if reopened.now().active {
		t.Fatal("two readers hold the fence")
	}
	standby.release()
	reopened.await("the fence", isActive)
}

func TestFenceIsTakenBesideAnAppConsumer(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	_, err := rig.Channel(t, b.vhost.Dial(t)).Consume("orders", "", true, false, false, false, nil)
	rig.Check(t, "consume", err)
	b.member().open(0).await("the fence", func(h heard) bool { return h.active })
}

func TestFenceNameIsStable(t *testing.T) {
	const first = "shardproxy.fence.1c168adb00d208e42f93314529f1fa9c"
	if got := fenceName("orders", 0) + " " + fenceName("orders", 1); got != first+" "+first+".1" {
		t.Error(got)
	}
}

func TestNothingOutlivesItsUse(t *testing.T) {
	b := newBed(t, generation(routing.Classic, 2, 5), nil)
	b.fill(0, 0, 1, nil)
	m := b.member()
	t.Run("the connection ends with the last reader", func(t *testing.T) {
		checkLeaks(t)
		reader := m.open(0)
		reader.FindEnd()
		reader.awaitEnds(1)
		reader.release()
		m.open(1).release()
	})
	t.Run("Close ends the readers", func(t *testing.T) {
		checkLeaks(t)
		reader := m.subscribe(0)
		m.Close()
		if h := reader.now(); !h.closed || h.err == nil {
			t.Errorf("after Close: %+v", h)
		}
		if err := m.open(0).awaitClosed(); !errors.Is(err, ErrClosed) {
			t.Errorf("a late reader closed with %v", err)
		}
	})
	t.Run("publisher and topology", func(t *testing.T) {
		checkLeaks(t)
		other := emptyBed(t, b.vhost.Broker, b.g)
		rig.Check(t, "declare", other.backend.Make(t.Context(), &b.g, nil))
		other.fill(0, 0, 1, nil)
	})
}

func TestUnsettledMessagesPassThroughTheFrontQueueInOrder(t *testing.T) {
	t.Parallel()
	g := generation(routing.Quorum, 1, 5)
	g.ID = string(routing.MarkGuarded)
	b := newBed(t, g, nil)
	// The first reader must make the front queue again, and the others find it there.
	_, err := rig.Channel(t, b.vhost.Dial(t)).QueueDelete(b.shards().Fronts[0], false, false, false)
	rig.Check(t, "delete the front queue", err)
	b.fill(0, 0, 30, nil)
	for round := range 3 {
		reader := b.member().open(0)
		reader.expect(span(2*round, 2*round+5))
		if first := reader.now().deliveries[0]; first.Copied != (round > 0) {
			t.Errorf("in round %d, the first message is a copy: %t", round, first.Copied)
		}
		reader.ackUpTo(2)
		reader.release()
	}
	last := b.member().open(0)
	last.ackUpTo(24)
	last.expect(span(6, 30))
}

// A stuck key is set aside only when its reader is full, and nothing else would make room here.
func TestAReaderIsFullWhileItHoldsTooMuchOfTheFrontQueue(t *testing.T) {
	t.Parallel()
	g := generation(routing.Quorum, 1, 5)
	g.ID = string(routing.MarkGuarded)
	b := newBed(t, g, nil)
	for n := range 6 {
		rig.Check(t, "publish a copy", b.backend.Publisher.PublishAndWait(t.Context(), b.shards().Fronts[0], numbered(n, nil)))
	}
	b.fill(0, 6, 8, nil)
	reader := b.member().open(0)
	filler := reader.Reader.(backend.Filler)
	reader.expect(span(0, 6))
	rig.Eventually(t, "the reader is full", filler.Full)
	reader.ackUpTo(8)
	reader.expect(span(0, 8))
	rig.Eventually(t, "the reader has room", func() bool { return !filler.Full() })
}

// leavingTap notes whether its reader vouches for what it hands back.
type leavingTap struct {
	*tap
	left atomic.Bool
}

func (p *leavingTap) Leaving(bool) { p.left.Store(true) }

func TestLateCopiesOfAReaderThatGaveUpOvertakeNothing(t *testing.T) {
	t.Parallel()
	g := generation(routing.Quorum, 1, 5)
	g.ID = string(routing.MarkGuarded)
	b := newBed(t, g, nil)
	b.fill(0, 0, 5, nil)
	// That reader had begun to copy these five. Two copies have arrived, and the third does so at the worst moment.
	copyLate := func(n int) {
		if err := b.backend.Publisher.PublishAndWait(t.Context(), b.shards().Fronts[0], numbered(n, nil)); err != nil {
			t.Errorf("publish a copy: %v", err)
		}
	}
	copyLate(0)
	copyLate(1)
	m, third := b.member(), sync.OnceFunc(func() { copyLate(2) })
	m.Source.(*source).Repack = func(_ int, d backend.Delivery) wire.Message {
		third()
		return d.Message
	}
	second := &leavingTap{tap: &tap{member: m}}
	second.Reader = m.Open(0, second)
	second.expect(append(span(0, 2), span(0, 5)...))
	second.release()
	if second.left.Load() {
		t.Error("the reader vouched for messages that are in both queues")
	}
	b.member().open(0).expect(span(0, 3))
}
