package queue

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

func TestWindowSettlesExactlyWhatWasAsked(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var w window
		atBroker, wanted := map[uint64]bool{}, map[uint64]bool{}
		for last := uint64(0); last < 300; {
			for range 1 + random.IntN(4) {
				last++
				w.Add(last)
				atBroker[last], wanted[last] = true, true
			}
			tags := make([]uint64, 1+random.IntN(12))
			for i := range tags {
				tags[i] = last + 1 - random.Uint64N(min(last, 12)+1)
				delete(wanted, tags[i])
			}
			for _, settle := range w.ack(w.reject(nil, tags[0]), tags[1:]) {
				if !atBroker[settle.Tag] {
					t.Fatalf("seed %d: unknown delivery tag %d", seed, settle.Tag)
				}
				maps.DeleteFunc(atBroker, func(tag uint64, _ bool) bool { return tag == settle.Tag || settle.Multiple && tag < settle.Tag })
			}
			if !maps.Equal(atBroker, wanted) || w.Len() != len(wanted) {
				t.Fatalf("seed %d: the broker holds %v, not %v, and the window %d", seed, atBroker, wanted, w.Len())
			}
		}
	}
}

func TestSettledPrefixTakesOneFrame(t *testing.T) {
	var w window
	for tag := range uint64(5) {
		w.Add(tag + 1)
	}
	want := []wire.Settle{{Method: wire.BasicAckID, Tag: 3, Multiple: true}}
	if got := w.ack(nil, []uint64{2, 3, 1}); !slices.Equal(got, want) {
		t.Errorf("got %v", got)
	}
}
