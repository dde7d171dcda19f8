package session

import (
	"time"
	"unicode/utf8"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/publish"
	"github.com/shardproxy/shardproxy/routing"
)

const (
	// rightsLifetime is how long the broker's word on a right is trusted.
	rightsLifetime = time.Minute
	// maxRemembered bounds each of a connection's caches; a full one starts afresh.
	maxRemembered = 4096
	// alwaysAccepted is a size of body that no broker is set to refuse.
	alwaysAccepted = 1 << 10
)

type rightKind uint8

const (
	writeExchange rightKind = iota
	readQueue
	claimUserID
)

type right struct {
	kind rightKind
	name string
}

// rights remembers what the broker lets this connection's user do. The sidecar
// works with its own account, so it asks before it acts for an app.
type rights struct {
	granted map[right]time.Time
	// version changes whenever what was granted may no longer hold.
	version uint64
	// slowPath lists the queues whose shards the user may not write to. That is
	// never asked again: a publish by the fast path would overtake earlier ones.
	slowPath map[*publish.Queue]bool
	// largestBody is the largest that the broker is known to accept.
	largestBody   int
	nearSizeLimit bool
	// policies remembers which names match a policy, by kind.
	policies [2]map[string]bool
}

func remember[K comparable, V any](cache *map[K]V, key K, value V) {
	if *cache == nil || len(*cache) >= maxRemembered {
		*cache = map[K]V{}
	}
	(*cache)[key] = value
}

func (r *rights) forget() {
	r.granted = nil
	r.version++
}

// check returns nil when the user has a right, running the probe unless the
// broker said so lately.
func (c *connection) check(wanted right, probe func(*channel) error) error {
	if at, known := c.rights.granted[wanted]; known && time.Since(at) < rightsLifetime {
		return nil
	}
	err := c.onSpareChannel(probe)
	if err == nil {
		remember(&c.rights.granted, wanted, time.Now())
	}
	return err
}

// tryPublish probes with a publish that is rolled back.
func tryPublish(m *wire.Message) func(*channel) error {
	return func(spare *channel) error {
		spare.send(wire.TxSelectID)
		if spare.isOpen() {
			spare.publisher.writePublish(m.Exchange, m, false)
		}
		return spare.call(wire.TxRollbackID, nil)
	}
}

func (c *connection) checkWrite(exchange string) error {
	return c.check(right{writeExchange, exchange}, tryPublish(&wire.Message{Exchange: exchange, Properties: wire.NoProperties}))
}

// pastAccessCheck reads the refusal of a probe that is made to fail, at a later
// step than the broker's check of the user's rights.
func pastAccessCheck(err error) error {
	if wire.HasCode(err, wire.PreconditionFailed) || wire.HasCode(err, wire.NotFound) {
		return nil
	}
	return err
}

// tryPriority probes with a consume whose priority is no number, and so touches no message.
func tryPriority(queue string, priority wire.Value) func(*channel) error {
	return func(spare *channel) error {
		return spare.call(&wire.BasicConsume{Queue: queue, Arguments: wire.Table{}.Append("x-priority", priority)}, nil)
	}
}

func (c *connection) checkRead(queue string) error {
	return c.check(right{readQueue, queue}, func(spare *channel) error {
		if !fitsARefusal(queue) {
			// This takes the right to write as well, and removes no binding that exists.
			return spare.call(&wire.QueueUnbind{Queue: queue, Exchange: queue, RoutingKey: routing.Prefix + "checks-the-right-to-read"}, nil)
		}
		return pastAccessCheck(tryPriority(queue, wire.String("shardproxy checks the right to read"))(spare))
	})
}

// fitsARefusal reports whether the broker can name the queue in a refusal. It cuts
// the text at 255 characters, and drops the connection when those take more bytes.
func fitsARefusal(queue string) bool {
	const roomInText = 64
	return len(queue) <= roomInText || len(queue) == utf8.RuneCountInString(queue)
}

// checkConfigure probes with a declare whose argument is invalid.
func (c *connection) checkConfigure(queue string) error {
	return c.onSpareChannel(func(spare *channel) error {
		invalid := wire.Table{}.Append("x-expires", wire.String("shardproxy checks the right to configure"))
		return pastAccessCheck(spare.call(&wire.QueueDeclare{Queue: queue, Durable: true, Arguments: invalid}, nil))
	})
}

// recheckConsumers ends the consumers of a user who has lost the right to read.
func (c *connection) recheckConsumers() {
	c.turn.Lock()
	defer c.turn.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.rights.forget()
	var consumers []*consumer
	for _, ch := range c.channels {
		for _, consumer := range ch.receiver.consumers {
			consumers = append(consumers, consumer)
		}
	}
	for _, consumer := range consumers {
		if consumer.hasEnded() {
			continue
		}
		if err := c.checkRead(consumer.queue); wire.HasCode(err, wire.AccessRefused) {
			consumer.receiver.fail(wire.BasicConsumeID, err)
		}
	}
	c.endAppBatch()
}

// hasPolicy is sharded.VHost.Policy for the publish path, where it must be cheap.
func (c *connection) hasPolicy(kind routing.Kind, name []byte) bool {
	if !c.vhost.HasPolicies() {
		return false
	}
	cache := &c.rights.policies[0]
	if kind == routing.KindExchange {
		cache = &c.rights.policies[1]
	}
	matches, known := (*cache)[string(name)]
	if !known {
		matches = c.vhost.Policy(kind, string(name)) != nil
		remember(cache, string(name), matches)
	}
	return matches
}
