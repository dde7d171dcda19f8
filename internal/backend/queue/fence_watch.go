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

	// A cluster can fail to delete an exclusive queue when its metadata store
	// changes leader, and then no client can. A holder that lives subscribes or is
	// dropped within leakHeartbeats, so after that the next slot's fence stands in.
	leakHeartbeats = 5
	fenceSlots     = 4
)

// fenceWatch decides when a standby tries the fence, and which fences have leaked.
type fenceWatch struct {
	leakAfter time.Duration
	// leaked counts the slots, from the first, that may be passed over.
	leaked int

	consumers int
	pause     time.Duration
	due       time.Time
	// strandedSince is when the queue was first seen with messages and no consumer.
	strandedSince time.Time
	// probeAt is when the fences are probed next, for as long as the queue needs a reader.
	probeAt time.Time
}

func (w *fenceWatch) worthTrying(shown rabbit.Queue, now time.Time) bool {
	switch {
	// A quorum queue with no leader shows no consumers, but no messages either.
	case shown.Consumers > 0 || shown.Messages == 0:
		w.strandedSince, w.leaked = time.Time{}, 0
	case w.strandedSince.IsZero():
		w.strandedSince = now
	case now.Sub(w.strandedSince) >= w.leakAfter:
		w.strandedSince, w.leaked = now, min(w.leaked+1, fenceSlots-1)
	}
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

// worthProbing covers what the counts cannot show. With Khepri, a lost node's fences stay until it is back,
// and so do its consumers in a quorum queue's count. And a layout change may need a reader on an empty queue.
func (w *fenceWatch) worthProbing(needsReader bool, now time.Time) bool {
	due := needsReader && !w.probeAt.IsZero() && !now.Before(w.probeAt)
	if !needsReader {
		w.probeAt = time.Time{}
	} else if due || w.probeAt.IsZero() {
		w.probeAt = now.Add(w.leakAfter / 2)
	}
	return due
}
