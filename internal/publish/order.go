package publish

import (
	"maps"
	"time"
)

// A channel can reach a queue in two ways, straight and through the inlet, and a key's order must
// hold across both. Before a publish takes the inlet, the earlier ones of its key must be confirmed.
// The way back is harder, since the inlet's confirm says nothing of the shards. So the next publish
// of that key takes the inlet too, and asks the forwarder for a receipt. The inlet keeps its order,
// so that receipt covers all that the channel sent there before.

const (
	// ReceiptPatience is how long a publish waits for a receipt. After that, publishes follow through the inlet.
	ReceiptPatience = 500 * time.Millisecond
	// ReceiptLifetime is when a receipt is taken for lost.
	ReceiptLifetime = 10 * time.Second

	// Each change of way stalls the channel, and adds its cost to a debt, of which each publish that
	// could go straight pays off one. Beyond maxDebt the changes cost more than the inlet does.
	keyCost, everyKeyCost = 16, 64
	maxDebt               = 256
	// maxKeysInInlet bounds the keys that are told apart.
	maxKeysInInlet = 4096
)

// Way is what to do with a publish that could go straight to its shard.
type Way uint8

// The ways. A publish to several queues takes the latest of theirs.
const (
	Straight Way = iota
	AwaitReceipt
	AskReceipt
	FollowInlet
)

// Order keeps one channel's order on one queue. The channel numbers its publishes to any
// inlet from 1, and names keys by a hash. Order does no I/O and reads no clock.
type Order struct {
	// forwarded is the latest publish that is known to have reached the shards.
	forwarded uint64
	// keys holds the latest publish of each key, and everyKey the latest whose key is not known.
	keys     map[uint64]uint64
	everyKey uint64
	// asked is the publish whose receipt is awaited, or 0. With slow, the last one was not worth the wait.
	asked   uint64
	askedAt time.Time
	slow    bool
	debt    int
}

func (o *Order) charge(cost int) { o.debt = min(o.debt+cost, maxDebt+everyKeyCost) }

// Unknown takes note of the latest publish that may have reached the inlet under any key.
func (o *Order) Unknown(number uint64) {
	if number > o.everyKey {
		o.everyKey = number
		o.charge(everyKeyCost)
	}
}

// Rekeyed follows a layout change, after which the same message may have another key.
func (o *Order) Rekeyed() {
	for _, number := range o.keys {
		o.everyKey = max(o.everyKey, number)
	}
	o.keys = nil
}

// TookInlet takes note of a publish. With forced, it could not have gone straight.
func (o *Order) TookInlet(key, number uint64, forced bool) {
	if forced {
		o.charge(keyCost)
	}
	if len(o.keys) == maxKeysInInlet {
		o.Rekeyed()
	}
	if o.keys == nil {
		o.keys = map[uint64]uint64{}
	}
	o.keys[key] = number
}

func (o *Order) latest(key uint64) uint64 { return max(o.everyKey, o.keys[key]) }

// IsClear is asked once for each publish that could go straight. It reports whether nothing of the key is in the inlet.
func (o *Order) IsClear(key uint64) bool {
	o.debt = max(0, o.debt-1)
	return o.latest(key) <= o.forwarded
}

// LastTookInlet reports whether the key's latest publish is known to be no straight one.
func (o *Order) LastTookInlet(key uint64) bool { return o.keys[key] > o.forwarded }

// Behind says what to do with a publish whose key is not clear.
func (o *Order) Behind(key uint64, now time.Time) Way {
	waited := now.Sub(o.askedAt)
	o.slow = o.slow || o.asked != 0 && waited >= ReceiptPatience
	switch {
	case o.debt > maxDebt, o.slow && waited < ReceiptLifetime:
		return FollowInlet
	case !o.slow && o.asked >= o.latest(key):
		return AwaitReceipt
	}
	return AskReceipt
}

// Asked takes note of a publish that asks for a receipt.
func (o *Order) Asked(number uint64, now time.Time) { o.asked, o.askedAt = number, now }

// IsWaiting reports whether the latest receipt is still to come.
func (o *Order) IsWaiting() bool { return o.asked != 0 }

// Answered takes a receipt. One that names another generation than the publisher's proves nothing.
func (o *Order) Answered(number uint64, sameGeneration bool) {
	if number == o.asked {
		o.asked, o.slow = 0, false
	}
	if sameGeneration && number > o.forwarded {
		o.forwarded = number
		maps.DeleteFunc(o.keys, func(_, latest uint64) bool { return latest <= number })
	}
}
