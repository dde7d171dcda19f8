package consumerpool

import (
	"maps"
	"math"
	"time"
)

const (
	// meterWindow is the shortest time over which a rate is measured.
	meterWindow = 5 * time.Second
	// A shard that goes unobserved for longer than meterGap was with another member meanwhile.
	meterGap = 3 * time.Second
	// meterMemory is the time constant of the smoothing.
	meterMemory = 30 * time.Second
	// meterLinger is how long a shard's figure outlasts its last observation.
	meterLinger = time.Minute
	// A figure is replaced when the rate is off by more than this factor plus meterNoise messages a second.
	meterDrift = 1.4
	meterNoise = 10
	// meterSteps is the number of possible figures in each doubling.
	meterSteps = 8
)

// LoadMeter turns one set's counts of settled messages into loads that seldom change. The zero value is ready
// for use. It is not safe for concurrent use.
type LoadMeter struct {
	shards map[int]*meteredShard
	swept  time.Time
}

type meteredShard struct {
	since    time.Time // when the open window began
	settled  uint64    // the count at that time
	observed time.Time
	measured time.Duration
	rate     float64
	figure   uint32
}

// Observe records the running total of messages settled on a shard. Call it every second for each Active
// shard, idle or not. A gap, or a total that has fallen, starts a new window.
func (m *LoadMeter) Observe(shard int, settled uint64, now time.Time) {
	if now.Sub(m.swept) >= meterWindow {
		m.swept = now
		maps.DeleteFunc(m.shards, func(_ int, s *meteredShard) bool { return now.Sub(s.since) > meterLinger })
	}
	if m.shards == nil {
		m.shards = map[int]*meteredShard{}
	}
	s := m.shards[shard]
	if s == nil {
		s = &meteredShard{}
		m.shards[shard] = s
	}
	gap := now.Sub(s.observed)
	s.observed = now
	switch {
	case gap > meterGap, settled < s.settled:
	case now.Sub(s.since) < meterWindow:
		return
	default:
		s.closeWindow(settled-s.settled, now.Sub(s.since))
	}
	s.since, s.settled = now, settled
}

func (s *meteredShard) closeWindow(messages uint64, window time.Duration) {
	// A plain mean at first, so that the first windows do not weigh more than the later ones.
	s.measured = min(s.measured, meterMemory) + window
	s.rate += (float64(messages)/window.Seconds() - s.rate) * window.Seconds() / s.measured.Seconds()
	figure := float64(s.figure)
	switch {
	case s.rate <= figure*meterDrift+meterNoise && figure <= s.rate*meterDrift+meterNoise:
	case s.rate < meterNoise:
		s.figure = 0
	default:
		s.figure = uint32(min(maxLoad, math.Exp2(math.Round(math.Log2(s.rate)*meterSteps)/meterSteps)))
	}
}

// Loads returns messages a second for each shard that has been measured. A shard stays for a while after its
// last observation; put all of them in the claim, so that a shard's weight is not forgotten while it moves.
func (m *LoadMeter) Loads() map[int]uint32 {
	loads := make(map[int]uint32, len(m.shards))
	for shard, s := range m.shards {
		if s.measured > 0 {
			loads[shard] = s.figure
		}
	}
	return loads
}
