package queue

import (
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/routing"
)

func (p *tap) expectNoneFlagged() {
	p.bed.Helper()
	h := p.now()
	if at := slices.IndexFunc(h.deliveries, func(d backend.Delivery) bool { return d.Redelivered }); at >= 0 || shedBy(p) > 0 {
		p.bed.Errorf("delivery %d is flagged, and %d were shed", at, shedBy(p))
	}
}

// holdAll asks for ever more, as for an app that acks nothing.
func (p *tap) holdAll(n int) {
	p.bed.Helper()
	p.await("all are held", func(h heard) bool {
		p.Reader.(backend.Adapter).Adapt(backend.Demand{Messages: 2 * (len(h.deliveries) - p.acked)})
		return len(h.deliveries) >= n
	})
}

func TestLargeMessagesStayOnTheBrokerUntilThereIsRoom(t *testing.T) {
	const size, messages = 128 << 10, 40
	everyQueue(t, 1000, func(b *bed) {
		fit := 7
		if !b.vhost.Broker.AtLeast(4, 0, 0) {
			// A top-up cannot tell what is on its way, and may grant that again.
			fit = 10
		}
		b.fill(0, 0, messages, make([]byte, size))
		b.budget = budget.New(16 * size)
		reader := b.member().open(0)
		for n := 1; n <= messages; n++ {
			reader.awaitDeliveries(n)
			if ready := b.count(0).Messages; ready < messages-n-fit {
				b.Fatalf("with %d acked, only %d are left on the broker", n-1, ready)
			}
			reader.ackUpTo(n)
		}
		reader.expect(span(0, messages))
		reader.expectNoneFlagged()
	})
}

func TestWindowNarrowsWhenMessagesGrow(t *testing.T) {
	const small, large, size = 200, 30, 256 << 10
	everyQueue(t, small, func(b *bed) {
		if b.plainType == routing.Quorum && b.vhost.Broker.AtLeast(4, 0, 0) {
			b.Skip("that queue's window narrows only while it is full")
		}
		b.fill(0, 0, small, nil)
		b.budget = budget.New(24 * size)
		tap := b.member().open(0)
		tap.awaitDeliveries(small)
		b.member().subscribe(0)
		tap.ackUpTo(small)
		r := tap.Reader.(*reader)
		for n := small; n < small+large; n++ {
			b.fill(0, n, n+1, make([]byte, size))
			rig.Eventually(b, "a narrow window, once the memory is short", func() bool {
				r.mu.Lock()
				defer r.mu.Unlock()
				return tap.account.HasRoom() || r.ahead.prefetch < large
			})
			if n == small+large/2 {
				tap.ackUpTo(small + 8)
			}
		}
		tap.ackUpTo(small + large)
		tap.expect(span(0, small+large))
		tap.expectNoneFlagged()
	})
}

func TestWideWindowKeepsTheShardAndItsOrder(t *testing.T) {
	const prefetch, messages = 20, 400
	everyQueue(t, prefetch, func(b *bed) {
		b.fill(0, 0, messages, nil)
		dialer, relay := b.relayedDialer()
		holder := b.memberWith(dialer).open(0)
		holder.awaitDeliveries(prefetch)
		standby := b.member().subscribe(0)
		holder.holdAll(messages)
		holder.expect(span(0, messages))
		holder.expectNoneFlagged()
		if standby.now().active {
			b.Fatal("the standby was promoted")
		}
		relay.Cut()
		standby.ackUpTo(messages)
		standby.expect(span(0, messages))
	})
}

// takeAndReturn has an ordinary consumer take some messages of the shard, and end.
func (b *bed) takeAndReturn(messages int) {
	b.Helper()
	channel := rig.Channel(b, b.vhost.Dial(b))
	rig.Check(b, "qos", channel.Qos(messages, 0, false))
	deliveries, err := channel.Consume(b.g.ShardName(0), "", false, false, false, false, amqp.Table{})
	rig.Check(b, "consume", err)
	for range messages {
		rig.Receive(b, deliveries)
	}
	rig.Check(b, "close", channel.Close())
	rig.Eventually(b, "the messages are back", func() bool { return b.count(0).Consumers == 0 })
}

func TestReturnsThatAReaderHasRotatedComeInOrder(t *testing.T) {
	t.Parallel()
	const messages = 120
	for _, id := range []string{"", string(routing.MarkGuarded)} {
		g := generation(routing.Quorum, 1, 30)
		g.ID = id
		b := newBed(t, g, nil)
		b.fill(0, 0, messages, nil)
		for _, taken := range []int{50, 7, 1, 45} {
			b.takeAndReturn(taken)
		}
		first := b.member().open(0)
		first.expect(span(0, 50))
		first.ackUpTo(3)
		first.release()
		second := b.member().open(0)
		second.ackUpTo(messages - 3)
		second.expect(span(3, messages))
	}
}

// drain reads on with new readers for as long as they shed, and says how many it took. It calls between after the first.
func (m *member) drain(messages int, between func()) (readers int) {
	m.bed.Helper()
	for next := 0; next < messages; readers++ {
		if readers == 1 {
			between()
		}
		p := m.open(0)
		for next < messages {
			h := p.await("a delivery", func(h heard) bool { return h.closed || len(h.deliveries) > p.acked })
			if len(h.deliveries) == p.acked && errors.Is(h.err, errShed) {
				break
			}
			if len(h.deliveries) == p.acked || h.numbers()[p.acked] != next {
				m.bed.Fatalf("want %d after %d of %v: %v", next, p.acked, h.numbers(), h.err)
			}
			p.ackUpTo(p.acked + 1)
			next++
		}
	}
	return readers
}

func TestReturnsThatDoNotFitKeepTheirOrder(t *testing.T) {
	t.Parallel()
	const size, messages = 64 << 10, 40
	for _, rotated := range []bool{false, true} {
		b := newBed(t, generation(routing.Quorum, 1, 100), nil)
		b.fill(0, 0, messages, make([]byte, size))
		b.takeAndReturn(messages)
		if rotated {
			b.takeAndReturn(5)
		}
		b.budget = budget.New(16 * size)
		if readers := b.member().drain(messages, func() {}); readers > 3 {
			t.Errorf("rotated %t: it took %d readers", rotated, readers)
		}
	}
}

func TestOrderOutlastsReadersThatEndAtAnyMoment(t *testing.T) {
	const messages = 1500
	everyQueue(t, 100, func(b *bed) {
		b.fill(0, 0, messages, nil)
		random := rand.New(rand.NewPCG(1, 2))
		dialer, relay := b.relayedDialer()
		for acked, round := 0, 0; round < 8; round++ {
			p := b.memberWith(dialer).open(0)
			// The reader ends while its window is still growing.
			rig.Eventually(b, "a delivery", func() bool { return p.Reader.(*reader).receivedSoFar() > 0 })
			got := p.now().numbers()
			if !slices.IsSorted(got) || len(got) > 0 && got[0] > acked {
				b.Fatalf("round %d, with %d acked: %v", round, acked, got)
			}
			if n := random.IntN(len(got) + 1); n > 0 {
				p.ackUpTo(n)
				acked = max(acked, got[n-1]+1)
			}
			relay.Cut()
			_ = p.awaitClosed()
		}
		last := b.member().open(0)
		first := last.awaitDeliveries(1).numbers()[0]
		last.ackUpTo(messages - first)
		last.expect(span(first, messages))
	})
}

func TestAQueueThatOverflowsHoldsUpNoOther(t *testing.T) {
	const size = 256 << 10
	bothTypes(t, func(t *testing.T, kind routing.Backend) {
		b := newBed(t, generation(kind, 2, smallWindow), nil)
		b.fill(0, 0, smallWindow, make([]byte, size))
		b.budget = budget.New(8 * size)
		stuck, other := b.member(), &member{bed: b, account: b.budget.Account()}
		shared := stuck.Source.(*source)
		other.Source = shared.NewSource(b.shards(), backend.SourceOptions{Account: other.account})
		t.Cleanup(other.Close)
		other.Source.(*source).role = shared.role
		neighbour, large := other.subscribe(1), stuck.open(0)
		rig.Eventually(t, "messages are shed", func() bool { return shedBy(large) > 0 })
		if large.Reader.(*reader).conn.Load() != neighbour.Reader.(*reader).conn.Load() {
			t.Fatal("the queues share no connection")
		}
		b.fill(1, 0, 50, nil)
		neighbour.ackUpTo(50)
		stuck.Close()
		b.fill(1, 50, 51, nil)
		neighbour.expect(span(0, 51))
	})
}

func TestWindowSettlesInFewStepsWithinItsBytes(t *testing.T) {
	for _, replaces := range []bool{false, true} {
		for _, weight := range []int{500, 10 << 10, 1 << 20, 64 << 20} {
			for usual := smallWindow + 1; usual < 20_000; usual += usual/3 + 1 {
				s, steps := sizing{window: 1, prefetch: 1, replaces: replaces, usual: usual, weight: weight, share: 40 << 20, readers: 8, full: true}, 0
				for range 50 {
					s.room = s.share - s.window*weight
					if _, due := s.narrower(); due {
						t.Fatalf("a window that has only grown is too wide: %+v", s)
					}
					more := s.wider()
					switch {
					case more == 0:
						// The earlier consumers' messages are acked.
						s.window = s.prefetch
						continue
					case replaces:
						s.prefetch = more
					default:
						s.prefetch += more
					}
					s.window, steps = s.window+more, steps+1
					if s.window > min(usual, s.fits()) {
						t.Fatalf("too wide: %+v", s)
					}
				}
				if steps > 5 || 2*s.window < min(usual, s.fits()) {
					t.Errorf("after %d steps: %+v", steps, s)
				}
			}
		}
	}
}
