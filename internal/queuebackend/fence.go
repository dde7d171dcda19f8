package queuebackend

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"time"

	"github.com/shardproxy/shardproxy/internal/amqpconn"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/wait"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// fencePoll is how often a standby counts the queue's consumers.
	fencePoll = 200 * time.Millisecond
	// Those consumers may be apps, so it also tries the fence whenever one leaves,
	// and then ever more rarely: the broker logs each refusal as an error.
	firstFenceRetry = 2 * time.Second
	lastFenceRetry  = 5 * time.Minute
	// fenceYield lets a standby elsewhere take a fence that was given up here.
	fenceYield = 3 * fencePoll
)

// turn lets one reader of a source at a time at a shard's fence, since an
// exclusive queue does not keep out its own connection.
type turn struct {
	taken    semaphore
	released time.Time
}

// fenceName must be the same in every release.
func fenceName(queue string) string {
	sum := sha256.Sum256([]byte(queue))
	return routing.Prefix + "fence." + hex.EncodeToString(sum[:16])
}

func (r *reader) readFenced() error {
	r.tell(nil)
	if err := r.turn.taken.acquire(r.ctx); err != nil {
		return err
	}
	defer r.turn.taken.release()
	if !wait.Sleep(r.ctx, fenceYield-time.Since(r.turn.released)) {
		return context.Cause(r.ctx)
	}
	contested, err := r.takeFence()
	if err != nil {
		return err
	}
	defer r.dropFence()
	if contested {
		// A holder's fence can vanish just before its messages are back in the queue.
		if !wait.Sleep(r.ctx, fencePoll) {
			return context.Cause(r.ctx)
		}
	}
	r.tell(func(sink backend.Sink) { sink.Deliver(nil) })
	return r.read()
}

// takeFence waits for the fence, and says whether the queue had consumers then.
func (r *reader) takeFence() (contested bool, err error) {
	var watch fenceWatch
	for {
		err = r.onSideChannel(func(channel *amqpconn.Channel) error {
			if contested, err = r.awaitChance(channel, &watch); err != nil {
				return err
			}
			return channel.Call(&wire.QueueDeclare{
				Queue: fenceName(r.queue), Exclusive: true,
				Arguments: wire.Table{}.Append("x-queue-type", wire.String("classic")),
			}, wire.QueueDeclareOKID)
		})
		if !fenceIsTaken(err, r.queue) {
			return contested, err
		}
		if !wait.Sleep(r.ctx, fencePoll) {
			return false, context.Cause(r.ctx)
		}
	}
}

// fenceIsTaken also accepts the 404 for a fence that is being deleted.
func fenceIsTaken(err error, queue string) bool {
	return mentions(err, fenceName(queue)) && (wire.HasCode(err, wire.ResourceLocked) || wire.HasCode(err, wire.NotFound))
}

// fenceWatch decides when a standby tries the fence.
type fenceWatch struct {
	consumers int
	pause     time.Duration
	due       time.Time
}

func (w *fenceWatch) worthTrying(consumers int, now time.Time) bool {
	left := consumers == 0 || consumers < w.consumers
	if w.consumers = consumers; left {
		w.pause = 0
	} else if now.Before(w.due) {
		return false
	}
	w.pause = min(max(2*w.pause, firstFenceRetry), lastFenceRetry)
	w.due = now.Add(w.pause)
	return true
}

func (r *reader) awaitChance(channel *amqpconn.Channel, watch *fenceWatch) (contested bool, err error) {
	for {
		shown, err := count(channel, r.queue)
		if err != nil || watch.worthTrying(shown.Consumers, time.Now()) {
			return shown.Consumers > 0, err
		}
		if !wait.Sleep(r.ctx, fencePoll) {
			return false, context.Cause(r.ctx)
		}
	}
}

// dropFence ends the connection if it must: a fence with no reader would
// strand the queue.
func (r *reader) dropFence() {
	err := r.onSideChannel(func(channel *amqpconn.Channel) error {
		return channel.Call(&wire.QueueDelete{Queue: fenceName(r.queue)}, wire.QueueDeleteOKID)
	})
	if err != nil {
		r.link.cancel(err)
	}
	r.turn.released = time.Now()
}

func (r *reader) onSideChannel(work func(*amqpconn.Channel) error) error {
	channel, err := r.link.conn.Open(amqpconn.Handler{})
	if err != nil {
		return err
	}
	defer channel.Close()
	return work(channel)
}
