package status

import (
	"cmp"
	"slices"
	"time"
)

// Pause is an operator's stop of deliveries.
type Pause struct {
	// Key is "" for the whole queue.
	Key   string    `json:"key,omitempty"`
	Since time.Time `json:"since"`
}

// IsPaused reports whether the whole queue is.
func (r *QueueReport) IsPaused() bool { return pausesAll(r.Pauses) }

// IsPaused reports whether the whole queue is.
func (q *Queue) IsPaused() bool { return pausesAll(q.Pauses) }

func pausesAll(pauses []Pause) bool {
	return slices.ContainsFunc(pauses, func(p Pause) bool { return p.Key == "" })
}

// mergePauses takes the longest list. All members have the same, but those of the first release, which have none.
func mergePauses(parts []part, hideKeys bool) []Pause {
	longest := slices.MaxFunc(parts, func(a, b part) int { return cmp.Compare(len(a.Pauses), len(b.Pauses)) })
	pauses := slices.Clone(longest.Pauses)
	for i := range pauses {
		if hideKeys && pauses[i].Key != "" {
			pauses[i].Key = HiddenKey
		}
	}
	return pauses
}
