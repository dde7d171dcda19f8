package engine

import (
	"context"
	"reflect"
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
	if last := len(v.unsent) - 1; last > 0 {
		if merged := merge(v.unsent[last], record); merged != nil {
			v.unsent[last] = merged
			return
		}
	}
	if _, droppable := record.(layout.Failed); len(v.unsent) < maxUnsent || !droppable {
		v.unsent = append(v.unsent, record)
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

func (v *VHost) hasUnsent() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return len(v.unsent) > 0
}

// hasUnsentNote reports whether the removal of a note is still on its way.
func (v *VHost) hasUnsentNote(key string) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return slices.ContainsFunc(v.unsent, func(r layout.Record) bool {
		note, isNote := r.(layout.Note)
		return isNote && note.Key == key
	})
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
	if err := v.log.Append(ctx, record); err != nil && !layout.IsVerdict(err) {
		return
	}
	v.mu.Lock()
	v.unsent = slices.Delete(v.unsent, 0, 1)
	v.mu.Unlock()
	v.announce.raise()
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
		_ = v.log.Append(ctx, layout.Switched{Ref: layout.Ref{Queue: name, Generation: l.Old.Generation.ID}, Writer: writer})
	}
}
