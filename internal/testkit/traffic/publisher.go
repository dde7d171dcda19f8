package traffic

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"strconv"
	"sync"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
)

// KeyHeader carries each message's key. A policy can use "header:key" or
// "json:key", and with an exchange also "routing-key".
const KeyHeader = "key"

// Mode is how a publisher learns that a message has arrived.
type Mode int

// The modes. A commit counts as a confirm.
const (
	Confirms Mode = iota
	NoConfirms
	Transactions
)

// ErrStalled says that a channel stayed open and gave no answer to a publish.
var ErrStalled = errors.New("the publisher stalled")

// PublisherOptions shape a publisher.
type PublisherOptions struct {
	// Exchange is "" for the default exchange.
	Exchange string
	// Queue is the routing key of every message. Without it, the key is.
	Queue string
	// Keys is how many keys are used in turn (default 64), unless KeyOf is set.
	Keys  int
	KeyOf func(seq int) string
	Mode  Mode
	// Window is the most messages unconfirmed, or in a transaction (default 100).
	Window int
	// Size pads each body to that many bytes.
	Size int
	// Edit may change a message's properties before it is sent.
	Edit func(Message, *amqp.Publishing)
}

// Publisher sends persistent messages on a channel of its own. Use it from one
// goroutine.
type Publisher struct {
	Channel *amqp.Channel

	history *History
	options PublisherOptions
	id      int
	// next is the next Seq, and committed the first of the open transaction.
	next, committed int
	// window holds a token for each unconfirmed message.
	window chan struct{}
	closed chan struct{}
}

// NewPublisher opens a publisher on connection. It declares nothing.
func (h *History) NewPublisher(t T, connection *amqp.Connection, options PublisherOptions) *Publisher {
	t.Helper()
	p, err := h.OpenPublisher(connection, options)
	if err != nil {
		t.Fatalf("open a publisher: %v", err)
	}
	return p
}

// OpenPublisher is NewPublisher for when failure is expected.
func (h *History) OpenPublisher(connection *amqp.Connection, options PublisherOptions) (*Publisher, error) {
	channel, err := connection.Channel()
	if err != nil {
		return nil, err
	}
	options.Window = cmp.Or(options.Window, 100)
	if options.KeyOf == nil {
		keys := cmp.Or(options.Keys, 64)
		options.KeyOf = func(seq int) string { return "k" + strconv.Itoa(seq%keys) }
	}
	p := &Publisher{
		Channel: channel, history: h, options: options, id: h.addPublisher(),
		window: make(chan struct{}, options.Window), closed: make(chan struct{}),
	}
	go p.listen(channel.NotifyPublish(make(chan amqp.Confirmation, options.Window)))
	switch options.Mode {
	case Confirms:
		err = channel.Confirm(false)
	case Transactions:
		err = channel.Tx()
	}
	return p, err
}

// ID is the number by which faults name the publisher.
func (p *Publisher) ID() int { return p.id }

func (p *Publisher) listen(confirms <-chan amqp.Confirmation) {
	defer close(p.closed)
	for confirm := range confirms {
		p.history.answered(p.id, int(confirm.DeliveryTag-1), confirm.Ack)
		<-p.window
	}
}

// Publish sends count messages, and waits for their confirms or their commit.
func (p *Publisher) Publish(t T, count int) {
	t.Helper()
	err := p.Send(count)
	if err == nil {
		err = p.Flush()
	}
	if err != nil {
		t.Fatalf("publish: %v (%+v)", err, p.history.Counts())
	}
}

// Send sends count messages, and waits only while the window is full.
func (p *Publisher) Send(count int) error {
	for range count {
		if err := p.sendOne(); err != nil {
			return err
		}
	}
	return nil
}

func (p *Publisher) sendOne() error {
	if p.options.Mode == Confirms {
		if err := p.reserve(); err != nil {
			return err
		}
	}
	message := Message{Key: p.options.KeyOf(p.next), Publisher: p.id, Seq: p.next}
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	publishing := amqp.Publishing{
		Headers:      amqp.Table{KeyHeader: message.Key},
		DeliveryMode: amqp.Persistent,
		Body:         append(body, bytes.Repeat([]byte{' '}, max(0, p.options.Size-len(body)))...),
	}
	if p.options.Edit != nil {
		p.options.Edit(message, &publishing)
	}
	p.history.sent(message)
	p.next++
	if err := p.Channel.Publish(p.options.Exchange, cmp.Or(p.options.Queue, message.Key), false, false, publishing); err != nil {
		return err
	}
	if p.options.Mode == Transactions && p.next-p.committed >= p.options.Window {
		return p.commit()
	}
	return nil
}

func (p *Publisher) reserve() error {
	select {
	case p.window <- struct{}{}:
		return nil
	case <-p.closed:
		return amqp.ErrClosed
	case <-time.After(patience):
		return ErrStalled
	}
}

func (p *Publisher) commit() error {
	if err := p.Channel.TxCommit(); err != nil {
		return err
	}
	for ; p.committed < p.next; p.committed++ {
		p.history.answered(p.id, p.committed, true)
	}
	return nil
}

// Flush waits for all confirms, or commits.
func (p *Publisher) Flush() error {
	if p.options.Mode == Transactions {
		return p.commit()
	}
	for range p.options.Window {
		if err := p.reserve(); err != nil {
			return err
		}
		defer func() { <-p.window }()
	}
	return nil
}

// Start publishes in the background, about perSecond messages a second, until
// the channel fails or stop is called. Stop flushes, and returns the failure.
func (p *Publisher) Start(t T, perSecond int) (stop func() error) {
	stopping, result := make(chan struct{}), make(chan error, 1)
	go func() { result <- p.pace(perSecond, stopping) }()
	halt := sync.OnceFunc(func() { close(stopping) })
	t.Cleanup(halt)
	return sync.OnceValue(func() error {
		halt()
		return <-result
	})
}

func (p *Publisher) pace(perSecond int, stopping <-chan struct{}) error {
	interval := max(time.Second/time.Duration(perSecond), 2*time.Millisecond)
	burst := int((time.Duration(perSecond)*interval + time.Second/2) / time.Second)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for {
		select {
		case <-stopping:
			return p.Flush()
		case <-ticker.C:
			if err := p.Send(burst); err != nil {
				return err
			}
		}
	}
}
