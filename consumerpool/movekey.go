package consumerpool

import "time"

const (
	// maxSpareTime bounds how long a key's messages wait for its holder to let go.
	maxSpareTime = 30 * time.Second
	// keepTime is how long a key stays put after its holder did not let go in time.
	keepTime = 10 * time.Second
)

// spare lets a key move from a busy consumer to one that is short of work. Under
// a backlog a holder never runs out of a key's messages, so it is given no more
// of them until it has settled the rest. m is the one that it is acking.
func (d *dispatcher) spare(m *Message, now int64) {
	l := m.lane
	if l.unacked == 1 || l.sparedUntil != 0 || now < l.keptUntil || len(d.ready) == 0 {
		return
	}
	holder, taker := l.holder, d.ready[0]
	if taker == holder && len(d.ready) > 1 {
		taker = d.ready[1]
	}
	if moved := holder.spared + l.unacked; taker.Priority < holder.Priority || taker.unacked+moved > holder.unacked-moved {
		return
	}
	// The rest should take about as long as m did. A holder that waits for a full
	// batch, or for a task's time to come, gets the key's messages after all.
	l.sparedUntil = now + min(2*(now-m.since), int64(maxSpareTime))
	holder.spared += l.unacked
}

// keep gives up on moving a key.
func (l *lane) keep(now int64) {
	l.holder.spared -= l.unacked
	l.sparedUntil, l.keptUntil = 0, now+int64(keepTime)
}
