package consume

import (
	"context"
	"encoding/json"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/read"
)

// A reader that follows a crash keeps a note in the control log until all that came back is
// settled. If it dies too, the next reader puts those messages on trial; see consumerpool.Message.Suspect.
// So one crash, which is seldom a message's fault, costs one append and blames nothing.

const (
	crashesBeforeTrials = 2
	crashNoteTimeout    = 2 * time.Second
	// failoverPatience is how long a failover waits for its note. The crash may have taken the log's node along.
	failoverPatience = 100 * time.Millisecond
)

// crashNote is stored as JSON.
type crashNote struct {
	// Crashes counts the readers that died in a row. Reading is unset by one that closes in order.
	Crashes int  `json:"crashes"`
	Reading bool `json:"reading"`
	// Oldest is the fingerprint of the shard's oldest message after the last Strikes of those crashes.
	Oldest  string `json:"oldest,omitempty"`
	Strikes int    `json:"strikes,omitempty"`
	// Accused is that of the last message on trial, and Failures its count if it was never settled.
	Accused  string `json:"accused,omitempty"`
	Failures int    `json:"failures,omitempty"`
}

// crashWatch is a reader's part in the note. Apart from found and taken, it is under the Readers' lock.
type crashWatch struct {
	// key is "" for a reader that keeps no note.
	key string
	// found is the note as the reader took it over. As taken, it waits for the first messages, and is then kept.
	found crashNote
	taken *crashNote
	// kept is what the log has, or nil. It stays until the deliveries up to lastSuspect are settled.
	kept        *crashNote
	lastSuspect uint64
	// unwritable is set once the log has failed, so that trials do not wait for it again.
	unwritable bool
}

func crashNoteKey(unseenKey string) string {
	return strings.Replace(unseenKey, "unseen/", "crashes/", 1)
}

// after returns the note that follows one more crash.
func (n crashNote) after(oldest string) crashNote {
	n.Crashes++
	switch {
	case n.Accused != "":
		n.Crashes, n.Oldest, n.Strikes = max(n.Crashes, crashesBeforeTrials), "", 0
	case n.Oldest == oldest:
		n.Strikes++
	default:
		n.Oldest, n.Strikes = oldest, 1
	}
	return n
}

func (s *sink) fingerprint(d *backend.Delivery) string {
	return origin.Fingerprint(s.spec.name, &d.Message)
}

// takeCrashNote comes before the first delivery, when this member has caught up with the log.
// It returns the note that it has left there, or nil. With orderly, the last reader did not crash.
func (s *sink) takeCrashNote(first backend.Delivery, orderly bool) *crashNote {
	q, key := s.queue, s.crashes.key
	note := crashNote{Reading: true}
	stored := q.VHost.Log.Peek(key)
	found := json.Unmarshal(stored, &note) == nil
	if key == "" || !first.Redelivered || q.Layout().MaxDeliveries == 0 || orderly && !found {
		if found {
			q.VHost.Tell(layout.Note{Key: key})
		}
		return nil
	}
	if note.Reading && !orderly {
		read.Restore(q, s.source.shards, s.shard, &first, time.Now())
		note = note.after(s.fingerprint(&first))
	}
	note.Reading = true
	if !s.saveCrashNote(note, failoverPatience) {
		q.VHost.Tell(layout.Note{Key: key, Value: note.encode()})
	}
	return &note
}

func (n crashNote) encode() []byte {
	// Nothing in the note can fail to encode.
	encoded, _ := json.Marshal(n)
	return encoded
}

func (s *sink) saveCrashNote(note crashNote, patience time.Duration) (saved bool) {
	v := s.queue.VHost
	ctx, cancel := context.WithTimeout(v.Ctx, patience)
	defer cancel()
	return !v.Log.Blocked() && v.Log.Save(ctx, s.crashes.key, note.encode()) == nil
}

// suspect is for a flagged message. After enough crashes it goes on trial, or is found guilty.
func (s *sink) suspect(m *consumerpool.Message) {
	note, l := &s.crashes.found, s.queue.Layout()
	if note.Crashes < crashesBeforeTrials || l.MaxDeliveries == 0 {
		return
	}
	fingerprint := s.fingerprint(&m.Delivery)
	m.Suspect, m.Failures = true, max(m.Failures, loggedFailures(l, fingerprint))
	if fingerprint == note.Oldest {
		m.Strikes, note.Oldest = note.Strikes, ""
	}
	if fingerprint == note.Accused {
		// Of several messages that look alike, it is the first one.
		m.Failures, note.Accused = max(m.Failures, note.Failures), ""
		s.queue.VHost.Tell(layout.Failed{Queue: l.Name, Failures: []layout.Failure{{Fingerprint: fingerprint, Count: m.Failures}}})
	}
	m.Returns = max(m.Returns, m.Failures)
	showCounts(s.queue, m)
	if m.Failures >= l.MaxDeliveries {
		m.Fate = consumerpool.FateOutOfTries
	}
}

// Accuse implements consumerpool.Host.
func (h *host) Accuse(m *consumerpool.Message) {
	s := sourceOf(m.Shard().Set).state[m.Shard().Index].sink
	watch := &s.crashes
	note := crashNote{Crashes: crashesBeforeTrials, Reading: true, Accused: s.fingerprint(&m.Delivery), Failures: m.Failures + m.Strikes + 1}
	writes := watch.key != "" && !watch.unwritable
	if writes {
		watch.kept, watch.lastSuspect = &note, max(watch.lastSuspect, m.ID)
	}
	h.queue.VHost.Tasks.Go(func() {
		saved := writes && s.saveCrashNote(note, crashNoteTimeout)
		s.Do(func(pool *consumerpool.Group) {
			watch.unwritable = !saved
			pool.Accused(m)
		})
	})
}

// dropCrashNote removes the note once no suspect is left.
func (s *sink) dropCrashNote(shard *consumerpool.Shard) {
	if s.crashes.kept == nil {
		return
	}
	if held := shard.Holdings(); held.Role.Reads() && (held.Oldest == nil || held.Oldest.ID > s.crashes.lastSuspect) {
		s.crashes.kept = nil
		s.queue.VHost.Tell(layout.Note{Key: s.crashes.key})
	}
}

// leaveCrashNote tells the next reader that this one has closed in order, and that no trial of its own is open.
func (s *sink) leaveCrashNote() {
	s.mu.Lock()
	kept := s.crashes.kept
	s.mu.Unlock()
	if kept != nil {
		s.saveCrashNote(crashNote{Crashes: kept.Crashes, Oldest: kept.Oldest, Strikes: kept.Strikes}, crashNoteTimeout)
	}
}
