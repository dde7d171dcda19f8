package consumerpool

import (
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

const stuckKey = 7

// siding notes what a group asks for. Messages look alike when their bodies do.
type siding struct {
	*bench
	requests []SideRequest
	copied   []uint64
	opened   []string
}

func newSiding(t *testing.T, order routing.Order, sides ...Side) *siding {
	s := &siding{bench: newBench(t, order, 1)}
	s.settings.Siding, s.plan.Duties[0].SetsAside = s, true
	s.announce(sides...)
	return s
}

func (s *siding) Identify(m *Message) string { return string(m.Body) }
func (s *siding) OpenSide(side string)       { s.opened = append(s.opened, side) }
func (s *siding) CutSide(string)             {}

func (s *siding) MakeSide(_ *Subscription, _ *Message, request SideRequest) {
	s.requests = append(s.requests, request)
}

func (s *siding) Copy(_ *Subscription, _ string, batch []*Message) {
	for _, m := range batch {
		s.copied = append(s.copied, m.ID)
	}
}

func (s *siding) announce(sides ...Side) {
	s.plan.Duties[0].Sides = sides
	s.Follow(s.plan)
	s.Advance(s.now)
}

func gatedSide(ahead ...string) Side {
	return Side{ID: "side", Key: stuckKey, Gated: true, Takes: true, Ahead: ahead}
}

// handBack has messages of the stuck key arrive that an earlier reader had.
func (s *siding) handBack(bodies ...string) {
	for _, body := range bodies {
		s.nextID++
		m := &Message{Delivery: backend.Delivery{ID: s.nextID}, Key: stuckKey}
		m.Body = []byte(body)
		s.readers[0].Activated()
		s.readers[0].Receive(m, s.now)
	}
	s.Advance(s.now)
}

func (s *siding) watch(cramped bool, between func()) {
	for range 3 {
		between()
		s.now = s.now.Add(watchTime)
		if cramped {
			s.set.Shards[0].Cramped(s.now)
		}
		s.Tick(s.now)
	}
}

func (s *siding) expect(what string, got []uint64, want ...uint64) {
	s.t.Helper()
	if !slices.Equal(got, want) {
		s.t.Fatalf("%s %v, want %v", what, got, want)
	}
}

func TestAKeyIsSetAsideOnlyWhenItIsInTheWay(t *testing.T) {
	for name, c := range map[string]struct {
		cramped           bool
		prefetch, workers int
		acksEachSecond    int
		want              int
	}{
		"stuck, and the consumer has room": {cramped: true, prefetch: 2, workers: 1, want: 1},
		"stuck, but the reader reads on":   {prefetch: 2, workers: 1},
		"stuck, and nobody has room":       {cramped: true, prefetch: 1, workers: 1},
		"slow, with an idle consumer":      {cramped: true, prefetch: 2, workers: 2, acksEachSecond: 10, want: 1},
		"slow, with one consumer":          {cramped: true, prefetch: 2, workers: 1, acksEachSecond: 10},
		"as fast as its copies would be":   {cramped: true, prefetch: 2, workers: 2, acksEachSecond: slowKey},
	} {
		s := newSiding(t, routing.OrderStrict)
		var workers []*worker
		for range c.workers {
			workers = append(workers, s.attach(c.prefetch, 0))
		}
		s.send(slices.Repeat([]uint64{stuckKey}, 4*slowKey)...)
		s.watch(c.cramped, func() {
			for i := 0; i < c.acksEachSecond && len(s.requests) == 0; i++ {
				workers[slices.IndexFunc(workers, func(w *worker) bool { return len(w.held) > 0 })].ackOldest(1)
			}
		})
		if len(s.requests) != c.want {
			t.Errorf("%s: %d side queues were asked for", name, len(s.requests))
		}
	}
}

func TestMessagesThatLookAlikeKeepTheirOrder(t *testing.T) {
	s := newSiding(t, routing.OrderKey, gatedSide("on"))
	w := s.attach(10, 0)
	s.handBack("on", "off", "on")
	w.expect(1)
	s.expect("copied", s.copied, 2, 3)

	// Were this ack to reach the broker now, a reader after a crash would take the third message for the first.
	w.settle(Acked, 1)
	s.expect("acked", s.readers[0].acked)
	if !slices.Equal(s.opened, []string{"side"}) {
		t.Fatalf("opened %v", s.opened)
	}
	s.announce(Side{ID: "side", Key: stuckKey, Takes: true})
	s.expect("acked", s.readers[0].acked, 1)
}

// A reader that the broker has dropped can still finish making a side queue.
func TestASideQueueThatComesLateIsOpened(t *testing.T) {
	s := newSiding(t, routing.OrderKey)
	w := s.attach(10, 0)
	s.handBack("first", "second", "third")
	s.announce(gatedSide("first"))
	w.settle(Acked, 1, 2, 3)
	s.expect("acked", s.readers[0].acked, 2, 3)
	if !slices.Equal(s.opened, []string{"side"}) {
		t.Fatalf("opened %v", s.opened)
	}
}

func TestCopiesThatFailComeAgainInOrderAndFlagged(t *testing.T) {
	s := newSiding(t, routing.OrderKey, Side{ID: "side", Key: stuckKey, Takes: true})
	w := s.attach(10, 0)
	s.send(stuckKey, stuckKey, stuckKey)
	s.send(stuckKey)
	s.readers[0].Copied(stuckKey, 1, 1, s.now)
	s.announce()
	s.expect("acked", s.readers[0].acked, 1)
	w.expect(2, 3, 4)
	if !w.held[0].Redelivered || w.held[1].Redelivered {
		t.Error("only the message that the broker may have is to be flagged")
	}
}

func TestASideQueueIsReadWhenTheLogCannotOpenIt(t *testing.T) {
	s := newSiding(t, routing.OrderStrict, gatedSide("hung"))
	w := s.attach(1, 0)
	s.handBack("hung")
	s.plan.Duties = append(s.plan.Duties, Duty{
		Name: "side", Source: backend.Shards{ID: "side"}, IsSide: true, IsNext: true, Open: []bool{false}, EndRound: []int{0},
	})
	s.announce(gatedSide("hung"))
	s.wait(time.Minute)
	if s.set.Reading() {
		t.Fatal("the side queue is read while an app holds what is ahead of it")
	}
	w.settle(Acked, 1)
	s.wait(openPatience)
	if !s.set.Reading() {
		t.Error("the side queue is not read")
	}
}

func TestAHandOverPausesOnlyBrieflyForAMessageThatHangs(t *testing.T) {
	b := newBench(t, routing.OrderStrict, 1)
	w := b.attach(10, 0)
	b.send(stuckKey)
	b.set.Assign([]Assignment{{Owner: "other", OwnerReady: true}})
	b.wait(0)
	b.wait(standbyHeadStart)
	b.send(9)
	w.expect(1)
	b.wait(leastPatience - standbyHeadStart)
	w.expect(2)
	w.settle(Acked, 2)
	for id := range uint64(100) {
		b.wait(time.Second)
		b.send(9)
		w.expect(id + 3)
		w.settle(Acked, id+3)
	}
	w.settle(Acked, 1)
	if !b.readers[0].closed {
		t.Error("the shard was not handed over")
	}
}

func TestTheLastKeysOfAnOldShardAreSetAsideWhenTheyHoldItUp(t *testing.T) {
	for name, c := range map[string]struct {
		keys, each, acksEachSecond int
		want                       int
	}{
		"stuck":              {keys: 10, each: 1, want: 10},
		"stuck, too many":    {keys: MaxSides + 1, each: 1},
		"slow":               {keys: 2, each: 500, acksEachSecond: 10, want: 2},
		"about to be done":   {keys: 2, each: 20, acksEachSecond: 10},
		"a backlog of a lot": {keys: 10, each: 500, acksEachSecond: 10},
	} {
		s := newSiding(t, routing.OrderStrict)
		s.plan.Duties[0].HandsOnKeys, s.plan.Duties[0].EndRound = true, []int{1}
		s.announce()
		busy := s.attach(100, 1)
		s.attach(1, 0)
		for key := range uint64(c.keys) {
			s.send(slices.Repeat([]uint64{2*key + 1}, c.each)...)
		}
		s.readers[0].ReachedEnd()
		s.watch(false, func() {
			for range c.acksEachSecond {
				busy.ackOldest(1)
			}
		})
		if len(s.requests) != c.want {
			t.Errorf("%s: %d side queues were asked for", name, len(s.requests))
		}
	}
}

func TestManyStuckKeysAreSetAsideInTurn(t *testing.T) {
	const keys = 20
	s := newSiding(t, routing.OrderStrict)
	s.attach(100, 0)
	for key := range uint64(keys) {
		s.send(slices.Repeat([]uint64{2*key + 1}, 50)...)
	}
	for range keys {
		s.watch(true, func() {})
	}
	if len(s.requests) != keys {
		t.Errorf("%d side queues were asked for", len(s.requests))
	}
}
