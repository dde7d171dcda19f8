package engine

import (
	"sync"
	"time"
)

// recent remembers the broker's answers for a few seconds, and then forgets them all.
type recent[V any] struct {
	mu      sync.Mutex
	since   time.Time
	answers map[string]V
}

func (r *recent[V]) get(question string, ask func() V) V {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) > policyInterval {
		r.since, r.answers = time.Now(), map[string]V{}
	}
	answer, known := r.answers[question]
	if !known {
		answer = ask()
		r.answers[question] = answer
	}
	return answer
}
