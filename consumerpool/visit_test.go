package consumerpool

import (
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// A gated shard has a key's newer messages, and a visit can bring them before the older ones come.
func TestAVisitDeliversNothingFromAGatedShard(t *testing.T) {
	const key, otherKey, newer = 1, 2, 100
	b := newBench(t, routing.OrderStrict, 2)
	b.plan.Duties[0].Open[1] = false
	b.Follow(b.plan)
	w := b.attach(10, 0)
	b.set.Shards[1].Visit(b.now.Add(time.Second))
	b.Advance(b.now)
	visitor := b.readers[1]
	visitor.Activated()
	visitor.Receive(&Message{Delivery: backend.Delivery{ID: newer}, Key: key}, b.now)

	b.send(key, otherKey)
	w.expect(2)
	b.wait(time.Second)
	w.expect(1)
	w.settle(Acked, 1, 2)
	w.expect()
	if !visitor.closed || len(visitor.acked) > 0 {
		t.Errorf("the visitor has closed: %t, with the acks %v", visitor.closed, visitor.acked)
	}
}
