package queue

import (
	"errors"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

func shedBy(p *tap) int {
	r := p.Reader.(*reader)
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.shed
}

func TestShedMessagesComeAgainInOrderAndHideNoEnd(t *testing.T) {
	const size, messages = 256 << 10, 12
	everyQueue(t, smallWindow, func(b *bed) {
		b.fill(0, 0, messages, make([]byte, size))
		b.budget = budget.New(8 * size)
		m := b.member()
		first := m.open(0)
		first.FindEnd()
		rig.Eventually(b, "all is read", func() bool { return len(first.now().deliveries)+shedBy(first) == messages })
		kept := len(first.now().deliveries)
		if kept > messages/2 {
			b.Fatalf("%d messages were kept in a budget for 6", kept)
		}
		first.ackUpTo(kept - 1)
		b.fill(0, messages, messages+1, nil)
		// The reader may have narrowed its window before it began to shed.
		r := first.Reader.(*reader)
		rig.Eventually(b, "a later message is shed although there is room", func() bool { return kept+shedBy(first) == messages+1 || r.windowIsFull() })
		rig.Eventually(b, "a mark has come, where the queue is ours", func() bool {
			r.mu.Lock()
			defer r.mu.Unlock()
			return r.search.received > messages+1 || b.g.Traits().External || r.ahead.credit <= 0
		})
		if h := first.now(); h.closed || len(h.ends) > 0 || !slices.Equal(h.numbers(), span(0, kept)) {
			b.Fatalf("with one message held: closed %t, ends %v, got %v", h.closed, h.ends, h.numbers())
		}
		first.ackUpTo(kept)
		if err := first.awaitClosed(); !errors.Is(err, errShed) {
			b.Fatalf("closed with %v", err)
		}
		b.budget = budget.New(256 << 20)
		b.member().open(0).expect(span(kept, messages+1))
	})
}

func TestIntakeShedsOnlyAfterAStall(t *testing.T) {
	const size = 1 << 20
	in := intake{stallLimit: stallLimit}
	for range 100 {
		in.stalled += stallLimit / (2 * minProgress / size)
		if !in.admit(size, false, false) {
			t.Fatal("a link that makes progress sheds")
		}
	}
	in.stalled = stallLimit
	shed := 0
	for !in.admit(size, false, false) {
		shed += size
	}
	if shed != shedBytes || in.patience() <= 0 {
		t.Errorf("%d bytes were shed, and then the patience is %s", shed, in.patience())
	}
}

func TestIntakeBoundsItsOverdraft(t *testing.T) {
	const size = 1 << 20
	in, kept := intake{stallLimit: stallLimit}, 0
	for range 2 * maxOverdraft / size {
		if in.admit(size, false, true) {
			kept += size
		}
	}
	if kept != maxOverdraft {
		t.Errorf("%d bytes were kept past the budget", kept)
	}
}
