package reconcile

import (
	"math/bits"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/routing"
)

// widePrefetch is more than publishers commonly leave unconfirmed. The real queue then passes
// each message on as it comes, and need not read it back from disk.
const widePrefetch = 4000

// Forwarder is what a member knows of its part in forwarding a queue's inlet.
type Forwarder struct {
	// Allowance is how many messages a length limit lets the shards hold, or layout.Unlimited.
	Allowance int64
	// OutOfRoom says that the shards are full, and that no batch in hand is still waiting for room.
	OutOfRoom bool
	// Expires says that the queue has a TTL, and CaughtUp that its messages have only just arrived.
	Expires, CaughtUp bool
	// HasConsumers says that apps consume the queue through this member.
	HasConsumers bool
}

// Pace is how a member forwards.
type Pace struct {
	// Rests leaves the messages in the real queue, where the broker's own clock and length limit apply exactly.
	Rests    bool
	Prefetch int
}

// IsTight reports whether a length limit is so low that every publish must take the
// inlet, and that messages leave it only for consumers.
func IsTight(allowance int64) bool {
	return allowance != layout.Unlimited && allowance < layout.ExternalPrefetch
}

// PaceOf is cheap, so that it can be asked at every tick.
func PaceOf(l *layout.Layout, f Forwarder) Pace {
	tight := IsTight(f.Allowance)
	pace := Pace{Prefetch: layout.ExternalPrefetch}
	if f.Allowance == layout.Unlimited || f.Allowance >= 2*widePrefetch {
		pace.Prefetch = widePrefetch
	}
	if tight {
		// What is read ahead escapes the length limit. Powers of two keep a limit
		// in bytes from replacing the reader all the time.
		pace.Prefetch = 1 << (bits.Len64(uint64(f.Allowance)) - 1)
	}
	full := f.OutOfRoom && f.Allowance != layout.Unlimited
	// Nothing tells how long a message has waited. So under a TTL, new messages
	// leave at once to get their stamp, and a backlog stays on the broker's clock.
	awaitsConsumer := f.Expires && !f.CaughtUp || !f.Expires && tight
	pace.Rests = l.HasRealQueue() && (full || awaitsConsumer && !f.HasConsumers)
	return pace
}

// ForwarderPlan says what a member reads in order to forward it.
func ForwarderPlan(l *layout.Layout, pace Pace, suspended bool) consumerpool.Plan {
	plan := consumerpool.Plan{Order: routing.OrderStrict, Suspended: suspended || pace.Rests, Flushes: !l.ReadsExternal()}
	if inlet := l.Inlet(); inlet != nil {
		shards := inlet.Shards()
		shards.Prefetch = pace.Prefetch
		plan.Duties = []consumerpool.Duty{duty(l, shards, l.Generation.Key, Group{})}
	}
	return plan
}
