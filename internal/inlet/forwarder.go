// Package inlet looks after the queues that catch what no sidecar has hashed: it binds
// them, replaces them, and forwards their messages to the shards.
package inlet

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/deadletter"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/reconcile"
)

// Forwarder is the one consumer of a queue's inlet. It starts at its first Tick.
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
	// periodEnds is when the inflow's open period does.
	periodEnds time.Time

	// gatherer belongs to the run.
	gatherer gatherer
	// These are under the Readers' lock.
	waiting []*consumerpool.Message
	// run is nil while there is nothing to forward.
	run          *forwardRun
	carefulUntil time.Time
	inflow       inflowMeter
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
	if now.After(f.periodEnds) {
		f.periodEnds = now.Add(inflowPeriod)
		f.turnPeriod()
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
	if f.run == nil {
		f.run = newForwardRun(f)
		f.queue.VHost.Tasks.Go(f.run.forward)
	}
	if f.run.pipeline.Err() != nil {
		// The messages that have failed must be back in line first.
		return false
	}
	f.waiting = append(f.waiting, m)
	if len(f.waiting) == 1 {
		f.run.progress.Raise()
	}
	return true
}
