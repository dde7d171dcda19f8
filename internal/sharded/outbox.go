package sharded

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// maxUnsent bounds the records that wait for the log. Only counts of failures
	// can come in greater numbers, and those are dropped.
	maxUnsent   = 1024
	resendDelay = 250 * time.Millisecond
)

// outbox holds the records that Tell has yet to append. The first may be on its way.
type outbox struct {
	due     wait.Signal
	mu      sync.Mutex
	records []layout.Record
}

// Tell appends a record in the background, trying until the log has it. It never blocks.
func (v *VHost) Tell(record layout.Record) {
	o := &v.outbox
	o.mu.Lock()
	defer o.mu.Unlock()
	defer o.due.Raise()
	if last := len(o.records) - 1; last > 0 {
		if merged := merge(o.records[last], record); merged != nil {
			o.records[last] = merged
			return
		}
	}
	if _, droppable := record.(layout.Failed); len(o.records) < maxUnsent || !droppable {
		o.records = append(o.records, record)
	}
}

// merge returns one record that says what both do, or nil.
func merge(first, second layout.Record) layout.Record {
	switch a := first.(type) {
	case layout.Read:
		if b, alike := second.(layout.Read); alike && a.Ref == b.Ref && a.Group == b.Group && a.Round == b.Round {
			a.Shards = append(a.Shards, b.Shards...)
			return a
		}
	case layout.Failed:
		if b, alike := second.(layout.Failed); alike && a.Queue == b.Queue && len(a.Failures) < maxUnsent {
			a.Failures = append(a.Failures, b.Failures...)
			return a
		}
	default:
		if reflect.DeepEqual(first, second) {
			return first
		}
	}
	return nil
}

// Unsent lists the records that Tell has yet to append.
func (v *VHost) Unsent() []layout.Record {
	v.outbox.mu.Lock()
	defer v.outbox.mu.Unlock()
	return slices.Clone(v.outbox.records)
}

func (v *VHost) sendOutbox() {
	o := &v.outbox
	wait.Repeat(v.Ctx, o.due, resendDelay, func() {
		unsent := v.Unsent()
		if len(unsent) == 0 {
			return
		}
		ctx, cancel := context.WithTimeout(v.Ctx, CallTimeout)
		defer cancel()
		if err := v.Log.Append(ctx, unsent[0]); err != nil && !layout.IsVerdict(err) {
			return
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		o.records = slices.Delete(o.records, 0, 1)
		o.due.Raise()
	})
}
