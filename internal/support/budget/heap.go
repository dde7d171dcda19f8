package budget

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	// baseBytes is for what the runtime holds beside messages and their garbage.
	baseBytes    = 16 << 20
	heapInterval = 250 * time.Millisecond
)

// LimitHeap keeps Go's soft memory limit in step with a budget until ctx ends;
// left alone, the heap grows to twice what is live. GOMEMLIMIT overrules it.
func LimitHeap(ctx context.Context, budget int64) {
	if os.Getenv("GOMEMLIMIT") != "" {
		return
	}
	defer debug.SetMemoryLimit(debug.SetMemoryLimit(-1))
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	for ctx.Err() == nil {
		metrics.Read(samples)
		debug.SetMemoryLimit(heapLimit(budget, int64(samples[0].Value.Uint64()+samples[1].Value.Uint64())))
		select {
		case <-ctx.Done():
		case <-time.After(heapInterval):
		}
	}
}

// heapLimit yields to what the budget does not cover, such as thousands of
// connections. Under a limit that it cannot meet, the collector never rests.
func heapLimit(budget, live int64) int64 { return max(budget*3/2, live*4/3) + baseBytes }
