package consumerpool

import "time"

// handlingMemory is how long the time that an app took for a message counts, at least.
const handlingMemory = time.Minute

// handlingTime tells a message that hangs from those of an app that is slow with all.
type handlingTime struct {
	// longest is of the messages that were settled since agedAt, and before of those in the period until then.
	longest, before time.Duration
	agedAt          time.Time
}

func (h *handlingTime) note(nanoseconds int64) {
	h.longest = max(h.longest, time.Duration(nanoseconds))
}

func (h *handlingTime) age(now time.Time) {
	if now.Sub(h.agedAt) >= handlingMemory {
		h.longest, h.before, h.agedAt = 0, h.longest, now
	}
}

// overdue is how long an app must have held a message for that to be unusual.
func (h *handlingTime) overdue(least time.Duration) time.Duration {
	return max(least, 2*h.longest, 2*h.before)
}
