package queue

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// A reader's end is bounded, and it is reached without dropping the connection, which other queues share.
const (
	closeLimit = 10 * time.Second
	// hastyCloseLimit applies once the source has closed.
	hastyCloseLimit = time.Second
)

var errCloseTimedOut = fmt.Errorf("the broker did not close a reader within %s", closeLimit)

func (r *reader) run() {
	err := r.useLink()
	r.endLife(err)
	r.source.readers.Add(-1)
	if errors.Is(err, errReleased) {
		err = nil
	}
	r.telling.Lock()
	defer r.telling.Unlock()
	r.sink.Closed(markGone(err))
}

// useLink returns errReleased after a clean end.
func (r *reader) useLink() error {
	s, channels := r.source, r.source.channelsPerReader()
	l, err := s.join(r.ctx, r.linkKey(), channels)
	if err != nil {
		return err
	}
	defer s.links.leave(l)
	defer context.AfterFunc(l.ctx, func() { r.endLife(context.Cause(l.ctx)) })()
	r.link = l
	r.conn.Store(l.conn)
	ended := make(chan error, 1)
	go func() {
		err := r.hold()
		s.links.free(l, channels)
		r.stop(err)
		ended <- err
	}()
	select {
	case <-r.spent:
		// All that the reader has passed on is settled, so what it has shed can be read again.
		if s.Account.Wait(r.ctx.Done()) {
			r.stop(errShed)
		}
	case <-r.ctx.Done():
	}
	l.intake.hurry(1)
	defer l.intake.hurry(-1)
	err = r.awaitEnd(ended)
	r.judgeQueue(err)
	return err
}

func (r *reader) linkKey() linkKey {
	switch {
	case r.history.suspect.Load():
		return linkKey{role: suspectRole}
	case r.source.overflowed.Load():
		return linkKey{role: pausingRole, pauser: r.source}
	}
	return linkKey{role: r.source.role}
}

// awaitEnd gives up on a channel that does not answer. The reader's goroutine then goes on
// alone until the broker answers or the link ends, and keeps its place and its fence until then.
func (r *reader) awaitEnd(ended <-chan error) error {
	limit, sourceClosed, reason := time.After(closeLimit), r.source.ctx.Done(), errCloseTimedOut
	for {
		select {
		case err := <-ended:
			return err
		case <-sourceClosed:
			limit, sourceClosed, reason = time.After(hastyCloseLimit), nil, ErrClosed
		case <-limit:
			r.mu.Lock()
			defer r.mu.Unlock()
			if r.channel != nil {
				r.channel.Abandon()
			}
			return reason
		}
	}
}

// judgeQueue keeps a queue away from the others' connections while it fails. The broker
// answers a consume on a quorum queue that has no leader by closing the connection.
func (r *reader) judgeQueue(err error) {
	r.telling.Lock()
	subscribed := r.subscribed
	r.telling.Unlock()
	switch {
	case errors.Is(err, errCloseTimedOut), wire.HasCode(err, wire.InternalError) && (rabbit.IsAbout(err, r.queue) || !subscribed):
		r.history.suspect.Store(true)
	case r.receivedSoFar() > 0:
		r.history.suspect.Store(false)
	}
}
