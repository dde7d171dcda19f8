package controllog

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

const secretSize = 32

// copies returns the states that exist outside the log, the best first: this
// sidecar's own, and the backup's. It fails rather than overlook the only one.
func (l *Log) copies(ctx context.Context, connection *rabbit.Connection) ([]*layout.Fold, error) {
	known := l.known()
	saved, err := readBackup(ctx, connection)
	switch usable := known.State.Founded() && !known.Newer; {
	case usable && saved == nil:
		return []*layout.Fold{known}, nil
	case usable && saved.Supersedes(known):
		return []*layout.Fold{saved}, nil
	case usable:
		return []*layout.Fold{known, saved}, nil
	case err != nil:
		return nil, fmt.Errorf("reading %s: %w", BackupName, err)
	case saved != nil:
		return []*layout.Fold{saved}, nil
	case known.Newer:
		return nil, layout.ErrNewer
	}
	return nil, nil
}

// putBack gives the log what it lacks of a deleted one, or else its secret.
func (l *Log) putBack(ctx context.Context, connection *rabbit.Connection, t *tail) error {
	if t.fold.Newer {
		return nil
	}
	known := l.known()
	var copies []*layout.Fold
	if !t.fold.State.Founded() {
		var err error
		copies, err = l.copies(ctx, connection)
		if err != nil {
			return err
		}
	} else if !known.Newer {
		copies = append(copies, known)
	}
	if slices.ContainsFunc(copies, func(other *layout.Fold) bool { return !t.fold.Covers(other) }) {
		// The copy may be of this very log, and only ahead of what has been read.
		if err := l.appendAndFold(ctx, t, layout.Ping()); err != nil {
			return err
		}
	}
	for _, other := range copies {
		if t.fold.Newer || t.fold.Covers(other) {
			continue
		}
		if wiped, err := isWiped(connection, other.State); err != nil {
			return err
		} else if wiped {
			known = &layout.Fold{State: &layout.State{}}
			continue
		}
		l.options.Logger.Warn("the control log was deleted or replaced; putting its layouts back",
			"vhost", l.options.VHost, "queues", len(other.State.Layouts))
		if err := l.appendAndFold(ctx, t, other.Restoration()); err != nil {
			return err
		}
		l.backup.noteOwnRecord()
	}
	if !t.fold.State.Founded() && !t.fold.Newer {
		secret := make([]byte, secretSize)
		_, _ = rand.Read(secret)
		return l.appendAndFold(ctx, t, layout.Init{Secret: secret})
	}
	if known.State.Founded() && !t.fold.State.SameLog(known.State) {
		// Records that came before the layouts were back were misjudged, so they are sent again.
		clear(t.verdicts)
		l.reportDisplaced(t.fold.State, known.State)
	}
	return nil
}

// isWiped reports whether the shards of every layout went with the log, as when the
// vhost was deleted. Putting those layouts back would bring back deleted queues.
func isWiped(connection *rabbit.Connection, state *layout.State) (bool, error) {
	for _, l := range state.Layouts {
		channel, err := connection.Channel()
		if err != nil {
			return false, err
		}
		_, err = channel.Inspect(l.Generation.ShardName(0))
		channel.Close()
		if !errors.Is(err, rabbit.ErrNoQueue) {
			return false, nil
		}
	}
	return len(state.Layouts) > 0, nil
}

func (l *Log) reportDisplaced(state, known *layout.State) {
	for _, name := range state.Displaced(known) {
		l.options.Logger.Error("a queue got new shards while the control log was gone; nothing reads its earlier ones, so move what they hold",
			"vhost", l.options.VHost, "queue", name, "shards", known.Layouts[name].Generation.ShardNames())
	}
}

// appendAndFold is Append for a log that is not being followed yet.
func (l *Log) appendAndFold(ctx context.Context, t *tail, record layout.Record) error {
	nonce := newNonce()
	err := l.send(ctx, record, nonce)
	for seen := false; err == nil && !seen && !t.fold.Newer; _, seen = t.verdicts[nonce] {
		err = t.advance(ctx)
	}
	return err
}

// standIn serves the best copy in place of a log that an alarm keeps empty, since
// only consumers can end the alarm.
func (l *Log) standIn(ctx context.Context, connection *rabbit.Connection, serve func(*rabbit.Channel) error) error {
	copies, err := l.copies(ctx, connection)
	if err != nil {
		return err
	}
	if len(copies) > 0 {
		l.publish(copies[0], nil)
	}
	l.update(func() { l.standingIn = true })
	channel, err := connection.Channel()
	if err != nil {
		return err
	}
	return serve(channel)
}
