// Package deadletter does with a message that leaves its queue without an ack what the
// broker would do, and parks what would otherwise be lost without the user's word.
package deadletter

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/settings"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	retryDelay = time.Second
	// The settings are read for each batch of dead letters. A batch of one waits out
	// this pause since the last reading, and a full one none of it.
	settingsPause   = 200 * time.Millisecond
	fullBatch       = 256
	settingsTimeout = 2 * time.Second
)

// Letter is a message that leaves its queue without an ack.
type Letter struct {
	backend.Delivery
	Fate consumerpool.Fate
	// The rest is for whoever finds it parked.
	Failures     int
	Key          routing.Key
	Shard, Group string
}

func (d *Letter) reason() string {
	switch d.Fate {
	case consumerpool.FateRejected, consumerpool.FateParked:
		return origin.Rejected
	case consumerpool.FateExpired:
		return origin.Expired
	}
	return origin.DeliveryLimit
}

// Queue handles the dead letters of one sharded queue. It is safe for concurrent use.
type Queue struct {
	*publish.Queue
	// RejectExchange leads to the real queue. Whoever reads a message that came through it
	// rejects it, so that the broker dead-letters it by the queue's settings of that moment.
	RejectExchange string

	settings *settings.Reader
	// asking guards the times at which the broker was last asked for the settings.
	asking            sync.Mutex
	askedAt, failedAt time.Time
}

// NewQueue takes the queue's publishing side, by which it puts messages back.
func NewQueue(q *publish.Queue, reader *settings.Reader) *Queue {
	return &Queue{Queue: q, settings: reader, RejectExchange: routing.Stem(q.Name) + q.Layout().ID + "-rejected"}
}

// Send tries until each letter has its place, or ctx ends.
func (q *Queue) Send(ctx context.Context, letters []Letter) error {
	for len(letters) > 0 {
		var err error
		letters, err = q.try(ctx, letters)
		if err == nil {
			q.Resolve(status.DeadLetteringStalled)
			return nil
		}
		if !wait.Sleep(ctx, retryDelay) {
			return ctx.Err()
		}
		q.Raise(status.DeadLetteringStalled, fmt.Sprintf("cannot dead-letter or park a message: %v", err),
			"it stays in its shard, and is tried again until it works")
	}
	return nil
}

// destination asks the broker where dead letters go, since a policy may have changed a moment
// ago. With sure unset, an exchange is the best that is known, and nil may be wrong.
func (q *Queue) destination(ctx context.Context, letters int) (to *layout.DeadLetters, sure bool) {
	q.asking.Lock()
	defer q.asking.Unlock()
	l := q.Layout()
	if q.VHost.Management != nil && time.Since(q.failedAt) > settings.Interval {
		wait.Sleep(ctx, settingsPause*time.Duration(max(0, fullBatch-letters))/fullBatch-time.Since(q.askedAt))
		ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
		defer cancel()
		spec, err := q.settings.Current(ctx, l)
		q.askedAt = time.Now()
		if err == nil {
			if !layout.SameSettings(&l.Spec, &spec) {
				q.SettingsStale.Store(true)
				q.VHost.SettingsDue.Raise()
			}
			return layout.SettingsOf(spec.Arguments).DeadLetters, true
		}
		q.failedAt = time.Now()
	}
	// No policy overrides an argument, and none applies where there is no queue.
	byArgument := layout.SettingsOf(layout.Overlay(l.DeclaredArguments(), l.PolicyArguments)).DeadLetters != nil
	if byArgument || !q.realQueueCanReject() {
		return q.Settings().DeadLetters, !l.HasRealQueue()
	}
	return nil, false
}

// try returns the letters that are to be tried again, and why.
func (q *Queue) try(ctx context.Context, letters []Letter) (left []Letter, failure error) {
	var onRequest, others []Letter
	for _, d := range letters {
		if d.Fate == consumerpool.FateParked {
			onRequest = append(onRequest, d)
		} else {
			others = append(others, d)
		}
	}
	if len(others) > 0 {
		left, failure = q.deadLetter(ctx, others)
	}
	if len(onRequest) > 0 {
		if err := q.parkOnRequest(onRequest); err != nil {
			return append(left, onRequest...), err
		}
	}
	return left, failure
}

// deadLetter is try for the letters that go where the queue's settings say.
func (q *Queue) deadLetter(ctx context.Context, letters []Letter) (left []Letter, failure error) {
	to, sure := q.destination(ctx, len(letters))
	var forExchange, forRealQueue, forParking []Letter
	again := func(d Letter, err error) {
		if err != nil {
			left, failure = append(left, d), err
		}
	}
	for _, d := range letters {
		switch {
		case d.Fate == consumerpool.FateUndecodable:
			forParking = append(forParking, d)
		case d.Fate == consumerpool.FateCycling:
			again(d, q.endCycle(ctx, &d, to))
		case to != nil:
			forExchange = append(forExchange, d)
		case !sure:
			forRealQueue = append(forRealQueue, d)
		case d.Fate == consumerpool.FateOutOfTries:
			forParking = append(forParking, d)
		}
	}
	for i, err := range q.sendToExchange(ctx, forExchange, to) {
		d, nowhere := forExchange[i], errors.Is(err, backend.ErrUnroutable) || errors.Is(err, backend.ErrGone)
		switch {
		case nowhere && (!sure || to.AtLeastOnce), wire.HasCode(err, wire.AccessRefused), errors.Is(err, amqpconn.ErrUnfit):
			forRealQueue = append(forRealQueue, d)
		case nowhere && d.Fate == consumerpool.FateOutOfTries, errors.Is(err, backend.ErrNacked):
			forParking = append(forParking, d)
		case err == nil, nowhere:
			// The broker drops a dead letter that has nowhere to go, too.
			q.Counters.DeadLettered.Add(1)
		default:
			again(d, err)
		}
	}
	for i, err := range q.sendToReject(ctx, forRealQueue) {
		switch d := forRealQueue[i]; {
		case errors.Is(err, errNoWayIn), errors.Is(err, backend.ErrNacked):
			forParking = append(forParking, d)
		case err == nil && d.Fate == consumerpool.FateOutOfTries && to == nil:
			// The real queue may have no dead-letter exchange, and would then drop it.
			forParking = append(forParking, d)
		case err == nil:
			q.Counters.DeadLettered.Add(1)
		default:
			again(d, err)
		}
	}
	for _, d := range forParking {
		again(d, q.park(&d))
	}
	return left, failure
}

// died returns the letter's message with its death recorded.
func (q *Queue) died(d *Letter) (wire.Message, *wire.Properties) {
	m, properties := d.Message, d.Parsed()
	origin.DropCounts(properties)
	q.Carrier().RecordDeath(&m, properties, d.reason(), time.Now())
	return m, properties
}

func (q *Queue) sendToExchange(ctx context.Context, letters []Letter, to *layout.DeadLetters) []error {
	if len(letters) == 0 {
		return nil
	}
	messages := make([]wire.Message, len(letters))
	for i := range letters {
		m, properties := q.died(&letters[i])
		q.Carrier().Show(&m, properties, q.settings.MayClaim(ctx, properties[wire.UserID]))
		if to.RoutingKey != nil {
			m.RoutingKey = *to.RoutingKey
			properties.SetHeaders(properties.Headers().Without("CC"))
		}
		m.Properties = properties.Append(nil)
		messages[i] = m
	}
	return q.VHost.Queues.Publisher.PublishAll(ctx, to.Exchange, messages)
}
