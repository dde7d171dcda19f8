package queue

import (
	"time"

	"github.com/shardproxy/shardproxy/internal/rabbit"
)

const (
	// A queue's consumers may be apps, so a standby also tries the fence whenever
	// one leaves, and then ever more rarely: the broker logs each refusal as an error.
	firstFenceRetry = 2 * time.Second
	lastFenceRetry  = 5 * time.Minute

	// A cluster can fail to delete an exclusive queue when its metadata store changes leader, and then no client can.
	// The next slot's fence stands in, but only on a probe's word: counts cannot tell a slow holder from a lost one.
	fenceSlots      = 4
	probeHeartbeats = 2

	// ownerPatience is how long a standby leaves a free fence to the shard's owner, which may have died.
	ownerPatience = 5 * time.Second
)

// fenceWatch decides when a standby tries the fence, and when it probes for a leaked one.
type fenceWatch struct {
	probeEvery time.Duration

	consumers int
	pause     time.Duration
	due       time.Time
	// probeAt is when the fences are probed next, for as long as the queue needs a reader.
	probeAt time.Time
	// yieldUntil is set while the fence is left to the owner.
	yieldUntil time.Time
}

func (w *fenceWatch) worthTrying(shown rabbit.Queue, now time.Time) bool {
	left := shown.Consumers == 0 || shown.Consumers < w.consumers
	w.consumers = shown.Consumers
	if left {
		w.pause = 0
	} else if now.Before(w.due) {
		return false
	}
	w.pause = min(max(2*w.pause, firstFenceRetry), lastFenceRetry)
	w.due = now.Add(w.pause)
	return true
}

// worthProbing ignores the count of consumers, since a quorum queue counts those of a lost node until it is back.
func (w *fenceWatch) worthProbing(needsReader bool, now time.Time) bool {
	due := needsReader && !w.probeAt.IsZero() && !now.Before(w.probeAt)
	if !needsReader {
		w.probeAt = time.Time{}
	} else if due || w.probeAt.IsZero() {
		w.probeAt = now.Add(w.probeEvery)
	}
	return due
}

// yields reports whether to leave the fence to the owner. A fence has no line, so whoever has the
// quickest node would win it, only to hand it on again, and each hand-over stops the shard.
func (w *fenceWatch) yields(ownerMayTakeIt bool, now time.Time) bool {
	if !ownerMayTakeIt {
		w.yieldUntil = time.Time{}
	} else if w.yieldUntil.IsZero() {
		w.yieldUntil = now.Add(ownerPatience)
	}
	return now.Before(w.yieldUntil)
}
