package amqpconn

import (
	"testing"
	"time"
)

func TestOnlyAStreamOfDeliveriesIsGathered(t *testing.T) {
	for name, c := range map[string]struct {
		gap time.Duration
		// inPause is how many deliveries a pause gathers.
		inPause, least, most int
	}{
		"a stream":                     {gap: 100 * time.Microsecond, inPause: 10, least: 9900, most: 10_000},
		"one round trip at a time":     {gap: 100 * time.Microsecond, inPause: 1, least: 1, most: 10},
		"a message every now and then": {gap: 2 * gatherPause, inPause: 10},
	} {
		var g gatherer
		pauses := 0
		for read := range 10_000 {
			g.delivered = 1
			if g.paused {
				g.delivered = c.inPause
				pauses++
			}
			g.shouldPause(1000, time.Duration(read)*c.gap)
		}
		if pauses < c.least || pauses > c.most {
			t.Errorf("%s: %d pauses", name, pauses)
		}
	}
}
