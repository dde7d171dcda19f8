package publish

import (
	"math/rand/v2"
	"testing"
	"time"
)

// channelModel is one channel, with an inlet that forwards at its own pace.
type channelModel struct {
	*testing.T
	Order
	now      time.Time
	numbered uint64
	inlet    []modelPublish
	// stored holds the last sequence number of each key that reached a shard.
	stored   map[uint64]int
	viaInlet int
}

type modelPublish struct {
	key, number uint64
	sequence    int
	asks        bool
}

func (m *channelModel) store(p modelPublish) {
	if p.sequence < m.stored[p.key] {
		m.Fatalf("publish %d of key %d came after %d", p.sequence, p.key, m.stored[p.key])
	}
	m.stored[p.key] = p.sequence
}

func (m *channelModel) forward(count int) {
	for ; count > 0 && len(m.inlet) > 0; count-- {
		p := m.inlet[0]
		m.inlet = m.inlet[1:]
		m.store(p)
		if p.asks {
			m.Answered(p.number, true)
		}
	}
}

// publish forwards so many messages each time that it waits for a receipt.
func (m *channelModel) publish(p modelPublish, forced, unknown bool, forwardsInWait int) {
	way := FollowInlet
	for !forced && !unknown {
		way = Straight
		if !m.IsClear(p.key) {
			way = m.Behind(p.key, m.now)
		}
		if way != AwaitReceipt {
			break
		}
		m.forward(forwardsInWait)
		m.now = m.now.Add(ReceiptPatience / 4)
	}
	if way == Straight {
		m.store(p)
		return
	}
	m.numbered++
	m.viaInlet++
	p.number, p.asks = m.numbered, way == AskReceipt
	m.inlet = append(m.inlet, p)
	if unknown {
		m.Unknown(p.number)
	} else {
		m.TookInlet(p.key, p.number, forced)
	}
	if p.asks {
		m.Asked(p.number, m.now)
	}
}

func TestAKeyKeepsItsOrderOnAnyMixOfWays(t *testing.T) {
	for seed := range uint64(200) {
		random, m := rand.New(rand.NewPCG(seed, 0)), &channelModel{T: t, stored: map[uint64]int{}}
		keys, rarity, pace := []uint64{1, 5, 2 * maxKeysInInlet}[seed%3], 2+random.IntN(300), random.IntN(4)
		for sequence := range 2000 {
			p := modelPublish{key: 1 + random.Uint64N(keys), sequence: sequence}
			m.publish(p, random.IntN(rarity) == 0, random.IntN(10*rarity) == 0, pace)
			m.forward(random.IntN(1 + pace))
			m.now = m.now.Add(10 * time.Millisecond)
			if random.IntN(500) == 0 {
				m.Rekeyed()
			}
		}
		m.forward(len(m.inlet))
	}
}

func TestAKeyThatWentStraightIsWaitedForAlsoWhenItIsNotClear(t *testing.T) {
	var o Order
	o.TookInlet(1, 1, true)
	o.Unknown(2)
	if o.IsClear(7) || o.LastTookInlet(7) || !o.LastTookInlet(1) {
		t.Errorf("key 7 may have gone straight, and key 1 has not: %+v", o)
	}
}

func TestHowManyPublishesFollowThoseThatNeedTheInlet(t *testing.T) {
	for name, c := range map[string]struct{ every, forwardsInWait, least, most int }{
		"rare ones take one more along":                   {every: 100, forwardsInWait: 10, least: 200, most: 200},
		"frequent ones are not worth the waits":           {every: 5, forwardsInWait: 10, least: 9900, most: 10_000},
		"a forwarder that rests holds up no one for long": {every: 100, forwardsInWait: 0, least: 10_000, most: 10_000},
	} {
		m := &channelModel{T: t, stored: map[uint64]int{}}
		for sequence := range 10_000 {
			m.publish(modelPublish{key: 1, sequence: sequence}, sequence%c.every == 0, false, c.forwardsInWait)
		}
		if m.viaInlet < c.least || m.viaInlet > c.most {
			t.Errorf("%s: %d took the inlet", name, m.viaInlet)
		}
		if c.forwardsInWait == 0 && m.now.Sub(time.Time{}) != ReceiptPatience {
			t.Errorf("%s: it waited %s", name, m.now.Sub(time.Time{}))
		}
	}
}
