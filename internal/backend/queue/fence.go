package queue

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// A queue that has no single active consumer gets one reader at a time by means of a
// fence: an exclusive queue that a reader must declare before it consumes.

const (
	// fencePoll is how often a standby counts the queue's consumers, unless there are many standbys.
	fencePoll = 200 * time.Millisecond
	// firstFencePoll starts the pauses short, since a reader often comes just as the last one leaves.
	firstFencePoll = 5 * time.Millisecond
	// fenceYield lets a standby elsewhere take a fence that was given up here.
	fenceYield    = 3 * fencePoll
	probePatience = 2 * time.Second
)

var errFenceLost = errors.New("the reader's fence was deleted")

func fencePauses() wait.Backoff { return wait.Backoff{First: firstFencePoll, Most: fencePoll} }

func fenceName(queue string, slot int) string {
	name := backend.Fence(queue)
	if slot > 0 {
		name += "." + strconv.Itoa(slot)
	}
	return name
}

func (r *reader) readFenced() error {
	r.tell(nil)
	if r.history.turn.Acquire(r.ctx, 1) != nil {
		return context.Cause(r.ctx)
	}
	defer r.history.turn.Release(1)
	if !wait.Sleep(r.ctx, fenceYield-time.Since(r.history.released)) {
		return context.Cause(r.ctx)
	}
	fence, contested, err := r.takeFence()
	if err != nil {
		return err
	}
	defer r.dropFence(fence)
	guard, err := r.guardFence(fence)
	if err != nil {
		return err
	}
	defer guard.Close()
	if contested || r.mayBeQuorum() {
		if err := r.awaitLastHolder(); err != nil {
			return err
		}
	}
	r.tell(func(sink backend.Sink) { sink.Deliver(nil) })
	return r.read()
}

// awaitLastHolder is needed because a holder's fence can vanish just before its messages
// are back in the queue. Consumers that are still there after a while are apps.
func (r *reader) awaitLastHolder() error {
	return r.onSideChannel(func(channel *amqpconn.Channel) error {
		return wait.Retry(r.ctx, fencePauses(), backend.StopTime, func() (bool, error) {
			began := time.Now()
			shown, err := r.countReaders(channel)
			// A quorum queue whose leader is slow to answer shows no consumers.
			return err == nil && (shown.Consumers > 0 || time.Since(began) >= fencePoll), err
		})
	})
}

// guardFence consumes from the fence, so that no policy's `expires` removes it.
// If it goes all the same, another reader may start, so this one must end.
func (r *reader) guardFence(fence string) (*amqpconn.Channel, error) {
	guard, err := r.link.conn.Open(amqpconn.Handler{Cancel: func() { r.stop(errFenceLost) }})
	if err != nil {
		return nil, err
	}
	return guard, guard.Call(&wire.BasicConsume{Queue: fence, NoAck: true}, wire.BasicConsumeOKID)
}

// takeFence waits for a fence, and says whether the queue had consumers then.
func (r *reader) takeFence() (fence string, contested bool, err error) {
	watch := fenceWatch{probeEvery: r.source.probeEvery}
	pace := wait.Backoff{First: firstFencePoll, Most: time.Hour}
	for {
		contested, leaked, err := r.awaitChance(&watch, &pace)
		if err != nil {
			return "", false, err
		}
		for slot := 0; slot <= leaked; slot++ {
			taken, err := r.tryFence(slot, contested)
			if taken && slot > 0 {
				r.source.logger().Warn("the broker kept an exclusive queue whose connection has gone, so another stands in for it",
					"queue", r.queue, "leaked", fenceName(r.queue, slot-1), "remedy", "a restart of its node removes it")
			}
			if taken || err != nil {
				return fenceName(r.queue, slot), contested, err
			}
		}
		if !wait.Sleep(r.ctx, min(pace.Next(), fencePoll)) {
			return "", false, context.Cause(r.ctx)
		}
	}
}

// tryFence takes the fence of one slot, unless a later slot's exists. Another reader may
// have taken that one while this slot's fence was leaked, and would still be reading.
func (r *reader) tryFence(slot int, contested bool) (taken bool, err error) {
	fence := fenceName(r.queue, slot)
	if _, heldHere := r.source.fences.LoadOrStore(r.queue, r); heldHere {
		return false, nil
	}
	defer func() {
		if !taken {
			r.source.fences.CompareAndDelete(r.queue, r)
		}
	}()
	err = r.declareFence(&wire.QueueDeclare{Queue: fence, Exclusive: true, Arguments: classicQueue()})
	if rabbit.IsTaken(err, fence) {
		return false, nil
	}
	// A quorum queue that is electing a leader shows no consumers.
	mayHaveReader := contested || r.mayBeQuorum()
	for later := slot + 1; err == nil && mayHaveReader && later < fenceSlots; later++ {
		if !wire.HasCode(r.declareFence(&wire.QueueDeclare{Queue: fenceName(r.queue, later), Passive: true}), wire.NotFound) {
			r.dropFence(fence)
			return false, nil
		}
	}
	if err == nil && !r.areDead(slot) {
		r.dropFence(fence)
		return false, nil
	}
	return err == nil, err
}

// areDead probes the fences before a slot once more, since one that was only being deleted may have a new holder by now.
func (r *reader) areDead(slots int) bool {
	if slots == 0 {
		return true
	}
	_, free := r.probeFences(slots)
	return free
}

func (r *reader) declareFence(declare *wire.QueueDeclare) error {
	return r.onSideChannel(func(channel *amqpconn.Channel) error { return channel.Call(declare, wire.QueueDeclareOKID) })
}

// awaitChance returns when the fence is worth a try, with the number of slots that may be passed over.
func (r *reader) awaitChance(watch *fenceWatch, pace *wait.Backoff) (contested bool, leaked int, err error) {
	err = r.onSideChannel(func(channel *amqpconn.Channel) error {
		for {
			stirred := r.source.standbys.stirred()
			shown, err := r.countReaders(channel)
			contested = shown.Consumers > 0
			if err == nil && !contested && watch.consumers > 0 {
				r.source.standbys.stir()
			}
			if err != nil {
				return err
			}
			worthTrying := watch.worthTrying(shown, time.Now())
			// A reader of the first release leaves probes in its fence, where a broker policy may dead-letter them.
			mayBeOlder := contested && r.source.hasOlderPeers()
			if watch.worthProbing(!mayBeOlder && (shown.Messages > 0 || r.seeksEnd()), time.Now()) {
				dead, free := r.probeFences(fenceSlots)
				leaked, worthTrying = dead, worthTrying || free
			}
			yields := watch.yields(!contested && r.ownerWaits.Load(), time.Now())
			if worthTrying && !yields {
				return nil
			}
			if !r.awaitNextLook(pace, stirred) {
				return context.Cause(r.ctx)
			}
		}
	})
	return contested, leaked, err
}

// probeFences sends each of the first fences an empty message, which the broker nacks for a queue whose process
// or node is gone. If no fence has a holder, it says how many slots, from the first, may be passed over.
func (r *reader) probeFences(slots int) (dead int, free bool) {
	ctx, cancel := context.WithTimeout(r.ctx, probePatience)
	defer cancel()
	for slot := range slots {
		switch err := r.source.Publisher.probe(ctx, fenceName(r.queue, slot)); {
		case errors.Is(err, backend.ErrNacked):
			dead = min(slot+1, fenceSlots-1)
		case !errors.Is(err, backend.ErrUnroutable):
			return 0, false
		}
	}
	return dead, true
}

func (r *reader) countReaders(channel *amqpconn.Channel) (rabbit.Queue, error) {
	shown, err := count(channel, r.queue)
	if err == nil && shown.Consumers == 0 && r.source.shards.Fronts != nil {
		// A holder that is busy with the front queue has not come to this one yet.
		front, _ := r.countFront()
		shown.Consumers = front.Consumers
	}
	return shown, err
}

// dropFence ends the connection if it must: a fence with no reader would
// strand the queue.
func (r *reader) dropFence(fence string) {
	err := r.onSideChannel(func(channel *amqpconn.Channel) error {
		return channel.Call(&wire.QueueDelete{Queue: fence}, wire.QueueDeleteOKID)
	})
	if err != nil {
		r.link.cancel(err)
	}
	r.history.released = time.Now()
	r.source.fences.CompareAndDelete(r.queue, r)
}

func (r *reader) onSideChannel(work func(*amqpconn.Channel) error) error {
	channel, err := r.link.conn.Open(amqpconn.Handler{})
	if err != nil {
		return err
	}
	defer channel.Close()
	return work(channel)
}

// IsFenced reports whether some sidecar holds a queue's fence. The broker logs an error either way.
func (b *Backend) IsFenced(ctx context.Context, queue string) (bool, error) {
	for slot := range fenceSlots {
		_, err := b.Topology.Inspect(ctx, fenceName(queue, slot))
		if wire.HasCode(err, wire.ResourceLocked) {
			return true, nil
		}
		if !errors.Is(err, rabbit.ErrNoQueue) {
			return false, err
		}
	}
	return false, nil
}

// DeadFences counts those of a queue's fences whose process or node is gone.
func (b *Backend) DeadFences(ctx context.Context, queue string) (dead int) {
	ctx, cancel := context.WithTimeout(ctx, probePatience)
	defer cancel()
	for slot := range fenceSlots {
		if errors.Is(b.Publisher.probe(ctx, fenceName(queue, slot)), backend.ErrNacked) {
			dead++
		}
	}
	return dead
}
