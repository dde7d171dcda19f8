package consumerpool

import (
	"maps"
	"slices"
	"time"
)

// An audit asks the broker who has borrowed from a shard. A reader makes one before it
// dispatches, and more for as long as a borrower that it has no link to holds something.

const (
	firstAuditPause = 10 * time.Millisecond
	maxAuditPause   = 250 * time.Millisecond
)

// audits is what a reader knows of the borrowers that it has no link to.
type audits struct {
	// cleared says that every key that an earlier reader's borrowers hold is in holds.
	cleared bool
	// holds has those keys, by borrower.
	holds map[string][]uint64

	asking bool
	nextAt time.Time
	pause  time.Duration
}

func (a *audits) hurry() { a.nextAt, a.pause = time.Time{}, 0 }

// auditIfDue does nothing for a reader that is cleared and has a link to each borrower.
func (s *Subscription) auditIfDue(now time.Time) {
	a := &s.audit
	if !s.active || a.asking || now.Before(a.nextAt) {
		return
	}
	var missing []string
	for _, b := range s.borrowers {
		if b.send == nil {
			missing = append(missing, b.ID)
		}
	}
	if len(a.holds) > 0 {
		missing = append(missing, slices.Sorted(maps.Keys(a.holds))...)
	}
	if !a.cleared || len(missing) > 0 {
		a.asking = true
		s.shard.group().settings.Lending.Audit(s, missing)
	}
}

// Audited records the answer to Lending.Audit.
func (s *Subscription) Audited(found Audit, now time.Time) {
	a := &s.audit
	a.pause = min(max(firstAuditPause, 2*a.pause), maxAuditPause)
	a.asking, a.nextAt = false, now.Add(a.pause)
	if found.Failed || s.phase >= closing {
		return
	}
	s.shard.touch()
	if !a.cleared {
		s.clear(found, now)
		return
	}
	for _, statement := range found.Statements {
		if _, held := a.holds[statement.Borrower]; held {
			s.hold(statement.Borrower, statement.Keys)
		}
		if at := slices.IndexFunc(s.borrowers, func(b *Borrower) bool { return b.ID == statement.Borrower }); at >= 0 {
			b := s.borrowers[at]
			b.Receive(statement.Report, now)
			if len(b.loans) == 0 {
				b.dismiss()
			}
		}
	}
	gone := func(id string) bool {
		present, checked := found.Present[id]
		return checked && !present
	}
	for _, id := range slices.Sorted(maps.Keys(a.holds)) {
		if gone(id) {
			s.hold(id, nil)
		}
	}
	for _, b := range slices.Clone(s.borrowers) {
		if gone(b.ID) {
			b.dropped(now)
		}
	}
}

// clear lets the reader dispatch, if every registered borrower has stated its keys.
func (s *Subscription) clear(found Audit, now time.Time) {
	stated := slices.DeleteFunc(slices.Clone(found.Statements), func(statement Statement) bool {
		return !found.Present[statement.Borrower] || len(statement.Keys) > 0 && statement.KeySpec != s.keySpec
	})
	if len(stated) < found.Registered {
		return
	}
	for _, statement := range stated {
		s.hold(statement.Borrower, statement.Keys)
	}
	s.audit.cleared = true
	for m := range s.inState(waiting) {
		if m.Expiry.AtOnce {
			// No consumer has had its chance at the message yet.
			m.Expiry.At += now.Sub(m.Arrived()).Milliseconds()
		}
		s.shard.group().dispatcher.place(m.lane)
	}
}

// hold replaces the keys that are kept back for a borrower.
func (s *Subscription) hold(borrower string, keys []uint64) {
	a, d := &s.audit, &s.shard.group().dispatcher
	for _, key := range keys {
		l := d.laneFor(key)
		l.holds++
		d.place(l)
	}
	for _, key := range a.holds[borrower] {
		l := d.lanes[key]
		l.holds--
		d.place(l)
	}
	delete(a.holds, borrower)
	if len(keys) == 0 {
		return
	}
	if a.holds == nil {
		a.holds = map[string][]uint64{}
	}
	a.holds[borrower] = keys
}

// endLending is for a reader that ends.
func (s *Subscription) endLending() {
	for _, b := range slices.Clone(s.borrowers) {
		b.dismiss()
	}
	for _, id := range slices.Sorted(maps.Keys(s.audit.holds)) {
		s.hold(id, nil)
	}
	if s.lending.offered {
		s.shard.group().host.ClaimChanged()
	}
	s.lending = lendingTerm{}
}
