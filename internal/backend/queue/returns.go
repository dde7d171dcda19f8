package queue

import (
	"slices"
	"sort"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// A quorum queue delivers first the messages that earlier readers have handed back, its
// returns, in the order in which it got them back. So a reader that takes 1 and 2 of the
// returns 1 to 6, and then ends, leaves 3, 4, 5, 6, 1, 2. But the queue counts the
// deliveries of each, and an older message has never had fewer than a newer one. So a reader
// gathers all the returns before it passes any on, and sorts them by that count.

type gatherState uint8

const (
	ungathered gatherState = iota
	gathering
	gathered
)

// returns is guarded by the reader's lock.
type returns struct {
	state gatherState
	// sorted has the oldest first. Those from kept on were shed, and have no bytes.
	sorted []returned
	kept   int
	// charged is what the account was charged for the others.
	charged int
	// moved says that the returns did not come in order.
	moved bool
	// awaited says that more returns may still be with an earlier reader, so new messages are gathered too.
	awaited bool
	// firstShed is for the next reader, and expected is from the last.
	firstShed, expected *longReturns
}

// longReturns describes returns that went back in order. Every reader takes the first of them
// first. So if that one has had no further delivery, no other reader has been there to rotate them.
type longReturns struct {
	count int
	// first is the fingerprint of the first, and deliveries the count that it has when it is back.
	first      string
	deliveries int64
}

func (l *longReturns) startsWith(m *wire.Message, deliveries int64) bool {
	return l != nil && l.deliveries == deliveries && l.first == origin.Fingerprint("", m)
}

type returned struct {
	backend.Delivery
	deliveries int64
}

func (d *returned) weight() int { return d.Size() + backend.MessageOverhead }

// gather takes a delivery if it is one of the returns. It needs the lock.
func (r *reader) gather(d backend.Delivery) (taken bool) {
	g := &r.returns
	if g.state == gathered || !d.Redelivered && !g.awaited {
		return false
	}
	header := wire.DeliveryCountHeader
	if r.link.conn.Version.AtLeast(4, 3) {
		header = origin.AcquiredCountHeader
	}
	deliveries, counted := d.Parsed().Headers().Integer(header)
	if g.state == ungathered {
		g.state = gathered
		// Ordinary consumers keep no order among themselves.
		unsorted := !counted || !r.mayBeQuorum() || r.source.shards.Shared || r.search.sealed || r.shed > 0
		if unsorted && !g.awaited || g.expected.startsWith(&d.Message, deliveries) {
			g.awaited = false
			return false
		}
		g.state = gathering
	}
	r.flagged = r.flagged || d.Redelivered
	at := sort.Search(len(g.sorted), func(i int) bool { return g.sorted[i].deliveries < deliveries })
	g.moved = g.moved || at < len(g.sorted)
	arrival, fits := returned{d, deliveries}, r.fits(d.Size())
	if at > g.kept || at == g.kept && !fits {
		if g.firstShed == nil {
			g.firstShed = &longReturns{first: origin.Fingerprint("", &d.Message), deliveries: deliveries + 1}
		}
		arrival.Message = wire.Message{}
		g.sorted = slices.Insert(g.sorted, at, arrival)
		r.noteShed()
		return true
	}
	g.sorted, g.kept = slices.Insert(g.sorted, at, arrival), g.kept+1
	r.chargeReturns(arrival.weight())
	// An older message takes the room of newer ones, or no reader would ever get to it.
	for lacking := arrival.weight(); !fits && lacking > 0 && g.kept > at+1; {
		g.kept--
		newest := &g.sorted[g.kept]
		lacking -= newest.weight()
		r.chargeReturns(-newest.weight())
		newest.Message = wire.Message{}
		r.noteShed()
	}
	return true
}

func (r *reader) chargeReturns(bytes int) {
	r.returns.charged += bytes
	r.source.Account.Add(bytes)
}

// takeReturns ends the gathering, and appends the returns to a batch. It needs the lock.
func (r *reader) takeReturns(batch []backend.Delivery) []backend.Delivery {
	g := &r.returns
	if g.state == gathered {
		return batch
	}
	if g.kept < len(g.sorted) && !g.moved {
		// Gathering them anew for each part that fits would read them over and over.
		g.firstShed.count = len(g.sorted)
		r.history.longReturns.Store(g.firstShed)
	}
	if g.moved {
		r.renumberReturns()
	}
	for _, d := range g.sorted[:g.kept] {
		if r.source.shards.Fronts != nil {
			r.window.keep(d.ID, d.Message)
		}
		batch = append(batch, d.Delivery)
	}
	r.dropReturns()
	return batch
}

// renumberReturns makes the IDs grow again.
func (r *reader) renumberReturns() {
	sorted := r.returns.sorted
	ids := make([]uint64, len(sorted))
	for i := range sorted {
		ids[i] = sorted[i].ID
	}
	slices.Sort(ids)
	r.window.tags = make(map[uint64]uint64, len(sorted))
	for i := range sorted {
		r.window.tags[ids[i]], sorted[i].ID = sorted[i].ID, ids[i]
	}
}

// dropReturns needs the lock.
func (r *reader) dropReturns() {
	r.chargeReturns(-r.returns.charged)
	r.returns = returns{state: gathered}
	r.noteSettled()
}

// Delayed implements backend.Delayer.
func (r *reader) Delayed() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.returns.kept + r.shed + r.search.beyond
}

func (r *reader) isGathering() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.returns.state == gathering
}

// gatherReturns widens the window until a new message has come, or the queue has no more.
func (r *reader) gatherReturns() error {
	if !r.isGathering() {
		return nil
	}
	r.link.intake.hurry(1)
	defer r.link.intake.hurry(-1)
	for r.isGathering() && r.ctx.Err() == nil {
		complete, err := r.gatherMore()
		if err != nil {
			return err
		}
		if complete {
			r.handOverReturns()
		}
	}
	return nil
}

func (r *reader) gatherMore() (complete bool, err error) {
	before, full := r.receivedSoFar(), r.windowIsFull()
	shown, err := count(r.channel, r.queue)
	if err != nil {
		return false, err
	}
	r.mu.Lock()
	more := r.nextGathering()
	r.mu.Unlock()
	switch {
	case shown.Consumers == 0:
		// The queue has no leader, so its count says nothing.
	case full && (shown.Messages == 0 || more == 0):
		return true, nil
	case full:
		if done, err := r.widen(more, closeLimit); done || err != nil {
			return false, err
		}
	case shown.Messages == 0:
		r.awaitQuiet(cancelPatience, anyCount)
		return r.receivedSoFar() == before, nil
	}
	wait.Sleep(r.ctx, ackPoll)
	return false, nil
}

// nextGathering goes beyond the usual window in short steps, since the next reader
// must gather all that this one takes, and would go further still. It needs the lock.
func (r *reader) nextGathering() int {
	s := r.sizing()
	s.replaces = false
	more := s.step()
	if beyond := max(0, s.window-min(s.usual, s.fits())); more == 0 && r.countsConsumers() {
		more = 1 + beyond
	} else if more == 0 {
		more = 1 + beyond/growthFactor
	}
	return min(more, r.headroom())
}

func (r *reader) handOverReturns() {
	r.handing.Lock()
	defer r.handing.Unlock()
	r.mu.Lock()
	batch := r.takeReturns(nil)
	r.mu.Unlock()
	if len(batch) > 0 {
		r.tell(func(sink backend.Sink) { sink.Deliver(batch) })
	}
}
