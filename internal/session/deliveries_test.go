package session

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestDeliveriesMatchAPlainList(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		var d deliveries
		var outstanding []uint64
		for range 500 {
			if random.IntN(2) == 0 {
				// One in four is auto-acked, and only takes a number.
				if tag := d.number(random.IntN(2) == 0); random.IntN(4) > 0 {
					d.track(delivery{tag: tag})
					outstanding = append(outstanding, tag)
				}
				continue
			}
			tag, multiple := d.lastTag+1-min(d.lastTag+1, random.Uint64N(12)), random.IntN(8) == 0
			if random.IntN(20) == 0 {
				tag = 0
			}
			all := tag == 0 && multiple
			valid := all || slices.Contains(outstanding, tag)
			named := func(other uint64) bool { return all || valid && (other == tag || multiple && other < tag) }
			want := slices.DeleteFunc(slices.Clone(outstanding), func(other uint64) bool { return !named(other) })
			var got, left []uint64
			known := d.take(tag, multiple, func(entry *delivery) {
				got = append(got, entry.tag)
				d.forget(entry)
			})
			d.each(func(entry *delivery) { left = append(left, entry.tag) })
			if outstanding = slices.DeleteFunc(outstanding, named); known != valid || !slices.Equal(got, want) || !slices.Equal(left, outstanding) {
				t.Fatalf("seed %d: tag %d, multiple %t: took %v (%t) and left %v, want %v (%t) and %v", seed, tag, multiple, got, known, left, want, valid, outstanding)
			}
		}
	}
}

func TestOneHeldDeliveryDoesNotKeepTheLaterOnes(t *testing.T) {
	var d deliveries
	d.track(delivery{tag: d.number(true)})
	for range 10000 {
		d.track(delivery{tag: d.number(true)})
		d.take(d.lastTag, false, d.forget)
	}
	if cap(d.entries) > 16 {
		t.Errorf("room for %d entries is kept for one", cap(d.entries))
	}
}
