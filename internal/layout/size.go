package layout

import (
	"encoding/json"
	"fmt"
)

// MaxRecordBytes bounds a record, and so the state, which must fit a snapshot.
const MaxRecordBytes = 4 << 20

// sizeLimit is how large a record may make the state. When the queues have
// taken all their room, sidecars can still start and changes still finish.
func sizeLimit(r Record) int {
	const roomForQueues, reserve = 3 << 20, 384 << 10
	switch r.(type) {
	case Restore:
		return MaxRecordBytes - 1<<10
	case Cut, Force:
		return roomForQueues + 2*reserve
	case Init, Peer, Register:
		return roomForQueues + reserve
	}
	return roomForQueues
}

// fits refuses a state that has grown past a record's limit.
func (s *State) fits(before *State, r Record) error {
	if size := s.size(); size > sizeLimit(r) && size > before.size() {
		return fmt.Errorf("%w: the vhost's layouts would take more than %d bytes", ErrLimit, sizeLimit(r))
	}
	return nil
}

// size is the length of the state in a snapshot, within a few bytes.
func (s *State) size() int {
	rest := *s
	rest.Layouts = nil
	size := encodedSize(&rest)
	for _, l := range s.Layouts {
		size += l.size
	}
	return size
}

// put stores a layout that nobody else has yet.
func (s *State) put(l *Layout) {
	l.measure()
	s.Layouts = with(s.Layouts, l.Name, l)
}

// measure fills in the sizes of a state that was just decoded.
func (s *State) measure() {
	for _, l := range s.Layouts {
		l.measure()
	}
}

func (l *Layout) measure() { l.size = encodedSize(l.Name) + encodedSize(l) + len(":,") }

// encodedSize counts what cannot be encoded as too large.
func encodedSize(value any) int {
	encoded, err := json.Marshal(value)
	if err != nil {
		return MaxRecordBytes
	}
	return len(encoded)
}
