package inlet

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// batchSize is how many messages are acked together.
	batchSize  = 256
	retryDelay = 200 * time.Millisecond
	// carefulTime follows a failure. A shard that has refused one message may well refuse
	// another and take the one after it, so each key then has one message on its way.
	carefulTime = 10 * time.Second
	// RoomPatience is how long a batch waits for room in the shards before the inlet gets it back.
	RoomPatience = time.Second
	maxRoomPoll  = 50 * time.Millisecond
)

// forwardRun moves messages to the shards until none is left, or one fails.
type forwardRun struct {
	*Forwarder
	pipeline *publish.Pipeline
	// progress is raised by new messages, and by confirms.
	progress wait.Signal
	// sent holds the messages that are in the pipeline, and next those that are to follow.
	sent, next []*consumerpool.Message
	// granted is how many of next have room in the shards.
	granted int
	// carefulBefore is the forwarder's carefulUntil, for use with no lock.
	carefulBefore time.Time
}

func newForwardRun(f *Forwarder) *forwardRun {
	r := &forwardRun{Forwarder: f, progress: wait.NewSignal(), carefulBefore: f.carefulUntil}
	r.pipeline = f.queue.NewPipeline(f.queue.Ctx, r.progress)
	return r
}

func (r *forwardRun) forward() {
	for r.pipeline.Err() == nil {
		r.ackStored()
		if !r.takeNext() {
			_, _ = r.pipeline.Finish()
			return
		}
		now := time.Now()
		careful := now.Before(r.carefulBefore)
		if pause := r.gatherer.pause(now); pause > 0 && !careful && len(r.next) < batchSize {
			wait.Sleep(r.queue.Ctx, min(pause, gatherTime/3))
			continue
		}
		if careful && len(r.sent) > 0 {
			<-r.progress
			continue
		}
		if found := r.findRoom(); found {
			r.send(careful)
		} else if len(r.sent) > 0 {
			<-r.progress
		}
	}
	r.recover()
}

// takeNext fills the next batch. When there is nothing more to do, it ends the run and returns false.
func (r *forwardRun) takeNext() (more bool) {
	r.Do(func(pool *consumerpool.Group) {
		taken := min(len(r.waiting), batchSize-len(r.next))
		r.next, r.waiting = append(r.next, r.waiting[:taken]...), r.waiting[taken:]
		// Another sidecar may have forwarded these since, and they would come again as new.
		r.next = slices.DeleteFunc(r.next, func(m *consumerpool.Message) bool {
			lost := m.Lost()
			if lost {
				pool.Settle(consumerpool.Settlement{Message: m, Outcome: consumerpool.Unseen}, time.Now())
			}
			return lost
		})
		r.granted = min(r.granted, len(r.next))
		more = len(r.sent)+len(r.next)+len(r.waiting) > 0
		if !more {
			r.run, r.waiting = nil, nil
			pool.Resume(&r.consumer)
		}
	})
	return more
}

func (r *forwardRun) send(careful bool) {
	if r.queue.Layout().ReadsExternal() {
		r.pipeline.Stop(publish.ErrNoShards)
		return
	}
	deliveries, keys := make([]backend.Delivery, 0, r.granted), map[string]bool{}
	for _, m := range r.next[:r.granted] {
		if careful {
			key := r.orderKey(m)
			if keys[key] {
				break
			}
			keys[key] = key != ""
		}
		deliveries = append(deliveries, m.Delivery)
	}
	if count := len(deliveries); r.pipeline.Send(deliveries) {
		r.gatherer.noteSent(count, time.Now())
		r.sent = append(r.sent, r.next[:count]...)
		r.next, r.granted = slices.Delete(r.next, 0, count), r.granted-count
	}
}

// orderKey is "" for a message that has no order.
func (r *forwardRun) orderKey(m *consumerpool.Message) string {
	if l := r.queue.Layout(); l.Order != routing.OrderNone {
		return l.Generation.Key.Of(&m.Message, m.Parsed())
	}
	return ""
}

// ackStored acks the oldest messages that the shards have, so that one ack covers a batch.
func (r *forwardRun) ackStored() {
	for {
		count, generation := r.pipeline.TakeStored()
		if count == 0 {
			return
		}
		stored := r.sent[:count]
		r.sent = r.sent[count:]
		r.queue.Counters.Forwarded.Add(uint64(count))
		r.queue.Resolve(status.InletStalled)
		for _, m := range stored {
			r.queue.SendReceipt(m.Receipt, generation)
		}
		r.Do(func(pool *consumerpool.Group) {
			now := time.Now()
			for _, m := range stored {
				r.inflow.note(&m.Message)
				pool.Settle(consumerpool.Settlement{Message: m, Outcome: consumerpool.Acked}, now)
			}
		})
	}
}

// recover puts what was not stored back in line, after a pause, and ends the run.
func (r *forwardRun) recover() {
	q := r.queue
	verdicts, err := r.pipeline.Finish()
	outcomes := r.outcomesOf(verdicts)
	wait.Sleep(q.Ctx, retryDelay)
	if q.Ctx.Err() == nil && !errors.Is(err, publish.ErrNoShards) {
		q.Raise(status.InletStalled, fmt.Sprintf("cannot move messages from the inlet to the shards: %v", err),
			"they stay in the inlet, and are tried again until it works")
	}
	r.Do(func(pool *consumerpool.Group) {
		now := time.Now()
		for i, m := range slices.Concat(r.sent, r.next, r.waiting) {
			settlement := consumerpool.Settlement{Message: m, Outcome: consumerpool.Unseen}
			if i < len(outcomes) {
				settlement.Outcome = outcomes[i]
			}
			pool.Settle(settlement, now)
		}
		r.run, r.waiting, r.carefulUntil = nil, nil, now.Add(carefulTime)
		pool.Resume(&r.consumer)
	})
}

// outcomesOf has a message flagged as redelivered when a shard may have a copy of it. One that was
// stored behind a failure of its key is sent again too, so that the key's latest message comes last.
func (r *forwardRun) outcomesOf(verdicts []error) (outcomes []consumerpool.Outcome) {
	l, failed := r.queue.Layout(), map[string]bool{}
	for i, verdict := range verdicts {
		m, outcome := r.sent[i], consumerpool.Returned
		key := r.orderKey(m)
		switch {
		case verdict == nil && !failed[key]:
			r.queue.Counters.Forwarded.Add(1)
			outcome = consumerpool.Acked
		case errors.Is(verdict, publish.ErrNotSent), errors.Is(verdict, backend.ErrNacked) && l.HasLimitsInShards():
			outcome = consumerpool.Unseen
		}
		failed[key] = outcome != consumerpool.Acked && key != ""
		outcomes = append(outcomes, outcome)
	}
	return outcomes
}

// findRoom reports whether some of the next batch may be sent now. It waits for room only when the
// pipeline is empty, so that the count misses nothing. All may go once the reader is closing,
// since the broker would count a return against each message.
func (r *forwardRun) findRoom() bool {
	q := r.queue
	defer r.waitingSince.Store(nil)
	for pause := time.Millisecond; q.Ctx.Err() == nil; pause = min(2*pause, maxRoomPoll) {
		for r.granted < len(r.next) && q.Room.TakeForInlet(len(r.next[r.granted].Body)) {
			r.granted++
		}
		if r.granted < len(r.next) && r.isLeaving() {
			r.granted = len(r.next)
		}
		if r.granted > 0 || len(r.next) == 0 || len(r.sent) > 0 {
			return r.granted > 0
		}
		ctx, cancel := context.WithTimeout(q.Ctx, sharded.CallTimeout)
		err := q.Room.Count(ctx)
		cancel()
		if err != nil || q.Room.Full() {
			r.waitingSince.CompareAndSwap(nil, new(time.Now()))
			wait.Sleep(q.Ctx, pause)
		}
	}
	return false
}

func (r *forwardRun) isLeaving() (leaving bool) {
	r.Do(func(*consumerpool.Group) { leaving = r.next[0].Leaving() })
	return leaving
}
