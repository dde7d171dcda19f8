package queue

import (
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// These are the times between two looks at any fences, for each of the two kinds of standby.
const dueLookInterval, spareLookInterval = 100 * time.Millisecond, 250 * time.Millisecond

// lastOutOfTurn is the longest pause after which a standby still looks out of turn.
const lastOutOfTurn = 8 * time.Second

// standbys keeps the cost of waiting for fences flat in their number. Standbys take turns
// to look, and one that finds its queue's reader gone stirs the others. A sidecar that
// is lost leaves all its fences at once, so the first look at any of them is enough.
type standbys struct {
	// Those that are meant to have the fence do not queue up behind the many that are not.
	due, spare wait.Turns

	mu      sync.Mutex
	changed chan struct{}
}

// stirred is closed at the next stir.
func (s *standbys) stirred() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed == nil {
		s.changed = make(chan struct{})
	}
	return s.changed
}

func (s *standbys) stir() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed != nil {
		close(s.changed)
		s.changed = nil
	}
}

// awaitNextLook reports whether the reader still waits. A standby that is new, or was
// stirred, also looks out of turn, at pauses that double.
func (r *reader) awaitNextLook(pace *wait.Backoff, stirred <-chan struct{}) bool {
	pause := pace.Next()
	if !wait.Sleep(r.ctx, min(pause, fencePoll)) || pause <= fencePoll {
		return r.ctx.Err() == nil
	}
	turn := r.source.standbys.due.Next(dueLookInterval)
	if r.standby.Load() {
		turn = r.source.standbys.spare.Next(spareLookInterval)
	}
	var outOfTurn <-chan time.Time
	if pause <= lastOutOfTurn {
		outOfTurn = time.After(pause - fencePoll)
	}
	select {
	case <-turn:
	case <-outOfTurn:
	case <-stirred:
		*pace = wait.Backoff{First: fencePoll, Most: pace.Most}
	case <-r.wake:
	case <-r.ctx.Done():
	}
	return r.ctx.Err() == nil
}
