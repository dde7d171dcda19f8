package session

import "github.com/shardproxy/shardproxy/internal/message/wire"

type verdict uint8

const (
	unconfirmed verdict = iota
	acked
	nacked
	// told is acked, and the app knows.
	told
)

// fifo is a queue whose elements keep their number, counted from 1.
type fifo[T any] struct {
	items []T
	first int
	// popped is the number of the last element to have left.
	popped uint64
}

func (f *fifo[T]) len() int     { return len(f.items) - f.first }
func (f *fifo[T]) last() uint64 { return f.popped + uint64(f.len()) }

func (f *fifo[T]) push(item T) uint64 {
	if len(f.items) == cap(f.items) && 2*f.first >= len(f.items) {
		kept := copy(f.items, f.items[f.first:])
		clear(f.items[kept:])
		f.items, f.first = f.items[:kept], 0
	}
	f.items = append(f.items, item)
	return f.last()
}

// at returns an element by its number, or nil when it is not in the queue.
func (f *fifo[T]) at(number uint64) *T {
	if number <= f.popped || number > f.last() {
		return nil
	}
	return &f.items[f.first+int(number-f.popped)-1]
}

func (f *fifo[T]) front() *T { return f.at(f.popped + 1) }

func (f *fifo[T]) pop() {
	var none T
	f.items[f.first] = none
	f.first++
	f.popped++
}

// publication is one publish that awaits its confirm.
type publication struct {
	verdict verdict
	// answered counts the targets that have a verdict, and refused says that one was a nack.
	refused  bool
	answered int32
	// hold is set on a publish to a sharded name.
	hold routeHold
}

// confirms merges the broker's confirms and the writers' into the one sequence
// that the app counts. Each publish has a token, its number on the channel.
type confirms struct {
	pending fifo[publication]
	// relayed holds the token of each publish that the broker numbers, until that
	// is confirmed, and then 0.
	relayed fifo[uint64]
	// hidden is the last token before the app asked for confirms, if it did.
	hidden  uint64
	visible bool
	// holding counts the pending publishes that have a hold, and straight those of them that go to a shard.
	holding, straight int
	// failed is set by a nack, for a transaction to notice.
	failed bool
	// doubt takes over a publish that was stored but may be late, and then calls conclude. It may be nil.
	doubt func(token uint64, hold *routeHold) (taken bool)
}

// add records a publish and returns its token.
func (c *confirms) add(hold routeHold, relayed bool) uint64 {
	if hold.route != nil {
		c.holding++
	}
	if hold.straight {
		c.straight++
	}
	token := c.pending.push(publication{hold: hold})
	if relayed {
		c.relayed.push(token)
	}
	return token
}

// show starts the app's own count with the next publish.
func (c *confirms) show() {
	if !c.visible {
		c.visible, c.hidden = true, c.pending.last()
	}
}

func (c *confirms) resolve(token uint64, stored bool) {
	p := c.pending.at(token)
	if p == nil || p.verdict != unconfirmed {
		return
	}
	p.refused, p.answered = p.refused || !stored, p.answered+1
	if int(p.answered) <= len(p.hold.others) {
		return
	}
	if p.refused || p.hold.route == nil || c.doubt == nil {
		c.conclude(token, !p.refused)
	} else if taken := c.doubt(token, &p.hold); !taken {
		c.conclude(token, true)
	}
}

// conclude gives a publish that all its targets have answered its verdict.
func (c *confirms) conclude(token uint64, stored bool) {
	p := c.pending.at(token)
	p.verdict = acked
	if !stored {
		p.verdict, c.failed = nacked, true
	}
	if p.hold.straight {
		c.straight--
	}
	if p.hold.route != nil {
		c.holding--
		p.hold.end(stored)
	}
}

// fromBroker applies the broker's ack or nack, and reports what the app may know.
func (c *confirms) fromBroker(settle wire.Settle, tell func(wire.Settle)) {
	stored, from := settle.Method == wire.BasicAckID, settle.Tag
	if settle.Multiple {
		from = c.relayed.popped + 1
	}
	var resolved uint64
	for number := from; number <= min(settle.Tag, c.relayed.last()); number++ {
		if token := c.relayed.at(number); token != nil && *token != 0 {
			c.resolve(*token, stored)
			resolved, *token = *token, 0
		}
	}
	for token := c.relayed.front(); token != nil && *token == 0; token = c.relayed.front() {
		c.relayed.pop()
	}
	c.report(tell)
	// An ack that is ahead of its turn goes out alone, so that one slow queue does
	// not hold up another's. A nack waits: some clients let a later multiple ack
	// overwrite it.
	if token := resolved; stored && !settle.Multiple && c.pending.at(token) != nil && c.pending.at(token).verdict == acked && c.knows(token) {
		c.pending.at(token).verdict = told
		tell(wire.Settle{Method: wire.BasicAckID, Tag: token - c.hidden})
	}
}

// hasStraight reports whether any unconfirmed publish to a shard meets a condition.
func (c *confirms) hasStraight(meets func(*routeHold) bool) bool {
	for token := c.pending.last(); token > c.pending.popped && c.straight > 0; token-- {
		p := c.pending.at(token)
		if p.verdict != unconfirmed || !p.hold.straight {
			continue
		}
		for i := range p.hold.others {
			if meets(&p.hold.others[i]) {
				return true
			}
		}
		if meets(&p.hold) {
			return true
		}
	}
	return false
}

func (c *confirms) knows(token uint64) bool { return c.visible && token > c.hidden }

// report tells the app of the resolved publishes at the front, in as few frames
// as can be.
func (c *confirms) report(tell func(wire.Settle)) {
	run := wire.Settle{Method: wire.BasicAckID}
	endRun := func() {
		if run.Tag != 0 {
			tell(run)
		}
		run.Tag, run.Multiple = 0, false
	}
	for p := c.pending.front(); p != nil && p.verdict != unconfirmed; p = c.pending.front() {
		verdict := p.verdict
		c.pending.pop()
		switch token := c.pending.popped; {
		case !c.knows(token), verdict == told:
		case verdict == nacked:
			endRun()
			tell(wire.Settle{Method: wire.BasicNackID, Tag: token - c.hidden})
		default:
			run.Tag, run.Multiple = token-c.hidden, run.Tag != 0
		}
	}
	endRun()
}

// abandonRelayed gives up on the broker's confirms, as its channel has closed.
func (c *confirms) abandonRelayed() {
	for token := c.relayed.front(); token != nil; token = c.relayed.front() {
		c.resolve(*token, false)
		c.relayed.pop()
	}
}
