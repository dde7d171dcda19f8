package wait

import (
	"sync"
	"time"
)

// Turns lets any number of goroutines share one rate, in the order in which they came. Its zero value is ready.
type Turns struct {
	start sync.Once
	ticks <-chan time.Time
}

// Next yields to one receiver in each interval, which must always be the same.
func (t *Turns) Next(interval time.Duration) <-chan time.Time {
	t.start.Do(func() { t.ticks = time.Tick(interval) })
	return t.ticks
}
