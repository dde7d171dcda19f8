package stream

import (
	"context"
	"errors"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
)

const (
	watchEvery = 2 * time.Second
	// A standby queues up again after minStall, and then ever more rarely.
	minStall = 2 * watchEvery
	maxStall = 16 * watchEvery
	// However many standbys there are, those that know of no backlog look no more often than this between them.
	dueLookInterval, spareLookInterval = 50 * time.Millisecond, 200 * time.Millisecond
)

// newTurns returns a channel that gets a subscription's promotion, and its streamwire.Request.Turn.
func (r *reader) newTurns() (<-chan struct{}, func(active bool)) {
	turns, promoted := make(chan struct{}, 1), false
	return turns, func(active bool) {
		switch {
		case promoted:
			// Whichever way a second turn goes, another reader may have been active.
			r.stale.Store(true)
			r.wake()
		case active:
			promoted = true
			turns <- struct{}{}
		}
	}
}

// join queues up as a single active consumer.
func (r *reader) join(ctx context.Context) (err error) {
	properties := r.source.properties()
	properties["single-active-consumer"], properties["name"] = "true", r.bookmark.name
	var turn func(bool)
	r.turns, turn = r.newTurns()
	r.ahead = newReadAhead(r.source.Account, r.wake, 0)
	r.place, err = r.link.subscribe(ctx, streamwire.Request{
		Stream: r.bookmark.stream, From: streamwire.Next, Properties: properties, Subscriber: r.ahead, Ended: r.streamEnded, Turn: turn,
	})
	if errors.Is(err, streamwire.PreconditionFailed) {
		err = errors.New("the broker refused to add to the group; do super stream consumers use the same name?")
	}
	r.ahead.link, r.ahead.subscription = r.link, r.place
	return err
}

// awaitTurn waits in line. The broker can take a consumer for active without
// telling it, and then nobody reads. That consumer looks like any other standby,
// so every standby subscribes again when a backlog stands still. That makes the broker
// choose again if it was at fault, and never touches a reader that is active.
func (r *reader) awaitTurn(ctx context.Context) error {
	err := r.join(ctx)
	if err != nil {
		return err
	}
	r.sink.Subscribed()
	watch, since := watchdog{lastChunk: -1}, time.Now()
	pause := time.After(watchEvery)
	// Every reader starts again when the leader changes. So this notes a lost node, which may be back before a backlog forms.
	err = r.offerRelief(ctx, 0)
	var ready, promoted, rested bool
	for err == nil && !ready {
		var look <-chan time.Time
		if rested {
			look = r.nextLook(watch.backlog)
		}
		var reliefTurns <-chan struct{}
		if r.relief != nil {
			reliefTurns = r.relief.turns
		}
		select {
		case <-r.turns:
			promoted = true
			ready, err = r.takeTurn(ctx)
		case <-reliefTurns:
			ready, err = r.takeReliefTurn(ctx, promoted, time.Since(since))
		case <-r.link.Done():
			err = r.link.Err()
		case <-ctx.Done():
			err = context.Cause(ctx)
		case <-r.wakeup:
		case <-pause:
			rested = true
		case <-look:
			pause, rested = time.After(watchEvery), false
			err = watch.look(ctx, &r.bookmark)
			if err == nil && watch.due() && len(r.turns)+len(reliefTurns) == 0 {
				r.source.client.options.Logger.Debug("a backlog stands still; queueing up again", "stream", r.bookmark.stream)
				promoted, err = false, r.leave()
				if err == nil {
					err = r.join(ctx)
				}
			}
			if err == nil && !promoted && watch.backlog {
				err = r.offerRelief(ctx, time.Since(since))
			}
		}
	}
	return err
}

func (r *reader) nextLook(backlog bool) <-chan time.Time {
	switch c := r.source.client; {
	case backlog:
		return time.After(0)
	case r.standby.Load():
		return c.spareLooks.Next(spareLookInterval)
	default:
		return c.dueLooks.Next(dueLookInterval)
	}
}

// watchdog times how long a backlog has stood at one position.
type watchdog struct {
	lastChunk      int64
	next           uint64
	backlog        bool
	stalled, limit time.Duration
}

func (w *watchdog) look(ctx context.Context, b *bookmark) error {
	stats, err := b.link.Stats(ctx, b.stream)
	// Saving a position adds a chunk too, so nothing has changed without one.
	if err != nil || stats.Committed == w.lastChunk {
		return err
	}
	if err := b.load(ctx); err != nil {
		return err
	}
	if b.next != w.next {
		*w = watchdog{next: b.next, lastChunk: -1}
		return nil
	}
	w.lastChunk = stats.Committed
	if !w.backlog {
		last, _, err := b.link.peek(ctx, b.stream, streamwire.Last)
		w.backlog = last.End() > b.next
		return err
	}
	return nil
}

// due is called after each look.
func (w *watchdog) due() bool {
	if !w.backlog {
		return false
	}
	w.stalled += watchEvery
	if w.stalled < max(w.limit, minStall) {
		return false
	}
	w.stalled, w.limit = 0, min(2*w.stalled, maxStall)
	return true
}
