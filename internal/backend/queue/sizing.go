package queue

// A prefetch counts messages, whose size nobody knows beforehand. So a reader starts with a
// window of one, and widens it in steps as far as the sizes that it has seen allow.
const (
	// maxReadAhead is in bytes, for one reader. More would not make it faster.
	maxReadAhead = 16 << 20
	// Each step makes the window about this many times as wide.
	growthFactor = 8
	// A window is narrowed before the memory runs out when it is this many times too wide.
	farTooWide = 16
)

// sizing is what the width of a window is chosen by. Counts are in messages.
type sizing struct {
	// window is what the reader holds, and what the broker may still send.
	window int
	// prefetch is the part of it that acks fill again. With replaces, a new
	// prefetch applies only to new deliveries, so those of now become the other part.
	prefetch int
	replaces bool
	// usual is the generation's prefetch, and wanted is from backend.Demand.
	usual, wanted int
	// full says that the broker may send no more, and busy that it goes through the window quickly.
	full, busy bool

	// weight is the recent messages' mean, in bytes. The readers of a source
	// have share bytes among them, of which room are free.
	weight, share, room, readers int
}

// fits is how many messages the reader's own part of the share holds.
func (s sizing) fits() int { return max(1, min(maxReadAhead, s.share/max(1, s.readers))/s.weight) }

// narrower returns the width to go down to, if the messages have grown or the memory is short.
func (s sizing) narrower() (width int, due bool) {
	width = max(s.fits(), min(s.wanted, s.share/s.weight))
	if !s.replaces {
		width = max(width, s.wanted/2+1)
	}
	return width, s.prefetch > farTooWide*width || s.room <= 0 && s.prefetch > width+width/4
}

// wider returns how many messages to add to the window, or 0.
func (s sizing) wider() int {
	if s.full && s.wanted > s.window && s.room > 0 {
		// Half of the room is left to the source's other readers.
		return max(s.step(), min(s.wanted, (s.room/s.weight+2)/2))
	}
	if s.full || s.busy {
		return s.step()
	}
	return 0
}

// step is 0 when the gain would not be worth the round trips.
func (s sizing) step() int {
	fits := s.fits()
	// Even when a neighbour has spent the share, the reader gets enough to keep moving.
	width := min(s.usual, fits, max(s.window+s.room/s.weight, fits/4))
	// Counting the steps down from the top makes the last one a long one.
	for width/growthFactor > 2*s.window {
		width /= growthFactor
	}
	more := width - s.window
	if more <= 0 || s.replaces && 2*more < 3*s.prefetch || !s.replaces && width < s.usual && 4*more < s.window {
		return 0
	}
	return more
}
