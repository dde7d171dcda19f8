package routing

// Backend is what a generation's shards are. Code outside internal/backend asks for
// its Traits, and does not compare it with these names.
type Backend string

// The backends.
const (
	Classic Backend = "classic"
	Quorum  Backend = "quorum"
	Stream  Backend = "stream"
	// Plain is the real queue, from before sharding or after it.
	Plain Backend = "plain"
	// Plugin is the sharding plugin's queues.
	Plugin Backend = "plugin"
)

// Traits are the ways in which backends differ, for the code that does not implement one.
type Traits struct {
	// External says that the queues are not ours, and that the broker itself routes to them.
	External bool
	// RealQueue and Plugin say whose the external queues are.
	RealQueue, Plugin bool

	// Exchanges says that each shard is a queue behind an exchange of its own. Apps with a grant
	// publish to it on their own channels, and the broker can expire and dead-letter there.
	Exchanges bool
	// Positions says that messages outlast their acks, and that each group keeps its own
	// place. Such shards form a super stream, which the sidecars write with their own account.
	Positions bool

	// Priorities says that the shards honour x-max-priority.
	Priorities bool
	// CountsDeliveries says that the broker counts what a reader hands back toward a delivery limit.
	CountsDeliveries bool
	// SingleNode says that a shard has no replicas, and refuses publishes while its node is down.
	SingleNode bool
}

var (
	classicTraits = Traits{Exchanges: true, Priorities: true, SingleNode: true}
	quorumTraits  = Traits{Exchanges: true, CountsDeliveries: true}
	streamTraits  = Traits{Positions: true}
	plainTraits   = Traits{External: true, RealQueue: true}
	pluginTraits  = Traits{External: true, Plugin: true}
)

// Traits returns no trait at all for a backend that this release does not know.
func (b Backend) Traits() Traits {
	switch b {
	case Classic:
		return classicTraits
	case Quorum:
		return quorumTraits
	case Stream:
		return streamTraits
	case Plain:
		return plainTraits
	case Plugin:
		return pluginTraits
	}
	return Traits{}
}

// QueueType is the x-queue-type of an app's own queue, whatever its shards are.
type QueueType string

// The types of queue.
const (
	ClassicQueue QueueType = "classic"
	QuorumQueue  QueueType = "quorum"
	StreamQueue  QueueType = "stream"
)

// Backend is the one whose shards are of this type, and Classic for a type that has none.
func (t QueueType) Backend() Backend {
	if t == QuorumQueue || t == StreamQueue {
		return Backend(t)
	}
	return Classic
}

// InletType is the type of queue that a sidecar makes in front of such shards.
func (t Traits) InletType() QueueType {
	if t.Exchanges && !t.SingleNode {
		return QuorumQueue
	}
	return ClassicQueue
}
