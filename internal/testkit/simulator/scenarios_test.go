package simulator

import (
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/layout"
)

// The old inlet's forwarder is slow and may fail, while the new inlet fills.
func TestSwapUnderFaults(t *testing.T) {
	search(t, 20, func(w *world) {
		w.useExchange()
		w.begin(2 + w.IntN(2))
		w.settle()
		w.rough = true
		w.runFor(second)
		for _, m := range w.members {
			m.slowDown(w.upTo(3 * second))
		}
		w.runFor(w.upTo(second))
		w.issue(swapInlet)
		for range 3 {
			w.runFor(w.upTo(second))
			w.disturb(reshapings, false)
		}
		w.calm()
		w.rest(false, second)
	}, "swaps")
}

// A sidecar dies, or is taken for dead, with publishes on their way to the old shards of a change.
func TestLatePublishesAreFenced(t *testing.T) {
	search(t, 30, func(w *world) {
		w.useQueue(0)
		w.begin(1 + w.IntN(2))
		w.settle()
		victim := w.members[0]
		victim.slowDown(4 * second)
		w.runFor(second)
		if w.chance(0.5) {
			victim.exit()
		} else {
			victim.fromLog.stall(w, w.upTo(4*second))
			victim.loseLifeQueue()
			victim.writer.registered = false
			victim.after(w.upTo(4*second), victim.register)
		}
		w.log.leaked[victim.writer.name] = w.chance(0.2)
		if w.chance(0.3) {
			// A survey drops it just before the change, so only the second round finds what it had under way.
			_ = w.log.apply(layout.Gone{Writers: []string{victim.writer.name}})
		}
		w.issue(pick(w, reshapings...))
		w.runFor(4 * second)
		w.calm()
		w.rest(false, second)
	}, "changes", "late publishes", "refusals")
}

// The queue is an ordinary one exactly while a consumer bypasses the sidecars.
func TestTakeOverFollowsBypassingConsumers(t *testing.T) {
	search(t, 3, func(w *world) {
		w.useQueue(w.IntN(30))
		w.addBypasser()
		w.begin(2)
		for _, next := range []func(){w.dropBypassers, w.addBypasser, w.dropBypassers} {
			w.rough, w.publishing = false, false
			w.rest(false, restTime)
			w.rough, w.publishing = true, true
			next()
			w.runFor(3 * second)
		}
		w.calm()
		w.rest(false, second)
	}, "take-overs")
}

// An empty queue that nobody consumes changes its layout three times. Then it gets a
// backlog, which has to be moved into the real queue.
func TestChangeNeedsNoConsumer(t *testing.T) {
	search(t, 6, func(w *world) {
		finishes := func(what string) {
			w.runFor(10 * second)
			if l := w.log.layout(); l == nil || l.Old != nil {
				w.fail(changesFinish, "%s waits for a consumer", what)
			}
		}
		w.publishing = false
		w.useQueue(0)
		w.startSidecar()
		finishes("the first layout")
		for range 3 {
			c := pick(w, reshapings...)
			w.issue(c)
			finishes(c.name)
		}
		w.publishing = true
		w.runFor(2 * second)
		if w.chance(0.5) {
			w.issue(pick(w, reshapings...))
			w.runFor(2 * second)
		}
		w.issue(superseding(unshard))
		w.runFor(second / 2)
		w.publishing = false
		w.runFor(10 * second)
		finishes(unshard.name)
		w.judge.checkRealQueue()
		w.calm()
		w.rest(false, second)
	}, "changes", "unshardings", "deliveries", "superseded changes", "emptied real queues")
}

// Changes are cancelled and superseded at any stage, often behind a backlog that nobody consumes.
func TestSupersedingUnderFaults(t *testing.T) {
	search(t, 20, func(w *world) {
		w.useQueue(w.IntN(30))
		w.begin(1 + w.IntN(3))
		if w.chance(0.7) {
			w.settle()
		}
		commands := []command{cancel, cancel, cancel}
		for _, c := range reshapings {
			commands = append(commands, superseding(c))
		}
		if w.chance(0.3) {
			commands = append(commands, superseding(unshard), superseding(unshard))
		}
		unattended := w.chance(0.5)
		for _, m := range w.members {
			for i := 0; unattended && i < len(m.apps)+2; i++ {
				m.dropApp(false)
			}
		}
		w.rough = true
		for range 8 {
			w.issue(pick(w, commands...))
			w.runFor(w.upTo(pick(w, 50*ms, 3*second)))
			w.disturb(commands, false)
		}
		w.calm()
		w.rest(false, second)
	}, "cancellations", "superseded changes", "ordered deliveries")
}

// Gossip sees nobody leave, so the standbys that the broker promoted must hand back by themselves.
func TestShardsComeBackAfterALostConnection(t *testing.T) {
	search(t, 4, func(w *world) {
		w.publishing = false
		w.useQueue(w.IntN(30))
		w.begin(3)
		w.rest(true, 3*second)
		if w.violation == nil {
			m := w.activeReaders()[0].member
			m.do(m.loseReaders)
			w.rest(true, restTime)
		}
	})
}

// Few shards and many sidecars with slow apps, so that most messages are lent. Holders and
// borrowers crash, freeze and stop, and lose their links and their registrations.
func TestLendingUnderFaults(t *testing.T) {
	search(t, 20, func(w *world) {
		w.policy.Shards, w.policy.Prefetch, w.policy.MaxDeliveries = 1+w.IntN(2), 20, pick(w, 0, 1000)
		w.useQueue(w.IntN(60))
		w.begin(3 + w.IntN(2))
		w.rough = true
		for w.violation == nil && w.elapsed < 20*second {
			w.runFor(w.upTo(3 * second))
			w.disturbLoans()
		}
		w.calm()
		w.rest(false, second)
	}, "loans", "statements", "repeats")
}

// disturbLoans does one thing to either end of a link that is in use.
func (w *world) disturbLoans() {
	for len(w.sidecars()) < 3 {
		w.join()
	}
	open := slices.DeleteFunc(slices.Clone(w.loans), func(l *loanLink) bool { return l.broken || !l.registered })
	if len(open) == 0 {
		pick(w, w.sidecars()...).addApp()
		return
	}
	l := pick(w, open...)
	m := pick(w, l.holder, l.member)
	pick(w, l.cut, l.cut, m.exit, m.exit, m.stop,
		func() { m.freeze(w.upTo(8 * second)) },
		func() { m.do(m.loseReaders) },
		func() { m.dropApp(w.chance(0.5)) },
		func() { w.issue(pick(w, reshapings...)) },
	)()
}
