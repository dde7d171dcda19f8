package controllog

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	readPrefetch   = 4096
	catchUpTimeout = 30 * time.Second
	// emptyAfter is how long a log must be silent before it is given a first record.
	emptyAfter = 150 * time.Millisecond

	minRetryDelay = 50 * time.Millisecond
	maxRetryDelay = 2 * time.Second
	// A new stream is refused for a moment on any node, and a load balancer may lead to another at the next try.
	refusalsBeforeSearch = 5
)

// Retention must leave room for several snapshots of the largest state.
var logStream = amqpstream.Stream{Name: Name, RetainedBytes: 16 << 20, SegmentBytes: 1 << 20}

var errRestored = errors.New("another sidecar has restored the control log")

// IsPermanent reports whether somebody must act before the log can be read.
func IsPermanent(err error) bool {
	return errors.Is(err, rabbit.ErrAccessRefused) || errors.Is(err, rabbit.ErrNotAllowed) || errors.Is(err, layout.ErrNewer) || errors.Is(err, ErrTruncated)
}

func (l *Log) follow() {
	pauses, logged := wait.Backoff{First: minRetryDelay, Most: maxRetryDelay}, false
	for dialer, refusals := l.options.Dialer, 0; ; {
		err := l.session(dialer, func() {
			if logged {
				l.options.Logger.Info("the broker can be reached again", "vhost", l.options.VHost)
			}
			pauses.Reset()
			logged = false
		})
		l.lease.end()
		l.update(func() { l.connection, l.failure, l.standingIn = nil, err, false })
		if l.ctx.Err() != nil {
			return
		}
		if !logged {
			l.options.Logger.Warn("cannot use the broker with the sidecar's own account; trying again until it works",
				"vhost", l.options.VHost, "cause", err)
			logged = true
		}
		if !pauses.Sleep(l.ctx) {
			return
		}
		refusals++
		if !errors.Is(err, rabbit.ErrNoReplica) {
			refusals = 0
		}
		dialer = l.nextDialer(refusals)
	}
}

// nextDialer turns to the nodes that have a replica, once those that were given have refused so often in a row.
func (l *Log) nextDialer(refusals int) *rabbit.Dialer {
	given := l.options.Dialer
	if refusals < max(refusalsBeforeSearch, len(given.Endpoints)) || l.options.Replicas == nil {
		return given
	}
	addresses := l.options.Replicas(l.ctx)
	if len(addresses) == 0 {
		return given
	}
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	l.options.Logger.Info("the broker's node has no replica of the control log; reading it through another", "vhost", l.options.VHost, "nodes", addresses)
	return given.At(addresses)
}

// session follows the log over one connection. That connection never
// publishes, so an alarm cannot block it.
func (l *Log) session(dialer *rabbit.Dialer, caughtUp func()) error {
	connection, err := dialer.Connect(l.ctx, l.options.VHost, "control")
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(l.ctx)
	defer cancel()
	l.tasks.Go(func() {
		<-ctx.Done()
		connection.Shutdown()
	})
	starting := time.AfterFunc(catchUpTimeout, cancel)
	defer starting.Stop()

	if err := connection.Do(logStream.Declare); err != nil {
		return fmt.Errorf("declaring %s: %w", Name, err)
	}
	served := false
	serve := func(channel *rabbit.Channel) error {
		if served {
			return nil
		}
		if err := l.showLife(ctx, connection, channel); err != nil {
			return err
		}
		served = true
		starting.Stop()
		l.update(func() { l.connection = connection })
		caughtUp()
		return nil
	}
	t, err := l.catchUp(ctx, connection, serve)
	if err != nil {
		// A stream can be read only through a node that has a replica of it.
		l.options.Dialer.Rotate()
		return fmt.Errorf("reading %s: %w", Name, err)
	}
	// The lease shares the cursor's channel, since an account may have few.
	if err := serve(t.rest.Channel); err != nil {
		return err
	}
	l.backup.wake.Raise()
	return l.keepUp(ctx, t)
}

// keepUp applies each new record.
func (l *Log) keepUp(ctx context.Context, t *tail) error {
	for {
		before := *t.fold
		clear(t.verdicts)
		if err := t.advance(ctx); err != nil {
			return err
		}
		if !t.fold.State.SameLog(before.State) {
			// The next session puts back what that sidecar did not know.
			return errRestored
		}
		l.publish(t.fold, t.verdicts)
		if t.fold.Requests > before.Requests {
			l.tasks.Go(func() { l.answerRequest(ctx) })
		}
	}
}

// catchUp folds the log to its end, and repairs it if need be. If the log is empty and an
// alarm blocks its first record, catchUp serves a copy of the state and goes on waiting.
func (l *Log) catchUp(ctx context.Context, connection *rabbit.Connection, serve func(*rabbit.Channel) error) (*tail, error) {
	search, stop := context.WithCancel(ctx)
	defer stop()
	l.tasks.Go(func() {
		// An empty log is as silent as a slow one, so it is given a record to read.
		if wait.Sleep(search, emptyAfter) {
			_ = l.send(search, layout.Ping(), "")
		}
	})
	last, err := amqpstream.LastOrSilence(search, connection, Name, l.silence, l.Blocked)
	if errors.Is(err, amqpstream.ErrEmpty) {
		err = l.standIn(ctx, connection, serve)
		if err == nil {
			last, err = amqpstream.Last(search, connection, Name)
		}
	}
	stop()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, catchUpTimeout)
	defer cancel()
	t, err := foldTail(ctx, connection, last.Offset)
	if errors.Is(err, ErrTruncated) {
		t, err = l.bridge(ctx, connection, last.Offset)
	}
	if err == nil {
		err = l.putBack(ctx, connection, t)
	}
	if err != nil {
		return nil, err
	}
	l.publish(t.fold, t.verdicts)
	l.update(func() { l.standingIn = false })
	return t, nil
}

// publish makes the follower's fold known, then answers the appenders.
func (l *Log) publish(fold *layout.Fold, verdicts map[string]error) {
	known := l.known()
	wasNewer := known.Newer
	// After a reconnection, a replica that lags must not take us back in time.
	if fold.Next < known.Next && fold.State.SameLog(l.State()) {
		return
	}
	if fold.Newer {
		l.lease.end()
	}
	// A newer release's record can stop the fold before it has reached any layout.
	// The queues still exist then, so the state that we had stays.
	unread := fold.Newer && (!fold.State.Founded() || l.State().Founded() && !fold.State.SameLog(l.State()))
	if !unread && l.state.Swap(fold.State) != fold.State {
		l.options.Changed(fold.State)
	}
	l.lease.review(fold.State)
	l.update(func() {
		l.fold = *fold
		for nonce, verdict := range verdicts {
			if waiter := l.verdicts[nonce]; waiter != nil {
				waiter <- verdict
				delete(l.verdicts, nonce)
			}
		}
	})
	if fold.Newer && !wasNewer {
		l.options.Logger.Error("sharded queues are out of service on this sidecar; upgrade it",
			"vhost", l.options.VHost, "cause", layout.ErrNewer)
	}
	if fold.Newer != wasNewer && l.options.Outdated != nil {
		l.options.Outdated(fold.Newer)
	}
}
