package consume

import (
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const catchUpTimeout, catchUpPause = 5 * time.Second, 100 * time.Millisecond

// flagKeeper stands between a reader and its sink, and is each to the other. It holds
// back the first deliveries while it takes the last reader's note, and leaves one in turn.
type flagKeeper struct {
	backend.Reader
	sink *sink
	// key names the note. It is "" for a reader that has no successor.
	key string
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

// stoppingFlagKeeper is a flagKeeper for a reader that can stop.
type stoppingFlagKeeper struct {
	*flagKeeper
	backend.Stopper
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

func (k *flagKeeper) Subscribed()      { k.pass(k.sink.Subscribed) }
func (k *flagKeeper) ReachedEnd()      { k.pass(k.sink.ReachedEnd) }
func (k *flagKeeper) Closed(err error) { k.pass(func() { k.sink.Closed(err) }) }

func (k *flagKeeper) Deliver(batch []backend.Delivery) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if !k.looked && len(batch) > 0 {
		k.looked, k.waiting = true, []func(){}
		first := batch[0]
		k.taking.Go(func() { k.take(first) })
	}
	if k.waiting == nil {
		k.sink.Deliver(batch)
		return
	}
	batch, account := slices.Clone(batch), k.sink.source.account
	weight := read.Weight(batch...)
	account.Add(weight)
	k.sink.awaitingNote.Add(int32(len(batch)))
	k.waiting = append(k.waiting, func() {
		account.Add(-weight)
		k.sink.Deliver(batch)
		k.sink.awaitingNote.Add(-int32(len(batch)))
	})
}

// catchUp returns once this member knows all that an earlier reader left in the log, such as a side
// queue or the layout that it forwarded by. It gives up only with the reader.
func (k *flagKeeper) catchUp() (caughtUp bool) {
	v := k.sink.queue.VHost
	for k.Fresh() {
		ctx, cancel := context.WithTimeout(v.Ctx, catchUpTimeout)
		err := v.Log.Sync(ctx)
		cancel()
		if err == nil || !wait.Sleep(v.Ctx, catchUpPause) {
			return err == nil
		}
	}
	return false
}

func (k *flagKeeper) take(first backend.Delivery) {
	var note read.Note
	var crashes *crashNote
	// A reader that is lost delivers nothing, so it leaves the notes to the next.
	if k.catchUp() {
		note = read.TakeNote(k.sink.queue.VHost, k.key)
		crashes = k.sink.takeCrashNote(first, note != nil)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	k.sink.inherited = note
	if crashes != nil {
		k.sink.crashes.found, k.sink.crashes.taken = *crashes, crashes
	}
	for _, call := range k.waiting {
		call()
	}
	k.waiting = nil
}

// Close is called under the Readers' lock, when the sink has had its waiting messages back.
func (k *flagKeeper) Close(firstUnseen uint64) {
	s := k.sink
	k.orderly.Store(k.key != "" && !s.subscription.Holds() && k.Fresh() && s.queue.Ctx.Err() == nil)
	k.Reader.Close(firstUnseen)
}

// Leaving implements backend.Leaver. A note that came before the acks would
// clear the flag of a message whose ack is then lost.
func (k *flagKeeper) Leaving(allNew bool) {
	if !k.orderly.Load() {
		return
	}
	if seen := k.seenAtClose(allNew); seen != nil {
		read.LeaveNote(k.sink.queue.VHost, k.key, seen)
	}
	k.sink.leaveCrashNote()
}

// seenAtClose lists the unsettled messages that an app may have seen. It is nil
// when some of those may not have arrived yet, as after another reader's crash.
func (k *flagKeeper) seenAtClose(allNew bool) read.Note {
	k.mu.Lock()
	// Deliveries that come from now on reach no app, so an untouched note stays true.
	k.looked = true
	k.mu.Unlock()
	k.taking.Wait()
	k.mu.Lock()
	defer k.mu.Unlock()
	s := k.sink
	s.mu.Lock()
	defer s.mu.Unlock()
	// A forwarder that has passed everything on needs no note. One that stayed on the real
	// queue would vouch for messages that a consumer with no sidecar takes meanwhile.
	if s.inherited == nil && !s.pastFlagged && !allNew || s.spec.role == forForwarder && s.handedBack == nil && !k.keepsAny() {
		return nil
	}
	seen := read.Note{}
	maps.Copy(seen, s.handedBack)
	for fingerprint, m := range s.inherited {
		if !m.Arrived {
			seen[fingerprint] = m
		}
	}
	return seen
}

// keepsAny reports whether the reader has messages that it never passed on.
func (k *flagKeeper) keepsAny() bool {
	delayer, delays := k.Reader.(backend.Delayer)
	return delays && delayer.Delayed() > 0
}
