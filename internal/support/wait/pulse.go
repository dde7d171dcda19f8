package wait

import (
	"sync/atomic"
	"time"
)

// StuckAfter is how long a Pulse may be silent before its loop counts as stuck.
const StuckAfter = 10 * time.Second

// Pulse lets others see that a loop still turns. The zero value has not started.
type Pulse struct{ last atomic.Pointer[time.Time] }

// Beat is called with each turn of the loop.
func (p *Pulse) Beat() { p.last.Store(new(time.Now())) }

// Silence is the time since the last beat, or 0 before the first.
func (p *Pulse) Silence() time.Duration {
	if last := p.last.Load(); last != nil {
		return time.Since(*last)
	}
	return 0
}
