package stream

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	minRedial      = 20 * time.Millisecond
	maxRedial      = time.Second
	superviseEvery = 200 * time.Millisecond
	// When the connections are crowded, a publisher that has been idle for this long gives up its place.
	crowdedLinger = 200 * time.Millisecond
)

// patience is how long messages wait with no confirm before they fail.
type patience struct {
	// refused applies when the stream is missing or forbidden, which a node that
	// lags behind the cluster may say for a moment.
	refused, stalled, alarmed time.Duration
}

var (
	defaultPatience = patience{refused: 2 * time.Second, stalled: 30 * time.Second, alarmed: time.Hour}

	errAlarm     = errors.New("the broker has an alarm")
	errNoConfirm = errors.New("the broker sent no confirm")
)

func (p patience) given(fault error) time.Duration {
	switch {
	case errors.Is(fault, errAlarm):
		return p.alarmed
	case errors.Is(fault, streamwire.NoSuchStream), errors.Is(fault, streamwire.AccessRefused):
		return p.refused
	}
	return p.stalled
}

// tend keeps a publisher for the partition, until it fails with nothing to send.
func (w *writer) tend(o *outbox) {
	pauses := wait.Backoff{First: minRedial, Most: maxRedial}
	for {
		began := time.Now()
		needed := w.detach(o, w.publish(o))
		if !needed {
			return
		}
		if time.Since(began) > maxRedial {
			pauses.Reset()
		}
		if !pauses.Sleep(w.ctx) {
			return
		}
	}
}

// publish sends all that is unconfirmed, and returns when the publisher ends or gives up its place.
func (w *writer) publish(o *outbox) error {
	ctx := w.ctx
	l, err := w.client.writers.forStream(ctx, o.stream)
	if err != nil {
		return err
	}
	defer l.release()
	var publisher *streamwire.Publisher
	err = l.inTurn(ctx, func() (err error) {
		// Giving up on the request would abort the connection, which other writers share.
		publisher, err = l.DeclarePublisher(l.set.ctx, w.name, o.stream, func(upTo uint64) { w.confirm(o, upTo) })
		return err
	})
	if errors.Is(err, streamwire.PreconditionFailed) {
		return errAlarm
	}
	if err != nil {
		return err
	}
	if w.ask != nil {
		err = w.ask(ctx)
	}
	if err != nil {
		w.settle(o, func() (int, error) { return len(o.batches), err })
		publisher.Delete(l.set.ctx)
		return err
	}
	w.mu.Lock()
	o.publisher = publisher
	o.setFault(nil)
	w.send(o)
	w.mu.Unlock()
	(&detours{writer: w, outbox: o, link: l}).serve(publisher)
	reason := cmp.Or(l.Err(), publisher.Err())
	w.mu.Lock()
	o.publisher = nil
	w.mu.Unlock()
	publisher.Delete(l.set.ctx)
	return reason
}

func (w *writer) shouldYield(o *outbox) bool {
	w.mu.Lock()
	idle := len(o.batches) == 0 && time.Since(o.waiting) >= crowdedLinger
	w.mu.Unlock()
	return idle && w.client.writers.isCrowded()
}

func (w *writer) detach(o *outbox, fault error) (needed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if o.sent > 0 && !w.closed {
		w.client.options.Logger.Debug("resending to a stream", "stream", o.stream, "reason", fault)
	}
	o.sent, o.inFlight = 0, 0
	// The broker does not announce the end of an alarm, so the publisher is declared until that works.
	o.tended = !w.closed && (len(o.batches) > 0 || errors.Is(fault, errAlarm))
	if !o.tended {
		fault = nil
	}
	o.setFault(fault)
	return o.tended
}

// setFault starts the wait anew when an alarm ends.
func (o *outbox) setFault(fault error) {
	if errors.Is(o.fault, errAlarm) && !errors.Is(fault, errAlarm) {
		o.waiting = time.Now()
	}
	o.fault = fault
}

// confirm takes one id for all before it: the broker stores a name's ids in order.
func (w *writer) confirm(o *outbox, upTo uint64) {
	w.settle(o, func() (count int, _ error) {
		for count < o.sent && o.batches[count].LastID <= upTo {
			count++
		}
		return count, nil
	})
}

// supervise fails what has waited too long, and reports alarms.
func (w *writer) supervise() {
	blocked := false
	for running := true; running; {
		running = wait.Sleep(w.ctx, superviseEvery)
		overdue, alarmed := w.survey()
		for _, o := range overdue {
			w.settle(o, func() (int, error) { return w.giveUp(o) })
		}
		alarmed = alarmed && running
		if alarmed != blocked && w.onBlocked != nil {
			w.onBlocked(alarmed)
		}
		blocked = alarmed
	}
}

func (w *writer) survey() (overdue []*outbox, alarmed bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for shard := range w.outboxes {
		o := &w.outboxes[shard]
		alarmed = alarmed || errors.Is(o.fault, errAlarm)
		if count, _ := w.expired(o); count > 0 {
			overdue = append(overdue, o)
		}
	}
	return overdue, alarmed
}

func (w *writer) giveUp(o *outbox) (count int, reason error) {
	count, reason = w.expired(o)
	if count > 0 && o.abandon != nil {
		o.abandon(reason)
		return 0, nil
	}
	return count, reason
}

func (w *writer) expired(o *outbox) (count int, reason error) {
	limit := w.patience.given(o.fault)
	if len(o.batches) == 0 || time.Since(o.waiting) < limit {
		return 0, nil
	}
	return len(o.batches), fmt.Errorf("gave up after %s: %w", limit, streamError(o.stream, cmp.Or(o.fault, errNoConfirm)))
}
