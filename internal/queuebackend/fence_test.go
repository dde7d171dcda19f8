package queuebackend

import (
	"testing"
	"time"
)

func TestStandbyTriesAHeldFenceRarelyAndAFreedOneAtOnce(t *testing.T) {
	var watch fenceWatch
	now := time.Unix(0, 0)
	tries := func(consumers int, span time.Duration) (count int) {
		for end := now.Add(span); now.Before(end); now = now.Add(fencePoll) {
			if watch.worthTrying(consumers, now) {
				count++
			}
		}
		return count
	}
	if got := tries(2, time.Hour); got < 12 || got > 20 {
		t.Errorf("%d tries in an hour", got)
	}
	if got := tries(1, firstFenceRetry+fencePoll); got != 2 {
		t.Errorf("%d tries after a consumer left, want one at once and one soon after", got)
	}
	if got := tries(0, 3*fencePoll); got != 3 {
		t.Errorf("%d tries in 3 polls of a queue with no consumer", got)
	}
}
