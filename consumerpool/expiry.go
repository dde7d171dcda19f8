package consumerpool

import "time"

func (s *Subscription) noteExpiry(m *Message) {
	if at := m.Expiry.At; at != 0 && (s.nextExpiry == 0 || at < s.nextExpiry) {
		s.nextExpiry = at
	}
}

func (g *Group) hasExpired(m *Message, now time.Time) bool {
	return m.Expiry.Passed(now) && !g.settings.KeepsExpired
}

func (g *Group) expire(m *Message) {
	g.dispatcher.withdraw(m)
	if b := m.subscription.borrowing; b != nil {
		b.conclude(m, Expired)
	} else {
		g.bury(m, FateExpired)
	}
}

// expireWaiting buries the expired messages that no consumer has had room for.
// A reader that is about to close leaves its own to the next.
func (g *Group) expireWaiting(now time.Time) {
	for s := range g.subscriptions {
		if !s.flowing() || s.nextExpiry == 0 || now.UnixMilli() <= s.nextExpiry {
			continue
		}
		s.nextExpiry = 0
		for m := range s.inState(waiting) {
			if g.hasExpired(m, now) {
				g.expire(m)
			} else {
				s.noteExpiry(m)
			}
		}
	}
}
