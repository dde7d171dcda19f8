// Package wait has the small means by which goroutines pause and wake each other.
package wait

import (
	"context"
	"time"
)

// Sleep pauses, and reports whether ctx is still alive.
func Sleep(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return ctx.Err() == nil
}

// Wake signals the goroutine that waits on a channel with room for one, now or
// when it next does. Signals that it has not taken yet count as one.
func Wake(signals chan<- struct{}) {
	select {
	case signals <- struct{}{}:
	default:
	}
}
