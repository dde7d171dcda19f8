package simulator

import (
	"slices"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/reconcile"
	"github.com/shardproxy/shardproxy/routing"
)

// broker holds the queues and the bindings.
type broker struct {
	world  *world
	queues map[string]*queue
	// bound lists the queues that get what apps publish to the sharded name.
	bound []string
}

func (b *broker) declare(name string) *queue {
	if b.queues[name] == nil {
		b.queues[name] = &queue{world: b.world, name: name}
	}
	return b.queues[name]
}

func (b *broker) bind(name string) {
	if !slices.Contains(b.bound, name) {
		b.bound = append(b.bound, name)
	}
}

func (b *broker) unbind(names ...string) {
	b.bound = slices.DeleteFunc(b.bound, func(name string) bool { return slices.Contains(names, name) })
}

// route takes a publish that no sidecar has hashed.
func (b *broker) route(m *message) {
	switch w := b.world; {
	case w.policy.Kind == routing.KindExchange && w.log.layout() == nil:
		// Until then the exchange has no queue to lose a message from.
		return
	case len(b.bound) == 0:
		w.fail(noLoss, "%s reached no queue", m)
	case len(b.bound) > 1:
		w.fail(noRepeat, "%s reached two inlets", m)
	}
	for _, name := range b.bound {
		b.queues[name].append(entry{message: m})
	}
}

func (b *broker) makeShards(g *routing.Generation) {
	if g.Traits().External {
		return
	}
	for _, name := range g.ShardNames() {
		q := b.declare(name)
		q.stream, q.cut = g.Traits().Positions, false
	}
}

// bindInlets makes and binds the inlets of an exchange. It looks at the log in the same step, which the product achieves with a fence.
func (b *broker) bindInlets(inlets []string) {
	for _, name := range inlets {
		if reconcile.WantsInlet(b.world.log.fold.State, queueName, name) {
			b.declare(name)
			b.bind(name)
		}
	}
}

// moveBindings takes effect at once, which the product achieves with an alternate exchange.
func (b *broker) moveBindings(swap *layout.Swap) {
	b.unbind(swap.From...)
	b.bind(swap.To)
}

func (b *broker) cut(g *routing.Generation) {
	for _, name := range g.ShardNames() {
		if q := b.queues[name]; q != nil {
			q.cut = true
		}
	}
}

func (b *broker) delete(names []string) {
	b.unbind(names...)
	for _, name := range names {
		if q := b.queues[name]; q != nil {
			b.world.trace("%s is deleted", name)
			delete(b.queues, name)
			q.destroy()
		}
	}
}

// count answers as a passive declare does, and so leaves out the messages that
// consumers hold. On a stream it counts from the saved position.
func (b *broker) count(name string) (backlog backend.Backlog) {
	q := b.queues[name]
	switch {
	case q == nil:
		backlog.Gone = true
	case q.stream:
		backlog.Messages = int64(len(q.entries))
	default:
		backlog.Messages, backlog.Readers = int64(q.ready(q.appended)), q.consumers()
	}
	return backlog
}

func (b *broker) countShards(shards backend.Shards, which []int) (backlogs []backend.Backlog) {
	for _, shard := range which {
		backlogs = append(backlogs, b.count(shards.Names[shard]))
	}
	return backlogs
}

func (b *broker) sum(names ...string) (messages, consumers int) {
	for _, name := range names {
		backlog := b.count(name)
		messages, consumers = messages+int(backlog.Messages), consumers+backlog.Readers
	}
	return messages, consumers
}

func (b *broker) census(queue, census string) (sidecars int) {
	for _, s := range b.queues[queue].ordinary {
		if census != "" && s.census == census {
			sidecars++
		}
	}
	return sidecars
}

func (b *broker) isFenced(name string) bool {
	q := b.queues[name]
	return q != nil && q.active() != nil
}
