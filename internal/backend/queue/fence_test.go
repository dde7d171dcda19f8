package queue

import (
	"strconv"
	"testing"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestStandbyTriesAHeldFenceRarelyAndAFreedOneAtOnce(t *testing.T) {
	var watch fenceWatch
	now := time.Unix(0, 0)
	tries := func(consumers int, span time.Duration) (count int) {
		for end := now.Add(span); now.Before(end); now = now.Add(fencePoll) {
			if watch.worthTrying(rabbit.Queue{Consumers: consumers}, now) {
				count++
			}
		}
		return count
	}
	if got := tries(2, time.Hour); got < 12 || got > 20 {
		t.Errorf("%d tries in an hour", got)
	}
	if got := tries(1, firstFenceRetry+fencePoll); got != 2 {
		t.Errorf("%d tries after a consumer left, want one at once and one soon after", got)
	}
	if got := tries(0, 3*fencePoll); got != 3 {
		t.Errorf("%d tries in 3 polls of a queue with no consumer", got)
	}
}

func TestOnlyAStrandedQueueShowsALeak(t *testing.T) {
	watch, now := fenceWatch{leakAfter: 10 * time.Second}, time.Unix(0, 0)
	for i, step := range []struct {
		shown           rabbit.Queue
		seconds, leaked int
	}{
		{rabbit.Queue{}, 60, 0},
		{rabbit.Queue{Messages: 1, Consumers: 1}, 60, 0},
		{rabbit.Queue{Messages: 1}, 10, 0},
		{rabbit.Queue{Messages: 1}, 1, 1},
		{rabbit.Queue{Messages: 1}, 60, fenceSlots - 1},
		{rabbit.Queue{Messages: 1, Consumers: 1}, 1, 0},
	} {
		for range step.seconds {
			now = now.Add(time.Second)
			watch.worthTrying(step.shown, now)
		}
		if watch.leaked != step.leaked {
			t.Errorf("step %d: %d fences count as leaked, want %d", i, watch.leaked, step.leaked)
		}
	}
}

func TestALeakedFenceStrandsNothingAndAdmitsOneReader(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	leak := b.vhost.Dial(t)
	_, err := rig.Channel(t, leak).QueueDeclare(fenceName("orders", 0), false, false, true, false, nil)
	rig.Check(t, "hold the fence", err)
	b.fill(0, 0, 10, nil)
	impatient := b.member()
	impatient.Source.(*source).leakAfter = time.Second
	holder := impatient.open(0)
	holder.awaitDeliveries(5)

	// The first fence is free again, but the queue has a reader.
	rig.Check(t, "close", leak.Close())
	standby := b.member().subscribe(0)
	holder.ackUpTo(5)
	holder.awaitDeliveries(10)
	waiting := standby.Reader.(*reader)
	rival := newReader(waiting.source, 0, &history{}, nil)
	rival.link = &link{conn: waiting.conn.Load()}
	if taken, err := rival.tryFence(0, true); taken || err != nil || standby.now().active {
		t.Fatalf("a second reader got a fence: %v", err)
	}
	holder.release()
	standby.awaitDeliveries(5)
}

// A fence that refuses every message is how one on a lost node looks.
func TestADeadFenceIsPassedOverWhateverTheCountsShow(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := plainBed(t, kind, 5)
		lost := rig.Channel(t, b.vhost.Dial(t))
		_, err := lost.QueueDeclare(fenceName("orders", 0), false, false, true, false, amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"})
		rig.Check(t, "hold the fence", err)
		impatient := func() *tap {
			m := b.member()
			m.Source.(*source).leakAfter = time.Second
			return m.open(0)
		}
		onEmpty := impatient()
		onEmpty.FindEnd()
		onEmpty.awaitEnds(1)
		onEmpty.release()

		rig.Check(t, "qos", lost.Qos(1, 0, false))
		held, err := lost.Consume("orders", "", false, false, false, false, nil)
		rig.Check(t, "consume", err)
		b.fill(0, 0, 20, nil)
		rig.Receive(t, held)
		next := impatient()
		next.awaitDeliveries(5)
		if _, free := next.Reader.(*reader).probeFences(); free {
			t.Error("the next fence has a holder")
		}
	})
}

func TestStandbysOfManyFencesAllFollowALostSidecar(t *testing.T) {
	t.Parallel()
	const queues = 30
	b := emptyBed(t, rig.Shared(t), routing.Generation{Backend: routing.Plain, Shards: queues, Prefetch: 5})
	for i := range queues {
		b.g.Queues = append(b.g.Queues, "orders"+strconv.Itoa(i))
		rig.Check(t, "declare", b.topology.DeclareMissing(t.Context(), b.g.Queues[i], true, nil))
	}
	isActive := func(h heard) bool { return h.active }
	dialer, relay := b.relayedDialer()
	holder, standby := b.memberWith(dialer), b.member()
	var waiting []*tap
	for i := range queues {
		holder.open(i).await("the fence", isActive)
		waiting = append(waiting, standby.subscribe(i))
		waiting[i].Reader.(backend.Adapter).Adapt(backend.Demand{Standby: true})
	}
	if relay.Accepted() != 1 {
		t.Errorf("%d connections", relay.Accepted())
	}
	relay.Cut()
	for _, p := range waiting {
		p.await("the fence", isActive)
	}
}

func TestTwoSourcesOnOneConnectionDoNotShareAFence(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	b.fill(0, 0, 10, nil)
	first, second := b.member(), &member{bed: b, account: b.budget.Account()}
	second.Source = first.Source.(*source).NewSource(b.shards(), backend.SourceOptions{Account: second.account})
	t.Cleanup(second.Close)
	holder := first.open(0)
	holder.awaitDeliveries(5)
	standby := second.subscribe(0)
	holder.ackUpTo(5)
	holder.expect(span(0, 10))
	if standby.now().active {
		t.Fatal("two readers hold the fence")
	}
	holder.release()
	standby.expect(span(5, 10))
}
