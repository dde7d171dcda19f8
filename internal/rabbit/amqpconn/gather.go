package amqpconn

import "time"

const (
	// gatherPause is how long a stream of deliveries is left in the socket.
	gatherPause = time.Millisecond
	// The pauses start after so many reads in a row that came sooner than that. Each false start doubles the number.
	firstStreak, longestStreak = 32, 4096
	// They go on while each gathers thinBatch deliveries. A read of ampleRead bytes needs none.
	thinBatch = 4
	ampleRead = 128 << 10
)

// gatherer decides when to pause between reads. The broker writes about one packet at a time,
// and waking up for each, and acking each, costs both sides more than the messages do.
type gatherer struct {
	// delivered counts the deliveries since the last read.
	delivered      int
	streak, needed int
	lastRead       time.Duration
	paused         bool
}

// shouldPause follows each read, of so many bytes and at that age of the connection.
func (g *gatherer) shouldPause(read int, age time.Duration) bool {
	switch {
	case g.paused && g.delivered >= thinBatch:
		g.streak, g.needed = firstStreak, firstStreak
	case g.paused:
		g.streak, g.needed = 0, min(2*max(firstStreak, g.needed), longestStreak)
	case g.delivered > 0 && age-g.lastRead < gatherPause:
		g.streak++
	case g.delivered > 0:
		g.streak = 0
	}
	g.delivered, g.lastRead = 0, age
	g.paused = g.streak >= max(firstStreak, g.needed) && read < ampleRead
	return g.paused
}
