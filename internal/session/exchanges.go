package session

import (
	"context"

	"github.com/shardproxy/shardproxy/internal/bindings"
	"github.com/shardproxy/shardproxy/internal/declare"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// declareExchange handles exchange.declare.
func (ch *declarer) declareExchange(frame wire.Frame, m *wire.ExchangeDeclare) error {
	c, noWait, hashed := ch.conn, m.NoWait, m.Type == routing.ModulusHash
	m.Exchange = plainName(m.Exchange)
	q := c.vhost.Queue(m.Exchange)
	if q != nil && q.Layout().Kind != routing.KindExchange || q == nil && c.vhost.Policy(routing.KindExchange, m.Exchange) == nil || m.Passive {
		return ch.relay(frame, noWait)
	}
	if _, err := ch.existing(m.Exchange); err != nil {
		return err
	}
	q = c.vhost.Queue(m.Exchange)
	if hashed {
		// The sidecar does the hashing, so any exchange that reaches the inlet will do.
		available := q == nil || q.Layout().ExchangeType != wire.Fanout
		err := c.callUnlocked(func(ctx context.Context) (err error) {
			if available {
				available, err = c.vhost.Settings.HasExchangeType(ctx, routing.ModulusHash)
			}
			return err
		})
		if err != nil {
			return c.explain(err)
		}
		if !available {
			m.Type = wire.Fanout
		}
	}
	m.NoWait = false
	err := ch.call(m, nil)
	if err == nil && q == nil {
		_, err = c.firstUse(declare.Use{Name: m.Exchange, ExchangeType: m.Type, Hashed: hashed}, routing.KindExchange)
	} else if err == nil {
		err = c.explain(c.callUnlocked(func(ctx context.Context) error { return declare.Exchange(ctx, q, m.Type, hashed) }))
	}
	if err == nil {
		ch.answer(noWait, wire.ExchangeDeclareOKID)
	}
	return err
}

// deleteExchange handles exchange.delete. The shards and their messages stay,
// as a queue does when its exchange goes.
func (ch *declarer) deleteExchange(frame wire.Frame, m *wire.ExchangeDelete) error {
	ch.conn.rights.forget()
	noWait := m.NoWait
	m.NoWait = false
	return ch.changeBindings(frame, m, noWait, wire.ExchangeDeleteOKID, bindings.Change{Exchange: m.Exchange})
}

// bindExchange handles exchange.bind.
func (ch *declarer) bindExchange(frame wire.Frame, m *wire.ExchangeBind) error {
	noWait := m.NoWait
	m.NoWait = false
	return ch.changeBindings(frame, m, noWait, wire.ExchangeBindOKID, bindings.Change{
		Exchange: m.Source, Destination: m.Destination, ToExchange: true, Key: m.RoutingKey, HasArguments: len(m.Arguments) > 0, Added: true,
	})
}

// unbindExchange handles exchange.unbind.
func (ch *declarer) unbindExchange(frame wire.Frame, m *wire.ExchangeUnbind) error {
	noWait := m.NoWait
	m.NoWait = false
	return ch.changeBindings(frame, m, noWait, wire.ExchangeUnbindOKID, bindings.Change{
		Exchange: m.Source, Destination: m.Destination, ToExchange: true, Key: m.RoutingKey, HasArguments: len(m.Arguments) > 0,
	})
}

// changeBindings passes on a request, given as the app's frame and as a method that waits for its reply.
// Where sidecars route by bindings, the app gets that reply only when they all know.
func (ch *declarer) changeBindings(frame wire.Frame, request wire.Method, noWait bool, reply wire.Method, change bindings.Change) error {
	if !ch.conn.vhost.Bindings.MustAnnounce() {
		return ch.relay(frame, noWait)
	}
	if err := ch.call(request, nil); err != nil {
		return err
	}
	ch.conn.announce(change)
	ch.answer(noWait, reply)
	return nil
}

func (c *connection) announce(change bindings.Change) {
	change.Exchange, change.Destination = plainName(change.Exchange), plainName(change.Destination)
	_ = c.callUnlocked(func(ctx context.Context) error {
		c.vhost.Bindings.Announce(ctx, change)
		return nil
	})
}

// bindQueue handles queue.bind.
func (ch *declarer) bindQueue(frame wire.Frame, m *wire.QueueBind) error {
	name, noWait := ch.queueName(m.Queue), m.NoWait
	q, err := ch.existing(name)
	if err != nil {
		return err
	}
	if m.Queue == "" && m.RoutingKey == "" {
		m.RoutingKey = name
	}
	m.Queue, m.Exchange, m.NoWait = name, plainName(m.Exchange), false
	change := bindings.Change{Exchange: m.Exchange, Destination: name, Key: m.RoutingKey, HasArguments: len(m.Arguments) > 0, Added: true}
	if q == nil || q.Layout().Kind != routing.KindExchange || q.Layout().Unsharded() {
		return ch.changeBindings(frame, m, noWait, wire.QueueBindOKID, change)
	}
	c, binding := ch.conn, rabbit.Binding{Exchange: m.Exchange, Key: m.RoutingKey, Arguments: m.Arguments}
	if !q.Layout().HasRealQueue() {
		if err := c.checkBinding(m); err != nil {
			return err
		}
		if err := c.ensureRealQueue(q); err != nil {
			return err
		}
	}
	if q.Layout().HasRealQueue() {
		err = ch.call(m, nil)
	} else {
		err = c.callUnlocked(func(ctx context.Context) error { return declare.BindInlet(ctx, q, binding, true) })
	}
	if err == nil {
		err = c.callUnlocked(func(ctx context.Context) error { return declare.Bound(ctx, q, binding) })
	}
	if err == nil {
		c.announce(change)
		ch.answer(noWait, wire.QueueBindOKID)
	}
	return err
}

// unbindQueue handles queue.unbind.
func (ch *declarer) unbindQueue(frame wire.Frame, m *wire.QueueUnbind) error {
	name := ch.queueName(m.Queue)
	if m.Queue == "" && m.RoutingKey == "" {
		m.RoutingKey = name
	}
	m.Queue = name
	q, err := ch.existing(name)
	if err != nil {
		return err
	}
	if q == nil || q.Layout().HasRealQueue() {
		change := bindings.Change{Exchange: m.Exchange, Destination: name, Key: m.RoutingKey, HasArguments: len(m.Arguments) > 0}
		return ch.changeBindings(frame, m, false, wire.QueueUnbindOKID, change)
	}
	err = ch.conn.checkBinding(m)
	if err == nil {
		binding := rabbit.Binding{Exchange: m.Exchange, Key: m.RoutingKey, Arguments: m.Arguments}
		err = ch.conn.callUnlocked(func(ctx context.Context) error { return declare.BindInlet(ctx, q, binding, false) })
	}
	if err == nil {
		ch.answer(false, wire.QueueUnbindOKID)
	}
	return err
}

// checkBinding lets the broker check the user's rights with the request itself,
// which then fails for want of a real queue.
func (c *connection) checkBinding(request wire.Method) error {
	err := c.onSpareChannel(func(spare *channel) error { return spare.call(request, nil) })
	if wire.HasCode(err, wire.NotFound) {
		return nil
	}
	return err
}
