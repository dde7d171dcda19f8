package parking

import (
	"cmp"
	"slices"
)

// recordOverhead is about what a stream stores beside a record's message.
const recordOverhead = 256

// place is where a parked message is.
type place struct {
	id     ID
	turn   int
	early  bool
	offset int64
	size   int
}

// index is what the records of both streams come to. It holds no message.
type index struct {
	places  []place
	removed map[ID]bool
	// stored counts the bytes of all records.
	stored int
}

func (x *index) add(turn int, offset int64, r *record) {
	size := r.Size() + recordOverhead
	x.stored += size
	switch r.kind {
	case kindMessage, kindEarly:
		x.places = append(x.places, place{id: r.id, turn: turn, early: r.kind == kindEarly, offset: offset, size: size})
	case kindRemoval:
		x.remove(r.removed())
	}
}

func (x *index) remove(ids []ID) {
	if x.removed == nil {
		x.removed = map[ID]bool{}
	}
	for _, id := range ids {
		x.removed[id] = true
	}
}

func (p place) rank() int {
	if p.early {
		return 2 * p.turn
	}
	return 2*p.turn + 1
}

// parked lists each message that is still there once, the oldest first.
func (x *index) parked() []place {
	places, seen := slices.Clone(x.places), map[ID]bool{}
	slices.SortStableFunc(places, func(a, b place) int { return cmp.Compare(a.rank(), b.rank()) })
	return slices.DeleteFunc(places, func(p place) bool {
		repeat := seen[p.id]
		seen[p.id] = true
		return repeat || x.removed[p.id]
	})
}

// lackingIn lists the parked messages that the stream of a turn has no copy of.
func (x *index) lackingIn(turn int) []place {
	has := map[ID]bool{}
	for _, p := range x.places {
		has[p.id] = has[p.id] || p.turn == turn
	}
	return slices.DeleteFunc(x.parked(), func(p place) bool { return has[p.id] })
}

// wasteful reports whether copying what is parked frees at least as much as it writes.
func (x *index) wasteful() bool {
	kept := 0
	for _, p := range x.parked() {
		kept += p.size
	}
	return x.stored > 0 && x.stored >= 2*kept
}
