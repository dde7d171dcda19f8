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

// Signal wakes a loop. Wake-ups that the loop has not taken yet count as one.
type Signal chan struct{}

// NewSignal returns a Signal that has not been raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Repeat runs step at each signal and each interval, until ctx ends. The signal may be nil.
func Repeat(ctx context.Context, signal Signal, interval time.Duration, step func()) {
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-signal:
		case <-ticker.C:
		}
		step()
	}
}

// Either returns a context that ends with the first of two.
func Either(ctx, other context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	if other.Err() != nil {
		cancel(context.Cause(other))
	}
	stop := context.AfterFunc(other, func() { cancel(context.Cause(other)) })
	return ctx, func() {
		stop()
		cancel(nil)
	}
}
