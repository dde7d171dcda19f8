package engine

import (
	"context"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// The broker flags as redelivered all that it takes back from a reader, though most
// of that was only read ahead, and frameworks reject on the flag. So a reader that
// closes in order leaves a note in the control log, which lists the few messages that
// an app has seen, with their counts and delays. The next reader clears the flag of the
// rest. It removes the note before it delivers anything, so that a crash leaves every
// flag in place.

const (
	unseenNoteVersion = 2
	fingerprintSize   = 8
	seenEntrySize     = fingerprintSize + 4 + 4 + 8
	// noteTimeout bounds each use of a note, which an alarm can block.
	noteTimeout = 2 * time.Second
)

// seenMessage is what the next reader must know of a message that an app has seen.
type seenMessage struct {
	failures, returns uint32
	// retryAt is as in consumerpool.Message.
	retryAt int64
	// arrived is not part of a note. It is set when the message has come again.
	arrived bool
}

// seenMessages are keyed by fingerprint.
type seenMessages map[string]seenMessage

// encodeSeen writes a version octet, and then an entry of seenEntrySize for each message.
func encodeSeen(seen seenMessages) []byte {
	note := []byte{unseenNoteVersion}
	for _, fingerprint := range slices.Sorted(maps.Keys(seen)) {
		m := seen[fingerprint]
		note, _ = hex.AppendDecode(note, []byte(fingerprint))
		note = binary.BigEndian.AppendUint32(note, m.failures)
		note = binary.BigEndian.AppendUint32(note, m.returns)
		note = binary.BigEndian.AppendUint64(note, uint64(m.retryAt))
	}
	return note
}

// decodeSeen returns nil for no note, and for one that it cannot read.
func decodeSeen(note []byte) seenMessages {
	if len(note)%seenEntrySize != 1 || note[0] != unseenNoteVersion {
		return nil
	}
	seen := seenMessages{}
	for entry := range slices.Chunk(note[1:], seenEntrySize) {
		fingerprint, numbers := entry[:fingerprintSize], entry[fingerprintSize:]
		seen[hex.EncodeToString(fingerprint)] = seenMessage{
			failures: binary.BigEndian.Uint32(numbers), returns: binary.BigEndian.Uint32(numbers[4:]),
			retryAt: int64(binary.BigEndian.Uint64(numbers[8:])),
		}
	}
	return seen
}

// unseenNoteKey is "" for a reader that has no successor to tell.
func (f *feed) unseenNoteKey(shard int) string {
	g, l := &f.generation, f.reading.queue.Layout()
	switch {
	case f.reading.spec.private, f.shared:
		return ""
	case g.Backend.Borrowed() && !f.streamed:
		// Apps' readers and the forwarder follow each other on these queues.
		return layoutNote(l.ID, "unseen/"+strconv.FormatUint(xxhash.Sum64String(g.ShardName(shard)), 36))
	}
	return layout.NoteKey(strings.TrimSuffix(g.ID, inletSuffix), fmt.Sprintf("unseen/%d/%s", shard, f.position))
}

// takeNote returns the messages that apps have seen, or nil when that is not known.
func (v *VHost) takeNote(key string) seenMessages {
	ctx, cancel := context.WithTimeout(v.ctx, noteTimeout)
	defer cancel()
	removal := layout.Note{Key: key}
	synced := v.log.Sync(ctx) == nil
	note := v.log.State().Notes[key]
	if synced && len(note) == 0 {
		return nil
	}
	if !synced || v.log.Blocked() || v.log.Append(ctx, removal) != nil {
		v.tell(removal)
		return nil
	}
	return decodeSeen(note)
}

// leaveNote may fail, which only leaves the flags as the broker sets them.
func (v *VHost) leaveNote(key string, seen seenMessages) {
	// A sidecar of the first release would not remove the note before it delivers.
	if v.log.Blocked() || v.engine.pool.hasOlderPeers() || v.hasUnsentNote(key) {
		return
	}
	ctx, cancel := context.WithTimeout(v.ctx, noteTimeout)
	defer cancel()
	if v.note(ctx, key, encodeSeen(seen)) != nil {
		// It may still arrive, when the next reader has looked for it already.
		v.tell(layout.Note{Key: key})
	}
}

// flagKeeper stands between a reader and its sink, and holds back the reader's
// first deliveries while the note is taken.
type flagKeeper struct {
	backend.Reader
	vhost *VHost
	key   string
	sink  *sink
	// orderly says that the reader was closed with no message at an app.
	orderly atomic.Bool

	// mu keeps the sink's calls apart.
	mu sync.Mutex
	// waiting is not nil while the note is being taken.
	waiting []func()
	looked  bool
	// taking ends when the sink has had all that waited.
	taking sync.WaitGroup
}

func (k *flagKeeper) pass(call func()) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.waiting != nil {
		k.waiting = append(k.waiting, call)
	} else {
		call()
	}
}

// Subscribed implements backend.Sink.
func (k *flagKeeper) Subscribed() { k.pass(k.sink.Subscribed) }

// ReachedEnd implements backend.Sink.
func (k *flagKeeper) ReachedEnd() { k.pass(k.sink.ReachedEnd) }

// Closed implements backend.Sink.
func (k *flagKeeper) Closed(err error) { k.pass(func() { k.sink.Closed(err) }) }

// Deliver implements backend.Sink.
func (k *flagKeeper) Deliver(batch []backend.Delivery) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.looked && len(batch) > 0 {
		k.looked = true
		flagged := slices.ContainsFunc(batch, func(d backend.Delivery) bool { return d.Redelivered })
		if flagged || len(k.vhost.log.State().Notes[k.key]) > 0 {
			k.waiting = []func(){}
			k.taking.Go(k.take)
		}
	}
	if k.waiting == nil {
		k.sink.Deliver(batch)
		return
	}
	batch, account := slices.Clone(batch), k.sink.feed.account
	weight := weightOf(batch)
	account.Add(weight)
	k.waiting = append(k.waiting, func() {
		account.Add(-weight)
		k.sink.Deliver(batch)
	})
}

func (k *flagKeeper) take() {
	seen := k.vhost.takeNote(k.key)
	k.mu.Lock()
	defer k.mu.Unlock()
	k.sink.inherited = seen
	for _, call := range k.waiting {
		call()
	}
	k.waiting = nil
}

// Close is called under the queue's lock, when the sink has had its waiting messages back.
func (k *flagKeeper) Close(firstUnseen uint64) {
	s := k.sink
	k.orderly.Store(!s.subscription.Holds() && k.Fresh() && s.feed.reading.queue.ctx.Err() == nil)
	k.Reader.Close(firstUnseen)
}

// Leaving implements backend.Leaver. A note that came before the acks would
// clear the flag of a message whose ack is then lost.
func (k *flagKeeper) Leaving() {
	if !k.orderly.Load() {
		return
	}
	if seen := k.seenAtClose(); seen != nil {
		k.vhost.leaveNote(k.key, seen)
	}
}

// seenAtClose lists the unsettled messages that an app may have seen. It is nil
// when some of those may not have arrived yet, as after another reader's crash.
func (k *flagKeeper) seenAtClose() seenMessages {
	k.mu.Lock()
	// Deliveries that come from now on reach no app, so an untouched note stays true.
	k.looked = true
	k.mu.Unlock()
	k.taking.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	s := k.sink
	if s.inherited == nil && !s.pastFlagged {
		return nil
	}
	q := s.feed.reading.queue
	q.mu.Lock()
	defer q.mu.Unlock()
	seen := maps.Clone(s.handedBack)
	for fingerprint, m := range s.inherited {
		if !m.arrived {
			seen[fingerprint] = m
		}
	}
	return seen
}

// stoppingFlagKeeper is a flagKeeper for a reader that can stop.
type stoppingFlagKeeper struct {
	*flagKeeper
	backend.Stopper
}
