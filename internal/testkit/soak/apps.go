package soak

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	// keys is enough to reach every shard.
	keys           = 48
	reconnectDelay = 250 * time.Millisecond
	burstInterval  = 250 * time.Millisecond
	window         = 500
	// outsiderShare is the part of a sidecar's traffic that an app with none sends.
	outsiderShare = 0.2
)

// app is one life of an app's connection. It tells the number that it has in the history.
type app func(ctx context.Context, connection *amqp.Connection, tell func(id int)) error

// startApps gives each queue a publisher and a consumer on every sidecar, and a
// publisher with no sidecar. Each of the results stops some, and waits for them.
func (p *pool) startApps() (stopPublishers, stopConsumers func()) {
	publishers, consumers := p.newApps(), p.newApps()
	for _, q := range p.queues {
		// Apps that start together would race to seed the queue, which other tests cover.
		connection := rig.Dial(p.t, p.members[0].appURL)
		rig.Check(p.t, "declare "+q.name, q.declare(connection))
		rig.Check(p.t, "close", connection.Close())
	}
	for _, q := range p.queues {
		share := p.rateOf(q.name) / (sidecars + outsiderShare)
		for i, m := range p.members {
			mode := traffic.Confirms
			if i == sidecars-1 {
				mode = traffic.Transactions
			}
			publishers.keep(fmt.Sprintf("publisher of %s on %s", q.name, m.Name), []string{m.appURL}, q.publisher(mode, share))
			consumers.keep(fmt.Sprintf("consumer of %s on %s", q.name, m.Name), []string{m.appURL}, q.consume)
		}
		publishers.keep("outside publisher of "+q.name, p.cluster.URLs(p.vhost), q.publisher(traffic.Confirms, share*outsiderShare))
	}
	consumers.keep("reader of dead letters", p.cluster.URLs(p.vhost), p.readDeadLetters)
	return publishers.stop, consumers.stop
}

// apps are those that stop together.
type apps struct {
	pool   *pool
	ctx    context.Context
	cancel context.CancelFunc
	ended  []chan struct{}
}

func (p *pool) newApps() *apps {
	a := &apps{pool: p}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	p.t.Cleanup(a.cancel)
	return a
}

func (a *apps) stop() {
	a.cancel()
	for _, ended := range a.ended {
		select {
		case <-ended:
		case <-time.After(2 * rig.Patience):
			a.pool.t.Fatalf("an app still waits for a reply, long after the last fault")
		}
	}
}

// keep runs an app, and connects it again after each failure.
func (a *apps) keep(name string, urls []string, run app) {
	ended := make(chan struct{})
	a.ended = append(a.ended, ended)
	go func() {
		defer close(ended)
		for life := 0; a.ctx.Err() == nil; life++ {
			err := a.pool.connected(a.ctx, name, urls[life%len(urls)], run)
			if errors.Is(err, traffic.ErrStalled) {
				a.pool.journal.breach("%s got no ack, nack or close", name)
			}
			pause(a.ctx, reconnectDelay)
		}
	}()
}

func (p *pool) connected(ctx context.Context, name, url string, run app) (err error) {
	defer func() {
		if err != nil {
			p.journal.note("%s: %v", name, err)
		}
	}()
	connection, err := amqp.Dial(url)
	if err != nil {
		return err
	}
	defer func() { _ = connection.CloseDeadline(time.Now().Add(time.Second)) }()
	closed := connection.NotifyClose(make(chan *amqp.Error, 1))
	tell := func(id int) { p.journal.note("%s is number %d", name, id) }
	if err = run(ctx, connection, tell); err != nil && connection.IsClosed() {
		return fmt.Errorf("%w: %s", err, fmt.Sprint(<-closed))
	}
	return err
}

func pause(ctx context.Context, duration time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(duration):
		return true
	}
}

func (q *queue) declare(connection *amqp.Connection) error {
	channel, err := connection.Channel()
	if err != nil {
		return err
	}
	if _, err := channel.QueueDeclare(q.name, true, false, false, false, amqp.Table{"x-queue-type": q.kind}); err != nil {
		return err
	}
	if exchange := q.target.Exchange; exchange != "" {
		if err := channel.QueueBind(q.name, "*", exchange, false, nil); err != nil {
			return err
		}
	}
	return channel.Close()
}

func (q *queue) consume(ctx context.Context, connection *amqp.Connection, tell func(int)) error {
	if err := q.declare(connection); err != nil {
		return err
	}
	consumer, err := q.history.OpenConsumer(connection, q.consumer)
	if err != nil {
		return err
	}
	defer consumer.Disown()
	tell(consumer.ID())
	select {
	case <-ctx.Done():
		return nil
	case <-consumer.Done():
		return errors.New("the consumer was ended")
	}
}

// publisher keeps to an average rate, at up to twice that after a stall. It leaves out what would add to a large backlog.
func (q *queue) publisher(mode traffic.Mode, perSecond float64) app {
	began, sent := time.Now(), 0
	return func(ctx context.Context, connection *amqp.Connection, tell func(int)) error {
		options := q.target
		options.Mode, options.Window = mode, window
		publisher, err := q.history.OpenPublisher(connection, options)
		if err != nil {
			return err
		}
		tell(publisher.ID())
		for pause(ctx, burstInterval/2+rand.N(burstInterval)) {
			burst := min(int(time.Since(began).Seconds()*perSecond)-sent, int(2*burstInterval.Seconds()*perSecond)+1)
			sent += burst
			if q.history.Counts().Missing > q.maxBacklog {
				continue
			}
			if err = publisher.Send(burst); err == nil && mode == traffic.Transactions {
				err = publisher.Flush()
			}
			if err != nil {
				return err
			}
		}
		return publisher.Flush()
	}
}

// probe has one message of each key confirmed.
func (q *queue) probe(_ context.Context, connection *amqp.Connection, tell func(int)) error {
	_, err := q.publishAll(connection, tell, q.target, keys)
	return err
}

// publishAll fails unless each of its messages is confirmed.
func (q *queue) publishAll(connection *amqp.Connection, tell func(int), options traffic.PublisherOptions, count int) (*traffic.Publisher, error) {
	publisher, err := q.history.OpenPublisher(connection, options)
	if err != nil {
		return nil, err
	}
	tell(publisher.ID())
	answers := publisher.Channel.NotifyPublish(make(chan amqp.Confirmation, count))
	if err := publisher.Send(count); err != nil {
		return nil, err
	}
	for range count {
		if answer := <-answers; !answer.Ack {
			return nil, errors.New("a message was not confirmed")
		}
	}
	return publisher, publisher.Flush()
}

// insist runs an app through a member until it succeeds, and reports whether that was in time.
func (p *pool) insist(ctx context.Context, name string, m *member, run app) bool {
	succeeded := make(chan struct{})
	// The app may wait for a reply that never comes.
	go func() {
		for again := true; again; again = pause(ctx, reconnectDelay) {
			if p.connected(ctx, name+" on "+m.Name, m.appURL, run) == nil {
				close(succeeded)
				return
			}
		}
	}()
	select {
	case <-succeeded:
		return true
	case <-ctx.Done():
		return false
	}
}
