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
	// A key of which slowKey messages are settled within watchTime moves about as fast as its copies would.
	slowKey = 500
	// A layout change waits for keys that move, unless they are few and would take many times watchTime.
	fewKeys, manyWatches = 4, 3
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
	if s.watch.atEnd && last.atEnd {
		s.setLastKeysAside(int(s.shard.Settled-last.shardSettled), now)
	}
	if now.Sub(s.crampedAt) >= watchTime/2 || !s.isShortOfWork() {
		return
	}
	m := s.bulkiest()
	if m == nil {
		return
	}
	s.watch.key, s.watch.settled = m.Key, m.lane.settled
	settled := m.lane.settled - last.settled
	if m.Key == last.key && (settled == 0 || settled < slowKey && g.mayHaveIdleConsumer()) {
		s.setAside(m, now)
	}
}

// mayHaveIdleConsumer is false when a slow key keeps busy the only consumer that other keys could go to.
func (g *Group) mayHaveIdleConsumer() bool {
	_, idle := g.Consumers()
	return idle > 0 || g.mayLend
}

// bulkiest returns a message of the key that has most waiting, of those that can be set
// aside. It is nil when side queues for all keys of that size would not make room.
func (s *Subscription) bulkiest() (found *Message) {
	for m := range s.inState(waiting) {
		if m.Key != 0 && !m.ahead && (found == nil || m.lane.length > found.lane.length) && m == m.lane.tail && s.maySetAside(m.Key) {
			found = m
		}
	}
	all := 0
	for _, shard := range s.shard.Set.Shards {
		if shard.subscription != nil {
			all += shard.subscription.counts[waiting]
		}
	}
	if found == nil || MaxSides*found.lane.length < all {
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

// setLastKeysAside gives each key that holds up the end of an old shard a side queue, if they are
// stuck or slow. It is told how many messages were settled since the last look.
func (s *Subscription) setLastKeysAside(settled int, now time.Time) {
	// Every old shard must be able to do the same, or the new ones would wait all the same.
	most := min(s.sidesLeft(), max(fewKeys, MaxSides/len(s.shard.Set.Shards)))
	switch waiting := s.counts[waiting]; {
	case settled == 0 && (waiting > 0 || s.heldFor(now) >= s.shard.patience()):
	case waiting > manyWatches*settled && s.shard.group().mayHaveIdleConsumer():
		most = min(most, fewKeys)
	default:
		return
	}
	var samples []*Message
	for m := s.oldest; m != nil && m.sequence <= s.end.sequence && len(samples) <= most; m = m.newer {
		known := slices.ContainsFunc(samples, func(sample *Message) bool { return sample.Key == m.Key })
		if m.Key != 0 && m.state != burying && !known && !s.isHandedOn(m) && s.maySetAside(m.Key) {
			samples = append(samples, m)
		}
	}
	if len(samples) > most {
		return
	}
	for _, m := range samples {
		s.setAside(m, now)
	}
}
