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

// lane is one ordered stream of publishes. It replaces its channel when that
// has ended, but only after the confirmers have heard of it.
type lane struct {
	publisher *Publisher
	closed    atomic.Bool
	current   atomic.Pointer[flight]
	opening   sync.Mutex
}

func (l *lane) publish(ctx context.Context, exchange string, m *wire.Message, to backend.Confirmer, token uint64) error {
	if err := l.publisher.awaitRoom(ctx); err != nil {
		return err
	}
	return l.send(ctx, exchange, m, to, token)
}

// send publishes whatever the budget says.
func (l *lane) send(ctx context.Context, exchange string, m *wire.Message, to backend.Confirmer, token uint64) error {
	for {
		current := l.current.Load()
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
		if err := l.replace(ctx, current); err != nil {
			return err
		}
	}
}

func (l *lane) replace(ctx context.Context, ended *flight) error {
	if l.closed.Load() {
		return ErrClosed
	}
	conn, err := l.publisher.connect(ctx)
	if err != nil {
		return err
	}
	l.opening.Lock()
	defer l.opening.Unlock()
	if l.closed.Load() || l.current.Load() != ended {
		return nil
	}
	f := &flight{publisher: l.publisher, failed: make(chan struct{})}
	f.channel, err = conn.Open(amqpconn.Handler{Return: f.returned, Confirm: f.confirmed, BatchEnd: f.report, Closed: f.fail})
	if err != nil {
		return err
	}
	f.channel.Cast(&wire.ConfirmSelect{})
	l.current.Store(f)
	return nil
}

// detach closes the lane's channel, and returns its flight if it had one.
func (l *lane) detach() *flight {
	l.opening.Lock()
	defer l.opening.Unlock()
	f := l.current.Swap(nil)
	if f != nil {
		f.channel.Abandon()
	}
	return f
}

// flight is one channel in confirm mode with its unconfirmed messages.
type flight struct {
	publisher *Publisher
	channel   *amqpconn.Channel
	failed    chan struct{}
	failOnce  sync.Once

	mu     sync.Mutex
	ledger ledger

	// reporting keeps the calls to confirmers in order, and guards their buffers.
	reporting sync.Mutex
	verdicts  []verdict
	tokens    []uint64
}

func (f *flight) publish(exchange string, m *wire.Message, to backend.Confirmer, token uint64) error {
	entry := newUnconfirmed(exchange, m, to, token)
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.channel.Publish(exchange, m); err != nil {
		return err
	}
	f.publisher.charge(f.ledger.add(entry))
	return nil
}

func (f *flight) returned(m wire.Message) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ledger.noteReturn(&m)
}

func (f *flight) confirmed(settle wire.Settle) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.ledger.confirm(settle)
}

// fail needs a channel that takes no more publishes.
func (f *flight) fail(reason error) {
	f.failOnce.Do(func() {
		f.mu.Lock()
		f.ledger.fail(reason)
		f.mu.Unlock()
		f.report()
		close(f.failed)
	})
}

// report makes one call for each run of verdicts that are alike.
func (f *flight) report() {
	f.reporting.Lock()
	defer f.reporting.Unlock()
	var freed int
	f.mu.Lock()
	f.verdicts, freed = f.ledger.collect(f.verdicts)
	f.mu.Unlock()
	f.publisher.charge(-freed)
	for i, v := range f.verdicts {
		f.tokens = append(f.tokens, v.token)
		if i+1 == len(f.verdicts) || !v.like(f.verdicts[i+1]) {
			v.to.Confirmed(f.tokens, v.err)
			f.tokens = f.tokens[:0]
		}
	}
	clear(f.verdicts)
}
