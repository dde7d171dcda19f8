// Package dlq lists, replays and removes the messages in a parking queue.
package dlq

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/amqpconn"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/broker"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/wire"
)

const (
	// Window is the most messages that a command can look at and leave parked.
	// It never varies: a quorum queue reorders what different windows hand back.
	Window = 10_000

	// rivalPatience lets the broker notice that the last command has ended.
	rivalPatience = 5 * time.Second
	rivalPoll     = 100 * time.Millisecond
	// arrivalTimeout bounds the wait for a message that the broker has counted.
	arrivalTimeout = 30 * time.Second
)

// Lot is the parking queue of one sharded queue.
type Lot struct {
	Dialer *broker.Dialer
	VHost  *engine.VHost
	// Queue is the name that apps use.
	Queue string
}

// Pick chooses messages. The zero value takes them all.
type Pick struct {
	// Key is nil for any key.
	Key *string
	// Number is a place in the parking queue, from 1, or 0 for any.
	Number int
	// Limit is 0 for none.
	Limit int
	// Undecodable takes only the stream records that are no messages.
	Undecodable bool
}

func (p Pick) takes(e *Entry) bool {
	return (p.Key == nil || *p.Key == e.Key) && (p.Number == 0 || p.Number == e.Number) && (!p.Undecodable || e.Undecodable != "")
}

// Outcome counts what a command did.
type Outcome struct {
	// Parked is how many messages there were at the start.
	Parked int `json:"parked"`
	// Done were listed, replayed or removed.
	Done int `json:"done"`
	// Undecodable were picked for a replay, and stay parked.
	Undecodable int `json:"undecodable,omitempty"`
	// Unreached lie behind a full Window of messages that stay.
	Unreached int `json:"unreached,omitempty"`
}

// reader takes the messages that were parked when it opened, and no later ones,
// so a replay ends even when they fail again. What it does not ack stays.
type reader struct {
	conn     *amqpconn.Conn
	channel  *amqpconn.Channel
	arrivals chan backend.Delivery
	closing  chan struct{}

	pick                Pick
	seen, picked, acked int
	Outcome
}

// count waits for the parking queue to have no other reader.
func (l Lot) count(ctx context.Context) (int, error) {
	for deadline := time.Now().Add(rivalPatience); time.Now().Before(deadline); time.Sleep(rivalPoll) {
		counts, err := l.VHost.Topology().Count(ctx, []string{layout.ParkingQueue(l.Queue)})
		switch {
		case errors.Is(err, backend.ErrGone) && l.VHost.Queue(l.Queue) == nil:
			return 0, fmt.Errorf("%q in vhost %q: %w, and nothing is parked for it", l.Queue, l.VHost.Name(), layout.ErrNoQueue)
		case errors.Is(err, backend.ErrGone):
			return 0, nil
		case err != nil:
			return 0, err
		case counts[0].Consumers == 0:
			return counts[0].Messages, nil
		}
	}
	return 0, fmt.Errorf("something else is reading %q; try again when it has ended", layout.ParkingQueue(l.Queue))
}

// read runs work, and returns once the broker has all of its acks.
func (l Lot) read(ctx context.Context, pick Pick, work func(*reader) error) (Outcome, error) {
	r := &reader{pick: pick, arrivals: make(chan backend.Delivery), closing: make(chan struct{})}
	var err error
	if r.Parked, err = l.count(ctx); err != nil || r.Parked == 0 {
		return r.Outcome, err
	}
	if r.conn, err = amqpconn.Dial(ctx, l.Dialer, amqpconn.Options{VHost: l.VHost.Name(), Role: "parked messages"}); err != nil {
		return r.Outcome, err
	}
	defer r.conn.Close()
	if r.channel, err = r.conn.Open(amqpconn.Handler{Deliver: r.arrive}); err != nil {
		return r.Outcome, err
	}
	r.channel.Cast(&wire.BasicQos{PrefetchCount: Window})
	r.channel.Cast(&wire.BasicConsume{Queue: layout.ParkingQueue(l.Queue)})
	r.conn.Flush()
	err = work(r)
	close(r.closing)
	if r.acked > 0 {
		err = cmp.Or(err, r.channel.FlushAcks(layout.ParkingQueue(l.Queue)))
	}
	return r.Outcome, cmp.Or(err, r.channel.Close())
}

func (r *reader) arrive(tag uint64, _ bool, m wire.Message) {
	select {
	case r.arrivals <- backend.Delivery{Message: m, ID: tag}:
	case <-r.closing:
	}
}

func (r *reader) satisfied() bool {
	return r.seen == r.Parked || r.picked > 0 && (r.picked == r.pick.Limit || r.pick.Number > 0)
}

// next returns the next picked message. It is nil at the end, and also while
// the window is full.
func (r *reader) next(ctx context.Context) (*Entry, error) {
	for r.Unreached = 0; !r.satisfied(); {
		if r.seen-r.acked == Window {
			r.Unreached = r.Parked - r.seen
			break
		}
		select {
		case d := <-r.arrivals:
			r.seen++
			if e := newEntry(r.seen, d); r.pick.takes(e) {
				r.picked++
				return e, nil
			}
		case <-r.channel.Done():
			return nil, r.channel.Err()
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(arrivalTimeout):
			return nil, fmt.Errorf("only %d of %d parked messages arrived; something else may be reading them", r.seen, r.Parked)
		}
	}
	return nil, nil
}

func (r *reader) remove(e *Entry) {
	r.channel.Settle([]wire.Settle{{Method: wire.BasicAckID, Tag: e.delivery.ID}})
	r.acked++
	r.Done++
}

func (r *reader) each(ctx context.Context, visit func(*Entry)) error {
	for {
		e, err := r.next(ctx)
		if e == nil {
			return err
		}
		visit(e)
	}
}

// List shows visit the picked messages, oldest first, and leaves them as they are.
func (l Lot) List(ctx context.Context, pick Pick, visit func(*Entry)) (Outcome, error) {
	return l.read(ctx, pick, func(r *reader) error {
		return r.each(ctx, func(e *Entry) {
			r.Done++
			visit(e)
		})
	})
}

// Purge removes the picked messages for good.
func (l Lot) Purge(ctx context.Context, pick Pick) (Outcome, error) {
	return l.read(ctx, pick, func(r *reader) error { return r.each(ctx, r.remove) })
}
