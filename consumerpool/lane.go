package consumerpool

import "math"

// lane holds the waiting messages of one key, oldest first.
type lane struct {
	key        uint64
	head, tail *Message
	// length counts the waiting messages, and settled those that apps have finished with.
	length, settled int
	// holder has the key's unacked messages, and alone may be given more.
	holder  *Consumer
	unacked int
	// holds counts the borrowers from earlier readers whose apps still have the key.
	holds int
	// retryAt, when not 0, holds the lane back until then.
	retryAt int64
	// movingUntil, when not 0, holds the lane back so that its key can move to another
	// consumer. No new move starts before keptUntil.
	movingUntil, keptUntil int64

	// A lane waits in at most one heap, ordered there by rank.
	waitsIn *heap[*lane]
	rank    int64
	index   int
}

func (l *lane) before(other *lane) bool { return l.rank < other.rank }
func (l *lane) position() *int          { return &l.index }

// urgency ranks a lane among those that wait for a consumer, the oldest first. Loans go
// ahead, since their keys are kept from every other member, and so do hot keys.
func (l *lane) urgency() int64 {
	if l.head.serial != 0 || l.isHot() {
		return math.MinInt64 + int64(l.head.sequence)
	}
	return int64(l.head.sequence)
}

// insert keeps the lane in order of arrival, so a requeued message goes ahead
// of all that came after it.
func (l *lane) insert(m *Message) {
	l.length++
	link := &l.head
	if l.tail != nil && l.tail.sequence < m.sequence {
		link = &l.tail.nextInLane
	}
	for *link != nil && (*link).sequence < m.sequence {
		link = &(*link).nextInLane
	}
	m.nextInLane, *link = *link, m
	if m.nextInLane == nil {
		l.tail = m
	}
}

func (l *lane) remove(m *Message) {
	l.length--
	var previous *Message
	link := &l.head
	for *link != m {
		previous = *link
		link = &previous.nextInLane
	}
	*link, m.nextInLane = m.nextInLane, nil
	if l.tail == m {
		l.tail = previous
	}
}

func (l *lane) waitIn(target *heap[*lane], rank int64) {
	if l.waitsIn == target && l.rank == rank {
		return
	}
	if l.waitsIn != nil {
		l.waitsIn.remove(l)
	}
	l.waitsIn, l.rank = target, rank
	if target != nil {
		target.push(l)
	}
}
