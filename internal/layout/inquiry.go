package layout

import "encoding/json"

const inquiryNote = "/inquiry"

// Inquiry is a command's question to all sidecars about the messages that they have read. It is a
// note, because only the sidecars' account can write one, and because nothing lists the sidecars.
// They answer to the command's life queue, for as long as both that and the note exist.
type Inquiry struct {
	// Token goes with each answer.
	Token string `json:"token"`
	Queue string `json:"queue"`
	// Group matters only on a stream.
	Group string `json:"group,omitempty"`

	// A message is picked when it meets all of these.
	Selector
	MessageID string `json:"message_id,omitempty"`
	// Stuck picks only messages that an app has had for a while, or has handed back.
	Stuck bool `json:"stuck,omitempty"`
	// Only picks one message of an earlier answer.
	Only *Identity `json:"only,omitempty"`

	// Limit is how many of the picked messages an answer describes.
	Limit int `json:"limit,omitempty"`
	// Depth is how far readers are to read ahead, if their memory allows it.
	Depth int `json:"depth,omitempty"`
	// Parks has the picked messages parked, also those that are yet to be read.
	Parks bool `json:"parks,omitempty"`
}

// Identity names one delivery of a shard. Another reader gives out the same IDs, which the fingerprint guards against.
type Identity struct {
	Shard       string `json:"shard"`
	ID          uint64 `json:"id"`
	Fingerprint string `json:"fingerprint"`
}

// InquiryKey names the note of a writer's inquiry. It has one at a time.
func InquiryKey(writer string) string { return writerNotes + writer + inquiryNote }

// Record is the note in which a writer asks.
func (i *Inquiry) Record(writer string) Note {
	// Nothing in an inquiry can fail to encode.
	encoded, _ := json.Marshal(i)
	return Note{Key: InquiryKey(writer), Value: encoded}
}

// InquiryOf returns what a writer asks now, or nil.
func (s *State) InquiryOf(writer string) *Inquiry {
	var inquiry Inquiry
	if note := s.Notes[InquiryKey(writer)]; note == nil || json.Unmarshal(note, &inquiry) != nil {
		return nil
	}
	return &inquiry
}
