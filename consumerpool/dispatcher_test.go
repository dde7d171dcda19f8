package consumerpool

import (
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

func TestKeyStaysWithItsHolderUntilSettled(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	first, second := b.attach(2, 0), b.attach(2, 0)
	b.send(7, 7, 7, 8)
	first.expect(1, 2)
	second.expect(4)
	first.settle(Acked, 1)
	first.expect(3)
	second.settle(Acked, 4)
	first.settle(Acked, 2, 3)
	b.Detach(&first.Consumer, b.now)
	b.send(7)
	second.expect(5)
	if acked := b.readers[0].acked; !slices.Equal(acked, []uint64{1, 4, 2, 3}) {
		t.Errorf("acked upstream: %v", acked)
	}
}

func TestStrictKeepsOneMessageOfAKeyInFlight(t *testing.T) {
	b := newBench(t, routing.OrderStrict, 1)
	w := b.attach(0, 0)
	b.send(7, 7, 8, 7)
	w.expect(1, 3)
	w.settle(Requeued, 1)
	w.expect(1)
	w.settle(Acked, 1)
	w.expect(2)
}

func TestMessagesWithoutOrderGoInTurns(t *testing.T) {
	b := newBench(t, routing.OrderNone, 1)
	first, second := b.attach(0, 0), b.attach(0, 0)
	b.send(0, 0, 0, 0, 0)
	first.expect(1, 3, 5)
	second.expect(2, 4)
}

func TestPrefetchSpansShards(t *testing.T) {
	b := newBench(t, routing.OrderKey, 4)
	w := b.attach(3, 0)
	for i, r := range b.readers {
		m := &Message{Key: uint64(i + 1)}
		m.ID = uint64(i + 1)
		r.Activated()
		r.Receive(m, b.now)
	}
	b.Advance(b.now)
	w.expect(1, 2, 3)
	w.settle(Acked, 2)
	w.expect(4)
}

func TestPriorityWinsOnlyKeysThatNobodyHolds(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	low, high := b.attach(0, 0), b.attach(2, 5)
	b.send(1, 2, 3)
	high.expect(1, 2)
	low.expect(3)
	high.settle(Acked, 1, 2)
	b.send(3, 4)
	low.expect(4)
	high.expect(5)
}

func TestRequeuedMessagesGoAheadOfLaterOnes(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(3, 0)
	b.send(7, 7, 7, 7, 8)
	w.expect(1, 2, 3)
	w.settle(Requeued, 3, 1, 2)
	w.expect(1, 2, 3)
	if m := w.held[0]; !m.Redelivered || m.Failures != 1 {
		t.Errorf("redelivered %t after %d failures", m.Redelivered, m.Failures)
	}
}

func TestBackOffDoublesWhileOtherKeysFlow(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	b.plan.Retries.Delay = time.Second
	b.Follow(b.plan)
	w := b.attach(1, 0)
	b.send(7, 7, 8)
	w.expect(1)
	w.settle(Requeued, 1)
	w.expect(3)
	w.settle(Acked, 3)
	for _, seconds := range []time.Duration{1, 2, 4, 8, 16, 32, 64, 64} {
		b.wait(seconds*time.Second - 1)
		w.expect()
		b.wait(1)
		w.expect(1)
		w.settle(Requeued, 1)
	}
}

func TestMaxDeliveriesBuriesAndFreesTheKey(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	b.plan.Retries.MaxDeliveries = 2
	b.Follow(b.plan)
	w := b.attach(1, 0)
	b.send(7, 7)
	for _, outcome := range []Outcome{Requeued, Returned, Crashed} {
		w.expect(1)
		w.settle(outcome, 1)
	}
	w.expect(2)
	r := b.readers[0]
	if len(b.buried) != 1 || len(r.acked) > 0 {
		t.Fatalf("%d buried, and %v acked before the burial was done", len(b.buried), r.acked)
	}
	b.Buried(b.buried[0])
	w.settle(Rejected, 2)
	if !slices.Equal(r.acked, []uint64{1}) || !slices.Equal(r.rejected, []uint64{2}) {
		t.Errorf("acked %v, rejected %v", r.acked, r.rejected)
	}
}

func TestDeclinedMessageGoesToAnotherConsumer(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	full, other := b.attach(0, 0), b.attach(1, 0)
	full.decline = true
	b.send(7, 8)
	other.expect(1)
	full.decline = false
	b.wait(time.Second)
	full.expect()
	b.Resume(&full.Consumer)
	b.Advance(b.now)
	full.expect(2)
}

func TestCancelledConsumerKeepsItsKeysUntilItSettles(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	cancelled, other := b.attach(0, 0), b.attach(0, 0)
	b.send(7)
	b.Detach(&cancelled.Consumer, b.now)
	b.send(7, 8)
	other.expect(3)
	cancelled.settle(Acked, 1)
	cancelled.expect(1)
	other.expect(2)
}

func TestStuckKeyDoesNotHoldUpThoseBehindIt(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	stuck, other := b.attach(1, 0), b.attach(1, 0)
	b.send(slices.Repeat([]uint64{7}, 50)...)
	b.send(8, 9, 8)
	for range 3 {
		other.ackOldest(1)
	}
	stuck.expect(1)
	other.expect(51, 52, 53)
}

// backlog keeps a window of messages full, as a shard with a backlog does, and
// ticks once a round. Each worker acks what its entry in rates says.
func backlog(b *bench, keys, rounds int, workers []*worker, rates ...int) (acked []int) {
	const window = 400
	acked = make([]int, len(workers))
	for range rounds {
		for int(b.nextID)-len(b.readers[0].acked) < window {
			b.send(1 + b.nextID%uint64(keys))
		}
		for i, w := range workers {
			for range rates[i] {
				acked[i] += w.ackOldest(1)
			}
		}
		b.wait(50 * time.Millisecond)
	}
	return acked
}

func TestLateConsumerGetsKeysFromABusyOne(t *testing.T) {
	// With no limit, the busy one still has its turn at each key that falls free.
	for prefetch, least := range map[int]int{20: 4500, 200: 4000, 0: 3000} {
		b := newBench(t, routing.OrderKey, 1)
		early := b.attach(prefetch, 0)
		backlog(b, 8, 10, []*worker{early}, 5)
		late := b.attach(prefetch, 0)
		if acked := backlog(b, 8, 1000, []*worker{early, late}, 5, 5); slices.Min(acked) < least {
			t.Errorf("prefetch %d: of 5000 each, they did %v", prefetch, acked)
		}
	}
}

func TestSlowConsumerDoesNotSetThePace(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	slow, fast := b.attach(20, 0), b.attach(20, 0)
	// Had the slow one kept half of the keys, the window would hold both to its rate.
	if acked := backlog(b, 16, 1000, []*worker{slow, fast}, 1, 10); acked[1] < 7000 {
		t.Errorf("of 1000 and 10000, they did %v", acked)
	}
}

func TestBatchAckersAlwaysGetAFullBatch(t *testing.T) {
	const batch = 10
	for keys := uint64(1); keys <= 5; keys++ {
		b := newBench(t, routing.OrderKey, 1)
		workers := []*worker{b.attach(batch, 0)}
		for i := range uint64(1000) {
			b.send(1 + i%keys)
		}
		workers = append(workers, b.attach(batch, 0))
		acked := 0
		for range 100 {
			b.wait(time.Second)
			acked += workers[0].ackOldest(batch) + workers[1].ackOldest(batch)
		}
		if acked < 1000-2*batch {
			t.Errorf("%d keys: stalled after %d", keys, acked)
		}
	}
}

func TestHeldTaskDoesNotStopItsKey(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(0, 0)
	b.send(7, 8)
	b.attach(0, 0)
	w.expect(1, 2)
	// Messages 1 and 2 are held for good, as tasks with a distant ETA are.
	for range 100 {
		b.send(7, 8)
		for len(w.held) > 2 {
			w.settle(Acked, w.held[2].ID)
		}
		b.wait(time.Second)
	}
	if len(w.got) < 190 {
		t.Errorf("only %d of 200 came", len(w.got))
	}
}

func TestHandOverWaitsForAcksAndGivesUpInTime(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(0, 0)
	b.send(7)
	b.set.Assign([]Assignment{{Owner: "other", OwnerReady: true}})
	b.wait(0)
	b.wait(standbyHeadStart)
	b.send(8)
	w.expect(1)
	b.wait(b.settings.HandoverTimeout)
	w.expect(2)
	b.wait(b.settings.HandoverTimeout)
	r := b.readers[0]
	if r.closed {
		t.Fatal("the shard was let go with messages unacked")
	}
	if w.settle(Acked, 1, 2); !r.closed || len(r.acked) != 2 {
		t.Errorf("closed: %t, acked: %v", r.closed, r.acked)
	}
}

func TestShardIsEmptiedWhenAllBeforeItsEndIsSettled(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(0, 0)
	b.plan.Duties[0].EndRound = []int{1}
	b.Follow(b.plan)
	b.send(7, 8)
	b.readers[0].ReachedEnd()
	b.send(9)
	if w.settle(Acked, 2); len(b.emptied) > 0 {
		t.Fatal("emptied with a message unacked")
	}
	if w.settle(Acked, 1); !slices.Equal(b.emptied, []int{1}) {
		t.Errorf("emptied in rounds %v", b.emptied)
	}
}

func TestHeldTaskDelaysAKeyThatWasToMoveOnlyBriefly(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(0, 0)
	b.send(7, 7, 8, 8, 8)
	idle := b.attach(0, 0)
	w.expect(1, 2, 3, 4, 5)
	b.wait(time.Second)
	w.settle(Acked, 2)
	b.send(7)
	w.expect()
	b.wait(2 * time.Second)
	w.expect(6)
	w.settle(Acked, 6)
	b.send(7)
	w.expect(7)
	idle.expect()
}

func TestExpiredMessagesAreBuriedAndNeverOffered(t *testing.T) {
	b := newBench(t, routing.OrderStrict, 1)
	w := b.attach(1, 0)
	for _, ttl := range []time.Duration{time.Second, time.Second, time.Hour, 3 * time.Second} {
		b.nextID++
		m := &Message{Delivery: backend.Delivery{ID: b.nextID}, Key: 7}
		m.Expiry.At = b.now.Add(ttl).UnixMilli()
		b.readers[0].Activated()
		b.readers[0].Receive(m, b.now)
	}
	b.Advance(b.now)
	w.expect(1)
	b.wait(2 * time.Second)
	if len(b.buried) != 1 || b.buried[0].ID != 2 || b.buried[0].Fate != FateExpired {
		t.Fatalf("buried %+v, but an app holds the first and only the second is due", b.buried)
	}
	b.Buried(b.buried[0])
	w.settle(Acked, 1)
	w.expect(3)
	// No tick comes between its expiry and its turn.
	b.now = b.now.Add(2 * time.Second)
	w.settle(Acked, 3)
	if w.expect(); len(b.buried) != 2 || b.buried[1].ID != 4 {
		t.Errorf("buried %+v", b.buried)
	}
}

func TestStrictOrderSaysWhenItKeepsAConsumerShort(t *testing.T) {
	const patience = 5 * time.Second
	for _, c := range []struct {
		order    routing.Order
		prefetch int
		keys     []uint64
		want     bool
	}{
		{routing.OrderStrict, 10, []uint64{7, 7}, true},
		{routing.OrderStrict, 10, []uint64{7, 8}, false},
		{routing.OrderStrict, 1, []uint64{7, 7}, false},
		{routing.OrderKey, 10, []uint64{7, 7}, false},
	} {
		b := newBench(t, c.order, 1)
		b.attach(c.prefetch, 0)
		b.send(c.keys...)
		if b.HeldBack(patience, b.now) || b.HeldBack(patience, b.now.Add(2*patience)) != c.want {
			t.Errorf("wrong for %+v", c)
		}
	}
}
