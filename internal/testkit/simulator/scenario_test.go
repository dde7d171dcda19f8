package simulator

import (
	"slices"
	"time"
)

const (
	maxSidecars = 5
	// restLimit is how long a pool gets to come to rest once the faults end.
	restLimit = 3 * 60 * second
	// restTime outlasts the wait of a standby that the broker promoted.
	restTime = 10 * second
)

// begin starts a pool in front of a plain queue that has a backlog.
func (w *world) begin(sidecars int) {
	w.broker.declare(&plainQueue)
	for range w.IntN(30) {
		m := w.judge.newMessage(nil, w.IntN(orders))
		m.confirmed = true
		w.broker.shards[queueName].append(&entry{message: m})
	}
	for range sidecars {
		w.join()
	}
	w.runFor(300 * ms)
}

func (w *world) join() {
	s := w.start(false)
	for range 1 + w.IntN(2) {
		s.addApp()
	}
}

// members lists the sidecars that are not commands.
func (w *world) members() []*sidecar {
	return slices.DeleteFunc(slices.Clone(w.sidecars), func(s *sidecar) bool { return s.command })
}

// disturb does one thing to the pool.
func (w *world) disturb() {
	members := w.members()
	if len(members) == 0 {
		w.join()
		return
	}
	s := pick(w, members...)
	switch w.IntN(13) {
	case 0:
		pick(w, w.sidecars...).crash()
	case 1:
		pick(w, w.sidecars...).freeze(w.upTo(8 * second))
	case 2:
		s.stop()
	case 3, 4:
		if len(members) < maxSidecars {
			w.join()
		}
	case 5, 6:
		s.addApp()
	case 7:
		s.dropApp(true)
	case 8:
		s.dropApp(false)
	case 9:
		s.gossip.side = w.IntN(3)
		w.trace("%s moves to side %d of the gossip", s.name, s.gossip.side)
	case 10:
		s.do(s.loseReaders)
	case 11:
		w.command(pick(w, reshapings...))
	case 12:
		w.command(pick(w, reshapings...))
		w.command(pick(w, reshapings...))
	}
}

// calm ends the faults and the traffic, and leaves at least one app.
func (w *world) calm() {
	w.trace("calm")
	w.rough, w.publishing, w.onStep = false, false, nil
	w.join()
}

// rest runs until the promises that take time have held for a while on end. A
// trickle without keys goes on, since only a delivery tells a queue's reader
// that it is active.
func (w *world) rest(wantBalance bool, span time.Duration) {
	giveUpAt, restlessAt := w.elapsed+restLimit, w.elapsed
	for w.violation == nil && w.elapsed-restlessAt < span {
		state := w.log.fold.State
		if l := state.Layouts[queueName]; l != nil {
			for _, name := range l.Generation.ShardNames() {
				if shard := w.broker.shards[name]; len(shard.entries) == 0 {
					shard.append(&entry{message: w.judge.newMessage(nil, noKey)})
				}
			}
		} else if len(state.Proposals) == 0 {
			w.command(reshaping{})
		}
		w.runFor(second)
		if unrest := w.unrest(wantBalance); unrest != nil {
			if restlessAt = w.elapsed; w.elapsed > giveUpAt {
				w.fail(unrest.promise, "%s", unrest.detail)
			}
		}
	}
}

// moveCalmly has one sidecar join or leave a pool at rest, under traffic.
func (w *world) moveCalmly() {
	if w.violation != nil {
		return
	}
	before := w.activeReaders()
	clear(w.judge.paused)
	w.publishing = true
	w.runFor(second / 2)
	if busy := slices.DeleteFunc(w.members(), func(s *sidecar) bool { return len(s.apps) == 0 }); len(busy) > 1 && w.chance(0.5) {
		pick(w, busy...).stop()
	} else {
		w.join()
	}
	w.runFor(2 * second)
	w.publishing = false
	if w.rest(true, 3*second); w.violation != nil {
		return
	}
	for shard, r := range w.activeReaders() {
		if was := before[shard]; was.sidecar == r.sidecar && (was != r || w.judge.paused[r]) {
			w.fail(noPause, "%s stayed with %s, but its reader was stopped", r.name, r.sidecar.name)
		}
	}
}

// chaos is a quarter of a minute of faults, then the way back to a balanced pool.
func chaos(w *world) {
	w.rough = true
	w.begin(1 + w.IntN(4))
	w.command(reshaping{})
	for w.violation == nil && w.elapsed < 15*second {
		w.runFor(w.upTo(pick(w, 50*ms, 2*second)))
		w.disturb()
	}
	w.calm()
	// Gossip is still split here, and only balance may suffer from that.
	w.rest(false, second)
	for _, s := range w.sidecars {
		s.gossip.side = 0
	}
	w.rest(true, restTime)
	w.moveCalmly()
}

// crashAtStep runs a change, or with no name the adoption of the plain queue, and
// kills whoever takes its nth step: before the broker acts, or before the answer.
func crashAtStep(kind reshaping, n int, takesEffect bool, crashed *bool) func(*world) {
	return func(w *world) {
		w.begin(2)
		if kind.name != "" {
			w.command(kind)
			w.publishing = false
			w.rest(false, second)
		}
		steps := 0
		w.publishing, w.rough = true, true
		w.onStep = func(by *sidecar) bool {
			if steps++; steps != n {
				return true
			}
			by.crash()
			by.cutOff, *crashed = true, true
			return takesEffect
		}
		w.runFor(second / 2)
		w.command(kind)
		w.runFor(2 * second)
		w.publishing, w.rough = false, false
		w.join()
		w.rest(false, second)
		w.calm()
		w.rest(false, second)
	}
}

// unattended changes the layout of an empty queue that nobody consumes.
func unattended(w *world) {
	w.publishing = false
	w.broker.declare(&plainQueue)
	w.start(false)
	for change := range 3 {
		w.command(pick(w, reshapings...))
		if w.runFor(10 * second); w.judge.changes <= change {
			w.fail(changesFinish, "change %d waits for a consumer", change)
		}
	}
}

// blip breaks one sidecar's readers in a pool at rest. Gossip sees nobody leave,
// so the standbys that the broker promoted must hand back by themselves.
func blip(w *world) {
	w.publishing = false
	w.begin(3)
	if w.rest(true, 3*second); w.violation == nil {
		s := w.activeReaders()[0].sidecar
		s.do(s.loseReaders)
		w.rest(true, restTime)
	}
}
