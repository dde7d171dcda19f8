package backend

import (
	"cmp"
	"iter"
	"slices"
	"sort"
)

// Unsettled tracks the deliveries of one Reader that are neither acked nor rejected, each
// with a value. Its memory follows their number, however long the oldest one stays.
type Unsettled[T any] struct {
	// entries is in the order of the IDs. Settled ones are dropped when they are half of it.
	entries []entry[T]
	// oldest is the index of the first entry that is not settled.
	oldest, count int
	settled       []uint64
}

type entry[T any] struct {
	value   T
	id      uint64
	settled bool
}

// Add takes an ID above all earlier ones. The pointer to its value is good until the next Add or Settle.
func (u *Unsettled[T]) Add(id uint64) *T {
	u.entries = append(u.entries, entry[T]{id: id})
	u.count++
	return &u.entries[len(u.entries)-1].value
}

// Find returns the value of a delivery, or nil. The pointer is good until the next Add or Settle.
func (u *Unsettled[T]) Find(id uint64) *T {
	at, found := slices.BinarySearchFunc(u.entries, id, func(e entry[T], id uint64) int { return cmp.Compare(e.id, id) })
	if !found || u.entries[at].settled {
		return nil
	}
	return &u.entries[at].value
}

// Len counts the deliveries.
func (u *Unsettled[T]) Len() int { return u.count }

// Oldest returns the lowest ID, if there is any.
func (u *Unsettled[T]) Oldest() (id uint64, found bool) {
	if u.count == 0 {
		return 0, false
	}
	return u.entries[u.oldest].id, true
}

// Settle removes deliveries, and returns those of the IDs that it had. The result is good until the next call.
func (u *Unsettled[T]) Settle(ids []uint64) []uint64 {
	// Acks mostly come in order, and those need no search.
	rest, n := u.entries[u.oldest:], 0
	for ; n < min(len(ids), len(rest)) && rest[n].id == ids[n] && !rest[n].settled; n++ {
		rest[n] = entry[T]{id: ids[n], settled: true}
	}
	if n < len(ids) {
		u.settled = settleEach(rest, ids[n:], append(u.settled[:0], ids[:n]...))
		ids = u.settled
	}
	u.oldest, u.count = u.oldest+n, u.count-len(ids)
	if len(u.entries) > 2*u.count {
		u.entries, u.oldest = slices.DeleteFunc(u.entries, func(e entry[T]) bool { return e.settled }), 0
	}
	for u.count > 0 && u.entries[u.oldest].settled {
		u.oldest++
	}
	return ids
}

// settleEach appends to settled the IDs that it finds unsettled.
func settleEach[T any](entries []entry[T], ids, settled []uint64) []uint64 {
	at := 0
	for i := 0; i < len(ids) && len(entries) > 0; i++ {
		id := ids[i]
		if at >= len(entries) || entries[at].id != id {
			// IDs grow by at least one, which bounds how far from the first this one can be.
			at = sort.Search(int(min(uint64(len(entries)), id-entries[0].id)), func(i int) bool { return entries[i].id >= id })
		}
		if at < len(entries) && entries[at].id == id && !entries[at].settled {
			entries[at] = entry[T]{id: id, settled: true}
			settled = append(settled, id)
			at++
		}
	}
	return settled
}

// All yields the deliveries, the oldest first.
func (u *Unsettled[T]) All() iter.Seq2[uint64, T] {
	return func(yield func(uint64, T) bool) {
		for _, e := range u.entries[u.oldest:] {
			if !e.settled && !yield(e.id, e.value) {
				return
			}
		}
	}
}
