// Package parking keeps the messages that a queue has given up on.
//
// They are in a stream, because reading one counts no deliveries, and the broker
// applies no policy to it that has expires, message-ttl or max-length. A stream
// can only grow, so a removal is a record too. To free the disk, a queue has two
// streams that take turns, and the control log counts the turns.
package parking

import (
	"crypto/sha256"
	"encoding/hex"
	"strconv"
	"unicode/utf8"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/routing"
)

// segmentBytes is large because a max-age or max-length-bytes policy does apply
// to a stream, but never removes the segment that is being written.
const segmentBytes = 2_000_000_000

func digest(queue string) string {
	sum := sha256.Sum256([]byte(queue))
	return hex.EncodeToString(sum[:12])
}

// prefix keeps long names apart, and short enough: the broker names a folder
// after the vhost and the stream, and a declare hangs if that passes 255 bytes.
func prefix(queue string) string {
	const maxReadableName = 64
	if len(queue) <= maxReadableName && utf8.ValidString(queue) {
		return routing.Prefix + "q." + queue + ".parked-"
	}
	return routing.Prefix + "parked." + digest(queue) + "-"
}

// StreamName names the stream, and its exchange, that takes a queue's messages in a turn.
func StreamName(queue string, turn int) string { return prefix(queue) + string("ab"[turn&1]) }

func lockName(queue string) string { return prefix(queue) + "lock" }

func streamOf(queue string, turn int) amqpstream.Stream {
	return amqpstream.Stream{Name: StreamName(queue, turn), SegmentBytes: segmentBytes, AutoDelete: true}
}

func turnKey(queue string) string { return layout.NoteKey(layout.ParkedNotes, digest(queue)) }

// turnIn is 0 when the log has no note. Both streams are always read, so a lost note loses no message.
func turnIn(state *layout.State, queue string) int {
	turn, _ := strconv.Atoi(string(state.Notes[turnKey(queue)]))
	return turn
}

func turnRecord(queue string, turn int) layout.Record {
	return layout.Note{Key: turnKey(queue), Value: []byte(strconv.Itoa(turn))}
}
