package stream

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func TestHandOverRepeatsNothingThatWasAcked(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 150, 10).confirm()
	first := f.holder(SourceOptions{})
	window := first.got(100)
	second, third := f.holder(SourceOptions{}), f.holder(SourceOptions{})
	expect(t, "the window", first.got(100), run(0, 100))

	first.Ack(slices.Concat(ids(window[41:90]), ids(window[:40])))
	first.release(window[95].ID)
	got := second.toEnd()
	expect(t, "after the hand-over", got, []int{40}, run(90, 150))
	expect(t, "flagged", flagged(got), []int{40}, run(90, 95))

	second.release(0)
	got = third.toEnd()
	expect(t, "after a second one", got, []int{40}, run(90, 150))
	expect(t, "flagged", flagged(got), []int{40}, run(90, 95))
	third.Ack(ids(got))
	rig.Eventually(t, "the note is removed", func() bool {
		note, _ := f.notes.Load(t.Context(), "acked/g1/0/shardproxy")
		return note == nil
	})
	third.release(allSeen)
	expect(t, "at last", f.holder(SourceOptions{}).toEnd())
}

func TestANoteDoesNotOutliveItsPartition(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 50, 10).confirm()
	first := f.holder(SourceOptions{})
	first.Ack(ids(first.got(50)[1:20]))
	first.release(allSeen)
	rig.Check(t, "delete", f.client.Delete(t.Context(), &f.g))
	rig.Check(t, "declare again", f.client.Make(t.Context(), &f.g, nil))

	f.publisher().numbered(0, 50, 10).confirm()
	for range 2 {
		c := f.holder(SourceOptions{})
		expect(t, "the new partition", c.toEnd(), run(0, 50))
		c.release(allSeen)
	}
}

func TestLostNotesOnlyMeanFlaggedRepeats(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 10, 10).confirm()
	first := f.holder(SourceOptions{})
	first.Ack(ids(first.got(10)[1:5]))
	alarm := errors.New("alarm")
	f.notes.fail(alarm)
	first.Close(first.got(10)[5].ID)
	if err := first.ended(); !errors.Is(err, alarm) {
		t.Fatalf("closed with %v", err)
	}
	f.notes.fail(nil)
	got := f.holder(SourceOptions{}).toEnd()
	expect(t, "repeats", got, run(0, 10))
	expect(t, "flagged", flagged(got), run(0, 5))
}

func TestOnlyAConsumerWithNoGroupStartsWithoutItsNote(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 10, 10).confirm()
	group, private := SourceOptions{}, SourceOptions{Position: backend.PrivatePosition + "a"}
	for _, options := range []SourceOptions{group, private} {
		first := f.holder(options)
		first.Ack(ids(first.got(10)[1:5]))
		first.release(first.got(10)[5].ID)
	}
	outOfReach := errors.New("out of reach")
	f.notes.fail(outOfReach)
	expect(t, "flagged, with no group", flagged(f.holder(private).toEnd()), run(0, 5))

	second := f.open(f.source(group), 0, false)
	if err := second.ended(); !errors.Is(err, outOfReach) || second.active {
		t.Fatalf("closed with %v, after %d deliveries", err, len(second.deliveries))
	}
	f.notes.fail(nil)
	expect(t, "once the notes are back", f.holder(group).toEnd(), []int{0}, run(5, 10))
}

func TestCrashFlagsAllThatWasSeen(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 1000, 10).confirm()
	faulty, relay := f.relayed()
	first := faulty.holder(SourceOptions{})
	window := first.got(100)
	second := f.drainer(SourceOptions{})
	first.Ack(slices.Concat(ids(window[:40]), ids(window[41:])))
	seen := len(first.got(199))
	rig.Eventually(t, "the position is saved", func() bool { return f.position("").Next == window[40].ID })
	relay.Refuse()
	if first.ended() == nil || first.Fresh() {
		t.Fatal("the reader does not know of the cut")
	}
	got := second.toEnd()
	expect(t, "after the crash", got, run(40, 1000))
	repeats := flagged(got)
	expect(t, "flagged", repeats, run(40, 40+len(repeats)))
	if end := 40 + len(repeats); end < seen || end > seen+f.g.Prefetch {
		t.Fatalf("flagged up to %d of which %d were seen", end, seen)
	}
}

func TestSilentReaderGoesStaleBeforeItsSuccessorStarts(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	faulty, relay := f.relayed()
	first := faulty.holder(SourceOptions{}).awaitActive()
	second := f.holder(SourceOptions{})
	if !first.Fresh() {
		t.Fatal("stale from the start")
	}
	relay.Silence()
	second.awaitActive()
	if first.Fresh() || first.ended() == nil {
		t.Fatal("two readers think that they are active")
	}
}

func TestTrickleDoesNotPostponeSaving(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	c, p := f.drainer(SourceOptions{}).awaitActive(), f.publisher()
	p.numbered(0, 1, 1).confirm()
	first := c.got(1)[0].ID
	rig.Eventually(t, "the position moves", func() bool {
		p.numbered(0, 1, 1).confirm()
		return f.position("").Next > first
	})
	rig.Eventually(t, "no backlog", func() bool { return f.position("").Messages == 0 })
	expect(t, "all", c.toEnd(), run(0, int(p.sent)))
}

func TestStartsAndSeeks(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	p := f.publisher()
	p.numbered(0, 10, 1).confirm()
	between := time.Now()
	rig.Eventually(t, "the clock moves", func() bool { return time.Since(between) > 10*time.Millisecond })
	between = between.Add(5 * time.Millisecond)
	p.numbered(0, 5, 1).confirm()
	p.numbered(0, 5, 1).confirm()
	for name, test := range map[string]struct {
		start routing.Start
		from  int
	}{
		"first":  {routing.Start{}, 0},
		"last":   {routing.Start{Kind: routing.StartLast}, 15},
		"next":   {routing.Start{Kind: routing.StartNext}, 20},
		"offset": {routing.Start{Kind: routing.StartOffset, Offset: 3}, 3},
		"beyond": {routing.Start{Kind: routing.StartOffset, Offset: 1e9}, 20},
		"time":   {routing.Start{Kind: routing.StartTime, Time: between}, 10},
		"future": {routing.Start{Kind: routing.StartTime, Time: between.Add(time.Hour)}, 20},
		"ago":    {routing.Start{Kind: routing.StartAgo, Ago: time.Hour}, 0},
	} {
		if preview, err := f.client.Preview(t.Context(), f.shards(), test.start); err != nil || preview[0].Messages != int64(20-test.from) {
			t.Fatalf("a preview of %s: %+v, %v", name, preview, err)
		}
		rig.Check(t, "begin", f.client.Begin(t.Context(), f.shards(), name, test.start, false))
		c := f.holder(SourceOptions{Position: name})
		got := c.toEnd()
		expect(t, "start at "+name, got, run(test.from, 20))
		c.Ack(ids(got[len(got)/2:]))
		c.release(allSeen)
		rig.Check(t, "seek", f.client.Seek(t.Context(), f.shards(), name, test.start))
		if got := f.position(name); !got.Saved || got.Messages != int64(20-test.from) {
			t.Fatalf("after a seek to %s: %+v", name, got)
		}
		rig.Check(t, "begin again", f.client.Begin(t.Context(), f.shards(), name, routing.Start{Kind: routing.StartNext}, false))
		got = f.holder(SourceOptions{Position: name}).toEnd()
		expect(t, "seek to "+name, flagged(got), run(test.from, 20))
	}
}

func TestFailoverKeepsANewGroupsStart(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	var options SourceOptions
	rig.Check(t, "begin", f.client.Begin(t.Context(), f.shards(), "", routing.Start{Kind: routing.StartNext}, false))
	faulty, relay := f.relayed()
	first := faulty.holder(options).awaitActive()
	relay.Refuse()
	_ = first.ended()
	f.publisher().numbered(0, 5, 1).confirm()
	got := f.holder(options).toEnd()
	expect(t, "written between readers", got, run(0, 5))
	expect(t, "flagged", flagged(got))
}

func TestBacklogLeavesOutSavedPositions(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	if got := f.position(""); got != (backend.Backlog{}) {
		t.Fatalf("an empty stream: %+v", got)
	}
	p := f.publisher()
	for range 10 {
		p.numbered(0, 3, 1).confirm()
		rig.Check(t, "seek", f.client.Seek(t.Context(), f.shards(), "other", routing.Start{Kind: routing.StartNext}))
	}
	if got := f.position(""); got.Messages != 30 || got.End <= 30 || got.Saved || got.NextTime.IsZero() || got.FirstTime != got.NextTime {
		t.Fatalf("a new group: %+v", got)
	}
	if got := f.position("other"); got.Messages != 0 {
		t.Fatalf("a group at the end: %+v", got)
	}
}

func TestFilterIsExact(t *testing.T) {
	t.Parallel()
	source, _ := routing.ParseKeySource("json:region")
	f := newFixture(t, 1, func(g *routing.Generation) { g.Stream.Filter, g.Prefetch = routing.Key{source}, 2 })
	p := f.publisher()
	for _, chunk := range [][]string{{"eu", "us", "", "", "eu"}, {"us"}, {""}, {"eu"}, {"us", "us"}} {
		for _, region := range chunk {
			p.write(0, wire.Message{RoutingKey: strconv.Itoa(int(p.sent)), Body: []byte(`{"region":"` + region + `"}`)})
		}
		p.confirm()
	}
	expect(t, "eu", f.drainer(SourceOptions{Position: "a", Filter: []string{"eu"}}).toEnd(), []int{0, 4, 7})
	expect(t, "eu and none", f.drainer(SourceOptions{Position: "b", Filter: []string{"eu"}, MatchUnfiltered: true}).toEnd(), []int{0, 2, 3, 4, 6, 7})
	expect(t, "no match", f.drainer(SourceOptions{Position: "c", Filter: []string{"asia"}}).toEnd())
	expect(t, "no filter", f.drainer(SourceOptions{}).toEnd(), run(0, 10))
}

func TestStuckPartitionsNeitherFillMemoryNorBlockOthers(t *testing.T) {
	t.Parallel()
	const shards, count, size, limit = 6, 60, 50 << 10, 1 << 20
	f := newFixture(t, shards, func(g *routing.Generation) { g.Prefetch = 2 })
	for shard := range shards {
		f.publisher().numbered(shard, count, size).confirm()
	}
	small := budget.New(limit)
	source := f.source(SourceOptions{Account: small.Account()})
	var stuck []*consumer
	for shard := 1; shard < shards; shard++ {
		stuck = append(stuck, f.open(source, shard, false))
	}
	for _, c := range stuck {
		c.got(2)
		// The partitions hold 15 MB.
		if used := small.Used(); used > limit+(maxOverdrafts+2)*maxInFlight {
			t.Fatalf("holding %d bytes", used)
		}
	}
	expect(t, "the free partition", f.open(source, 0, true).toEnd(), run(0, count))
	for _, c := range stuck {
		c.locked(func() {
			c.autoAck = true
			c.Ack(ids(c.deliveries))
		})
	}
	for _, c := range stuck {
		expect(t, "a freed partition", c.toEnd(), run(0, count))
	}
	source.Close()
	if used := small.Used(); used != 0 {
		t.Fatalf("%d bytes are still charged", used)
	}
}

func TestRetentionOvertakingIsReported(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1, func(g *routing.Generation) {
		g.Stream.MaxBytes, g.Stream.SegmentBytes, g.Prefetch = 200_000, 100_000, 1
	})
	var away, slow atomic.Int32
	awayOptions := SourceOptions{Position: "away", Overtaken: func(int) { away.Add(1) }}
	f.holder(awayOptions).awaitActive().release(0)
	c := f.holder(SourceOptions{Overtaken: func(int) { slow.Add(1) }}).awaitActive()
	stuck := f.holder(SourceOptions{Position: "stuck"}).awaitActive()
	p := f.publisher()
	rig.Eventually(t, "retention bites", func() bool {
		p.numbered(0, 5, 10_000).confirm()
		return f.position("").First > 60
	})
	stuck.release(allSeen)
	if len(f.drainer(awayOptions).toEnd()) == 0 || away.Load() != 1 {
		t.Fatalf("the absent group was overtaken %d times, or started anew", away.Load())
	}
	for _, fromStart := range []bool{false, true} {
		var told atomic.Bool
		f.holder(SourceOptions{Position: strconv.FormatBool(fromStart), FromStart: fromStart, Overtaken: func(int) { told.Store(true) }}).awaitActive()
		if told.Load() != fromStart {
			t.Errorf("a group with no position: fromStart is %v, overtaken is %v", fromStart, told.Load())
		}
	}
	c.locked(func() {
		c.autoAck = true
		c.Ack(ids(c.deliveries))
	})
	rig.Eventually(t, "the slow reader notices", func() bool { return slow.Load() > 0 })
}

func TestMissingStreamIsGone(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	c := f.holder(SourceOptions{}).awaitActive()
	for range 2 {
		rig.Check(t, "delete", f.client.Delete(t.Context(), &f.g))
	}
	if c.ended() == nil {
		t.Fatal("the reader closed cleanly")
	}
	_, _, described := f.client.Describe(t.Context(), f.g.Base)
	_, counted := f.count("")
	for i, err := range []error{described, counted, f.drainer(SourceOptions{}).ended(), f.publisher().numbered(0, 1, 1).outcome()} {
		if !errors.Is(err, backend.ErrGone) {
			t.Errorf("use %d: %v", i, err)
		}
	}
}

func TestWatchdogFreesAPartitionThatNobodyReads(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 5, 1).confirm()
	link := rig.NewMuffler(t, f.streamAddress())
	link.Muffling.Store(true)
	c := f.through(link.Address).drainer(SourceOptions{})
	rig.Eventually(t, "the reader misses its turn", func() bool { return link.Dropped.Load() > 0 })
	link.Muffling.Store(false)
	expect(t, "the backlog", c.toEnd(), run(0, 5))
}

func TestWatchdogLeavesAStuckHolderAlone(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 150, 1).confirm()
	holder := f.holder(SourceOptions{}).awaitActive()
	log := watchLog(f)
	standby := f.holder(SourceOptions{})
	rig.Eventually(t, "the standby queues up again", log.saw("queueing up again"))
	holder.Ack(ids(holder.got(100)))
	expect(t, "the holder", holder.toEnd(), run(0, 150))
	holder.release(allSeen)
	expect(t, "the standby", standby.toEnd(), run(100, 150))
}

func TestPollingAnIdleStreamWritesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	f.publisher().numbered(0, 3, 1).confirm()
	l, err := f.client.queries.forStream(t.Context(), "orders-0")
	rig.Check(t, "connect", err)
	defer l.release()
	source := f.source(SourceOptions{})
	poll := func() int64 {
		c := f.open(source, 0, true)
		c.toEnd()
		c.release(allSeen)
		stats, err := l.Stats(t.Context(), "orders-0")
		rig.Check(t, "stats", err)
		return stats.Last
	}
	if before, after := poll(), poll(); before != after {
		t.Fatalf("the last chunk went from %d to %d", before, after)
	}
}

func TestChurnDeliversEachMessageUntilItIsAcked(t *testing.T) {
	t.Parallel()
	const total = 1500
	f := newFixture(t, 1)
	f.publisher().numbered(0, total, 1).confirm()
	random := rand.New(rand.NewPCG(1, 2))
	sources := []backend.Source{f.source(SourceOptions{}), f.source(SourceOptions{})}
	unacked, seen := run(0, total), map[int]bool{}
	for holder := f.open(sources[0], 0, false); len(unacked) > 0; {
		got := holder.got(min(len(unacked), f.g.Prefetch))
		expect(t, "a new holder", got, unacked[:len(got)])
		// This one leaves at about the moment at which its turn comes.
		passing, next := f.open(sources[0], 0, false), f.open(sources[1], 0, false)
		used := 1 + random.IntN(len(got))
		for i, n := range numbers(got) {
			if got[i].Redelivered != seen[n] {
				t.Fatalf("message %d: redelivered is %v", n, got[i].Redelivered)
			}
			if seen[n] = seen[n] || i < used; i < used && random.IntN(8) > 0 {
				holder.Ack([]uint64{got[i].ID})
				unacked = slices.DeleteFunc(unacked, func(other int) bool { return other == n })
			}
		}
		holder.release(got[used-1].ID + 1)
		passing.release(0)
		holder = next
	}
}

func TestPartitionMovesWhileOthersHoldTheWholeBudget(t *testing.T) {
	t.Parallel()
	f := newFixture(t, 1)
	p := f.publisher()
	for range 10 {
		p.numbered(0, 3, 1000).confirm()
	}
	spent := budget.New(1 << 20).Account()
	spent.Add(1 << 20)
	expect(t, "the backlog", f.drainer(SourceOptions{Account: spent}).toEnd(), run(0, 30))
}
