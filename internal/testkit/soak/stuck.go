package soak

import (
	"context"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/testkit/traffic"
)

const (
	stuckKey  = "stuck"
	stuckSize = 1 << 10
	// StuckBacklog is the usual number of messages behind the one that hangs. They fit the default memory.
	StuckBacklog = 2000
)

// handleStuck hangs on the stuck key, in whichever app gets it, until the key is released.
func (p *pool) handleStuck(d traffic.Delivery) traffic.Verdict {
	if released := p.released.Load(); d.Key == stuckKey && released != nil {
		<-*released
	}
	return traffic.Ack
}

// stickKey piles up a backlog behind a handler that hangs. It heals only when every other key has got past that backlog.
func (p *pool) stickKey(through *member) (heal func()) {
	q, released := p.queue(stuck), make(chan struct{})
	p.released.Store(&released)
	ctx, cancel := context.WithTimeout(context.Background(), coveragePatience)
	defer cancel()
	left := p.options.StuckBacklog
	piled := p.insist(ctx, "publisher of the stuck key", through, func(_ context.Context, connection *amqp.Connection, tell func(int)) error {
		options := traffic.PublisherOptions{Queue: stuck, KeyOf: func(int) string { return stuckKey }, Size: stuckSize}
		for left > 0 {
			batch := min(left, window)
			if _, err := q.publishAll(connection, tell, options, batch); err != nil {
				return err
			}
			left -= batch
		}
		return nil
	})
	if !piled {
		p.t.Errorf("after %s, the stuck key's backlog is not confirmed", coveragePatience)
	}
	return func() {
		ctx, cancel := context.WithTimeout(context.Background(), coveragePatience)
		defer cancel()
		defer close(released)
		var probe atomic.Pointer[traffic.Publisher]
		p.insist(ctx, "probe behind the stuck key", through, func(_ context.Context, connection *amqp.Connection, tell func(int)) error {
			publisher, err := q.publishAll(connection, tell, q.target, keys)
			if err == nil {
				probe.Store(publisher)
			}
			return err
		})
		p.await(ctx, "other keys get past the stuck one", func() bool { return probe.Load() != nil && probe.Load().Missing() == 0 })
		if p.t.Failed() {
			// The release of the key clears away the evidence.
			report, _ := through.Get("/status.json")
			p.journal.note("before the stuck key is released: %s", report)
		}
	}
}
