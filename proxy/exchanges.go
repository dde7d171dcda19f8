package proxy

import (
	"context"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// declareExchange handles exchange.declare.
func (ch *channel) declareExchange(frame wire.Frame, m *wire.ExchangeDeclare) error {
	c, noWait := ch.conn, m.NoWait
	q := c.vhost.Queue(m.Exchange)
	if q != nil && q.Layout().Kind != routing.KindExchange || q == nil && c.vhost.Policy(routing.KindExchange, m.Exchange) == nil || m.Passive {
		return ch.relay(frame, noWait)
	}
	if _, err := ch.existing(m.Exchange); err != nil {
		return err
	}
	q = c.vhost.Queue(m.Exchange)
	if m.Type == routing.ModulusHash {
		// The sidecar does the hashing, so any exchange that reaches the inlet will do.
		available := q == nil || q.Layout().ExchangeType != amqp.ExchangeFanout
		err := c.askEngine(func(ctx context.Context) (err error) {
			if available {
				available, err = c.vhost.HasExchangeType(ctx, routing.ModulusHash)
			}
			return err
		})
		if err != nil {
			return c.explain(err)
		}
		if !available {
			m.Type = amqp.ExchangeFanout
		}
	}
	m.NoWait = false
	err := ch.call(m, nil)
	if err == nil && q == nil {
		_, err = c.firstUse(engine.FirstUse{Name: m.Exchange, ExchangeType: m.Type}, routing.KindExchange)
	} else if err == nil {
		err = c.explain(c.askEngine(func(ctx context.Context) error { return q.ExchangeDeclared(ctx, m.Type) }))
	}
	if err == nil {
		ch.answer(noWait, wire.ExchangeDeclareOKID)
	}
	return err
}

// deleteExchange handles exchange.delete. The shards and their messages stay,
// as a queue does when its exchange goes.
func (ch *channel) deleteExchange(frame wire.Frame, m *wire.ExchangeDelete) error {
	ch.conn.rights.forget()
	return ch.relay(frame, m.NoWait)
}

// bindQueue handles queue.bind.
func (ch *channel) bindQueue(frame wire.Frame, m *wire.QueueBind) error {
	name, noWait := ch.queueName(m.Queue), m.NoWait
	q, err := ch.existing(name)
	if err != nil {
		return err
	}
	if q == nil || q.Layout().HasRealQueue() {
		return ch.relay(frame, noWait)
	}
	if m.Queue == "" && m.RoutingKey == "" {
		m.RoutingKey = name
	}
	m.Queue, m.NoWait = name, false
	if err = ch.bindInlet(q, m, m); err == nil {
		ch.answer(noWait, wire.QueueBindOKID)
	}
	return err
}

// unbindQueue handles queue.unbind.
func (ch *channel) unbindQueue(frame wire.Frame, m *wire.QueueUnbind) error {
	m.Queue = ch.queueName(m.Queue)
	q, err := ch.existing(m.Queue)
	if err != nil {
		return err
	}
	if q == nil || q.Layout().HasRealQueue() {
		return ch.relay(frame, false)
	}
	if err = ch.bindInlet(q, m, &wire.QueueBind{Exchange: m.Exchange, RoutingKey: m.RoutingKey, Arguments: m.Arguments}); err == nil {
		ch.answer(false, wire.QueueUnbindOKID)
	}
	return err
}

// bindInlet lets the broker check the user's rights with the request itself,
// which then fails for want of a real queue, and applies it to the inlet.
func (ch *channel) bindInlet(q *engine.Queue, request wire.Method, binding *wire.QueueBind) error {
	c := ch.conn
	err := c.onSpareChannel(func(spare *channel) error { return spare.call(request, nil) })
	if err != nil && !wire.HasCode(err, wire.NotFound) {
		return err
	}
	return c.askEngine(func(ctx context.Context) error {
		return q.Bind(ctx, request.ID() == wire.QueueBindID, binding.Exchange, binding.RoutingKey, binding.Arguments)
	})
}
