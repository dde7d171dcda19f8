package consumerpool

import (
	"slices"
	"time"
)

// When a holder sets a key aside. Copying costs the broker a second pass, so it is the last
// resort: for a reader that can read no further, and for a layout change that waits for the key.

const (
	// MaxSides is how many side queues a queue has for one group.
	MaxSides = 32
	// maxAhead is how many messages of the key apps may hold.
	maxAhead = 4096
	// watchTime is how long a key is watched first, and refusalPause follows a side queue that could not be made.
	watchTime    = time.Second
	refusalPause = 10 * time.Second
	// A key of which slowKey messages are settled in that time moves about as fast as its copies would.
	slowKey = 500
	// A key is worth a side queue when it has one part in bulkyKeyPart of the set's waiting messages.
	bulkyKeyPart = 16
)

// keyWatch is what a reader saw at its last look.
type keyWatch struct {
	at time.Time
	// key was the one most in the way, or 0, and settled its lane's count.
	key     uint64
	settled int
	// atEnd says that a layout change waited for the reader, and shardSettled is the shard's count.
	atEnd        bool
	shardSettled uint64
}

// Cramped records that the shard's reader can read no further ahead. Call it for as long as that is so.
func (s *Shard) Cramped(now time.Time) {
	if s.subscription != nil {
		s.subscription.crampedAt = now
	}
}

// watchKeys runs on ticks only, so deliveries pay nothing for it.
func (s *Subscription) watchKeys(now time.Time) {
	g, set, last := s.shard.group(), s.shard.Set, s.watch
	if g.settings.Siding == nil || !set.SetsAside || now.Sub(last.at) < watchTime {
		return
	}
	s.watch = keyWatch{at: now, shardSettled: s.shard.Settled}
	if !s.flowing() || s.oldest == nil || s.oldestFreeLane() != nil {
		return
	}
	s.watch.atEnd = s.handsOnKeys() && s.end.state == endReached
	if s.watch.atEnd && last.atEnd && last.shardSettled == s.shard.Settled {
		s.setAllAside(now)
		return
	}
	if now.Sub(s.crampedAt) >= watchTime/2 || !s.isShortOfWork() {
		return
	}
	m := s.bulkiest()
	if m == nil {
		return
	}
	s.watch.key, s.watch.settled = m.Key, m.lane.settled
	// One consumer that works a key gains nothing from other keys, so a slow key needs a second consumer to be in the way of.
	_, idle := g.Consumers()
	settled := m.lane.settled - last.settled
	if m.Key == last.key && (settled == 0 || settled < slowKey && (idle > 0 || g.mayLend)) && s.maySetAside(m.Key) {
		s.setAside(m, now)
	}
}

// bulkiest returns a message of the key that has most waiting, if that is enough to be in the way.
func (s *Subscription) bulkiest() (found *Message) {
	for m := range s.inState(waiting) {
		if m.Key != 0 && !m.ahead && (found == nil || m.lane.length > found.lane.length) {
			found = m
		}
	}
	all := 0
	for _, shard := range s.shard.Set.Shards {
		if shard.subscription != nil {
			all += shard.subscription.counts[waiting]
		}
	}
	if found == nil || bulkyKeyPart*found.lane.length < all {
		return nil
	}
	return found
}

// maySetAside is false for a key that has a side queue to go to, and past the limits.
func (s *Subscription) maySetAside(key uint64) bool {
	a, l := s.asideOf(key), s.shard.group().dispatcher.lanes[key]
	if a != nil && (a.making || a.copying != nil || a.taker() != "" && a.isListed()) {
		return false
	}
	return s.sidesLeft() > 0 && (l == nil || l.unacked <= maxAhead)
}

func (s *Subscription) sidesLeft() int {
	left := MaxSides - len(s.shard.Set.Sides)
	for other := range s.shard.group().subscriptions {
		for _, a := range other.asides {
			if a.making {
				left--
			}
		}
	}
	return left
}

// setAllAside gives each key that holds up the end of an old shard a side queue, unless they are too many.
func (s *Subscription) setAllAside(now time.Time) {
	var samples []*Message
	for m := s.oldest; m != nil && m.sequence <= s.end.sequence && len(samples) <= MaxSides; m = m.newer {
		known := slices.ContainsFunc(samples, func(sample *Message) bool { return sample.Key == m.Key })
		if m.Key != 0 && m.state != burying && !known && !s.isHandedOn(m) && s.maySetAside(m.Key) {
			samples = append(samples, m)
		}
	}
	if len(samples) > s.sidesLeft() {
		return
	}
	for _, m := range samples {
		s.setAside(m, now)
	}
}
