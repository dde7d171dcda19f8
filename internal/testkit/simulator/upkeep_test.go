package simulator

import (
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

// startUpkeep runs the planners in loops that overlap, as package control does. The pauses
// are random, since no promise may depend on who takes a step, or when.
func (m *member) startUpkeep() {
	m.repeat(300*ms, func(t *task) {
		if l := t.layout(); l != nil && l.Old != nil {
			t.run(reconcile.Switch(t.view()))
		}
	})
	m.repeat(pick(m.world, 500*ms, 2*second), (*task).advance)
	m.repeat(second, func(t *task) {
		switch {
		case t.stopping:
		case t.layout() != nil:
			t.run(&t.takeOver)
			t.run(&t.endingSides)
		case t.inUse:
			t.firstUse()
		}
		t.run(reconcile.Sweep(t.state))
		if t.chance(0.1) {
			t.run(reconcile.Tidy(t.view()))
			t.run(reconcile.DropDead(t.state.Writers))
		}
	})
}

func (t *task) isChanging() bool {
	l := t.layout()
	return l != nil && (l.Old != nil || l.Swap != nil)
}

func (t *task) advance() {
	if t.isChanging() {
		t.run(&t.swap)
		t.run(&t.change)
	}
}

// firstUse is what a sidecar does when an app uses a name that has no layout.
func (t *task) firstUse() {
	var found reconcile.Found
	err := t.look(func() {
		if q := t.broker.queues[queueName]; q != nil {
			found = reconcile.Found{Queue: queueName, Consumers: q.consumers()}
		}
	})
	if err == nil {
		spec := layout.Spec{Kind: t.policy.Kind, Order: t.policy.Order, RetryDelay: t.policy.RetryDelay, ExchangeType: t.exchangeType}
		t.run(reconcile.Script{reconcile.First(queueName, &t.policy, spec, found, t.newName("first"))})
	}
}
