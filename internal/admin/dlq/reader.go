// Package dlq lists, replays and removes a queue's parked messages.
package dlq

import (
	"cmp"
	"context"
	"fmt"

	"github.com/shardproxy/shardproxy/internal/control"

	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/parking"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

// A batch is what an interrupted replay can send twice.
const (
	batchMessages = 1000
	batchBytes    = 8 << 20
)

// Lot is the parked messages of one sharded queue.
type Lot struct {
	Dialer *rabbit.Dialer
	VHost  *control.VHost
	// Queue is the name that apps use.
	Queue string
}

// Pick chooses messages. The zero value takes them all.
type Pick struct {
	// Key is nil for any key.
	Key *string
	// Number is a place in the list, from 1, or 0 for any.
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
}

// reader picks from the messages that were parked when it opened, so a replay
// ends even when they fail again.
type reader struct {
	store      parking.Lot
	connection *rabbit.Connection
	messages   *parking.Reader

	pick         Pick
	seen, picked int
	Outcome
}

// read runs work once all parked messages are in the lot's streams.
func (l Lot) read(ctx context.Context, pick Pick, work func(*reader) error) (Outcome, error) {
	publisher := queuebackend.NewPublisher(l.Dialer, l.VHost.Name, budget.New(batchBytes).Account())
	defer publisher.Close()
	r := &reader{pick: pick, store: parking.Lot{Queue: l.Queue, Log: l.VHost.Log, Topology: l.VHost.Topology, Publisher: publisher}}
	err := l.emptyQuorumQueue(ctx, r.store)
	if err != nil {
		return r.Outcome, err
	}
	r.connection, err = l.Dialer.Connect(ctx, l.VHost.Name, "parked messages")
	if err != nil {
		return r.Outcome, err
	}
	defer r.connection.Shutdown()
	err = work(r)
	if err == nil && r.Parked == 0 && l.VHost.Queue(l.Queue) == nil {
		err = fmt.Errorf("%q in vhost %q: %w, and nothing is parked for it", l.Queue, l.VHost.Name, layout.ErrNoQueue)
	}
	return r.Outcome, err
}

func (r *reader) satisfied() bool {
	return r.picked > 0 && (r.picked == r.pick.Limit || r.pick.Number > 0)
}

// next returns the next picked message, or nil at the end.
func (r *reader) next(ctx context.Context) (*Entry, error) {
	for !r.satisfied() {
		id, m, err := r.messages.Next(ctx)
		if m == nil {
			return nil, err
		}
		r.seen++
		if e := newEntry(r.seen, id, *m); r.pick.takes(e) {
			r.picked++
			return e, nil
		}
	}
	return nil, nil
}

func (r *reader) nextBatch(ctx context.Context, decodableOnly bool) ([]*Entry, error) {
	var batch []*Entry
	for size := 0; len(batch) < batchMessages && size < batchBytes; {
		e, err := r.next(ctx)
		if e == nil {
			return batch, err
		}
		if decodableOnly && e.Undecodable != "" {
			r.picked--
			r.Undecodable++
			continue
		}
		batch, size = append(batch, e), size+e.message.Size()
	}
	return batch, nil
}

// disposal deals with a batch, and reports each message that may now be removed.
type disposal func(batch []*Entry, done func(*Entry)) error

// removeEach removes the picked messages batch by batch, then frees their disk.
func (r *reader) removeEach(ctx context.Context, decodableOnly bool, dispose disposal) error {
	editor, err := r.store.Edit(ctx, r.connection)
	if err != nil {
		return err
	}
	r.messages, r.Parked = &editor.Reader, editor.Len()
	for {
		batch, err := r.nextBatch(ctx, decodableOnly)
		if err != nil {
			return err
		}
		if len(batch) == 0 {
			break
		}
		var done []parking.ID
		failure := dispose(batch, func(e *Entry) { done = append(done, e.id) })
		// An interrupt must not leave parked what has been sent.
		err = editor.Remove(context.WithoutCancel(ctx), done)
		if err == nil {
			r.Done += len(done)
		}
		if err := cmp.Or(failure, err); err != nil {
			return err
		}
	}
	if err := editor.Tidy(ctx); err != nil {
		return fmt.Errorf("freeing the disk, which the next replay or purge tries again: %w", err)
	}
	return nil
}

// List shows visit the picked messages, oldest first, and leaves them as they are.
func (l Lot) List(ctx context.Context, pick Pick, visit func(*Entry)) (Outcome, error) {
	return l.read(ctx, pick, func(r *reader) (err error) {
		r.messages, err = r.store.Read(ctx, r.connection)
		if err != nil {
			return err
		}
		r.Parked = r.messages.Len()
		for {
			e, err := r.next(ctx)
			if e == nil {
				return err
			}
			r.Done++
			visit(e)
		}
	})
}

// Purge removes the picked messages for good.
func (l Lot) Purge(ctx context.Context, pick Pick) (Outcome, error) {
	return l.read(ctx, pick, func(r *reader) error {
		return r.removeEach(ctx, false, func(batch []*Entry, done func(*Entry)) error {
			for _, e := range batch {
				done(e)
			}
			return nil
		})
	})
}
