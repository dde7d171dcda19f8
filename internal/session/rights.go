package session

import (
	"slices"
	"strings"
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
	// key is the routing key, which a topic exchange's permissions go by.
	key string
}

// rights remembers what the broker lets this connection's user do. The sidecar
// works with its own account, so it asks before it acts for an app.
type rights struct {
	granted map[right]time.Time
	// version changes whenever what was granted may no longer hold.
	version uint64
	// onShards says whether the user may write to a queue's shards. A refusal is never
	// asked about again, since a publish on the app's channel could overtake the writer's.
	onShards map[*publish.Queue]bool
	// nearSizeLimit says that the broker has refused a body of twice the app's size.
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

func (r *rights) has(wanted right) bool {
	at, known := r.granted[wanted]
	return known && time.Since(at) < rightsLifetime
}

// check returns nil when the user has a right, running the probe unless the
// broker said so lately.
func (c *connection) check(wanted right, probe func(*channel) error) error {
	if c.rights.has(wanted) {
		return nil
	}
	err := c.onSpareChannel(probe)
	if err == nil {
		remember(&c.rights.granted, wanted, time.Now())
	}
	return err
}

// tryPublish probes with publishes that are rolled back.
func tryPublish(messages ...*wire.Message) func(*channel) error {
	return func(spare *channel) error {
		spare.send(wire.TxSelectID)
		for i := 0; i < len(messages) && spare.isOpen(); i++ {
			spare.publisher.writePublish(messages[i].Exchange, messages[i], false)
		}
		return spare.call(wire.TxRollbackID, nil)
	}
}

// checkWrites asks in one probe about all those rights to write that are not known.
func (c *connection) checkWrites(wanted []right) error {
	var probes []*wire.Message
	for _, r := range wanted {
		if !c.rights.has(r) {
			probes = append(probes, &wire.Message{Exchange: strings.Clone(r.name), RoutingKey: strings.Clone(r.key), Properties: wire.NoProperties})
		}
	}
	if probes == nil {
		return nil
	}
	if err := c.onSpareChannel(tryPublish(probes...)); err != nil {
		return err
	}
	for _, m := range slices.Backward(probes) {
		remember(&c.rights.granted, right{writeExchange, m.Exchange, m.RoutingKey}, time.Now())
	}
	return nil
}

func (c *connection) checkWrite(exchanges ...string) error {
	var wanted []right
	for _, exchange := range exchanges {
		wanted = append(wanted, right{kind: writeExchange, name: exchange})
	}
	return c.checkWrites(wanted)
}

// checkPublish checks the right to a publish's exchange and, with byKey, to its routing key. Only
// the broker can tell the second, and keys may never repeat. So one probe asks about all the publishes
// that the app has sent so far, unless one of those is refused.
func (c *connection) checkPublish(p *publishing, byKey bool) error {
	wanted := right{kind: writeExchange, name: p.Exchange}
	if byKey {
		wanted.key = p.RoutingKey
	}
	if c.rights.has(wanted) {
		return nil
	}
	batch, listed := []right{wanted}, map[string]bool{wanted.key: true}
	for frame := range c.app.socket.Reader.Ahead {
		if !byKey || len(batch) == maxRemembered/2 {
			break
		}
		if frame.Method() != wire.BasicPublishID {
			continue
		}
		if next, err := wire.ParsePublish(frame); err == nil && string(next.Exchange) == p.Exchange && !listed[string(next.RoutingKey)] {
			key := string(next.RoutingKey)
			batch, listed[key] = append(batch, right{writeExchange, p.Exchange, key}), true
		}
	}
	err := c.checkWrites(batch)
	if err != nil && len(batch) > 1 {
		err = c.checkWrites(batch[:1])
	}
	return err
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
	return c.check(right{kind: readQueue, name: queue}, func(spare *channel) error {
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
