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

func TestFencesAreProbedOnlyWhileTheQueueNeedsAReader(t *testing.T) {
	watch, now := fenceWatch{probeEvery: 4 * time.Second}, time.Unix(0, 0)
	for i, step := range []struct {
		needsReader     bool
		seconds, probes int
	}{{false, 60, 0}, {true, 4, 0}, {false, 1, 0}, {true, 4, 0}, {true, 1, 1}, {true, 40, 10}} {
		probes := 0
		for range step.seconds {
			now = now.Add(time.Second)
			if watch.worthProbing(step.needsReader, now) {
				probes++
			}
		}
		if probes != step.probes {
			t.Errorf("step %d: %d probes, want %d", i, probes, step.probes)
		}
	}
}

func TestStandbyLeavesAFreeFenceToTheOwnerForAWhile(t *testing.T) {
	var watch fenceWatch
	now := time.Unix(0, 0)
	for i, step := range []struct {
		after              time.Duration
		ownerWaits, yields bool
	}{
		{0, false, false}, {time.Hour, true, true}, {ownerPatience - 1, true, true}, {1, true, false}, {time.Hour, true, false},
		{1, false, false}, {1, true, true},
	} {
		now = now.Add(step.after)
		if got := watch.yields(step.ownerWaits, now); got != step.yields {
			t.Errorf("step %d: yields is %t", i, got)
		}
	}
}

func TestStandbyTakesAFenceThatItsOwnerLeavesAlone(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	b.fill(0, 0, 10, nil)
	holder := b.member().open(0)
	holder.awaitDeliveries(5)
	standby := b.member().subscribe(0)
	standby.Reader.(backend.Adapter).Adapt(backend.Demand{Standby: true, OwnerWaits: true})
	asked := time.Now()
	holder.release()
	standby.awaitDeliveries(5)
	if waited := time.Since(asked); waited < ownerPatience {
		t.Errorf("the standby gave the owner only %s", waited)
	}
}

// refusesAll makes a fence nack every message, as a leaked one and one on a lost node do.
var refusesAll = amqp.Table{"x-max-length": 0, "x-overflow": "reject-publish"}

// A holder that is slow to close has no consumer, and still has messages.
func TestAFenceWithALivingHolderIsNeverPassedOver(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	slow := b.vhost.Dial(t)
	_, err := rig.Channel(t, slow).QueueDeclare(fenceName("orders", 0), false, false, true, false, nil)
	rig.Check(t, "hold the fence", err)
	b.fill(0, 0, 10, nil)
	impatient := b.member()
	impatient.Source.(*source).probeEvery = time.Millisecond
	standby := impatient.subscribe(0)
	waiting := standby.Reader.(*reader)
	if dead, free := waiting.probeFences(fenceSlots); dead > 0 || free {
		t.Errorf("%d fences count as dead", dead)
	}
	rival := newReader(waiting.source, 0, &history{}, nil)
	rival.link = &link{conn: waiting.conn.Load()}
	if taken, err := rival.tryFence(1, false); taken || err != nil || standby.now().active {
		t.Fatalf("a second reader got a fence: %v", err)
	}
	rig.Check(t, "close", slow.Close())
	standby.awaitDeliveries(5)
}

func TestALeakedFenceStrandsNothingAndAdmitsOneReader(t *testing.T) {
	t.Parallel()
	b := plainBed(t, routing.Classic, 5)
	leak := b.vhost.Dial(t)
	_, err := rig.Channel(t, leak).QueueDeclare(fenceName("orders", 0), false, false, true, false, refusesAll)
	rig.Check(t, "hold the fence", err)
	b.fill(0, 0, 10, nil)
	impatient := b.member()
	impatient.Source.(*source).probeEvery = time.Second / 2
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

func TestADeadFenceIsPassedOverWhateverTheCountsShow(t *testing.T) {
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := plainBed(t, kind, 5)
		lost := rig.Channel(t, b.vhost.Dial(t))
		_, err := lost.QueueDeclare(fenceName("orders", 0), false, false, true, false, refusesAll)
		rig.Check(t, "hold the fence", err)
		impatient := func() *tap {
			m := b.member()
			m.Source.(*source).probeEvery = time.Second / 2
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
		if _, free := next.Reader.(*reader).probeFences(fenceSlots); free {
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
