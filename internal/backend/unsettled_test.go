package backend

import (
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestUnsettledAgreesWithAMapAndStaysSmall(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		var u Unsettled[uint64]
		want := map[uint64]uint64{}
		for last := uint64(0); last < 500; {
			for range random.IntN(4) {
				last += 1 + random.Uint64N(2)
				*u.Add(last), want[last] = 3*last, 3*last
			}
			var ids, had []uint64
			inOrder := slices.Sorted(maps.Keys(want))[:random.IntN(len(want)+1)]
			for i := range random.IntN(12) {
				id := last + 1 - random.Uint64N(min(last, 12)+1)
				if i < len(inOrder) {
					id = inOrder[i]
				}
				if want[id] != 0 {
					had = append(had, id)
				}
				ids = append(ids, id)
				delete(want, id)
			}
			settled := u.Settle(ids)
			oldest, found := u.Oldest()
			switch {
			case !slices.Equal(settled, had), !maps.Equal(maps.Collect(u.All()), want), u.Len() != len(want):
				t.Fatalf("seed %d: settled %v of %v, which left %+v", seed, settled, ids, u)
			case found != (len(want) > 0), found && oldest != slices.Min(slices.Collect(maps.Keys(want))):
				t.Fatalf("seed %d: the oldest of %v is %d", seed, want, oldest)
			case len(u.entries) > 2*len(want):
				t.Fatalf("seed %d: %d entries for %d deliveries", seed, len(u.entries), len(want))
			}
		}
	}
}
