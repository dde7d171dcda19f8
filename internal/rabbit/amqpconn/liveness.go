package amqpconn

import (
	"sync/atomic"
	"time"
)

// The broker drops a connection two heartbeats after the last byte it got, at
// the earliest. That byte may be one beat older than the fault, so patience
// plus a beat stays below two heartbeats.
const (
	beatsPerHeartbeat = 4
	patienceInBeats   = 6
	// No other reader takes over when a connection that is not leased ends, so it can wait for a busy broker.
	unleasedPatienceInBeats = 12
)

// liveness judges a connection by its traffic. Times count from its start.
type liveness struct {
	patience time.Duration
	leased   bool

	heard, wrote atomic.Int64
	paused       atomic.Bool
	stale        atomic.Bool
}

// fresh stays false once it was false.
func (l *liveness) fresh(now time.Duration) bool {
	silent := !l.paused.Load() && now-time.Duration(l.heard.Load()) > l.patience
	// After a freeze, old bytes in the socket would pass for signs of life.
	mute := l.leased && now-time.Duration(l.wrote.Load()) > l.patience
	if silent || mute {
		l.stale.Store(true)
	}
	return !l.stale.Load()
}

func (l *liveness) noteRead(now time.Duration) bool {
	fresh := l.fresh(now)
	l.heard.Store(int64(now))
	return fresh
}

func (l *liveness) noteWrite(now time.Duration) {
	l.fresh(now)
	l.wrote.Store(int64(now))
}

func (l *liveness) pause() { l.paused.Store(true) }

func (l *liveness) resume(now time.Duration) {
	l.heard.Store(int64(now))
	l.paused.Store(false)
}
