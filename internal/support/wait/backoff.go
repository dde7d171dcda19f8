package wait

import (
	"context"
	"time"
)

// Backoff gives pauses that double from First up to Most. With no Most, each is First.
type Backoff struct {
	First, Most time.Duration
	last        time.Duration
}

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.last = max(b.First, min(2*b.last, b.Most))
	return b.last
}

// Reset makes the next pause the first again.
func (b *Backoff) Reset() { b.last = 0 }

// Sleep takes the next pause, and reports whether ctx is still alive.
func (b *Backoff) Sleep(ctx context.Context) bool { return Sleep(ctx, b.Next()) }

// Retry calls try, and pauses and calls it again for as long as it asks for that. It returns the
// last call's error, also when patience has run out, or the cause if ctx ends during a pause.
func Retry(ctx context.Context, pauses Backoff, patience time.Duration, try func() (again bool, err error)) error {
	for deadline := time.Now().Add(patience); ; {
		again, err := try()
		if !again || time.Now().After(deadline) {
			return err
		}
		if !pauses.Sleep(ctx) {
			return context.Cause(ctx)
		}
	}
}
