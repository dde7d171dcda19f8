package session

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
)

// confirmWorld plays a broker and a stream that confirm in any order, and an app
// that checks what it is told.
type confirmWorld struct {
	*testing.T
	random   *rand.Rand
	confirms confirms

	// relayed holds tokens by the broker's number, less one.
	relayed                  []uint64
	brokerOwes, streamOwes   []uint64
	stored, told, claimEnded map[uint64]bool
	holds                    int
	hidden                   uint64
}

func (w *confirmWorld) publish() {
	var c routeHold
	token, relayed := w.confirms.pending.last()+1, w.random.IntN(2) == 0
	if !relayed || w.random.IntN(2) == 0 {
		w.holds++
		c = routeHold{route: &publish.Route{}, observer: func(stored bool) {
			if _, twice := w.claimEnded[token]; twice || stored != w.stored[token] {
				w.Fatalf("the routeHold of %d ended with %t, again: %t", token, stored, twice)
			}
			w.claimEnded[token] = stored
		}}
	}
	if w.confirms.add(c, relayed); relayed {
		w.relayed = append(w.relayed, token)
		w.brokerOwes = append(w.brokerOwes, uint64(len(w.relayed)))
	} else {
		w.streamOwes = append(w.streamOwes, token)
	}
}

func (w *confirmWorld) confirm() {
	stored := w.random.IntN(5) > 0
	if at := w.random.IntN(len(w.brokerOwes) + len(w.streamOwes) + 1); at < len(w.brokerOwes) {
		settle, from := wire.Settle{Method: wire.BasicNackID, Tag: w.brokerOwes[at], Multiple: w.random.IntN(3) == 0}, at
		if stored {
			settle.Method = wire.BasicAckID
		}
		if settle.Multiple {
			from = 0
		}
		for _, number := range w.brokerOwes[from : at+1] {
			w.stored[w.relayed[number-1]] = stored
		}
		w.brokerOwes = slices.Delete(w.brokerOwes, from, at+1)
		w.confirms.fromBroker(settle, w.tell)
	} else if at -= len(w.brokerOwes); at < len(w.streamOwes) {
		token := w.streamOwes[at]
		w.stored[token], w.streamOwes = stored, slices.Delete(w.streamOwes, at, at+1)
		w.confirms.resolve(token, stored)
		w.confirms.report(w.tell)
	}
}

func (w *confirmWorld) tell(settle wire.Settle) {
	if !w.confirms.visible || settle.Tag == 0 || w.told[settle.Tag] {
		w.Fatalf("told %+v unasked, or twice", settle)
	}
	for tag := settle.Tag; tag == settle.Tag || settle.Multiple && tag > 0; tag-- {
		if stored, known := w.stored[tag+w.hidden]; !w.told[tag] && (!known || stored != (settle.Method == wire.BasicAckID)) {
			w.Fatalf("%+v covers %d, whose outcome is %t, known: %t", settle, tag, stored, known)
		}
		w.told[tag] = true
	}
}

func TestEachPublishIsConfirmedOnceAndTruly(t *testing.T) {
	for seed := range uint64(300) {
		w := &confirmWorld{T: t, random: rand.New(rand.NewPCG(seed, 0)), stored: map[uint64]bool{}, told: map[uint64]bool{}, claimEnded: map[uint64]bool{}}
		selectAt := w.random.IntN(50)
		for step := range 300 {
			if step == selectAt {
				w.hidden = w.confirms.pending.last()
				w.confirms.show()
			}
			if w.random.IntN(2) == 0 {
				w.publish()
			} else {
				w.confirm()
			}
		}
		for len(w.brokerOwes)+len(w.streamOwes) > 0 {
			w.confirm()
		}
		c := &w.confirms
		if len(w.told) != len(w.stored)-int(w.hidden) || len(w.claimEnded) != w.holds || c.holding+c.pending.len()+c.relayed.len() != 0 {
			t.Fatalf("seed %d: told %d of %d, ended %d of %d holds, and left %+v", seed, len(w.told), len(w.stored)-int(w.hidden), len(w.claimEnded), w.holds, c)
		}
	}
}

func TestAClosedChannelEndsOnlyTheBrokersClaims(t *testing.T) {
	var c confirms
	var ended []bool
	for _, relayed := range []bool{true, false, true} {
		c.add(routeHold{route: &publish.Route{}, observer: func(stored bool) { ended = append(ended, stored) }}, relayed)
	}
	if c.abandonRelayed(); c.holding != 1 || !slices.Equal(ended, []bool{false, false}) {
		t.Errorf("%d holds stand, and the others ended with %v", c.holding, ended)
	}
}
