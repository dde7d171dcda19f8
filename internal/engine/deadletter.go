package engine

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// Headers that say why a message was parked, for whoever finds it.
const (
	HeaderKey        = routing.HeaderPrefix + "key"
	HeaderShard      = routing.HeaderPrefix + "shard"
	HeaderGroup      = routing.HeaderPrefix + "group"
	HeaderDeliveries = routing.HeaderPrefix + "deliveries"
	// HeaderUndecodable marks a stream record that is no message, and says why.
	HeaderUndecodable = routing.HeaderPrefix + "undecodable"
)

const (
	maxKeyInHeader = 1024
	// The settings are read for each batch of dead letters. A batch of one waits out
	// this pause since the last reading, and a full one none of it.
	settingsPause   = 200 * time.Millisecond
	fullBatch       = 256
	settingsTimeout = 2 * time.Second
)

// deadLetter is a message that leaves its queue without an ack.
type deadLetter struct {
	backend.Delivery
	fate         consumerpool.Fate
	failures     int
	key          routing.Key
	shard, group string
}

func (d *deadLetter) reason() string {
	switch d.fate {
	case consumerpool.FateRejected:
		return origin.Rejected
	case consumerpool.FateExpired:
		return origin.Expired
	}
	return origin.DeliveryLimit
}

// certainty is how well a sidecar knows where the broker would send a dead letter now.
type certainty int

const (
	// unsure leaves the work to the real queue.
	unsure certainty = iota
	// named is for an exchange that an argument names, which no policy overrides.
	named
	// sure is for settings that were read after the message died.
	sure
)

// deadLetterSettings asks the broker, since a policy may have changed a moment ago.
func (q *Queue) deadLetterSettings(ctx context.Context, letters int) (*layout.DeadLetters, certainty) {
	q.askingSettings.Lock()
	defer q.askingSettings.Unlock()
	l := q.Layout()
	if q.vhost.engine.management != nil && time.Since(q.settingsFailedAt) > policyInterval {
		wait.Sleep(ctx, settingsPause*time.Duration(max(0, fullBatch-letters))/fullBatch-time.Since(q.settingsAskedAt))
		spec, err := q.askSettings(ctx, l)
		if q.settingsAskedAt = time.Now(); err == nil {
			if !layout.SameSettings(&l.Spec, &spec) {
				q.settingsDoubted.Store(true)
				q.vhost.policiesDue.raise()
			}
			return layout.SettingsOf(spec.Arguments).DeadLetters, sure
		}
		q.settingsFailedAt = time.Now()
	}
	own := l.PolicyArguments
	if l.Declared != nil {
		own = layout.Overlay(l.Declared.Arguments, own)
	}
	switch known := q.Settings().DeadLetters; {
	case !l.HasRealQueue():
		// There is no queue for a policy to apply to.
		return known, sure
	case layout.SettingsOf(own).DeadLetters != nil, l.Generation.Backend.Borrowed():
		return known, named
	}
	return nil, unsure
}

func (q *Queue) askSettings(ctx context.Context, l *layout.Layout) (layout.Spec, error) {
	ctx, cancel := context.WithTimeout(ctx, settingsTimeout)
	defer cancel()
	policies, err := q.vhost.brokerPolicies(ctx)
	if err != nil {
		return layout.Spec{}, err
	}
	return q.currentSpec(ctx, l, policies)
}

// deadLetter does with each letter what the broker would, and parks what would
// otherwise be lost without the user's word. It returns those to be tried again.
func (q *Queue) deadLetter(ctx context.Context, letters []deadLetter) (left []deadLetter, failure error) {
	to, known := q.deadLetterSettings(ctx, len(letters))
	var forExchange, forBroker, forParking []deadLetter
	for _, d := range letters {
		switch {
		case d.fate == consumerpool.FateUndecodable:
			forParking = append(forParking, d)
		case d.fate == consumerpool.FateCycling:
			if err := q.endCycle(ctx, &d, to); err != nil {
				left, failure = append(left, d), err
			}
		case to != nil:
			forExchange = append(forExchange, d)
		case known != sure:
			forBroker = append(forBroker, d)
		case d.fate == consumerpool.FateOutOfTries:
			forParking = append(forParking, d)
		}
	}
	for i, err := range q.sendDeadLetters(ctx, forExchange, to) {
		d := forExchange[i]
		nowhere := errors.Is(err, queuebackend.ErrUnroutable) || errors.Is(err, backend.ErrGone)
		switch {
		case err == nil, nowhere && known == sure && d.fate != consumerpool.FateOutOfTries:
			// The broker drops a dead letter that has nowhere to go, too.
			q.counters.deadLettered.Add(1)
		case nowhere && known == sure, errors.Is(err, queuebackend.ErrNacked):
			forParking = append(forParking, d)
		case nowhere, wire.HasCode(err, wire.AccessRefused), errors.Is(err, queuebackend.ErrUnfit):
			forBroker = append(forBroker, d)
		default:
			left, failure = append(left, d), err
		}
	}
	for i, err := range q.sendToReject(ctx, forBroker) {
		d := forBroker[i]
		switch {
		case errors.Is(err, errNoWayIn), err == nil && d.fate == consumerpool.FateOutOfTries:
			// The real queue may have no dead-letter exchange, and would then drop it.
			forParking = append(forParking, d)
		case err == nil:
			q.counters.deadLettered.Add(1)
		default:
			left, failure = append(left, d), err
		}
	}
	for _, d := range forParking {
		if err := q.parkLetter(&d); err != nil {
			left, failure = append(left, d), err
		}
	}
	return left, failure
}

// died returns the letter's message with its death recorded.
func (q *Queue) died(d *deadLetter) (wire.Message, *wire.Properties) {
	m, properties := d.Message, parseProperties(d.Properties)
	dropBrokerCounts(properties)
	q.carrier().RecordDeath(&m, properties, d.reason(), time.Now())
	return m, properties
}

// parseProperties is for properties that the broker has checked.
func parseProperties(encoded []byte) *wire.Properties {
	var properties wire.Properties
	if wire.ParseProperties(encoded, &properties) != nil {
		return &wire.Properties{}
	}
	return &properties
}

func (q *Queue) sendDeadLetters(ctx context.Context, letters []deadLetter, to *layout.DeadLetters) []error {
	if len(letters) == 0 {
		return nil
	}
	messages := make([]wire.Message, len(letters))
	for i := range letters {
		m, properties := q.died(&letters[i])
		q.carrier().Show(&m, properties, q.vhost.mayClaim(ctx, properties[wire.UserID]))
		if to.RoutingKey != nil {
			m.RoutingKey = *to.RoutingKey
			properties.SetHeaders(properties.Headers().Without("CC"))
		}
		m.Properties = properties.Append(nil)
		messages[i] = m
	}
	return q.vhost.publisher.PublishAll(ctx, to.Exchange, messages)
}

// rejectExchange leads to the real queue. Whoever reads a message that came through
// it rejects it, so that the broker dead-letters it by the queue's settings of that moment.
func rejectExchange(l *layout.Layout) string { return routing.Stem(l.Name) + l.ID + "-rejected" }

func (q *Queue) sendToReject(ctx context.Context, letters []deadLetter) []error {
	l := q.Layout()
	if len(letters) == 0 || !l.HasRealQueue() || l.Generation.Backend.Borrowed() || l.QueueType() == routing.Stream {
		// No sidecar would reject them there.
		return slices.Repeat([]error{errNoWayIn}, len(letters))
	}
	messages := make([]wire.Message, len(letters))
	for i := range letters {
		m, properties := q.died(&letters[i])
		q.carrier().Defer(&m, properties)
		m.Properties = properties.Append(nil)
		messages[i] = m
	}
	return q.sendToRealQueue(ctx, rejectExchange(l), messages)
}

var errNoWayIn = errors.New("the sidecar's account needs write permission on the queue's own name")

// sendToRealQueue publishes through a fanout exchange of ours, which keeps the routing keys.
func (q *Queue) sendToRealQueue(ctx context.Context, exchange string, messages []wire.Message) []error {
	err := q.vhost.topology.Feed(ctx, exchange, q.name)
	if wire.HasCode(err, wire.AccessRefused) {
		err = fmt.Errorf("%w: %w", errNoWayIn, err)
	}
	if err != nil {
		return slices.Repeat([]error{err}, len(messages))
	}
	return q.vhost.publisher.PublishAll(ctx, exchange, messages)
}

func (q *Queue) parkLetter(d *deadLetter) error {
	m, properties := d.Message, parseProperties(d.Properties)
	var notes wire.Table
	cause := map[consumerpool.Fate]string{
		consumerpool.FateOutOfTries: "it failed too often",
		consumerpool.FateCycling:    "it seems to be in a cycle of expiries",
	}[d.fate]
	if d.Undecodable != nil {
		cause = "it cannot be decoded: " + d.Undecodable.Error()
		*properties = wire.Properties{wire.DeliveryMode: {amqp.Persistent}}
		notes = notes.Append(HeaderUndecodable, wire.String(fmt.Sprintf("offset %d: %v", d.ID, d.Undecodable)))
	}
	key := d.key.Of(&m, properties)
	notes = notes.Append(HeaderKey, wire.String(key[:min(len(key), maxKeyInHeader)])).
		Append(HeaderShard, wire.String(d.shard)).
		Append(HeaderGroup, wire.String(d.group)).
		Append(HeaderDeliveries, wire.Long(int64(d.failures)))
	dropBrokerCounts(properties)
	q.carrier().DeadLetter(&m, properties, d.reason(), time.Now())
	properties.SetHeaders(append(properties.Headers(), notes...))
	m.Properties = properties.Append(nil)
	if err := q.park(&m); err != nil {
		return err
	}
	q.vhost.engine.logger.Warn("parked a message; see `shardproxy dlq list`", "vhost", q.vhost.name, "queue", q.name,
		"cause", cmp.Or(cause, "its dead-letter queue is full, or the sidecar's account may not write to the exchange or to the queue's own name"))
	return nil
}

// endCycle drops a message that dead-lettering has brought back with no rejection
// on the way, as the broker would. One that somebody moved back looks the same, so
// the queue that it last died in must be known to send its dead letters this way.
func (q *Queue) endCycle(ctx context.Context, d *deadLetter, own *layout.DeadLetters) error {
	v, properties := q.vhost, parseProperties(d.Properties)
	last, from := origin.LastDeath(properties), own
	if last.Queue != q.name {
		from = v.deadLettersOf(ctx, last.Queue)
	}
	cameRound := from.Leads(last.RoutingKey, d.Exchange, d.RoutingKey)
	switch {
	case from == nil, cameRound && q.carrier().Cycle(properties) == origin.DeliveryLimit:
		return q.parkLetter(d)
	case cameRound:
		v.engine.logger.Warn("dropped a message in a cycle of dead letters with no rejection in it, as the broker does", "vhost", v.name, "queue", q.name)
		return nil
	}
	_, err := q.republish(ctx, []*backend.Delivery{&d.Delivery})
	if errors.Is(err, ErrNoShards) {
		return q.parkLetter(d)
	}
	return err
}

// deadLettersOf is nil when the queue has no dead-letter exchange, or that cannot be found out.
func (v *VHost) deadLettersOf(ctx context.Context, queue string) *layout.DeadLetters {
	if q := v.Queue(queue); q != nil {
		return q.Settings().DeadLetters
	}
	return v.otherDeadLetters.get(queue, func() *layout.DeadLetters {
		client := v.engine.management.IfReachable(ctx)
		if client == nil {
			return nil
		}
		// After a failure there are no arguments.
		found, _ := client.QueueSettings(ctx, v.name, queue)
		return layout.SettingsOf(found.Arguments).DeadLetters
	})
}

// mayClaim reports whether the sidecar's account may publish with this user_id:
// its own, or any if it has the impersonator tag.
func (v *VHost) mayClaim(ctx context.Context, user []byte) bool {
	return user != nil && v.claimable.get(string(user), func() bool {
		return nil == v.topology.Do(ctx, func(channel *amqp.Channel) error {
			if err := channel.Tx(); err != nil {
				return err
			}
			return cmp.Or(channel.PublishWithContext(ctx, controllog.Name, "", false, false, amqp.Publishing{UserId: string(user)}), channel.TxRollback())
		})
	})
}
