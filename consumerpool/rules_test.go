package consumerpool

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/shardproxy/shardproxy/routing"
)

func ofKey(key uint64) func(*Message) bool { return func(m *Message) bool { return m.Key == key } }

func (b *bench) rule(rules Rules) {
	b.SetRules(rules)
	b.wait(time.Millisecond)
}

// finishBurials returns the IDs of the messages that were waiting to be buried.
func (b *bench) finishBurials() (ids []uint64) {
	for _, m := range b.buried {
		ids = append(ids, m.ID)
		b.Buried(m)
	}
	b.buried = nil
	b.Advance(b.now)
	return ids
}

func TestPausedKeyWaitsWhileOthersFlow(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(0, 0)
	b.send(7)
	b.rule(Rules{Pauses: ofKey(7)})
	b.send(7, 8)
	w.settle(Requeued, 1)
	w.expect(1, 3)
	b.rule(Rules{})
	w.expect(1, 2)
}

func TestPausedGroupLeavesItsBacklogToTheBroker(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(1, 0)
	b.send(7, 8)
	b.rule(Rules{Paused: true})
	r := b.readers[0]
	if r.closed {
		t.Fatal("the shard was let go with a message unacked")
	}
	w.settle(Acked, 1)
	w.expect(1)
	if !r.closed || b.set.Claim().Consumers != 1 {
		t.Fatalf("closed: %t, claim: %+v", r.closed, b.set.Claim())
	}
	r.Closed(false, b.now)
	b.wait(time.Second)
	if b.readers[0] != r {
		t.Fatal("a reader opened during the pause")
	}
	b.rule(Rules{})
	b.send(8)
	w.expect(3)
}

func TestParkingFreesTheKeyAndNotThePrefetch(t *testing.T) {
	b := newBench(t, routing.OrderStrict, 1)
	hung := b.attach(1, 0)
	b.send(7, 7)
	b.rule(Rules{ParksAtOnce: func(m *Message) bool { return m.ID == 1 }})
	hung.expect(1)
	other := b.attach(1, 0)
	other.expect(2)
	if parked := b.finishBurials(); !slices.Equal(parked, []uint64{1}) {
		t.Fatalf("parked %v", parked)
	}
	b.send(8)
	hung.settle(Rejected, 1)
	hung.expect(3)
	if r := b.readers[0]; !slices.Equal(r.acked, []uint64{1}) || len(r.rejected) > 0 {
		t.Errorf("acked %v, rejected %v", r.acked, r.rejected)
	}
}

func TestStandingCountsFromTheFirstDeliveryThatReachedAnApp(t *testing.T) {
	b := newBench(t, routing.OrderKey, 1)
	w := b.attach(1, 0)
	w.Name = "worker"
	b.send(7)
	b.wait(time.Minute)
	w.settle(Unseen, 1)
	first := b.now
	for range 3 {
		b.wait(time.Second)
		w.settle(Recovered, 1)
	}
	if got := w.held[0].Standing(); got.Deliveries != 4 || !got.FirstDelivered.Equal(first) || got.Consumer != "worker" || !got.Unacked {
		t.Errorf("got %+v", got)
	}
}

// ruleTrial plays random rules against random apps, one of which is behind a borrower.
type ruleTrial struct {
	*bench
	borrower *bench
	random   *rand.Rand
	workers  []*worker
	// keyOf has each message's key by its ID, and parked the IDs in the order of their burial.
	keyOf  map[uint64]uint64
	parked []uint64
	// rules is what the holder and the borrower have each heard last.
	rules map[*bench]Rules

	loan    *Borrower
	grants  []Grant
	reports []Report
}

func (r *ruleTrial) Borrow(*Borrowing) Lender      { return r }
func (r *ruleTrial) HasRoom(*ShardSet) bool        { return true }
func (r *ruleTrial) Borrowed(*Message)             {}
func (r *ruleTrial) Returned(*Message)             {}
func (r *ruleTrial) Audit(*Subscription, []string) {}
func (r *ruleTrial) Send(report Report)            { r.reports = append(r.reports, report) }
func (r *ruleTrial) State(Statement)               {}
func (r *ruleTrial) Fresh() bool                   { return true }
func (r *ruleTrial) Close()                        {}

func newRuleTrial(t *testing.T, seed uint64) *ruleTrial {
	order := []routing.Order{routing.OrderKey, routing.OrderStrict}[seed%2]
	r := &ruleTrial{
		bench: newBench(t, order, 1), borrower: newBench(t, order, 1), random: rand.New(rand.NewPCG(seed, 1)),
		keyOf: map[uint64]uint64{}, rules: map[*bench]Rules{},
	}
	r.borrower.set.Assign(nil)
	r.workers = []*worker{r.attach(1, 0), r.attach(3, 0), r.borrower.attach(2, 0)}
	r.readers[0].Activated()
	r.settings.Lending, r.borrower.settings.Lending, r.mayLend = r, r, true
	r.loan, _ = r.set.Shards[0].Admit("id", "borrower", func(grant Grant) { r.grants = append(r.grants, grant) })
	r.borrower.offers = []Offer{{"self", r.borrower.set.Shards[0]}}
	r.borrower.takeOffer(r.now)
	r.borrower.borrowings[0].Registered("id", "", r.now)
	return r
}

func (r *ruleTrial) exchange() {
	for _, grant := range r.grants {
		r.borrower.borrowings[0].Receive(grant, r.now)
	}
	r.grants = nil
	r.borrower.Advance(r.now)
	for _, report := range r.reports {
		r.loan.Receive(report, r.now)
	}
	r.reports = nil
	r.Advance(r.now)
}

func (r *ruleTrial) tick() {
	r.wait(50 * time.Millisecond)
	r.borrower.wait(50 * time.Millisecond)
	r.parked = append(r.parked, r.finishBurials()...)
}

func (r *ruleTrial) step() {
	switch n := r.random.IntN(20); {
	case n < 6:
		key := 1 + r.random.Uint64N(5)
		r.keyOf[r.nextID+1] = key
		r.send(key)
	case n < 11:
		if w := r.workers[r.random.IntN(len(r.workers))]; len(w.held) > 0 {
			w.settle([]Outcome{Acked, Acked, Requeued}[r.random.IntN(3)], w.held[0].ID)
		}
	case n < 15:
		r.exchange()
	case n < 18:
		r.tick()
	default:
		member, key := []*bench{r.bench, r.borrower}[n%2], 1+r.random.Uint64N(2)
		r.rules[member] = []Rules{{}, {Pauses: ofKey(key)}, {Parks: ofKey(key)}}[r.random.IntN(3)]
		member.SetRules(r.rules[member])
	}
}

// checkDeliveries looks at what the last step has delivered.
func (r *ruleTrial) checkDeliveries() {
	for _, w := range r.workers {
		for _, id := range w.got {
			rules, m := r.rules[w.bench], &Message{Key: r.keyOf[id]}
			if rules.Pauses != nil && rules.Pauses(m) || rules.Parks != nil && rules.Parks(m) || slices.Contains(r.parked, id) {
				r.t.Fatalf("message %d of key %d was delivered against the rules", id, m.Key)
			}
		}
		w.got = nil
		if len(w.held) > w.Prefetch {
			r.t.Fatalf("a consumer holds %d with a prefetch of %d", len(w.held), w.Prefetch)
		}
	}
}

func TestRulesLoseNothingAndParkInOrder(t *testing.T) {
	var parked, lent int
	for seed := range uint64(300) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			r := newRuleTrial(t, seed)
			for range 400 {
				r.step()
				r.checkDeliveries()
			}
			// All that is left of one key is parked, while the apps do nothing.
			before := len(r.parked)
			r.SetRules(Rules{Parks: ofKey(1)})
			r.borrower.SetRules(Rules{Parks: ofKey(1)})
			for range 4 {
				r.exchange()
				r.tick()
			}
			backlog := slices.DeleteFunc(slices.Clone(r.parked[before:]), func(id uint64) bool { return r.keyOf[id] != 1 })
			if !slices.IsSorted(backlog) {
				t.Errorf("parked out of order: %v", backlog)
			}
			for m := range r.Unsettled() {
				if m.Key == 1 {
					t.Fatalf("message %d was not parked", m.ID)
				}
			}
			r.SetRules(Rules{})
			r.borrower.SetRules(Rules{})
			for range r.nextID {
				for _, w := range r.workers {
					w.ackOldest(len(w.held))
				}
				r.exchange()
				r.tick()
			}
			acked := slices.Sorted(slices.Values(r.readers[0].acked))
			if len(acked) != int(r.nextID) || len(slices.Compact(acked)) != int(r.nextID) {
				t.Errorf("of %d messages, these were settled: %v", r.nextID, r.readers[0].acked)
			}
			for _, w := range r.workers {
				if w.unacked != 0 || w.lanes != 0 {
					t.Errorf("a consumer is left with %d messages in %d lanes", w.unacked, w.lanes)
				}
			}
			parked, lent = parked+len(r.parked), lent+int(r.set.Shards[0].Lent)
		})
	}
	if parked == 0 || lent == 0 {
		t.Errorf("the trials parked %d and lent %d", parked, lent)
	}
}
