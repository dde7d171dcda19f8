package amqpconn

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/sockopt"
)

// receiver is a connection's reading goroutine.
type receiver struct {
	conn     *Conn
	frames   *wire.Reader
	pause    func(context.Context)
	touched  []*Channel
	gatherer gatherer
}

func (r *receiver) run() {
	c := r.conn
	for c.Err() == nil {
		if err := r.readBatch(); err != nil {
			c.Abort(err)
		}
	}
	c.mu.Lock()
	channels := slices.Collect(maps.Values(c.channels))
	c.mu.Unlock()
	for _, ch := range channels {
		ch.end(c.Err())
	}
}

func (r *receiver) readBatch() error {
	c := r.conn
	if err := r.handleBuffered(); err != nil {
		return err
	}
	if r.gatherer.shouldPause(r.frames.LastRead(), c.age()) {
		sockopt.Gather(c.socket, ampleRead, gatherPause)
	}
	if r.pause != nil {
		c.life.pause()
		r.pause(c.ctx)
		c.life.resume(c.age())
	}
	if err := r.frames.Fill(); err != nil {
		return lost(err)
	}
	if !c.life.noteRead(c.age()) {
		return ErrStale
	}
	return nil
}

func (r *receiver) handleBuffered() error {
	for {
		frame, err := r.frames.Next()
		if err != nil {
			return err
		}
		if frame == nil {
			break
		}
		if err := r.handle(frame); err != nil {
			return err
		}
	}
	for _, ch := range r.touched {
		ch.endBatch()
	}
	clear(r.touched)
	r.touched = r.touched[:0]
	return nil
}

func (r *receiver) handle(frame wire.Frame) error {
	c := r.conn
	if frame.Channel() == 0 {
		return c.handle(frame)
	}
	c.mu.Lock()
	ch := c.channels[frame.Channel()]
	c.mu.Unlock()
	if ch == nil {
		return nil
	}
	if frame.Method() == wire.BasicDeliverID {
		r.gatherer.delivered++
	}
	if !ch.touched {
		ch.touched = true
		r.touched = append(r.touched, ch)
	}
	if frame.Type() != wire.FrameMethod || ch.content.expected != 0 {
		return ch.handleContent(frame)
	}
	return ch.handleMethod(frame)
}

func (c *Conn) handle(frame wire.Frame) error {
	switch frame.Method() {
	case wire.ConnectionBlockedID, wire.ConnectionUnblockedID:
		c.blocked.Store(frame.Method() == wire.ConnectionBlockedID)
	case wire.ConnectionCloseOKID:
		return ErrClosed
	case wire.ConnectionCloseID:
		reason := closeReason(frame)
		c.life.stale.Store(true)
		// The deadline also frees a write that is stuck ahead of this one.
		_ = c.socket.SetWriteDeadline(time.Now().Add(goodbyeLimit))
		_, _ = c.socket.Write(wire.AppendMethod(nil, 0, wire.ConnectionCloseOKID))
		return reason
	}
	return nil
}

func (ch *Channel) handleMethod(frame wire.Frame) error {
	switch frame.Method() {
	case wire.BasicDeliverID, wire.BasicReturnID:
		return ch.content.begin(frame)
	case wire.BasicAckID, wire.BasicNackID:
		settle, err := wire.ParseSettle(frame)
		if err == nil && ch.handler.Confirm != nil {
			ch.handler.Confirm(settle)
		}
		return err
	case wire.BasicCancelID:
		if ch.handler.Cancel != nil {
			ch.handler.Cancel()
		}
	case wire.BasicCreditOKID:
		// It comes from the queue, out of turn with the channel's own replies.
		if ch.handler.Credited != nil {
			ch.handler.Credited()
		}
	case wire.ChannelCloseID:
		var closing wire.ChannelClose
		if err := wire.Decode(frame, &closing); err != nil {
			return err
		}
		ch.refused(&closing.Reason)
	case wire.ChannelCloseOKID:
		ch.end(errChannelClosed)
	default:
		return ch.answer(frame)
	}
	return nil
}

func (ch *Channel) handleContent(frame wire.Frame) error {
	complete, err := ch.content.add(frame)
	if !complete {
		return err
	}
	switch m := ch.content.take(); {
	case ch.content.returned && ch.handler.Return != nil:
		ch.handler.Return(m)
	case !ch.content.returned && ch.handler.Deliver != nil:
		ch.handler.Deliver(ch.content.tag, ch.content.redelivered, m)
	}
	return nil
}
