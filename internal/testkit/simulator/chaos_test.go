package simulator

import (
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/routing"
)

const maxSidecars = 5

func TestChaos(t *testing.T) {
	search(t, 40, chaos, "ordered deliveries", "repeats", "forwarded", "changes", "swaps", "take-overs", "unshardings", "loans")
}

// chaos is a quarter of a minute of faults, then the way back to a balanced pool.
func chaos(w *world) {
	w.rough = true
	// Order is not promised around some commands, so most runs do without them.
	commands, bypassed := reshapings, w.chance(0.25)
	if w.chance(0.25) {
		commands = []command{unshard, unshard, forcedChange, pick(w, reshapings...)}
	}
	if w.chance(0.35) {
		w.useExchange()
	} else {
		w.useQueue(w.IntN(30))
	}
	if bypassed && w.chance(0.5) {
		w.addBypasser()
	}
	w.begin(1 + w.IntN(4))
	for w.violation == nil && w.elapsed < 15*second {
		w.runFor(w.upTo(pick(w, 50*ms, 2*second)))
		w.disturb(commands, bypassed)
	}
	w.calm()
	// Gossip is still split here, and only balance may suffer from that.
	w.rest(false, second)
	w.dropBypassers()
	for _, m := range w.members {
		m.gossip.side = 0
	}
	w.rest(true, restTime)
	w.moveCalmly()
}

// disturb does one thing to the pool.
func (w *world) disturb(commands []command, bypassed bool) {
	sidecars := w.sidecars()
	if len(sidecars) == 0 {
		w.join()
		return
	}
	if w.policy.Kind == routing.KindExchange && w.chance(0.3) {
		w.issue(swapInlet)
	}
	if bypassed && w.chance(0.2) {
		pick(w, w.addBypasser, w.dropBypassers)()
	}
	m := pick(w, sidecars...)
	switch w.IntN(15) {
	case 0:
		pick(w, w.members...).exit()
	case 1:
		pick(w, w.members...).freeze(w.upTo(8 * second))
	case 2:
		m.stop()
	case 3, 4:
		if len(sidecars) < maxSidecars {
			w.join()
		}
	case 5, 6:
		m.addApp()
	case 7, 8:
		m.dropApp(w.chance(0.5))
	case 9:
		m.gossip.side = w.IntN(3)
		w.trace("%s moves to side %d of the gossip", m.name, m.gossip.side)
		m.cutLinks(func(l *loanLink) bool { return l.holder != nil && l.holder.gossip.side != l.member.gossip.side })
	case 10:
		m.do(m.loseReaders)
	case 11:
		w.trace("%s loses its connection to the log", m.name)
		m.loseLifeQueue()
		m.after(w.upTo(heartbeat), m.register)
	case 12:
		w.trace("%s falls behind the log", m.name)
		m.fromLog.stall(w, w.upTo(4*second))
	case 13:
		w.issue(pick(w, commands...))
	case 14:
		w.issue(pick(w, commands...))
		w.issue(pick(w, commands...))
	}
}

// moveCalmly has one sidecar join or leave a pool at rest, under traffic.
func (w *world) moveCalmly() {
	if w.violation != nil || w.log.layout().Unsharded() {
		return
	}
	before := w.activeReaders()
	clear(w.judge.paused)
	w.publishing = true
	w.runFor(second / 2)
	busy := slices.DeleteFunc(w.sidecars(), func(m *member) bool { return len(m.apps) == 0 })
	if len(busy) > 1 && w.chance(0.5) {
		pick(w, busy...).stop()
	} else {
		w.join()
	}
	w.runFor(2 * second)
	w.publishing = false
	w.rest(true, 3*second)
	if w.violation != nil {
		return
	}
	for shard, r := range w.activeReaders() {
		if was := before[shard]; was.member == r.member && (was != r || w.judge.paused[r]) {
			w.fail(noPause, "%s stayed with %s, but its reader was stopped", r.name, r.member.name)
		}
	}
}
