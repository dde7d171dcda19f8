package status

import (
	"cmp"
	"slices"
	"strings"
)

const (
	// MaxStuck is how many stuck messages are shown for a queue, and maxStuckInReport how
	// many in one member's report, which has a limit in gossip.
	MaxStuck         = 10
	maxStuckInReport = 200
	// maxTextBytes is where a report cuts a key or a name.
	maxTextBytes = 128
)

// MessageState says what a message that has been read waits for.
type MessageState string

// The states.
const (
	// Waiting is for a consumer that has room, or for the earlier messages of its key.
	Waiting MessageState = "waiting"
	// Unacked is with an app.
	Unacked MessageState = "unacked"
	// Paused waits for a resume.
	Paused MessageState = "paused"
)

// Message is one that a member has read, and that is not settled.
type Message struct {
	Key        string       `json:"key"`
	MessageID  string       `json:"message_id"`
	Generation string       `json:"generation"`
	Shard      int          `json:"shard"`
	State      MessageState `json:"state"`
	// Consumer is the tag of the one that had it last, and Member the sidecar of that one's pod.
	Consumer string `json:"consumer,omitempty"`
	Member   string `json:"member,omitempty"`
	// Seconds is the time since the shard's present holder first delivered it.
	Seconds    float64 `json:"seconds"`
	Deliveries int     `json:"deliveries"`
	// ID is the delivery tag or the offset at the holder's reader.
	ID uint64 `json:"id"`
	// Borrowed marks a borrower's account of a loan, which only adds to the holder's.
	Borrowed bool `json:"borrowed,omitempty"`
}

// Cut shortens a text to what a report has room for.
func Cut(text string) string {
	if len(text) <= maxTextBytes {
		return strings.Clone(text)
	}
	return strings.ToValidUTF8(text[:maxTextBytes], "") + "…"
}

// NameBorrower takes the consumer of a loan from the borrower's account of it, if that is among the others.
func (m *Message) NameBorrower(others []Message) {
	for _, other := range others {
		if other.Borrowed && other.Member == m.Member && other.ID == m.ID && other.Shard == m.Shard && other.Generation == m.Generation {
			m.Consumer = other.Consumer
		}
	}
}

// LimitStuck keeps a report small when many of its queues have stuck messages. Each keeps its worst.
func (r *Report) LimitStuck() {
	troubled := 0
	for i := range r.Queues {
		troubled += min(1, len(r.Queues[i].Stuck))
	}
	each, room := max(1, maxStuckInReport/max(1, troubled)), maxStuckInReport
	for i := range r.Queues {
		q := &r.Queues[i]
		q.Stuck = q.Stuck[:min(len(q.Stuck), each, room)]
		room -= len(q.Stuck)
	}
}

func mergeStuck(parts []part, hideKeys bool) (stuck []Message) {
	var all []Message
	for _, p := range parts {
		all = append(all, p.Stuck...)
	}
	for _, m := range all {
		if m.Borrowed {
			continue
		}
		m.NameBorrower(all)
		if hideKeys {
			m.Key, m.MessageID = HiddenKey, HiddenKey
		}
		stuck = append(stuck, m)
	}
	slices.SortStableFunc(stuck, func(a, b Message) int { return cmp.Compare(b.Seconds, a.Seconds) })
	return stuck[:min(len(stuck), MaxStuck)]
}
