package backend

// MessageOverhead is about what a held message costs beside its own bytes.
const MessageOverhead = 384

// Demand is what a member wants of one of its readers.
type Demand struct {
	// Messages is how many may be unsettled, where that is more than the generation's
	// Prefetch. The reader goes there only as far as the memory budget allows.
	Messages int
	// Standby says that the shard is meant for another member, so the reader need not look often for its turn.
	Standby bool
	// OwnerWaits says that this other member waits for its turn too, and should get it first.
	OwnerWaits bool
}

// Adapter is a Reader that follows a Demand. Until it is told one, it goes by the zero Demand.
type Adapter interface {
	// Adapt is like the methods of Reader, and is called several times a second.
	Adapt(Demand)
}

// Delayer is a Reader that may take messages from the broker and not deliver them yet.
type Delayer interface {
	// Delayed counts those messages. It is like the methods of Reader.
	Delayed() int
}

// Filler is an Adapter whose window can stop growing before the memory runs out.
type Filler interface {
	// Full reports whether the window is full, and is not about to be widened. It is like the methods of Reader.
	Full() bool
}
