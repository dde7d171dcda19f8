package consumerpool

import (
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/routing"
)

// pair is a holder and a borrower, on a link that passes messages when it is told to.
type pair struct {
	holder, borrower *bench
	borrowing        *Borrowing
	admitted         *Borrower
	grants           []Grant
	reports          []Report
	audits           int
	closed           bool
}

func (p *pair) Borrow(b *Borrowing) Lender    { p.borrowing = b; return p }
func (p *pair) Audit(*Subscription, []string) { p.audits++ }
func (p *pair) Send(r Report)                 { p.reports = append(p.reports, r) }
func (p *pair) Close()                        { p.closed = true }
func (*pair) HasRoom(*ShardSet) bool          { return true }
func (*pair) Fresh() bool                     { return true }
func (*pair) Borrowed(*Message)               {}
func (*pair) Returned(*Message)               {}
func (*pair) State(Statement)                 {}

// newPair gives each member one consumer. The holder's has message 1, of a key of its own.
func newPair(t *testing.T, order routing.Order, ownPrefetch, prefetch int) (p *pair, own, remote *worker) {
	p = &pair{holder: newBench(t, order, 1), borrower: newBench(t, order, 1)}
	p.holder.settings.Lending, p.borrower.settings.Lending = p, p
	p.borrower.set.Assign([]Assignment{{Owner: "holder", OwnerReady: true}})
	own, remote = p.holder.attach(ownPrefetch, 0), p.borrower.attach(prefetch, 0)
	p.holder.send(100)
	own.expect()
	p.holder.readers[0].Audited(Audit{}, p.holder.now)
	p.wait(0)
	own.expect(1)
	return p, own, remote
}

func (p *pair) wait(span time.Duration) {
	p.holder.wait(span)
	p.borrower.wait(span)
	p.gossip(false)
	if p.borrowing != nil && p.admitted == nil {
		p.admitted, _ = p.holder.set.Shards[0].Admit("id", "borrower", func(g Grant) { p.grants = append(p.grants, g) })
		p.borrowing.Registered("id", "", p.borrower.now)
		p.borrower.Advance(p.borrower.now)
	}
	p.talk()
}

func (p *pair) gossip(someOlder bool) {
	offers := Claims{}
	p.holder.AddOffers(offers)
	p.holder.Meet(Peers{[]string{"borrower"}, map[string]Claims{"borrower": {"set": {Consumers: 1}}}, someOlder}, p.holder.now)
	p.borrower.Meet(Peers{Names: []string{"holder"}, Claims: map[string]Claims{"holder": offers}}, p.borrower.now)
}

func (p *pair) talk() {
	for len(p.grants)+len(p.reports) > 0 {
		for ; len(p.grants) > 0; p.grants = p.grants[1:] {
			p.borrowing.Receive(p.grants[0], p.borrower.now)
			p.borrower.Advance(p.borrower.now)
		}
		for ; len(p.reports) > 0; p.reports = p.reports[1:] {
			p.admitted.Receive(p.reports[0], p.holder.now)
			p.holder.Advance(p.holder.now)
		}
	}
}

func TestOnlyAWaitingKeyStartsLending(t *testing.T) {
	p, own, remote := newPair(t, routing.OrderStrict, 1, 1)
	p.holder.send(100, 100)
	p.wait(time.Minute)
	if p.borrowing != nil || p.audits != 1 {
		t.Fatalf("a single key made %d audits, and a borrowing of %v", p.audits, p.borrowing)
	}
	p.holder.send(1)
	p.wait(lendAfter / 2)
	remote.expect()
	p.wait(lendAfter)
	remote.expect(4)
	remote.settle(Acked, 4)
	p.wait(0)
	own.expect()
	if acked := p.holder.readers[0].acked; len(acked) != 1 || acked[0] != 4 {
		t.Errorf("the reader acked %v", acked)
	}
	p.wait(firstTerm)
	p.wait(borrowLinger)
	if !p.closed || len(p.holder.borrowers) > 0 {
		t.Error("the borrower stays with nothing to borrow")
	}
}

func TestNothingIsLentBesideAnOlderMember(t *testing.T) {
	p, _, _ := newPair(t, routing.OrderKey, 1, 1)
	p.holder.send(1)
	p.gossip(true)
	p.holder.wait(time.Second)
	offers := Claims{}
	p.holder.AddOffers(offers)
	if admitted, _ := p.holder.set.Shards[0].Admit("id", "borrower", nil); admitted != nil || len(offers) > 0 {
		t.Errorf("it offers %v, and has admitted %v", offers, admitted)
	}
}

func TestARequeuedLoanComesBeforeThoseOnTheirWay(t *testing.T) {
	p, _, remote := newPair(t, routing.OrderKey, 1, 3)
	p.holder.send(1)
	p.wait(lendAfter)
	remote.expect(2)
	p.holder.send(1, 1)
	remote.settle(Requeued, 2)
	p.talk()
	remote.expect(2, 3, 4)
	if first, second := remote.held[0], remote.held[1]; !first.Redelivered || first.Failures != 1 || second.Redelivered {
		t.Errorf("they came as %+v and %+v", first, second)
	}
}

func TestALoanDoesNotWaitBehindALongJob(t *testing.T) {
	p, own, remote := newPair(t, routing.OrderNone, 1, 1)
	p.holder.send(0, 0, 0)
	p.wait(lendAfter)
	remote.settle(Acked, 2)
	p.talk()
	remote.expect(2, 3)
	own.settle(Acked, 1)
	own.expect()
	p.wait(giveBackAfter)
	own.expect(4)
}

func TestAnUnlimitedPrefetchDoesNotTakeEverything(t *testing.T) {
	p, own, remote := newPair(t, routing.OrderNone, 0, 0)
	p.holder.send(0)
	p.wait(bufferedFor)
	p.holder.send(make([]uint64, 98)...)
	p.talk()
	if len(own.held) != 50 || len(remote.held) != 50 {
		t.Errorf("the consumers hold %d and %d", len(own.held), len(remote.held))
	}
}

func TestALoanExpiresAtTheBorrower(t *testing.T) {
	p, _, remote := newPair(t, routing.OrderStrict, 1, 5)
	p.holder.send(1)
	p.wait(lendAfter)
	expiring := &Message{Delivery: backend.Delivery{ID: 3, Expiry: origin.Expiry{At: p.holder.now.Add(time.Second).UnixMilli()}}, Key: 1}
	p.holder.readers[0].Receive(expiring, p.holder.now)
	p.wait(0)
	p.wait(2 * time.Second)
	remote.expect(2)
	if len(p.holder.buried) != 1 || expiring.Fate != FateExpired || len(p.borrower.buried) > 0 {
		t.Errorf("the holder buried %v, and the borrower %v", p.holder.buried, p.borrower.buried)
	}
}

func TestASuspectIsTriedAloneAndHoldsOthersUpOnlyBriefly(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(10, 0)
	b.send(1)
	b.nextID++
	b.readers[0].Receive(&Message{Delivery: backend.Delivery{ID: b.nextID}, Key: 2, Suspect: true}, b.now)
	b.send(3)
	w.expect(1)
	w.settle(Acked, 1)
	w.expect()
	b.Accused(b.accused[0])
	b.Advance(b.now)
	w.expect(2)
	b.wait(trialPatience)
	w.expect(3)
}

func TestAHotKeyNeverWaitsForItsHoldersOtherKeys(t *testing.T) {
	p, own, _ := newPair(t, routing.OrderStrict, 1, 1)
	p.holder.send(1, 2, 3)
	p.holder.send(slices.Repeat([]uint64{100}, hotKeyDepth)...)
	p.wait(lendAfter)
	own.settle(Acked, 1)
	own.expect(5)
}

func TestAutoAckKeepsKeysFromWandering(t *testing.T) {
	for _, side := range []string{"holder", "borrower"} {
		p, _, remote := newPair(t, routing.OrderStrict, 1, 1)
		map[string]*bench{"holder": p.holder, "borrower": p.borrower}[side].consumers[0].AutoAck = true
		p.holder.send(1)
		p.wait(lendAfter)
		p.wait(lendAfter)
		if p.borrowing != nil || len(remote.held) > 0 {
			t.Errorf("with auto-ack at the %s, a key was lent", side)
		}
	}
}

func TestAMessageThatCannotWaitStaysWithAReadyConsumer(t *testing.T) {
	p, own, remote := newPair(t, routing.OrderNone, 0, 0)
	p.holder.send(0)
	p.wait(bufferedFor)
	before := len(own.held)
	p.holder.readers[0].Receive(&Message{Delivery: backend.Delivery{ID: 3, Expiry: origin.Expiry{AtOnce: true}}}, p.holder.now)
	p.wait(0)
	if len(own.held) != before+1 || len(remote.held) > 0 {
		t.Errorf("the consumers hold %d and %d", len(own.held), len(remote.held))
	}
}
