package consumerpool

// Outlet is where a consumer's messages go.
type Outlet interface {
	// Offer delivers the message, or declines it. After a refusal nothing is
	// offered until Group.Resume. It must not call the group.
	Offer(m *Message) bool
}

// Consumer is one app consumer.
type Consumer struct {
	Outlet Outlet
	// Prefetch limits its unacked messages; 0 is no limit.
	Prefetch int
	// Priority is x-priority: keys that nobody holds go to the highest with room.
	Priority int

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

func (d *dispatcher) add(m *Message) {
	l := d.lanes[m.Key]
	if l == nil {
		if last := len(d.unused) - 1; last >= 0 {
			l, d.unused = d.unused[last], d.unused[:last]
		} else {
			l = new(lane)
		}
		l.key = m.Key
		if m.Key != 0 {
			d.lanes[m.Key] = l
		}
	}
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
	}
	holder.unacked--
	d.review(holder)
	if again {
		l.insert(m)
		l.retryAt = max(l.retryAt, retryAt)
	} else {
		m.lane = nil
	}
	d.place(l)
}

// place puts a lane into the heap in which its next consumer will look for it.
func (d *dispatcher) place(l *lane) {
	switch {
	case l.head == nil:
		l.waitIn(nil, 0)
		l.retryAt = 0
		if l.unacked == 0 {
			d.retire(l)
		}
	case l.retryAt != 0, l.movingUntil != 0:
		l.waitIn(&d.delayed, max(l.retryAt, l.movingUntil))
	case !l.head.subscription.flowing(), d.strict && l.unacked > 0:
		l.waitIn(nil, 0)
	case l.holder != nil:
		l.waitIn(&l.holder.pinned, int64(l.head.sequence))
		d.review(l.holder)
	default:
		l.waitIn(&d.free, int64(l.head.sequence))
	}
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
