package consumerpool

import (
	"math/rand/v2"
	"reflect"
	"testing"
	"time"
)

const goldenClaims = "\x01\x01\x01q\x08\x03\x02\x01\x03\x01\x05\x01\x05\xac\x02"

func TestClaimsKeepTheirEncoding(t *testing.T) {
	want := Claims{"q": {Shards: 8, Consumers: 3, Owned: []int{1, 5}, Active: []int{5}, Load: map[int]uint32{5: 300}}}
	if got, err := DecodeClaims([]byte(goldenClaims)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("decoded %+v, %v", got, err)
	}
	untidy := Claims{"q": {Shards: 8, Consumers: 3, Owned: []int{5, 1, 5, 8}, Active: []int{-1, 5}, Load: map[int]uint32{5: 300, 9: 1}}}
	if got := string(EncodeClaims(untidy)); got != goldenClaims {
		t.Errorf("encoded %q", got)
	}
}

func TestBadClaimsAreRefused(t *testing.T) {
	bad := []string{"\x02\x00", goldenClaims + "\x00", "\x01\x01\x01q\x02\x01\x01\x02\x00\x00", "\x01\x01\x01q\x81\x08\x00\x00\x00\x00"}
	for cut := 1; cut < len(goldenClaims); cut++ {
		bad = append(bad, goldenClaims[:cut])
	}
	for _, data := range bad {
		if claims, err := DecodeClaims([]byte(data)); err == nil {
			t.Errorf("%q decoded as %+v", data, claims)
		}
	}
}

func FuzzDecodeClaims(f *testing.F) {
	f.Add([]byte(goldenClaims))
	f.Add(EncodeClaims(evenPool(1, 3, 4).settled().withLoad(func(s int) uint32 { return 1 << (9 * s) })["m0"]))
	f.Fuzz(func(t *testing.T, data []byte) {
		claims, err := DecodeClaims(data)
		if err != nil {
			return
		}
		if again, err := DecodeClaims(EncodeClaims(claims)); err != nil || !reflect.DeepEqual(again, claims) {
			t.Fatalf("%+v came back as %+v, %v", claims, again, err)
		}
		for set, assignments := range Assign("a", poolView{"a": claims, "b": claims}) {
			for _, assignment := range assignments {
				if (assignment.Owner == "") != (claims[set].Consumers == 0) {
					t.Fatalf("%+v gave %+v", claims[set], assignment)
				}
			}
		}
	})
}

func TestLoadMeterIgnoresNoiseAndFollowsChange(t *testing.T) {
	var (
		meter   LoadMeter
		settled uint64
		now     = time.Unix(0, 0)
		r       = rand.New(rand.NewPCG(1, 1))
	)
	run := func(shard, seconds int, rate uint64) (changes int) {
		for range seconds {
			before := meter.Loads()[shard]
			now, settled = now.Add(time.Second), settled+rate/2+r.Uint64N(rate+1)
			if meter.Observe(shard, settled, now); meter.Loads()[shard] != before {
				changes++
			}
		}
		if got := uint64(meter.Loads()[shard]); got < rate*2/3 || got > rate*3/2+meterNoise {
			t.Fatalf("a rate of %d reads as %d", rate, got)
		}
		return changes
	}
	run(0, 60, 1000)
	if changes := run(0, 3600, 1000); changes > 1 {
		t.Errorf("a steady load changed %d times", changes)
	}
	settled = 0
	run(0, 10, 1000)
	run(0, 120, 8000)
	if run(1, 30, 0); len(meter.Loads()) != 2 {
		t.Errorf("want the shard just let go and the idle one, got %v", meter.Loads())
	}
	if run(1, 60, 0); len(meter.Loads()) != 1 {
		t.Errorf("a shard long gone is still there: %v", meter.Loads())
	}
}

func TestTimeWithAnotherMemberDoesNotLowerALoad(t *testing.T) {
	var meter LoadMeter
	now, settled := time.Unix(0, 0), uint64(0)
	for range 5 {
		for range 8 {
			now, settled = now.Add(time.Second), settled+1000
			meter.Observe(0, settled, now)
		}
		now = now.Add(20 * time.Second)
	}
	if load := meter.Loads()[0]; load < 900 {
		t.Errorf("a rate of 1000 reads as %d", load)
	}
}
