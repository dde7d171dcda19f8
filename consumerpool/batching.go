package consumerpool

import "time"

// HeldBack reports whether strict order has kept a consumer short of messages for
// this long: it has room, it has settled none of what it holds, and more of those
// keys wait. An app that acks only full batches looks like that, and so does one
// with a slow handler, which is why the order is not relaxed for it.
func (g *Group) HeldBack(patience time.Duration, now time.Time) bool {
	if !g.dispatcher.strict {
		return false
	}
	lastDelivery, wanting := map[*Consumer]int64{}, map[*Consumer]bool{}
	for s := range g.subscriptions {
		for m := range s.inState(unacked) {
			holder := m.lane.holder
			lastDelivery[holder] = max(lastDelivery[holder], m.since)
			wanting[holder] = wanting[holder] || m.lane.head != nil && holder.hasRoom()
		}
	}
	for consumer, wants := range wanting {
		if wants && now.UnixNano()-lastDelivery[consumer] > int64(patience) {
			return true
		}
	}
	return false
}
