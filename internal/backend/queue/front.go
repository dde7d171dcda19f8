package queue

import (
	"context"
	"errors"
	"math"
	"slices"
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

type frontState struct {
	consuming bool
	// whole says that the reader has had all that the front queue held. Only then
	// can copies go to its tail without overtaking anything.
	whole bool
}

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
		r.front.whole = true
		return nil
	} else if err != nil {
		return err
	}
	if err := r.takeFront(); err != nil {
		return err
	}
	for r.unsettled() > r.source.shards.Prefetch || !r.front.whole {
		if !wait.Sleep(r.ctx, fencePoll) {
			break
		}
	}
	return nil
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
	r.front.consuming = true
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
		// A reader that is asked to close needs the rest too, so only its link ends this wait.
		if !wait.Sleep(r.link.ctx, frontPoll) {
			return context.Cause(r.link.ctx)
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.front.whole = r.shed == 0
	return nil
}

// copyToFront may fail: the broker then takes the messages back, in order.
func (r *reader) copyToFront() {
	if r.frontName == "" || !r.front.whole || r.channel.Err() != nil || !r.source.WantsFront() || r.source.Publisher.Blocked() {
		return
	}
	ctx, cancel := context.WithTimeout(r.link.ctx, backend.StopTime)
	defer cancel()
	if err := r.copyUnsettled(ctx); err != nil {
		r.source.logger().Warn("could not set aside what was read ahead, so the broker counts a delivery of it", "queue", r.queue, "cause", err)
	}
}

func (r *reader) copyUnsettled(ctx context.Context) error {
	if err := r.cancel(); err != nil {
		return err
	}
	if r.front.consuming {
		if err := r.channel.Call(&wire.BasicCancel{Tag: frontTag}, wire.BasicCancelOKID); err != nil {
			return err
		}
	}
	r.mu.Lock()
	slots := slices.DeleteFunc(slices.Clone(r.window.slots), func(s slot) bool { return s.message == nil })
	r.mu.Unlock()
	if len(slots) == 0 {
		return nil
	}
	if !r.front.consuming {
		if err := r.source.declareFront(ctx, r.frontName); err != nil {
			return err
		}
	}
	copies, tags := make([]wire.Message, len(slots)), make([]uint64, len(slots))
	for i, s := range slots {
		original := backend.Delivery{Message: *s.message, Copied: s.message.Exchange == r.frontName}
		copies[i], tags[i] = r.source.Repack(r.shard, original), s.tag
	}
	if err := errors.Join(r.source.Publisher.PublishAll(ctx, r.frontName, copies)...); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.settledAt = time.Now()
	r.channel.Settle(r.window.ack(nil, tags))
	return nil
}
