package consumerpool

import "time"

const (
	// maxMoveTime bounds how long a key's messages wait for its holder to let go.
	maxMoveTime = 30 * time.Second
	// keepTime is how long a key stays put after its holder did not let go in time.
	keepTime = 10 * time.Second
)

// startMove lets a key move from a busy consumer to one that is short of work. Under
// a backlog a holder never runs out of a key's messages, so it is given no more
// of them until it has settled the rest. m is the one that it is acking.
func (d *dispatcher) startMove(m *Message, now int64) {
	l := m.lane
	if l.unacked == 1 || l.movingUntil != 0 || now < l.keptUntil {
		return
	}
	holder, taker := l.holder, d.takerFrom(l.holder, m.subscription)
	if taker == nil {
		return
	}
	if moved := holder.moving + l.unacked; taker.Priority < holder.Priority || taker.unacked+moved > holder.unacked-moved {
		return
	}
	// The key's other messages should take about as long as m did. The limit is for a holder
	// that acks only full batches, or holds a task until its time: it then keeps the key.
	l.movingUntil = now + min(2*(now-m.since), int64(maxMoveTime))
	holder.moving += l.unacked
}

// takerFrom returns the consumer or the borrower that would get a key which its holder let go, or nil.
func (d *dispatcher) takerFrom(holder *Consumer, s *Subscription) (taker *Consumer) {
	if len(d.ready) > 0 {
		taker = d.ready[0]
	}
	if taker == holder && len(d.ready) > 1 {
		taker = d.ready[1]
	}
	if b := s.idlestBorrower(); b != nil && (taker == nil || b.lessLoaded(taker.unacked, 1)) {
		return &b.consumer
	}
	return taker
}

// cancelMove gives up on moving a key.
func (l *lane) cancelMove(now int64) {
	l.holder.moving -= l.unacked
	l.movingUntil, l.keptUntil = 0, now+int64(keepTime)
}
