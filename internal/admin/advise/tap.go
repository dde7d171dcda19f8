package advise

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// firehose is the exchange to which the broker copies every publish, while tracing is on.
	firehose = "amq.rabbitmq.trace"
	// maxTapBytes is the most that waits on the broker when this command reads too slowly.
	maxTapBytes = 32 << 20
)

// tap is a temporary queue that gets copies of another queue's messages.
type tap struct {
	queue    string
	bindings []management.Inbound
	// traced lists the exchanges whose messages only the firehose shows, the default exchange first.
	traced []string
	limit  int
	// full closes when the sample is complete.
	full chan struct{}

	mu         sync.Mutex
	messages   []wire.Message
	bytes      int
	stopped    bool
	firehoseOn bool
}

// tapArguments beat any broker policy that matches the tap. With reject-publish a full tap would nack the
// publishers, and with a real dead-letter exchange the copies that it drops would become duplicates.
func tapArguments(name string) wire.Table {
	return wire.Table{}.Append("x-queue-type", wire.String("classic")).Append("x-overflow", wire.String("drop-head")).
		Append("x-max-length-bytes", wire.Long(maxTapBytes)).Append("x-max-length", wire.Long(10_000)).
		Append("x-dead-letter-exchange", wire.String(name))
}

// run returns how long it has watched. The tap is exclusive, so it goes with the connection however this ends.
func (t *tap) run(ctx context.Context, cfg *config.Config, w Watching) (time.Duration, error) {
	conn, err := amqpconn.Dial(ctx, cfg.Dialer(), amqpconn.Options{VHost: cfg.Brokers[0].VHost, Role: "advise"})
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Abort(ctx.Err()) })()
	defer t.stop()
	channel, err := conn.Open(amqpconn.Handler{
		Deliver: func(_ uint64, _ bool, m wire.Message) { t.keep(m) },
		Cancel:  func() { conn.Abort(errors.New("the temporary queue was deleted")) },
	})
	if err != nil {
		return 0, err
	}
	name := routing.Prefix + "advise." + rand.Text()
	err = channel.Call(&wire.QueueDeclare{Queue: name, Exclusive: true, Arguments: tapArguments(name)}, wire.QueueDeclareOKID)
	if err == nil {
		err = channel.Call(&wire.BasicConsume{Queue: name, NoAck: true}, wire.BasicConsumeOKID)
	}
	if err != nil {
		return 0, fmt.Errorf(`making a temporary queue, which needs all three permissions on ^shardproxy\.advise\.: %w`, err)
	}
	t.bindFirehose(conn, name)
	started := time.Now()
	for _, b := range t.bindings {
		err := channel.Call(&wire.QueueBind{Queue: name, Exchange: b.Source, RoutingKey: b.RoutingKey, Arguments: b.Arguments}, wire.QueueBindOKID)
		if err != nil {
			return 0, fmt.Errorf("copying a binding, which needs read permission on exchange %q: %w", b.Source, err)
		}
	}
	w.Started()
	select {
	case <-t.full:
	case <-time.After(w.Duration):
	case <-channel.Done():
		return 0, fmt.Errorf("watching the queue: %w", channel.Err())
	}
	return time.Since(started), nil
}

// bindFirehose has a channel of its own and ignores a refusal, as most accounts may not read the firehose.
func (t *tap) bindFirehose(conn *amqpconn.Conn, name string) {
	channel, err := conn.Open(amqpconn.Handler{})
	for i := 0; i < len(t.traced) && err == nil; i++ {
		key := "publish." + t.traced[i]
		if len(key) <= wire.MaxShortString {
			err = channel.Call(&wire.QueueBind{Queue: name, Exchange: firehose, RoutingKey: key}, wire.QueueBindOKID)
		}
	}
}

func (t *tap) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopped = true
}

func (t *tap) keep(m wire.Message) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.stopped {
		return
	}
	if m.Exchange == firehose {
		t.firehoseOn = true
		var ours bool
		m, ours = t.untrace(m)
		if !ours {
			return
		}
	}
	t.messages, t.bytes = append(t.messages, m), t.bytes+m.Size()
	if len(t.messages) == t.limit || t.bytes >= maxBytes {
		t.stopped = true
		close(t.full)
	}
}

// untrace returns the publish that a firehose message describes, and whether that reached the queue unseen by a binding.
func (t *tap) untrace(trace wire.Message) (wire.Message, bool) {
	headers := trace.Parsed().Headers()
	texts := func(name string) (texts []string) {
		list, _ := headers.Get(name)
		for element := range list.Elements() {
			texts = append(texts, string(element.Data))
		}
		return texts
	}
	named, _ := headers.Get("properties")
	properties, err := encodeProperties(named.Data)
	exchange, keys := headers.Text("exchange_name"), texts("routing_keys")
	if err != nil || len(keys) == 0 || !slices.Contains(t.traced, exchange) || !slices.Contains(texts("routed_queues"), t.queue) {
		return wire.Message{}, false
	}
	return wire.Message{Exchange: exchange, RoutingKey: keys[0], Properties: properties, Body: trace.Body}, true
}
