package queue

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// A quorum queue counts a delivery against every message that a closing reader
// hands back, seen by an app or not, and no argument can lift a limit that a policy
// sets. So where there is a limit, a closing reader copies its unsettled messages to
// the shard's front queue and acks them. The next reader takes the front queue first.

const (
	frontTag  = "shardproxy-front"
	frontPoll = 5 * time.Millisecond
	// frontQuiet ends the wait for counted messages, which may have expired since.
	frontQuiet = time.Second
)

var errStrayCopies = errors.New("an earlier reader's copies are still arriving there")

// frontState is how much a reader has had of its front queue.
type frontState uint8

const (
	frontUnread frontState = iota
	// frontAbsent is for a front queue that did not exist when the reader started.
	frontAbsent
	// frontPartial is for one that has the reader as a consumer, and may hold more messages.
	frontPartial
	frontReceived
)

// drained reports whether copies can go to the front queue's tail without overtaking anything.
func (s frontState) drained() bool { return s == frontAbsent || s == frontReceived }

func (r *reader) countFront() (shown rabbit.Queue, err error) {
	err = r.onSideChannel(func(channel *amqpconn.Channel) (err error) {
		shown, err = count(channel, r.frontName)
		return err
	})
	return shown, markGone(err)
}

// readFront returns when the front queue's messages have all arrived, and no more
// than a window of them is unsettled. That keeps the front queue within two windows.
func (r *reader) readFront() error {
	if _, err := r.countFront(); errors.Is(err, backend.ErrGone) {
		r.front = frontAbsent
		return nil
	} else if err != nil {
		return err
	}
	if err := r.takeFront(); err != nil {
		return err
	}
	for r.reviewFront() {
		if !wait.Sleep(r.ctx, fencePoll) {
			break
		}
	}
	return nil
}

func (r *reader) reviewFront() (awaits bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.awaitsFront = !r.front.drained() || r.window.Len() > max(r.source.shards.Prefetch, r.ahead.wanted)
	return r.awaitsFront
}

func (r *reader) takeFront() error {
	before, err := count(r.channel, r.frontName)
	if err != nil {
		return err
	}
	r.channel.Cast(&wire.BasicQos{PrefetchCount: math.MaxUint16})
	consume := &wire.BasicConsume{Queue: r.frontName, Tag: frontTag, Arguments: readerArguments(true)}
	if err := r.channel.Call(consume, wire.BasicConsumeOKID); err != nil {
		return err
	}
	r.front = frontPartial
	for received, movedAt := 0, time.Now(); ; {
		// With no leader, the first count may have shown too few.
		left, err := count(r.channel, r.frontName)
		if err != nil {
			return err
		}
		if now := r.receivedSoFar(); now > received || left.Messages > 0 || left.Consumers == 0 {
			received, movedAt = now, time.Now()
		}
		if left.Messages == 0 && left.Consumers > 0 && (received >= before.Messages || time.Since(movedAt) > frontQuiet) {
			break
		}
		// A reader that is asked to close needs the rest too, so only the loss of its link or its source ends this wait.
		if !wait.Sleep(r.life, frontPoll) {
			return context.Cause(r.life)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.shed == 0 {
		r.front = frontReceived
	}
	return nil
}

// copyToFront may fail: the broker then takes the messages back, in order. Some of them may
// be in both queues after that, or arrive in the front queue later, which it reports.
func (r *reader) copyToFront() (mayRepeat bool) {
	if r.frontName == "" || !r.front.drained() || r.channel.Err() != nil || !r.source.WantsFront() || r.source.Publisher.Blocked() {
		return false
	}
	if r.life.Err() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(r.life, backend.StopTime)
	defer cancel()
	err := r.copyUnsettled(ctx)
	if err != nil {
		r.source.logger().Warn("could not copy what was read ahead to the front queue, so the broker counts a delivery of it", "queue", r.queue, "cause", err)
	}
	return err != nil
}

func (r *reader) copyUnsettled(ctx context.Context) error {
	if err := r.cancel(); err != nil {
		return err
	}
	if r.front == frontReceived {
		if err := r.cancelConsumer(frontTag); err != nil {
			return err
		}
	}
	var copies []wire.Message
	var tags []uint64
	r.mu.Lock()
	for tag, m := range r.window.All() {
		if m != nil {
			copies, tags = append(copies, *m), append(tags, tag)
		}
	}
	r.mu.Unlock()
	if len(copies) == 0 {
		return nil
	}
	if r.front == frontAbsent {
		if err := r.source.declareFront(ctx, r.frontName); err != nil {
			return err
		}
	}
	for i, m := range copies {
		copies[i] = r.source.Repack(r.shard, backend.Delivery{Message: m, Copied: m.Exchange == r.frontName})
	}
	if _, _, err := r.source.Publisher.PublishInOrder(ctx, r.frontName, copies); err != nil {
		return err
	}
	// The last copies of a reader that gave up may have arrived since the cancel. They are ahead of ours, and newer
	// than some of them. So the originals must stay, which the broker puts back in front of both.
	shown, err := count(r.channel, r.frontName)
	if err != nil {
		return err
	}
	if shown.Messages > len(copies) {
		return errStrayCopies
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.settle(r.window.ack(nil, tags))
	return nil
}
