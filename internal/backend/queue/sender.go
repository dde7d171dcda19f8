package queue

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
)

// sender publishes in order, on one channel at a time. It replaces a channel that
// has ended only after the confirmers have heard which messages failed with it.
type sender struct {
	publisher *Publisher
	closed    atomic.Bool
	current   atomic.Pointer[confirmChannel]
	opening   sync.Mutex
}

// publish copies a mandatory message into the next batch; see Publisher.Flush. It blocks
// to connect, and while the budget is spent. With an error the confirmer is not
// called. Otherwise it gets nil, backend.ErrNacked, backend.ErrUnroutable, backend.ErrGone for
// a missing exchange, or the reason for which the channel ended.
func (s *sender) publish(ctx context.Context, exchange string, m *wire.Message, to backend.Confirmer, token uint64) error {
	if err := s.publisher.awaitRoom(ctx); err != nil {
		return err
	}
	return s.send(ctx, exchange, m, to, token)
}

// send is publish without the wait for room in the memory budget.
func (s *sender) send(ctx context.Context, exchange string, m *wire.Message, to backend.Confirmer, token uint64) error {
	for {
		current := s.current.Load()
		if current != nil {
			err := current.publish(exchange, m, to, token)
			if err == nil || errors.Is(err, ErrUnfit) {
				return err
			}
			select {
			case <-current.failed:
			case <-ctx.Done():
				return ctx.Err()
			}
		}
		if err := s.replace(ctx, current); err != nil {
			return err
		}
	}
}

func (s *sender) replace(ctx context.Context, ended *confirmChannel) error {
	if s.closed.Load() {
		return ErrClosed
	}
	conn, err := s.publisher.connect(ctx)
	if err != nil {
		return err
	}
	s.opening.Lock()
	defer s.opening.Unlock()
	if s.closed.Load() || s.current.Load() != ended {
		return nil
	}
	c := &confirmChannel{publisher: s.publisher, failed: make(chan struct{})}
	c.channel, err = conn.Open(amqpconn.Handler{Return: c.returned, Confirm: c.confirmed, BatchEnd: c.report, Closed: c.fail})
	if err != nil {
		return err
	}
	c.channel.Cast(&wire.ConfirmSelect{})
	s.current.Store(c)
	return nil
}

// detach closes the sender's channel, and returns it if there was one.
func (s *sender) detach() *confirmChannel {
	s.opening.Lock()
	defer s.opening.Unlock()
	c := s.current.Swap(nil)
	if c != nil {
		c.channel.Abandon()
	}
	return c
}

// confirmChannel is one channel in confirm mode with its unconfirmed messages.
type confirmChannel struct {
	publisher *Publisher
	channel   *amqpconn.Channel
	failed    chan struct{}
	failOnce  sync.Once

	mu      sync.Mutex
	tracker confirmTracker

	// reporting keeps the calls to confirmers in order, and guards their buffers.
	reporting sync.Mutex
	verdicts  []verdict
	tokens    []uint64
}

func (c *confirmChannel) publish(exchange string, m *wire.Message, to backend.Confirmer, token uint64) error {
	entry := newUnconfirmed(exchange, m, to, token)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.channel.Publish(exchange, m); err != nil {
		return err
	}
	c.publisher.charge(c.tracker.add(entry))
	return nil
}

func (c *confirmChannel) returned(m wire.Message) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tracker.noteReturn(&m)
}

func (c *confirmChannel) confirmed(settle wire.Settle) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.tracker.confirm(settle)
}

// fail ends all that is unconfirmed. The channel must take no more publishes by then.
func (c *confirmChannel) fail(reason error) {
	c.failOnce.Do(func() {
		c.mu.Lock()
		c.tracker.fail(reason)
		c.mu.Unlock()
		c.report()
		close(c.failed)
	})
}

// report makes one call for each run of verdicts that have the same confirmer and outcome.
func (c *confirmChannel) report() {
	c.reporting.Lock()
	defer c.reporting.Unlock()
	var freed int
	c.mu.Lock()
	c.verdicts, freed = c.tracker.collect(c.verdicts)
	c.mu.Unlock()
	c.publisher.charge(-freed)
	for i, v := range c.verdicts {
		c.tokens = append(c.tokens, v.token)
		if i+1 == len(c.verdicts) || !v.like(c.verdicts[i+1]) {
			v.to.Confirmed(c.tokens, v.err)
			c.tokens = c.tokens[:0]
		}
	}
	clear(c.verdicts)
}
