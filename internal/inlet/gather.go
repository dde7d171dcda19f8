package inlet

import "time"

const (
	// An inlet is busy after a loadPeriod that brought busyMessages.
	loadPeriod   = 100 * time.Millisecond
	busyMessages = 200
	// gatherTime is how often a busy inlet's messages are sent, unless a batch is full sooner.
	gatherTime = 15 * time.Millisecond
)

// gatherer spaces out the batches of a busy inlet, since the broker pays for a stream by the batch.
type gatherer struct {
	periodBegan, sentAt time.Time
	messages            int
	busy                bool
}

func (g *gatherer) noteSent(messages int, now time.Time) {
	if age := now.Sub(g.periodBegan); age >= loadPeriod {
		g.busy = g.messages >= busyMessages && age < 2*loadPeriod
		g.periodBegan, g.messages = now, 0
	}
	g.messages, g.sentAt = g.messages+messages, now
}

// pause is how long a batch that is not full should wait for more.
func (g *gatherer) pause(now time.Time) time.Duration {
	if !g.busy {
		return 0
	}
	return max(0, gatherTime-now.Sub(g.sentAt))
}
