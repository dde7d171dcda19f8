package queue

// Full implements backend.Filler.
func (r *reader) Full() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.awaitsFront || r.ahead.consumer != "" && r.ahead.credit <= 0 && r.nextResize().more == 0
}
