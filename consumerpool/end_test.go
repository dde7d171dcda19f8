package consumerpool

import (
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

func TestTheRealQueueIsNotHandedOverUntilTheLogHasItsEnd(t *testing.T) {
	for name, release := range map[string]func(*bench){
		"the log shows the end": func(b *bench) {
			b.plan.Duties[0].Open = []bool{false}
			b.Follow(b.plan)
			b.wait(100 * time.Millisecond)
		},
		"the log is blocked": func(b *bench) { b.wait(b.settings.HandoverTimeout) },
	} {
		b := newBench(t, routing.OrderKey, 1)
		b.set.Source.RealQueue = true
		b.attach(1, 0)
		b.plan.Duties[0].EndRound = []int{1}
		b.Follow(b.plan)
		b.wait(100 * time.Millisecond)
		reader := b.readers[0]
		reader.Activated()
		b.wait(100 * time.Millisecond)
		reader.ReachedEnd()
		b.set.Assign([]Assignment{{Owner: "other", OwnerReady: true}})
		b.wait(time.Second)
		if len(b.emptied) != 1 || reader.closed {
			t.Fatalf("%s: the ends told are %v, and the reader is closed: %t", name, b.emptied, reader.closed)
		}
		if release(b); !reader.closed {
			t.Errorf("%s, and the reader stays", name)
		}
	}
}
