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
	rules := consumerpool.Rules{Paused: q.IsPaused(g.spec.name)}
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
	parking := slices.DeleteFunc(slices.Clone(errands), func(e *Errand) bool { return !e.Parks || e.ending })
	if len(parking) > 0 {
		rules.Parks = func(m *consumerpool.Message) bool {
			return slices.ContainsFunc(parking, func(e *Errand) bool { return e.picks(m) })
		}
	}
	g.Do(func(pool *consumerpool.Group) {
		g.errands = errands
		pool.SetRules(rules)
	})
}
