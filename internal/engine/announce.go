package engine

import (
	"context"
	"errors"
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
)

// maxUnsent bounds the records that wait for the log. Only counts of failures
// can come in greater numbers, and those are dropped.
const maxUnsent = 1024

// tell appends a record in the background, trying until the log has it.
func (v *VHost) tell(record layout.Record) {
	v.mu.Lock()
	defer v.mu.Unlock()
	defer v.announce.raise()
	// The first record may be on its way, so nothing joins it.
	if last := len(v.unsent) - 1; last > 0 && merge(&v.unsent[last], record) {
		return
	}
	if len(v.unsent) < maxUnsent || record.Type != layout.TypeFailures {
		v.unsent = append(v.unsent, record)
	}
}

func merge(into *layout.Record, r layout.Record) bool {
	alike := into.Type == r.Type && into.Queue == r.Queue && into.Generation == r.Generation &&
		into.Group == r.Group && into.Round == r.Round && into.Writer == r.Writer && into.Key == r.Key
	if !alike || len(into.Failures) >= maxUnsent {
		return false
	}
	into.Shards = append(into.Shards, r.Shards...)
	into.Failures = append(into.Failures, r.Failures...)
	return true
}

func (v *VHost) hasUnsent() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return len(v.unsent) > 0
}

// hasUnsentNote reports whether the removal of a note is still on its way.
func (v *VHost) hasUnsentNote(key string) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.ContainsFunc(v.unsent, func(r layout.Record) bool { return r.Type == layout.TypeNote && r.Key == key })
}

func (v *VHost) sendAnnouncements() {
	ctx, cancel := context.WithTimeout(v.ctx, callTimeout)
	defer cancel()
	v.announceSwitches(ctx)
	if !v.hasUnsent() {
		return
	}
	v.mu.Lock()
	record := v.unsent[0]
	v.mu.Unlock()
	if err := v.log.Append(ctx, record); err != nil && !isVerdict(err) {
		return
	}
	v.mu.Lock()
	v.unsent = slices.Delete(v.unsent, 0, 1)
	v.mu.Unlock()
	v.announce.raise()
}

// isVerdict reports whether the log has the record and refused it.
func isVerdict(err error) bool {
	verdicts := []error{layout.ErrNoQueue, layout.ErrExists, layout.ErrBusy, layout.ErrStale, layout.ErrLocked, layout.ErrLimit}
	return slices.ContainsFunc(verdicts, func(verdict error) bool { return errors.Is(err, verdict) })
}

// announceSwitches tells the log of each old generation that has confirmed all
// that this sidecar sent to it.
func (v *VHost) announceSwitches(ctx context.Context) {
	current := v.view.Load()
	busy, writer := v.busyRoutes(), v.log.Writer()
	for name, l := range current.state.Layouts {
		if l.Old == nil || !slices.Contains(l.Old.Writers, writer) {
			continue
		}
		if slices.ContainsFunc(busy, func(r *Route) bool { return r.Queue == nil || r.Queue == current.queues[name] }) {
			continue
		}
		// A failure is mended by the next round.
		_ = v.log.Append(ctx, layout.Record{Type: layout.TypeSwitched, Queue: name, Generation: l.Old.Generation.ID, Writer: writer})
	}
}
