package session

import (
	"time"
)

const (
	// gatherPause is how long a streaming app's frames are left in the socket.
	gatherPause = time.Millisecond
	// deepPipeline is more messages than an app gets through in a pause, so an
	// app with that many under way is not waiting for the latest.
	deepPipeline = 128
	// gatherAfter such messages in a row start the pauses.
	gatherAfter = 256
	// They go on while each gathers fullBatch messages, and stop below thinBatch.
	fullBatch = 64
	thinBatch = 4
	// A read of ampleRead bytes is cheap enough for each message as it is.
	ampleRead = 128 << 10
)

// gatherer decides when to pause between reads of an app. Clients make one
// write for each publish and each ack, and waking up for each costs both sides
// more than all the rest of the work.
type gatherer struct {
	// streak counts the latest methods that were sent into a deep pipeline.
	streak int
	// batch counts the methods since the last read.
	batch   int
	pausing bool
}

// note takes one method of the app, with the number of its channel's messages
// that await a confirm or an ack as it does. Any other method has none.
func (g *gatherer) note(underWay int) {
	g.batch++
	g.streak++
	if underWay < deepPipeline {
		g.streak = 0
	}
}

// shouldPause follows each read, of so many bytes.
func (g *gatherer) shouldPause(read int) bool {
	if g.pausing && g.batch < thinBatch {
		g.streak = 0
	}
	g.pausing = read < ampleRead && (g.streak >= gatherAfter || g.pausing && g.batch >= fullBatch)
	g.batch = 0
	return g.pausing
}
