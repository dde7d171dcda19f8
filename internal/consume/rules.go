package consume

import (
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// ApplyRules follows a change in the queue's pauses.
func (q *Queue) ApplyRules() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.applyAllRules()
}

func (q *Queue) applyAllRules() {
	for _, g := range q.groups {
		q.applyRules(g)
	}
}

// applyRules tells a group of the pauses and the errands that concern it. It needs the lock.
func (q *Queue) applyRules(g *group) {
	// A command's readers deliver nothing anyway, and must go on with their keys' side queues.
	rules := consumerpool.Rules{Paused: q.IsPaused(g.spec.name) && !g.spec.visits}
	var paused []layout.Selector
	for _, pause := range q.Pauses() {
		if pause.Covers(g.spec.name) {
			paused = append(paused, pause.Selector)
		}
	}
	if len(paused) > 0 {
		isPaused := layout.AnyOf(paused...)
		rules.Pauses = func(m *consumerpool.Message) bool { return isPaused(&m.Message) }
	}

	errands := slices.DeleteFunc(slices.Clone(q.errands), func(e *Errand) bool { return !e.concerns(g.spec) })
	rules.Parks = parkedBy(errands, func(e *Errand) bool { return e.Only == nil })
	rules.ParksAtOnce = parkedBy(errands, func(e *Errand) bool { return e.Only != nil })
	g.Do(func(pool *consumerpool.Group) {
		g.errands = errands
		pool.SetRules(rules)
	})
}

// parkedBy returns a test for the messages that some of the errands park, or nil when they park none.
func parkedBy(errands []*Errand, wanted func(*Errand) bool) func(*consumerpool.Message) bool {
	parking := slices.DeleteFunc(slices.Clone(errands), func(e *Errand) bool { return !e.Parks || e.ending || !wanted(e) })
	if len(parking) == 0 {
		return nil
	}
	return func(m *consumerpool.Message) bool {
		return slices.ContainsFunc(parking, func(e *Errand) bool { return e.picks(m) })
	}
}
