package main

import (
	"errors"
	"strconv"
	"sync/atomic"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

const (
	// unconfirmed is shared among the app's connections.
	unconfirmed = 2000
	prefetch    = 500
)

// load is the shape of the app's traffic.
type load struct{ bytes, keys, connections, consumers int }

// app is the one amqp091-go program that runs against every path: persistent
// messages, confirms, and one ack for each message.
type app struct {
	load
	endpoint
	message    amqp.Publishing
	routes     []string
	publishers []*publisher
}

type publisher struct {
	connection *amqp.Connection
	channel    *amqp.Channel
	confirms   chan amqp.Confirmation
}

func connect(t rig.T, e endpoint, l load) *app {
	a := &app{load: l, endpoint: e, message: amqp.Publishing{DeliveryMode: amqp.Persistent, Body: make([]byte, l.bytes)}}
	for key := range l.keys {
		a.routes = append(a.routes, strconv.Itoa(key))
	}
	for range l.connections {
		connection := rig.Dial(t, e.url)
		channel := rig.Channel(t, connection)
		rig.Check(t, "ask for confirms", channel.Confirm(false))
		confirms := channel.NotifyPublish(make(chan amqp.Confirmation, unconfirmed/l.connections))
		a.publishers = append(a.publishers, &publisher{connection, channel, confirms})
	}
	return a
}

func (a *app) send(p *publisher, n int) error {
	return p.channel.Publish(name, a.routes[n%a.keys], false, false, a.message)
}

var errUnconfirmed = errors.New("a publish was nacked, or its channel closed")

func (p *publisher) awaitConfirm() error {
	if confirm := <-p.confirms; !confirm.Ack {
		return errUnconfirmed
	}
	return nil
}

// publishOne returns the time that one lone publish took to be confirmed.
func (a *app) publishOne(t rig.T, n int) time.Duration {
	p := a.publishers[0]
	start := time.Now()
	rig.Check(t, "publish", a.send(p, n))
	rig.Check(t, "publish", p.awaitConfirm())
	return time.Since(start)
}

// publishFor publishes at full speed, and returns how many were confirmed.
func (a *app) publishFor(t rig.T, duration time.Duration) int {
	var over atomic.Bool
	var total atomic.Int64
	time.AfterFunc(duration, func() { over.Store(true) })
	results := make(chan error, len(a.publishers))
	for _, p := range a.publishers {
		go func() { results <- a.flood(p, &over, &total) }()
	}
	for range a.publishers {
		select {
		case err := <-results:
			rig.Check(t, "publish", err)
		case <-time.After(duration + rig.Patience):
			t.Fatalf("publishing stalled after %d messages", total.Load())
		}
	}
	return int(total.Load())
}

func (a *app) flood(p *publisher, over *atomic.Bool, total *atomic.Int64) error {
	for pending := 0; ; {
		var err error
		switch {
		case pending < cap(p.confirms) && !over.Load():
			err = a.send(p, int(total.Add(1)))
			pending++
		case pending > 0:
			err = p.awaitConfirm()
			pending--
		default:
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// consume takes and acks count messages.
func (a *app) consume(t rig.T, count int) {
	a.startConsumers(t, func(i int) *amqp.Connection { return a.publishers[i%a.connections].connection })(count)
}

// startConsumers acks all that comes. Its result waits until so many are acked in all.
func (a *app) startConsumers(t rig.T, connection func(consumer int) *amqp.Connection) (await func(count int)) {
	var acked, goal atomic.Int64
	reached := make(chan struct{}, 1)
	for i := range a.consumers {
		channel := rig.Channel(t, connection(i))
		rig.Check(t, "set the prefetch", channel.Qos(prefetch, 0, false))
		deliveries, err := channel.Consume(name, "", false, false, false, false, a.consumeArgs)
		rig.Check(t, "consume", err)
		go func() {
			for delivery := range deliveries {
				if delivery.Ack(false) == nil && acked.Add(1) == goal.Load() {
					reached <- struct{}{}
				}
			}
		}()
	}
	return func(count int) {
		goal.Store(int64(count))
		for acked.Load() < int64(count) {
			select {
			case <-reached:
			case <-time.After(rig.Patience):
				t.Fatalf("only %d of %d messages arrived", acked.Load(), count)
			}
		}
	}
}
