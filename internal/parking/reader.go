package parking

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpstream"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// readAhead is small because messages can be large.
	readAhead = 32
	// A stream that was just declared has no replica to read for a moment.
	replicaPatience = 2 * time.Second
	poll            = 100 * time.Millisecond
)

var errMoved = errors.New("the parked messages changed while they were read; try again")

// Reader takes the messages that were parked when it opened, and no later ones.
type Reader struct {
	lot        Lot
	connection *rabbit.Connection
	// locked says that no other command removes or moves messages meanwhile.
	locked bool

	turn  int
	index index
	// exists says which turns had a stream.
	exists map[int]bool
	total  int
	unread []place

	cursor *amqpstream.Cursor
	// last is what the cursor gave last.
	last place
}

// Read changes nothing on the broker. The reader ends with the connection.
func (l Lot) Read(ctx context.Context, connection *rabbit.Connection) (*Reader, error) {
	r := &Reader{lot: l, connection: connection}
	return r, r.survey(ctx)
}

// Len is how many messages were parked.
func (r *Reader) Len() int { return r.total }

// survey indexes both streams, the older first, since copies go from there to the newer.
func (r *Reader) survey(ctx context.Context) error {
	r.turn, r.index, r.exists = r.lot.turn(), index{}, map[int]bool{}
	for _, turn := range []int{r.turn - 1, r.turn} {
		err := r.scan(ctx, turn)
		r.exists[turn] = !errors.Is(err, rabbit.ErrNoQueue)
		if err != nil && r.exists[turn] {
			return fmt.Errorf("reading %q: %w", StreamName(r.lot.Queue, turn), err)
		}
	}
	r.unread = r.index.parked()
	r.total = len(r.unread)
	if err := r.lot.Log.Sync(ctx); err != nil || r.lot.turn() == r.turn {
		return err
	}
	return errMoved
}

func (r *Reader) scan(ctx context.Context, turn int) error {
	if err := r.seek(ctx, turn, 0); err != nil {
		return err
	}
	isLast, err := r.findEnd(ctx, turn)
	if errors.Is(err, amqpstream.ErrEmpty) {
		return nil
	} else if err != nil {
		return err
	}
	// A consumer that started on an empty stream can miss its first message.
	if err := r.seek(ctx, turn, 0); err != nil {
		return err
	}
	for {
		found, err := r.step(ctx)
		if err != nil {
			return err
		}
		r.index.add(turn, r.last.offset, &found)
		if isLast(&found) {
			return nil
		}
	}
}

// findEnd appends a ping for a reader that will remove messages, since a replica that lags may
// hide some. A reader that only lists them appends nothing, so that it works during an alarm.
func (r *Reader) findEnd(ctx context.Context, turn int) (isLast func(*record) bool, err error) {
	if r.locked {
		ping := newPing()
		return func(found *record) bool { return found.id == ping.id }, r.lot.writeSoon(ctx, turn, ping)
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	last, err := amqpstream.LastOrEmpty(ctx, r.connection, StreamName(r.lot.Queue, turn))
	return func(*record) bool { return r.last.offset >= last.Offset }, err
}

func (r *Reader) seek(ctx context.Context, turn int, offset int64) error {
	if r.cursor != nil {
		r.cursor.Close()
	}
	r.last = place{turn: turn, offset: offset - 1}
	return wait.Retry(ctx, wait.Backoff{First: poll}, replicaPatience, func() (again bool, err error) {
		r.cursor, err = amqpstream.Open(r.connection, StreamName(r.lot.Queue, turn), offset, readAhead)
		return errors.Is(err, rabbit.ErrPrecondition), err
	})
}

func (r *Reader) step(ctx context.Context) (record, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	m, err := r.cursor.Next(ctx)
	if err != nil {
		return record{}, err
	}
	r.last.offset = m.Offset
	return decode(m)
}

func (r *Reader) fetch(ctx context.Context, p place) (found record, err error) {
	if r.cursor == nil || r.last.turn != p.turn || r.last.offset >= p.offset {
		err = r.seek(ctx, p.turn, p.offset)
	}
	for err == nil && r.last.offset < p.offset {
		found, err = r.step(ctx)
	}
	if errors.Is(err, rabbit.ErrNoQueue) || err == nil && found.id != p.id {
		err = errMoved
	}
	return found, err
}

// Next returns the next message, the oldest first, and nil at the end.
func (r *Reader) Next(ctx context.Context) (ID, *wire.Message, error) {
	if len(r.unread) == 0 {
		return ID{}, nil, nil
	}
	found, err := r.fetch(ctx, r.unread[0])
	if err != nil {
		return ID{}, nil, err
	}
	r.unread = r.unread[1:]
	return found.id, &found.Message, nil
}
