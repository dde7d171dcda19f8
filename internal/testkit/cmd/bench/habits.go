package main

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// habit is something that ordinary apps do. It returns the mean time of one, in µs.
type habit struct {
	name string
	// limit is the target against a plain queue, or 0 for none.
	limit float64
	run   func(b *bench, t rig.T, e endpoint, backend string) float64
}

var habits = []habit{
	{"get and ack", 3, (*bench).getAndAck},
	{"empty poll", 3, func(b *bench, t rig.T, e endpoint, _ string) float64 { return pollEmpty(t, e, b.count(1000), 0) }},
	{"empty poll after a pause", 0, func(b *bench, t rig.T, e endpoint, _ string) float64 {
		return pollEmpty(t, e, b.count(3), 250*time.Millisecond)
	}},
	{"connect, declare and publish", 2, (*bench).connectEachTime},
}

func (b *bench) habits(t rig.T) {
	table := newTable("habit", "backend", "plain queue µs", "sidecar µs")
	for _, backend := range backends {
		rig.Step(t, func(t rig.T) {
			plain, ours := boundQueue(backend)(t, b.node.NewVHost(t)), boundShards(backend, "")(t, b.node.NewVHost(t))
			for _, h := range habits {
				var base, measured series
				for range b.rounds {
					rig.Step(t, func(t rig.T) { base = append(base, h.run(b, t, plain, backend)) })
					rig.Step(t, func(t rig.T) { measured = append(measured, h.run(b, t, ours, backend)) })
				}
				table.row(h.name, backend, base, measured)
				if h.limit > 0 {
					b.atMost(h.limit, "x", h.name+" against a plain queue: "+backend, measured.over(base))
				}
			}
			var first series
			for round := range b.rounds {
				rig.Step(t, func(t rig.T) { first = append(first, firstMessage(t, ours, fmt.Sprint(name, round), backend)) })
			}
			b.atMost(50, " ms", "a new queue's first message through a binding: "+backend, first)
		})
	}
	table.print()
}

// meanOf times steps, without the pause before each.
func meanOf(count int, pause time.Duration, step func()) float64 {
	var total time.Duration
	for range count {
		time.Sleep(pause)
		start := time.Now()
		step()
		total += time.Since(start)
	}
	return in(time.Microsecond, total) / float64(count)
}

func (b *bench) getAndAck(t rig.T, e endpoint, _ string) float64 {
	a := connect(t, e, load{100, usualKeys, 1, 0})
	count := b.count(1000)
	for n := range count {
		rig.Check(t, "publish", a.send(a.publishers[0], n))
	}
	for range count {
		rig.Check(t, "publish", a.publishers[0].awaitConfirm())
	}
	worker := rig.Channel(t, rig.Dial(t, e.url))
	return meanOf(count, 0, func() {
		delivery, got, err := worker.Get(name, false)
		if err == nil && !got {
			err = errors.New("the queue has messages, and the answer is get-empty")
		}
		rig.Check(t, "get", cmp.Or(err, delivery.Ack(false)))
	})
}

func pollEmpty(t rig.T, e endpoint, count int, pause time.Duration) float64 {
	worker := rig.Channel(t, rig.Dial(t, e.url))
	poll := func() {
		if _, got, err := worker.Get(name, false); got || err != nil {
			t.Fatalf("polling an empty queue: got %t, %v", got, err)
		}
	}
	poll()
	return meanOf(count, pause, poll)
}

// connectEachTime is how a PHP app publishes.
func (b *bench) connectEachTime(t rig.T, e endpoint, backend string) float64 {
	return meanOf(b.count(100), 0, func() {
		connection, err := amqp.Dial(e.url)
		rig.Check(t, "connect", err)
		channel, err := connection.Channel()
		rig.Check(t, "open a channel", err)
		declareBound(t, channel, name, backend)
		rig.Check(t, "publish", channel.Publish(name, "key", false, false, amqp.Publishing{DeliveryMode: amqp.Persistent}))
		rig.Check(t, "close", connection.Close())
	})
}

// firstMessage returns the ms from the first publish to a new queue until its delivery.
func firstMessage(t rig.T, e endpoint, queue, backend string) float64 {
	channel := rig.Channel(t, rig.Dial(t, e.url))
	declareBound(t, channel, queue, backend)
	deliveries, err := channel.Consume(queue, "", true, false, false, false, nil)
	rig.Check(t, "consume", err)
	return meanOf(1, 0, func() {
		rig.Check(t, "publish", channel.Publish(name, "key", false, false, amqp.Publishing{}))
		rig.Receive(t, deliveries)
	}) / 1000
}
