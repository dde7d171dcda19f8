package routing

import "time"

// StartKind is a way to name a place in a stream.
type StartKind string

// The places at which a group with no saved position can start.
const (
	StartFirst  StartKind = ""
	StartLast   StartKind = "last"
	StartNext   StartKind = "next"
	StartOffset StartKind = "offset"
	StartTime   StartKind = "time"
	StartAgo    StartKind = "ago"
)

// Start is a place in a stream. The zero value is its first message.
type Start struct {
	Kind   StartKind     `json:"kind,omitempty"`
	Offset uint64        `json:"offset,omitempty"`
	Time   time.Time     `json:"time,omitzero"`
	Ago    time.Duration `json:"ago,omitempty"`
}
