package consumerpool

import "time"

// Outlet is where a consumer's messages go.
type Outlet interface {
	// Offer delivers the message, or declines it. After a refusal nothing is
	// offered until Group.Resume. It must not call the group.
	Offer(m *Message) bool
}

// Consumer is one app consumer.
type Consumer struct {
	Outlet Outlet
	// Name tells an operator which consumer it is.
	Name string
	// Prefetch limits its unacked messages; 0 is no limit.
	Prefetch int
	// Priority is x-priority: keys that nobody holds go to the highest with room.
	Priority int
	// Pulls marks one that only polls, for which nothing is borrowed.
	Pulls bool
	// AutoAck marks one whose app may still work on a message that is settled, so its keys must not wander.
	AutoAck bool

	// borrower is set when the consumer stands for another member.
	borrower *Borrower
	// idleSince is when it was first seen idle in the turn idleTurn.
	idleSince time.Time
	idleTurn  uint64
	// lanes counts those of which it has unacked messages.
	lanes int

	state consumerState
	// moving counts the unacked messages whose keys are to move to another consumer.
	unacked, moving int
	// pinned holds the lanes that only this consumer may take from.
	pinned heap[*lane]

	// ready and due say whether the consumer is in the dispatcher's lists of those names.
	ready, due bool
	turn       uint64
	index      int
}

type consumerState uint8

const (
	detached consumerState = iota
	attached
	// stalled is attached, but has declined a message and waits for Group.Resume.
	stalled
)

func (c *Consumer) position() *int { return &c.index }

func (c *Consumer) before(other *Consumer) bool {
	if c.Priority != other.Priority {
		return c.Priority > other.Priority
	}
	return c.turn < other.turn
}

func (c *Consumer) hasRoom() bool {
	return c.state == attached && (c.Prefetch == 0 || c.unacked < c.Prefetch)
}

// maxUnusedLanes bounds the emptied lanes that are kept to save allocations.
const maxUnusedLanes = 4096

// dispatcher shares messages among consumers: the oldest first, in turns, and
// each key at one consumer while any of its messages is unacked.
type dispatcher struct {
	strict bool
	rules  rulebook
	lanes  map[uint64]*lane
	unused []*lane

	// free holds the lanes that any consumer may take from.
	free    heap[*lane]
	delayed heap[*lane]
	ready   heap[*Consumer]
	// due lists the consumers that may be able to take from their pinned lanes.
	due   []*Consumer
	turns uint64
}

// laneFor makes the key's lane if there is none. Each message with no key has its own.
func (d *dispatcher) laneFor(key uint64) *lane {
	l := d.lanes[key]
	if l != nil {
		return l
	}
	if last := len(d.unused) - 1; last >= 0 {
		l, d.unused = d.unused[last], d.unused[:last]
	} else {
		l = new(lane)
	}
	l.key = key
	if key != 0 {
		d.lanes[key] = l
	}
	return l
}

func (d *dispatcher) add(m *Message) {
	l := d.laneFor(m.Key)
	m.lane = l
	l.insert(m)
	l.retryAt = max(l.retryAt, m.RetryAt)
	d.place(l)
}

// withdraw takes a waiting message out.
func (d *dispatcher) withdraw(m *Message) {
	m.lane.remove(m)
	d.place(m.lane)
	m.lane = nil
}

// release ends a delivery. With again, the message waits for another, which
// comes no sooner than retryAt.
func (d *dispatcher) release(m *Message, again bool, retryAt int64) {
	l := m.lane
	holder := l.holder
	if l.movingUntil != 0 {
		// The holder goes to the back of the line, or it would get the key straight back.
		holder.moving--
		d.loseTurn(holder)
	}
	l.unacked--
	if l.unacked == 0 {
		l.holder, l.movingUntil, l.keptUntil = nil, 0, 0
		holder.lanes--
	}
	holder.unacked--
	d.review(holder)
	if again {
		l.insert(m)
		l.retryAt = max(l.retryAt, retryAt)
	} else {
		m.lane = nil
		l.settled++
	}
	d.place(l)
}

// place puts a lane into the heap in which its next consumer will look for it.
func (d *dispatcher) place(l *lane) {
	switch {
	case l.head == nil:
		l.waitIn(nil, 0)
		l.retryAt = 0
		if l.unacked == 0 && l.holds == 0 {
			d.retire(l)
		}
	case l.retryAt != 0, l.movingUntil != 0:
		l.waitIn(&d.delayed, max(l.retryAt, l.movingUntil))
	case d.rules.withholds(l.head):
		l.waitIn(nil, 0)
	case !l.head.subscription.flowing(), l.head.subscription.isPastEnd(l.head), l.holds > 0, l.unacked > 0 && !d.mayPipeline(l):
		l.waitIn(nil, 0)
	case l.holder != nil:
		l.waitIn(&l.holder.pinned, l.urgency())
		d.review(l.holder)
	default:
		l.waitIn(&d.free, l.urgency())
	}
}

// mayPipeline reports whether a lane's holder may have the next message beside those it has.
func (d *dispatcher) mayPipeline(l *lane) bool {
	if b := l.holder.borrower; b != nil {
		return l.head.subscription == b.subscription && (!d.strict || l.unacked < strictDepth)
	}
	return !d.strict
}

func (d *dispatcher) retire(l *lane) {
	delete(d.lanes, l.key)
	if len(d.unused) < maxUnusedLanes {
		d.unused = append(d.unused, l)
	}
}

// review updates the ready and due lists. It must follow any change in a consumer's room or pinned lanes.
func (d *dispatcher) review(c *Consumer) {
	hasRoom := c.hasRoom()
	switch {
	case hasRoom && !c.ready:
		d.turns++
		c.turn = d.turns
		d.ready.push(c)
	case !hasRoom && c.ready:
		d.ready.remove(c)
	}
	c.ready = hasRoom
	if hasRoom && !c.due && len(c.pinned) > 0 {
		c.due = true
		d.due = append(d.due, c)
	}
}

// loseTurn makes the next review put the consumer at the back.
func (d *dispatcher) loseTurn(c *Consumer) {
	if c.ready {
		c.ready = false
		d.ready.remove(c)
	}
}

func (d *dispatcher) wakeDelayed(now int64) {
	for len(d.delayed) > 0 && d.delayed[0].rank <= now {
		l := d.delayed[0]
		l.retryAt = 0
		if l.movingUntil != 0 {
			l.cancelMove(now)
		}
		d.place(l)
	}
}

// next picks the next pair to serve, or nil.
func (d *dispatcher) next() (*Consumer, *lane) {
	if len(d.free) > 0 && len(d.ready) > 0 {
		c, l := d.ready[0], d.free[0]
		if len(c.pinned) > 0 && c.pinned[0].before(l) {
			l = c.pinned[0]
		}
		return c, l
	}
	for last := len(d.due) - 1; last >= 0; last-- {
		c := d.due[last]
		if c.hasRoom() && len(c.pinned) > 0 {
			return c, c.pinned[0]
		}
		c.due, d.due[last] = false, nil
		d.due = d.due[:last]
	}
	return nil, nil
}

// offer hands the lane's head to the consumer, which then goes to the back.
func (d *dispatcher) offer(c *Consumer, l *lane) bool {
	accepted := c.Outlet.Offer(l.head)
	d.loseTurn(c)
	if accepted {
		l.remove(l.head)
		if l.holder == nil {
			c.lanes++
		}
		l.holder = c
		l.unacked++
		c.unacked++
		d.place(l)
	} else {
		c.state = stalled
	}
	d.review(c)
	return accepted
}
