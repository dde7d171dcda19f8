package session

import (
	"context"
	"fmt"
	"strings"

	"github.com/shardproxy/shardproxy/internal/backlog"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/declare"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// declarer is the part of a channel that takes requests about queues, exchanges and bindings.
// Where the broker has a real queue of the logical name, a request goes there first, on the
// app's own channel. Rights, equivalence and the words of every refusal are then the broker's.
type declarer struct {
	*channel
	// lastQueue is what an empty queue name stands for.
	lastQueue string
}

func (c *connection) describeQueue(name string) string {
	return fmt.Sprintf("queue '%s' in vhost '%s'", name, c.vhost.Name)
}

// queueName resolves the empty name to the queue last declared on the channel.
func (ch *declarer) queueName(name string) string {
	if name != "" {
		return plainName(name)
	}
	ch.barrier()
	return ch.lastQueue
}

var lineBreaks = strings.NewReplacer("\r", "", "\n", "")

// plainName is a queue's or an exchange's name as the broker takes it.
func plainName(name string) string { return lineBreaks.Replace(name) }

// lookUp returns the sharded queue of a name. With none, concerned says
// whether using the name could make one.
func (c *connection) lookUp(name string) (q *control.Queue, concerned bool) {
	q = c.vhost.Queue(name)
	if q != nil && q.Layout().Unsharded() {
		return nil, false
	}
	return q, q != nil || c.vhost.Policy(routing.KindQueue, name) != nil || c.vhost.Policy(routing.KindExchange, name) != nil
}

// existing is lookUp for a request that is no first use. Another sidecar may
// have made the layout a moment ago.
func (ch *declarer) existing(name string) (*control.Queue, error) {
	c := ch.conn
	q, concerned := c.lookUp(name)
	if !concerned || !ch.barrier() || q != nil {
		return q, nil
	}
	err := c.callUnlocked(c.vhost.Log.Sync)
	q, _ = c.lookUp(name)
	return q, c.explain(err)
}

// firstUse tries the name's policies of the given kinds, in turn.
func (c *connection) firstUse(use declare.Use, kinds ...routing.Kind) (q *control.Queue, err error) {
	for _, kind := range kinds {
		use.Policy = c.vhost.Policy(kind, use.Name)
		if use.Policy == nil {
			continue
		}
		err = c.callUnlocked(func(ctx context.Context) (err error) {
			q, err = declare.FirstUse(ctx, c.vhost, use)
			return err
		})
		if q != nil || err != nil {
			break
		}
	}
	return q, c.explain(err)
}

func (c *connection) explain(err error) error {
	if err != nil && (controllog.IsPermanent(err) || wire.HasCode(err, wire.AccessRefused)) {
		return wire.Errorf(wire.AccessRefused, "shardproxy cannot shard in vhost '%s' with its own account: %v", c.vhost.Name, err)
	}
	return err
}

// declareQueue handles queue.declare.
func (ch *declarer) declareQueue(frame wire.Frame, m *wire.QueueDeclare) error {
	c, name, noWait := ch.conn, plainName(m.Queue), m.NoWait
	if m.Passive {
		name = ch.queueName(name)
	}
	q, concerned := c.lookUp(name)
	if !concerned {
		// The reply brings a name that the broker chose.
		ch.lastQueue = name
		return ch.relay(frame, noWait)
	}
	if !ch.barrier() {
		return nil
	}
	use := declare.Use{Name: name}
	if !m.Passive {
		use.Declared = &layout.Declaration{Durable: m.Durable, Arguments: m.Arguments}
	}
	var err error
	if q == nil {
		q, err = ch.declareForExchange(m, use)
	}
	if err != nil {
		return err
	}
	reply := wire.QueueDeclareOK{Queue: name}
	m.Queue, m.NoWait = name, false
	if q != nil && !declare.BrokerAnswers(q) {
		err = ch.declareLocally(m, q)
	} else {
		err = ch.call(m, &reply)
	}
	if err == nil && q == nil {
		q, err = ch.shardDeclared(m, use)
	}
	if err == nil && q != nil {
		err = ch.finishDeclare(q, use, noWait, &reply)
	}
	if err == nil {
		ch.lastQueue = name
		ch.answer(noWait, &reply)
	}
	return err
}

// declareForExchange finds or makes the layout of a name that is an exchange's.
func (ch *declarer) declareForExchange(m *wire.QueueDeclare, use declare.Use) (*control.Queue, error) {
	c := ch.conn
	if q, err := ch.existing(use.Name); q != nil || err != nil || c.vhost.Policy(routing.KindExchange, use.Name) == nil {
		return q, err
	}
	if m.Passive {
		// It needs no right of its own, so it stands for the consume that may follow.
		if err := c.checkRead(use.Name); wire.HasCode(err, wire.AccessRefused) {
			return nil, nil
		} else if err != nil {
			return nil, err
		}
	} else if err := ch.checkDeclare(m, use.Name, true); err != nil {
		return nil, err
	}
	return c.firstUse(use, routing.KindExchange)
}

// checkDeclare makes the broker's checks of rights for a declare that it will not see.
// Only the first declare needs the rights to dead-letter.
func (ch *declarer) checkDeclare(m *wire.QueueDeclare, name string, first bool) error {
	c := ch.conn
	if m.Passive {
		// From RabbitMQ 4.2.6 this needs some right to the name.
		return pastAccessCheck(c.onSpareChannel(func(spare *channel) error { return spare.call(m, nil) }))
	}
	if err := c.checkConfigure(name); err != nil {
		return err
	}
	if exchange, deadLetters := m.Arguments.Get("x-dead-letter-exchange"); deadLetters && first {
		if err := c.checkRead(name); err != nil {
			return err
		}
		return pastAccessCheck(c.checkWrite(string(exchange.Data)))
	}
	return nil
}

// declareLocally answers for a queue that the broker does not have as the app
// believes it. Where it can, it lets this declare make that queue.
func (ch *declarer) declareLocally(m *wire.QueueDeclare, q *control.Queue) error {
	c, l := ch.conn, q.Layout()
	if err := ch.checkDeclare(m, l.Name, l.Declared == nil); err != nil || m.Passive {
		return err
	}
	if l.Declared != nil {
		if argument := layout.Inequivalent(l.Declared.Arguments, m.Arguments); argument != "" {
			return wire.Errorf(wire.PreconditionFailed, "inequivalent arg '%s' for %s", argument, c.describeQueue(l.Name))
		}
	}
	// The shards outlive their consumers, and so must the queue in front of them.
	if layout.WhyUnshardable(m.Exclusive, m.AutoDelete, m.Arguments) != "" {
		return nil
	}
	var swap *layout.Swap
	err := c.callUnlocked(func(ctx context.Context) error {
		swap = declare.PlanRealQueue(ctx, q)
		return nil
	})
	if swap != nil {
		err = ch.call(m, nil)
	}
	if swap == nil || err != nil {
		return err
	}
	return c.callUnlocked(func(ctx context.Context) error { return declare.AdoptRealQueue(ctx, q, swap) })
}

// ensureRealQueue follows an app's use, as a queue, of a name that may be only an exchange's so far.
func (c *connection) ensureRealQueue(q *control.Queue) error {
	if q == nil || q.Layout().HasRealQueue() {
		return nil
	}
	return c.explain(c.callUnlocked(func(ctx context.Context) error { return declare.EnsureRealQueue(ctx, q) }))
}

// shardDeclared gives a real queue that was just declared its first layout.
func (ch *declarer) shardDeclared(m *wire.QueueDeclare, use declare.Use) (*control.Queue, error) {
	c := ch.conn
	switch {
	case m.Passive || c.vhost.Policy(routing.KindQueue, use.Name) == nil:
	case m.Exclusive, m.AutoDelete:
		declare.NotSharded(c.vhost, use.Name, layout.WhyUnshardable(m.Exclusive, m.AutoDelete, m.Arguments))
	default:
		return c.firstUse(use, routing.KindQueue)
	}
	return nil, nil
}

func (ch *declarer) finishDeclare(q *control.Queue, use declare.Use, noWait bool, reply *wire.QueueDeclareOK) error {
	c := ch.conn
	use.Policy = c.vhost.Policy(q.Layout().Kind, use.Name)
	ch.publisher.awaitPublishes()
	count := q.Backlog.Count
	if use.Declared != nil && !c.hasMessaged {
		// Apps that connect for each publish declare each time, and have no use for the count.
		count = q.Backlog.Estimate
	}
	return c.callUnlocked(func(ctx context.Context) error {
		if use.Declared != nil {
			if err := declare.Queue(ctx, q, use); err != nil {
				return err
			}
		}
		if noWait {
			return nil
		}
		// The queue exists even while one of its shards cannot be counted.
		counted, _ := count(ctx)
		*reply = wire.QueueDeclareOK{Queue: use.Name, Messages: uint32(counted.Messages), Consumers: uint32(q.Consumers.Consumers())}
		return nil
	})
}

// purgeQueue handles queue.purge.
func (ch *declarer) purgeQueue(frame wire.Frame, m *wire.QueuePurge) error {
	name := ch.queueName(m.Queue)
	q, err := ch.existing(name)
	if err != nil {
		return err
	}
	if q == nil || q.Layout().QueueType() == routing.StreamQueue && q.Layout().HasRealQueue() {
		return ch.relay(frame, m.NoWait)
	}
	if err := ch.conn.checkRead(name); err != nil {
		return err
	}
	ch.publisher.awaitArrivals(q)
	var purged int
	err = ch.conn.callUnlocked(func(ctx context.Context) (err error) {
		purged, err = q.Backlog.Purge(ctx)
		return err
	})
	if err == nil {
		ch.answer(m.NoWait, &wire.QueuePurgeOK{Messages: uint32(purged)})
	}
	return err
}

// deleteQueue handles queue.delete.
func (ch *declarer) deleteQueue(frame wire.Frame, m *wire.QueueDelete) error {
	c, name := ch.conn, ch.queueName(m.Queue)
	if _, err := ch.existing(name); err != nil {
		return err
	}
	q := c.vhost.Queue(name)
	// Only classic queues support the conditions, and the broker says so.
	if q == nil || (m.IfEmpty || m.IfUnused) && q.Layout().QueueType() == routing.QuorumQueue && q.Layout().HasRealQueue() {
		return ch.relay(frame, m.NoWait)
	}
	ch.publisher.awaitPublishes()
	var count backlog.Count
	var consumers int
	err := c.callUnlocked(func(ctx context.Context) (err error) {
		count, err = q.Backlog.Count(ctx)
		if !m.IfEmpty {
			err = nil
		}
		consumers = q.Consumers.Consumers()
		return err
	})
	if err == nil {
		err = ch.deleteRealQueue(m, q, count.Messages, consumers)
	}
	if err == nil {
		err = c.callUnlocked(q.Delete)
	}
	if err == nil {
		ch.answer(m.NoWait, &wire.QueueDeleteOK{Messages: uint32(count.Messages)})
	}
	return err
}

func (ch *declarer) deleteRealQueue(m *wire.QueueDelete, q *control.Queue, messages, consumers int) error {
	c, l := ch.conn, q.Layout()
	var refusal error
	switch {
	case m.IfEmpty && messages > 0:
		refusal = wire.Errorf(wire.PreconditionFailed, "%s not empty", c.describeQueue(l.Name))
	case m.IfUnused && consumers > 0:
		refusal = wire.Errorf(wire.PreconditionFailed, "%s in use", c.describeQueue(l.Name))
	case l.Generation.Traits().Plugin:
		refusal = wire.Errorf(wire.PreconditionFailed, "Can't delete sharded queue: %s", l.Name)
	case l.HasRealQueue():
		// To the broker, the forwarder is a user of the queue.
		return ch.call(&wire.QueueDelete{Queue: l.Name, IfEmpty: m.IfEmpty, IfUnused: m.IfUnused && l.Unsharded()}, nil)
	}
	if err := c.checkConfigure(l.Name); err != nil {
		return err
	}
	return refusal
}
