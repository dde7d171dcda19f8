package parking

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// rivalPatience lets the broker notice that the last command has ended.
	rivalPatience = 5 * time.Second

	copyMessages = 100
	copyBytes    = 8 << 20
)

// Editor is a Reader that can remove messages. A lot has one at a time.
type Editor struct{ Reader }

// Edit takes the lot's lock, which the connection holds until it ends.
func (l Lot) Edit(ctx context.Context, connection *rabbit.Connection) (*Editor, error) {
	name := lockName(l.Queue)
	err := wait.Retry(ctx, wait.Backoff{First: poll}, rivalPatience, func() (bool, error) {
		channel, err := connection.Channel()
		if err == nil {
			err = channel.Hold(name, func([]byte) {}, func() {})
		}
		return errors.Is(err, rabbit.ErrLocked), err
	})
	if errors.Is(err, rabbit.ErrLocked) {
		return nil, fmt.Errorf("another command holds %q; try again when it has ended", name)
	}
	if err != nil {
		return nil, err
	}
	// The command before this one may have ended a turn.
	if err := l.append(ctx, layout.Ping()); err != nil {
		return nil, err
	}
	e := &Editor{Reader{lot: l, connection: connection, locked: true}}
	return e, e.survey(ctx)
}

func (l Lot) append(ctx context.Context, r layout.Record) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return l.Log.Append(ctx, r)
}

// Remove takes messages out of the lot. Their bytes stay until Tidy.
func (e *Editor) Remove(ctx context.Context, ids []ID) error {
	if len(ids) == 0 {
		return nil
	}
	err := e.lot.writeSoon(ctx, e.turn, newRemoval(ids))
	if err == nil {
		e.index.remove(ids)
	}
	return err
}

// Tidy frees the disk once removed messages take as much as those that stay,
// and ends the reading. It is safe to interrupt at any step.
func (e *Editor) Tidy(ctx context.Context) error {
	if e.exists[e.turn-1] {
		if err := e.dropOlderStream(ctx); err != nil {
			return err
		}
		if err := e.survey(ctx); err != nil {
			return err
		}
	}
	if !e.index.wasteful() {
		return nil
	}
	if len(e.index.parked()) > 0 {
		// Sidecars must not be sent to a stream that the vhost has no room for.
		if err := e.lot.writeSoon(ctx, e.turn+1, newPing()); err != nil {
			return err
		}
	}
	if err := e.lot.append(ctx, turnRecord(e.lot.Queue, e.turn+1)); err != nil {
		return err
	}
	if err := e.survey(ctx); err != nil {
		return err
	}
	return e.dropOlderStream(ctx)
}

// dropOlderStream needs a survey that began after that stream's turn had ended.
func (e *Editor) dropOlderStream(ctx context.Context) error {
	for rest := e.index.lackingIn(e.turn); len(rest) > 0; {
		var batch []record
		for size := 0; len(rest) > 0 && len(batch) < copyMessages && size < copyBytes; rest = rest[1:] {
			found, err := e.fetch(ctx, rest[0])
			if err != nil {
				return err
			}
			found.kind = kindEarly
			batch, size = append(batch, found), size+found.Size()
		}
		if err := e.lot.writeSoon(ctx, e.turn, batch...); err != nil {
			return err
		}
	}
	// The delete uses the connection that holds the lock, so a command that has lost the lock cannot make it.
	return e.connection.Do(func(channel *rabbit.Channel) error { return channel.DeleteQueue(StreamName(e.lot.Queue, e.turn-1)) })
}
