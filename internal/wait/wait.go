// Package wait has the pause that a context can end.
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
