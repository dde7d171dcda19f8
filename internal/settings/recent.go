package settings

import (
	"sync"
	"time"
)

// recent remembers the broker's answers for a while, and then forgets them all.
type recent[V any] struct {
	mu      sync.Mutex
	since   time.Time
	answers map[string]V
}

func (r *recent[V]) get(question string, lifetime time.Duration, ask func() (V, error)) (V, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) > lifetime {
		r.since, r.answers = time.Now(), map[string]V{}
	}
	if answer, known := r.answers[question]; known {
		return answer, nil
	}
	answer, err := ask()
	if err == nil {
		r.answers[question] = answer
	}
	return answer, err
}
