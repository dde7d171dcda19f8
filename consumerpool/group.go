// Package consumerpool decides who reads which shard and which consumer gets
// which message. Its state machines do no I/O and read no clock, so a
// simulator can drive them. None is safe for concurrent use.
package consumerpool

import (
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// maxRetryDoublings caps the back-off of a message that keeps failing.
const maxRetryDoublings = 6

// Host carries out a group's decisions. Its methods never call the group.
type Host interface {
	// Added and Dropped say that a set of shards has come, and that it has gone.
	Added(set *ShardSet)
	Dropped(set *ShardSet)
	// Open starts a reader, whose events go to the subscription.
	Open(s *Subscription) backend.Reader
	// CameBack takes note of a delivery that was neither acked nor rejected. It counts
	// a failure in m.Failures, and says how long at least to hold the message back.
	CameBack(m *Message, outcome Outcome) time.Duration
	// Accuse puts a suspect on record where the shard's next reader will look, and then calls Group.Accused.
	Accuse(m *Message)
	// Bury takes a message that has met its Fate. With true, the host moves it
	// elsewhere and then calls Group.Buried. With false, the broker is told to
	// dead-letter it.
	Bury(m *Message) bool
	// Freed says that the group is done with a message: it is settled, or it is
	// back with the broker.
	Freed(m *Message, settled bool)
	// Emptied says that the shard was read to its end in the round that Duty.EndRound
	// asked for, and that every message before that end is settled, or holds up only its own key.
	Emptied(s *Shard, round int)
	// ClaimChanged says that ShardSet.Claim has a new answer.
	ClaimChanged()
}

// Settings are what a group starts with.
type Settings struct {
	// Self is this member's name.
	Self string
	// HandoverTimeout is how long a planned hand-over waits for acks.
	HandoverTimeout time.Duration
	// KeepsExpired delivers expired messages, for a consumer that only passes them on.
	KeepsExpired bool
	// Lending is nil for a group that no member ever lends for.
	Lending Lending
	// Siding is nil for a group that sets no key aside.
	Siding Siding
}

// Retries says what happens to a message that fails.
type Retries struct {
	// MaxDeliveries is 0 for no limit.
	MaxDeliveries int
	Delay         time.Duration
}

// Group is one member's share of one sharded queue's consumers. Change it
// through its methods and those of its parts, then call Advance.
type Group struct {
	retries    Retries
	flushes    bool
	settings   Settings
	host       Host
	dispatcher dispatcher
	sets       []*ShardSet
	consumers  []*Consumer
	suspended  bool
	// lingerUntil keeps the readers for a moment after the last consumer, since
	// letting go flags all that they hold as redelivered.
	lingerUntil time.Time

	sequence uint64
	handling handlingTime
	// touched lists the shards to look at in the next Advance.
	touched []*Shard

	trial trial
	// seriesAt is when the latest series of trials began.
	seriesAt time.Time

	// borrowers are those of all shards. mayLend says that there is a peer to lend to, and that it is safe.
	borrowers          []*Borrower
	mayLend, writesOff bool

	offers       []Offer
	offersTried  uint64
	offerTakenAt time.Time
	borrowings   []*Borrowing
	// favourite is the one borrowing that may send loans ahead of time, if the last loan was handled quickly.
	favourite *Borrowing
	quick     bool
}

// NewGroup returns a group with no shards and no consumers.
func NewGroup(settings Settings, host Host) *Group {
	return &Group{
		settings: settings, host: host,
		dispatcher: dispatcher{lanes: map[uint64]*lane{}},
	}
}

// Attach adds a consumer, or brings back a detached one with the keys it holds.
func (g *Group) Attach(c *Consumer) {
	if c.state == detached {
		c.state = attached
		g.consumers = append(g.consumers, c)
		g.consumersChanged()
	}
	g.Resume(c)
}

// Detach stops deliveries to a consumer. It keeps its keys until it settles them.
func (g *Group) Detach(c *Consumer, now time.Time) {
	if c.state == detached {
		return
	}
	c.state = detached
	g.dispatcher.review(c)
	g.consumers = slices.DeleteFunc(g.consumers, func(other *Consumer) bool { return other == c })
	g.lingerUntil = now.Add(lingerTime)
	g.consumersChanged()
}

// Resume offers messages again to a consumer that declined one.
func (g *Group) Resume(c *Consumer) {
	if c.state == stalled {
		c.state = attached
	}
	g.dispatcher.review(c)
}

// setOrder changes how many messages of a key may be in flight from now on.
func (g *Group) setOrder(order routing.Order) {
	d := &g.dispatcher
	if strict := order == routing.OrderStrict; strict != d.strict {
		d.strict = strict
		for _, key := range slices.Sorted(maps.Keys(d.lanes)) {
			d.place(d.lanes[key])
		}
	}
}

// Consumers counts the attached consumers, and those that hold no message.
func (g *Group) Consumers() (all, idle int) {
	for _, c := range g.consumers {
		if c.unacked == 0 {
			idle++
		}
	}
	return len(g.consumers), idle
}

// Sequence is the number of the latest message to arrive.
func (g *Group) Sequence() uint64 { return g.sequence }

// Idle reports whether the group has no consumer, no reader and no loan.
func (g *Group) Idle() bool {
	return len(g.consumers) == 0 && !slices.ContainsFunc(g.sets, (*ShardSet).Reading)
}

// weight is the number of consumers that the member claims to have.
func (g *Group) weight() int {
	if g.suspended {
		return 0
	}
	return len(g.consumers)
}

// onlyLends reports whether this member's own consumers get nothing more.
func (g *Group) onlyLends() bool { return g.suspended && !g.flushes }

func (g *Group) consumersChanged() {
	if len(g.consumers) <= 1 {
		g.touchAll()
	}
	g.host.ClaimChanged()
}

func (g *Group) touchAll() {
	for _, set := range g.sets {
		for _, shard := range set.Shards {
			shard.touch()
		}
	}
}

// subscriptions yields the readers' and the borrowings'.
func (g *Group) subscriptions(yield func(*Subscription) bool) {
	for _, set := range g.sets {
		for _, shard := range set.Shards {
			if s := shard.subscription; s != nil && !yield(s) {
				return
			}
		}
	}
	for _, b := range g.borrowings {
		if !yield(&b.messages) {
			return
		}
	}
}

// Settle ends a delivery.
func (g *Group) Settle(s Settlement, now time.Time) {
	m := s.Message
	if m.IsWithApp() {
		g.settleTaken(m)
		return
	}
	m.attempts.end(s.Outcome)
	subscription := m.subscription
	g.endTrial(m)
	if b := subscription.borrowing; b != nil {
		b.settle(m, s.Outcome, now)
		return
	}
	if subscription.phase >= closing {
		// The broker has taken the message back, so the app's answer only frees the key.
		g.dispatcher.release(m, false, 0)
		g.finish(m, false)
		return
	}
	g.handling.note(now.UnixNano() - m.since)
	var delay time.Duration
	failed := s.Outcome.Blames()
	if s.Outcome == Crashed {
		m.Failures += m.Strikes
	}
	if failed {
		m.Suspect, m.Strikes = m.Suspect && s.Outcome == Crashed, 0
	}
	if failed || s.Outcome == Returned || s.Outcome == Recovered {
		delay = g.host.CameBack(m, s.Outcome)
	}
	if failed {
		delay = max(delay, g.retries.Delay<<min(max(0, m.Failures-1), maxRetryDoublings))
	}
	switch {
	case s.Outcome == Acked:
		g.dispatcher.startMove(m, now.UnixNano())
		g.dispatcher.release(m, false, 0)
		g.acknowledge(m)
	case s.Outcome == Rejected:
		g.dispatcher.release(m, false, 0)
		g.bury(m, FateRejected)
	case failed && g.retries.MaxDeliveries > 0 && m.Failures >= g.retries.MaxDeliveries:
		g.dispatcher.release(m, false, 0)
		g.bury(m, FateOutOfTries)
	default:
		m.RetryAt = 0
		if delay > 0 {
			m.RetryAt = now.Add(delay).UnixNano()
		}
		m.Redelivered = m.Redelivered || s.Outcome != Unseen
		subscription.move(m, waiting)
		subscription.noteExpiry(m)
		g.dispatcher.release(m, true, m.RetryAt)
	}
}

func (g *Group) bury(m *Message, fate Fate) {
	m.Fate = fate
	m.subscription.move(m, burying)
	if !g.host.Bury(m) {
		m.subscription.reader.Reject(m.ID)
		g.finish(m, true)
	}
}

// Buried settles a message that the host has moved elsewhere.
func (g *Group) Buried(m *Message) {
	if m.subscription.phase >= closing {
		g.finish(m, false)
	} else {
		g.acknowledge(m)
	}
}

func (g *Group) acknowledge(m *Message) {
	if s := m.subscription; m.ahead {
		s.holdAck(m)
	} else {
		s.acks = append(s.acks, m.ID)
	}
	g.finish(m, true)
}

func (g *Group) finish(m *Message, settled bool) {
	m.subscription.move(m, finished)
	g.endTrial(m)
	if m.subscription.borrowing != nil {
		g.settings.Lending.Returned(m)
		return
	}
	if settled {
		m.Shard().Settled++
	}
	if settled && m.ahead {
		m.subscription.asideOf(m.Key).ahead--
	}
	g.host.Freed(m, settled)
}

// Discard settles the waiting messages that doomed picks, and counts them.
func (g *Group) Discard(doomed func(*Message) bool) int {
	discarded := 0
	for _, set := range g.sets {
		for _, shard := range set.Shards {
			for m := range shard.subscription.inState(waiting) {
				if doomed(m) {
					g.dispatcher.withdraw(m)
					g.acknowledge(m)
					discarded++
				}
			}
			if s := shard.subscription; s != nil {
				s.purgeLoans(doomed)
			}
		}
	}
	return discarded
}

// Tick is Advance for the passing of time. Call it several times a second.
func (g *Group) Tick(now time.Time) {
	g.drop(func(set *ShardSet) bool { return set.Leaving && !set.Reading() })
	g.dispatcher.wakeDelayed(now.UnixNano())
	g.parkPicked()
	g.expireWaiting(now)
	g.reviewLending(now)
	g.reviewBorrowings(now)
	g.handling.age(now)
	for s := range g.subscriptions {
		if s.borrowing == nil {
			s.watchKeys(now)
		}
	}
	g.reviewSideGates(now)
	g.touchAll()
	g.Advance(now)
}

// Advance acts on all that changed: it flushes acks, opens and closes readers,
// and delivers what can be delivered.
func (g *Group) Advance(now time.Time) {
	for i := 0; i < len(g.touched); i++ {
		shard := g.touched[i]
		shard.advance(now)
		shard.touched = false
	}
	clear(g.touched)
	g.touched = g.touched[:0]
	if len(g.borrowings) > 0 {
		g.dropUnwantedLoans()
	}
	g.dispatch(now)
	for _, b := range g.borrowers {
		b.flush()
	}
	if len(g.borrowings) > 0 {
		g.reportToLenders(now)
	}
}

// next picks the next pair to serve, or nil. Local consumers come before borrowers that are as busy.
func (g *Group) next(now time.Time) (*Consumer, *lane) {
	consumer, l := g.dispatcher.next()
	if l == nil || g.onlyLends() {
		return g.nextLoan()
	}
	if b := g.relief(consumer, l); b != nil {
		return &b.consumer, l
	}
	if g.mayDeliver(l.head, now) {
		return consumer, l
	}
	return g.nextLoan()
}

func (g *Group) dispatch(now time.Time) {
	var checked *Subscription
	for {
		consumer, l := g.next(now)
		if l == nil {
			return
		}
		m := l.head
		subscription := m.subscription
		if subscription.borrowing == nil && subscription != checked && !subscription.reader.Fresh() {
			subscription.close()
			continue
		}
		checked = subscription
		if g.hasExpired(m, now) {
			g.expire(m)
			continue
		}
		if g.dispatcher.offer(consumer, l) {
			g.delivered(m, consumer, now)
		}
	}
}

func (g *Group) delivered(m *Message, to *Consumer, now time.Time) {
	s := m.subscription
	m.since = now.UnixNano()
	m.attempts.begin(to, now)
	s.move(m, unacked)
	s.firstUnseen = max(s.firstUnseen, m.ID+1)
	if g.trial.message == m {
		g.trial.state, g.trial.until = running, now.Add(trialPatience)
	}
	// A loan counts at the holder, when its result shows that an app has had it.
	if s.borrowing != nil {
		s.borrowing.takenBytes += m.Size()
	} else if to.borrower == nil {
		s.shard.Delivered++
	}
}
