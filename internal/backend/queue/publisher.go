package queue

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// maxWaitingCalls limits the channels of PublishAll; more callers wait.
const maxWaitingCalls = 32

// Publisher publishes with confirms on one connection, which it opens on
// demand. It is safe for concurrent use. Each Writer and each call of
// PublishAll have their own channel, so order holds within each of them,
// and a refusal that closes one channel fails nothing on the others.
type Publisher struct {
	dialer  *rabbit.Dialer
	vhost   string
	account *budget.Account
	ctx     context.Context
	cancel  context.CancelCauseFunc

	// marks sends the marks of all readers.
	marks *sender
	// idle holds the senders that no call of PublishAll is using.
	idle chan *sender

	connecting *semaphore.Weighted
	conn       atomic.Pointer[amqpconn.Conn]

	mu   sync.Mutex
	held int
	// drained ends when held reaches zero. It exists while somebody waits.
	drained      context.Context
	endOfDrained context.CancelFunc
}

// NewPublisher charges unconfirmed messages to account.
func NewPublisher(dialer *rabbit.Dialer, vhost string, account *budget.Account) *Publisher {
	p := &Publisher{
		dialer: dialer, vhost: vhost, account: account,
		idle: make(chan *sender, maxWaitingCalls), connecting: semaphore.NewWeighted(1),
	}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	p.marks = &sender{publisher: p}
	for range maxWaitingCalls {
		p.idle <- &sender{publisher: p}
	}
	return p
}

// PublishAndWait returns the outcome of one publish.
func (p *Publisher) PublishAndWait(ctx context.Context, exchange string, m *wire.Message) error {
	return p.PublishAll(ctx, exchange, []wire.Message{*m})[0]
}

// probe publishes an empty message. It has no TTL, since a broker policy could dead-letter it to the user's queue.
func (p *Publisher) probe(ctx context.Context, queue string) error {
	var properties wire.Properties
	return p.PublishAndWait(ctx, "", &wire.Message{RoutingKey: queue, Properties: properties.Append(nil)})
}

// PublishAll sends messages in order, and returns the outcome of each.
func (p *Publisher) PublishAll(ctx context.Context, exchange string, messages []wire.Message) []error {
	var own *sender
	select {
	case own = <-p.idle:
	case <-ctx.Done():
		return slices.Repeat([]error{ctx.Err()}, len(messages))
	}
	defer func() { p.idle <- own }()
	results := make([]outcome, len(messages))
	var failure error
	for i := range messages {
		results[i] = make(outcome, 1)
		err := failure
		if err == nil {
			err = own.publish(ctx, exchange, &messages[i], results[i], 0)
		}
		if err != nil {
			results[i] <- err
		}
		if !errors.Is(err, ErrUnfit) {
			failure = err
		}
	}
	p.Flush()
	verdicts := make([]error, len(messages))
	for i, result := range results {
		select {
		case verdicts[i] = <-result:
		case <-ctx.Done():
			own.detach()
			verdicts[i] = ctx.Err()
		}
	}
	return verdicts
}

// outcome is the confirmer of a single message.
type outcome chan error

func (o outcome) Confirmed(_ []uint64, err error) { o <- err }

// Flush starts sending what was published, without blocking.
func (p *Publisher) Flush() {
	if conn := p.conn.Load(); conn != nil {
		conn.Flush()
	}
}

// Blocked reports whether an alarm holds up publishes. The broker tells only a
// connection that has published during the alarm.
func (p *Publisher) Blocked() bool {
	conn := p.conn.Load()
	return conn != nil && conn.Blocked()
}

// Close fails what is unconfirmed, also in the writers.
func (p *Publisher) Close() {
	p.cancel(ErrClosed)
	_ = p.connecting.Acquire(context.Background(), 1)
	defer p.connecting.Release(1)
	if conn := p.conn.Swap(nil); conn != nil {
		conn.Close()
	}
}

func (p *Publisher) connect(ctx context.Context) (*amqpconn.Conn, error) {
	ctx, cancel := wait.Either(ctx, p.ctx)
	defer cancel()
	if p.connecting.Acquire(ctx, 1) != nil {
		return nil, context.Cause(ctx)
	}
	defer p.connecting.Release(1)
	if conn := p.conn.Load(); conn != nil {
		if conn.Err() == nil {
			return conn, nil
		}
		conn.Close()
		p.conn.Store(nil)
	}
	conn, err := amqpconn.Dial(ctx, p.dialer, amqpconn.Options{VHost: p.vhost, Role: "publisher"})
	p.conn.Store(conn)
	return conn, err
}

func (p *Publisher) charge(bytes int) {
	p.account.Add(bytes)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.held += bytes
	if p.held == 0 && p.drained != nil {
		p.endOfDrained()
		p.drained = nil
	}
}

// awaitRoom lets a message pass when nothing is unconfirmed: the account may
// be full of the very messages that wait to be forwarded.
func (p *Publisher) awaitRoom(ctx context.Context) error {
	for !p.account.HasRoom() && ctx.Err() == nil {
		drained := p.whenDrained()
		if drained == nil {
			break
		}
		p.Flush()
		waiting, cancel := wait.Either(ctx, drained)
		p.account.Wait(waiting.Done())
		cancel()
	}
	return ctx.Err()
}

func (p *Publisher) whenDrained() context.Context {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.held > 0 && p.drained == nil {
		p.drained, p.endOfDrained = context.WithCancel(context.Background())
	}
	return p.drained
}

// writer publishes to the exchanges of a generation's shards.
type writer struct {
	sender
	exchanges []string
}

func (w *writer) Write(ctx context.Context, shard int, m *wire.Message, _ *wire.Properties, to backend.Confirmer, token uint64) error {
	return w.publish(ctx, w.exchanges[shard], m, to, token)
}

func (w *writer) Flush() { w.publisher.Flush() }

func (w *writer) Close() {
	w.closed.Store(true)
	if channel := w.detach(); channel != nil {
		channel.fail(ErrClosed)
	}
}
