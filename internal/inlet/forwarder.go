// Package inlet looks after the queues that catch what no sidecar has hashed: it binds
// them, replaces them, and forwards their messages to the shards.
package inlet

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	batchSize  = 256
	retryDelay = 200 * time.Millisecond
	// RoomPatience is how long a batch waits for room in the shards before the inlet gets it back.
	RoomPatience = time.Second
	maxRoomPoll  = 50 * time.Millisecond
)

// Forwarder is the one consumer of a queue's inlet. It moves a batch at a time, so
// that nothing overtakes a message that has to be sent again. It starts at its first Tick.
type Forwarder struct {
	*consume.Readers
	queue     *publish.Queue
	consumers *consume.Queue
	consumer  consumerpool.Consumer
	// waitingSince is set while a batch waits for room.
	waitingSince atomic.Pointer[time.Time]

	// planning keeps an earlier plan from replacing a later one. It comes before the Readers' lock.
	planning sync.Mutex
	// pace is nil until the first Tick.
	pace *reconcile.Pace

	// These are under the Readers' lock.
	batch   []*consumerpool.Message
	sending bool
}

// NewForwarder reads nothing yet.
func NewForwarder(q *deadletter.Queue, consumers *consume.Queue) *Forwarder {
	f := &Forwarder{Readers: consume.NewInletReaders(q), queue: q.Queue, consumers: consumers}
	f.consumer.Outlet = f
	f.Do(func(pool *consumerpool.Group) { pool.Attach(&f.consumer) })
	return f
}

// Tick lets time pass. Call it several times a second.
func (f *Forwarder) Tick(now time.Time) {
	f.Readers.Tick(now)
	f.planning.Lock()
	defer f.planning.Unlock()
	if f.pace == nil || *f.pace != f.paceAt(now) {
		f.plan(now)
	}
}

// Follow brings the readers in line with the layout, which was previous before.
func (f *Forwarder) Follow(previous *layout.Layout) {
	f.DiscardPurged(previous)
	f.planning.Lock()
	defer f.planning.Unlock()
	if f.pace != nil {
		f.plan(time.Now())
	}
}

func (f *Forwarder) plan(now time.Time) {
	f.pace = new(f.paceAt(now))
	f.Readers.Follow(reconcile.ForwarderPlan(f.queue.Layout(), *f.pace, f.queue.VHost.Withdrawn()))
}

func (f *Forwarder) paceAt(now time.Time) reconcile.Pace {
	q, since := f.queue, f.waitingSince.Load()
	return reconcile.PaceOf(q.Layout(), reconcile.Forwarder{
		Allowance: q.Room.Allowance(), HasConsumers: f.consumers.Attached() > 0,
		OutOfRoom: q.Room.Full() && (since != nil && now.Sub(*since) > RoomPatience || !f.IsActive()),
		Expires:   q.Settings().TTL != layout.Unlimited, CaughtUp: q.InletCaughtUp.Load(),
	})
}

// IsActive reports whether the broker delivers the inlet's messages to this member.
func (f *Forwarder) IsActive() bool {
	return f.Holdings(f.queue.Layout().ID+layout.InletSuffix, nil).Active
}

// Holds counts the messages that are on their way from the inlet to the shards.
func (f *Forwarder) Holds() int {
	held := f.Holdings(f.queue.Layout().ID+layout.InletSuffix, nil)
	return held.Buffered + held.Unacked
}

// Offer implements consumerpool.Outlet.
func (f *Forwarder) Offer(m *consumerpool.Message) bool {
	if f.sending || len(f.batch) == batchSize {
		return false
	}
	f.batch = append(f.batch, m)
	if len(f.batch) == 1 {
		f.queue.VHost.Tasks.Go(f.forward)
	}
	return true
}

func (f *Forwarder) forward() {
	var batch []*consumerpool.Message
	f.Do(func(*consumerpool.Group) { batch, f.batch, f.sending = f.batch, nil, true })
	q, deliveries := f.queue, make([]backend.Delivery, f.awaitRoom(batch))
	for i := range deliveries {
		deliveries[i] = batch[i].Delivery
	}
	verdicts, err := q.Republish(q.Ctx, deliveries)
	if err == nil {
		q.Resolve(status.InletStalled)
	} else if wait.Sleep(q.Ctx, retryDelay) && !errors.Is(err, publish.ErrNoShards) {
		q.Raise(status.InletStalled, fmt.Sprintf("cannot move messages from the inlet to the shards: %v", err),
			"they stay in the inlet, and are tried again until it works")
	}
	f.Do(func(pool *consumerpool.Group) {
		now := time.Now()
		for i, m := range batch {
			settlement := consumerpool.Settlement{Message: m, Outcome: consumerpool.Unseen}
			if i < len(verdicts) {
				settlement.Outcome = f.outcomeOf(verdicts[i])
			}
			pool.Settle(settlement, now)
		}
		f.sending = false
		pool.Resume(&f.consumer)
	})
}

// outcomeOf has a message flagged as redelivered when a shard may have a copy of it.
func (f *Forwarder) outcomeOf(verdict error) consumerpool.Outcome {
	switch {
	case verdict == nil:
		f.queue.Counters.Forwarded.Add(1)
		return consumerpool.Acked
	case errors.Is(verdict, publish.ErrNotSent), errors.Is(verdict, backend.ErrNacked) && f.queue.Layout().HasLimitsInShards():
		return consumerpool.Unseen
	}
	return consumerpool.Returned
}

// awaitRoom says how many of a batch may be sent now. All of it may go once the
// reader is closing, since the broker would count a return against each message.
func (f *Forwarder) awaitRoom(batch []*consumerpool.Message) (granted int) {
	q := f.queue
	defer f.waitingSince.Store(nil)
	for pause := time.Millisecond; q.Ctx.Err() == nil; pause = min(2*pause, maxRoomPoll) {
		for granted < len(batch) && q.Room.TakeForInlet(len(batch[granted].Body)) {
			granted++
		}
		var leaving bool
		if granted < len(batch) {
			f.Do(func(*consumerpool.Group) { leaving = batch[0].Leaving() })
		}
		if leaving {
			return len(batch)
		}
		if granted > 0 {
			return granted
		}
		ctx, cancel := context.WithTimeout(q.Ctx, sharded.CallTimeout)
		err := q.Room.Count(ctx)
		cancel()
		if err != nil || q.Room.Full() {
			f.waitingSince.CompareAndSwap(nil, new(time.Now()))
			wait.Sleep(q.Ctx, pause)
		}
	}
	return 0
}
