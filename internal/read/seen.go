package read

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/sharded"
)

// The broker flags as redelivered all that it takes back from a reader, though most
// of that was only read ahead, and frameworks reject on the flag. So a reader that
// closes in order leaves a note in the control log, which lists the few messages that
// an app has seen, with their counts and delays. The next reader clears the flag of the
// rest. It removes the note before it delivers anything, so that a crash leaves every
// flag in place.

const (
	unseenNoteVersion = 2
	seenEntrySize     = origin.FingerprintSize + 4 + 4 + 8
	// noteTimeout bounds each use of a note, which an alarm can block.
	noteTimeout = 2 * time.Second
)

// Seen is what the next reader must know of a message that an app has seen.
type Seen struct {
	Failures, Returns uint32
	// RetryAt is as in consumerpool.Message.
	RetryAt int64
	// Arrived is not part of a note. It is set when the message has come again.
	Arrived bool
}

// Note lists those messages by their fingerprints.
type Note map[string]Seen

// encodeSeen writes a version octet, and then an entry of seenEntrySize for each message.
func encodeSeen(seen Note) []byte {
	note := []byte{unseenNoteVersion}
	for _, fingerprint := range slices.Sorted(maps.Keys(seen)) {
		m := seen[fingerprint]
		note, _ = hex.AppendDecode(note, []byte(fingerprint))
		note = binary.BigEndian.AppendUint32(note, m.Failures)
		note = binary.BigEndian.AppendUint32(note, m.Returns)
		note = binary.BigEndian.AppendUint64(note, uint64(m.RetryAt))
	}
	return note
}

// decodeSeen returns nil for no note, and for one that it cannot read.
func decodeSeen(note []byte) Note {
	if len(note)%seenEntrySize != 1 || note[0] != unseenNoteVersion {
		return nil
	}
	seen := Note{}
	for entry := range slices.Chunk(note[1:], seenEntrySize) {
		fingerprint, numbers := entry[:origin.FingerprintSize], entry[origin.FingerprintSize:]
		seen[hex.EncodeToString(fingerprint)] = Seen{
			Failures: binary.BigEndian.Uint32(numbers), Returns: binary.BigEndian.Uint32(numbers[4:]),
			RetryAt: int64(binary.BigEndian.Uint64(numbers[8:])),
		}
	}
	return seen
}

// NoteKey names the note about one shard, for the group that has this position.
func NoteKey(l *layout.Layout, s *backend.Shards, shard int, position string) string {
	if s.External && !s.Streamed() {
		// Apps' readers and the forwarder follow each other on these queues.
		return layout.LayoutNoteKey(l.ID, "unseen/"+strconv.FormatUint(xxhash.Sum64String(s.Names[shard]), 36))
	}
	return layout.NoteKey(strings.TrimSuffix(s.ID, layout.InletSuffix), fmt.Sprintf("unseen/%d/%s", shard, position))
}

// TakeNote removes a note and returns it. It returns nil when it is not known what apps
// have seen. This member must have caught up with the log since its reader became active.
func TakeNote(v *sharded.VHost, key string) Note {
	ctx, cancel := context.WithTimeout(v.Ctx, noteTimeout)
	defer cancel()
	// A note that we could not remove yet says nothing of what we have delivered since.
	stale := removalDue(v, key)
	note := v.Log.Peek(key)
	if stale || len(note) == 0 {
		return nil
	}
	if v.Log.Blocked() || v.Log.Save(ctx, key, nil) != nil {
		v.Tell(layout.Note{Key: key})
		return nil
	}
	return decodeSeen(note)
}

// LeaveNote may fail, which only leaves the flags as the broker sets them.
func LeaveNote(v *sharded.VHost, key string, seen Note) {
	// A sidecar of the first release would not remove the note before it delivers.
	if v.Log.Blocked() || v.Peers.HasOlderPeers() || removalDue(v, key) {
		return
	}
	ctx, cancel := context.WithTimeout(v.Ctx, noteTimeout)
	defer cancel()
	if v.Log.Save(ctx, key, encodeSeen(seen)) != nil {
		// It may still arrive, when the next reader has looked for it already.
		v.Tell(layout.Note{Key: key})
	}
}

func removalDue(v *sharded.VHost, key string) bool {
	return slices.ContainsFunc(v.Unsent(), func(record layout.Record) bool {
		note, isNote := record.(layout.Note)
		return isNote && note.Key == key
	})
}
