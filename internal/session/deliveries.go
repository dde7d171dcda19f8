package session

import (
	"cmp"
	"slices"

	"github.com/shardproxy/shardproxy/consumerpool"
)

// delivery is one message that the app must settle.
type delivery struct {
	tag uint64
	// brokerTag is set when the broker delivered the message, and message when we did.
	brokerTag uint64
	message   *consumerpool.Message
	consumer  *consumer

	// second is the connection's count of seconds when the app got the message.
	second int64
	// taken is set once the app has answered. In a transaction it can be undone.
	taken, done bool
	outcome     consumerpool.Outcome
}

// deliveries numbers a channel's deliveries from both sources in one sequence,
// and remembers those that are not settled, in order.
type deliveries struct {
	lastTag uint64
	// mixed is set once the app's tags differ from the broker's.
	mixed bool

	entries []delivery
	// first skips the done entries at the front, and holes counts the later ones.
	first, holes int
}

// number gives out the next tag, for a delivery of ours or the broker's.
func (d *deliveries) number(ours bool) uint64 {
	d.mixed = d.mixed || ours
	d.lastTag++
	return d.lastTag
}

func (d *deliveries) unsettled() int { return len(d.entries) - d.first - d.holes }

func (d *deliveries) track(entry delivery) {
	if dead := d.first + d.holes; len(d.entries) == cap(d.entries) && 2*dead >= len(d.entries) {
		d.entries = slices.DeleteFunc(d.entries, func(e delivery) bool { return e.done })
		d.first, d.holes = 0, 0
	}
	d.entries = append(d.entries, entry)
}

// take calls visit for each delivery that an ack, a nack or a reject names,
// oldest first. As on the broker, tag 0 with multiple names them all, and any
// other tag must itself be outstanding.
func (d *deliveries) take(tag uint64, multiple bool, visit func(*delivery)) bool {
	named := d.entries[d.first:]
	if tag != 0 || !multiple {
		at, found := 0, len(named) > 0 && named[0].tag == tag
		if !found {
			at, found = slices.BinarySearchFunc(named, tag, func(e delivery, tag uint64) int { return cmp.Compare(e.tag, tag) })
		}
		if !found || named[at].taken {
			return false
		}
		named = named[:at+1]
		if !multiple {
			named = named[at:]
		}
	}
	for i := range named {
		if entry := &named[i]; !entry.taken {
			entry.taken = true
			visit(entry)
		}
	}
	return true
}

// each calls visit for every delivery that is not done, oldest first.
func (d *deliveries) each(visit func(*delivery)) {
	outstanding := d.entries[d.first:]
	for i := range outstanding {
		if !outstanding[i].done {
			visit(&outstanding[i])
		}
	}
}

func (d *deliveries) forget(entry *delivery) {
	*entry = delivery{tag: entry.tag, taken: true, done: true}
	d.holes++
	for d.first < len(d.entries) && d.entries[d.first].done {
		d.first++
		d.holes--
	}
}
