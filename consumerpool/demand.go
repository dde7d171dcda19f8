package consumerpool

import "github.com/shardproxy/shardproxy/internal/backend"

// Demand says how far the shard's reader should read. What apps hold does not count as read
// ahead. Nor does what waits for its key while a consumer is short of work, since the next
// message of another key lies behind it.
func (s *Shard) Demand() backend.Demand {
	demand, sub := backend.Demand{Standby: !s.isOwner()}, s.subscription
	demand.OwnerWaits = demand.Standby && s.assignment.OwnerReady && !s.assignment.OwnerActive
	if sub == nil || !sub.flowing() {
		return demand
	}
	shortOfWork, source := sub.isShortOfWork(), &s.Set.Source
	switch {
	case source.Shared && (!shortOfWork || sub.counts[unacked] < source.Prefetch):
		// That is the sum of the apps' own. More would be taken from the queue's other
		// consumers, and handed back late when the queue is sharded.
		demand.Messages = min(2*sub.counts[unacked], source.Prefetch)
	case shortOfWork && source.Fronts == nil && !s.Set.IsSide:
		demand.Messages = 2 * (sub.counts[unacked] + sub.counts[waiting])
	default:
		// Where there is a front queue, all that waits must be copied there in a hand-over. A side queue has no other key.
		demand.Messages = 2 * sub.counts[unacked]
	}
	return demand
}

// isShortOfWork relies on Advance having delivered all that it can, so that a consumer which has room wants more.
func (s *Subscription) isShortOfWork() bool {
	g := s.shard.group()
	return !s.end.sealed && (len(g.dispatcher.ready) > 0 && !g.onlyLends() || s.wantsKeysToLend())
}

// HasReader reports whether the shard has a reader that was not asked to close.
func (s *Shard) HasReader() bool { return s.subscription != nil && s.subscription.phase < closing }
