package engine

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/origin"
	"github.com/shardproxy/shardproxy/internal/queuebackend"
	"github.com/shardproxy/shardproxy/internal/wait"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Headers that say why a message was given up, for whoever finds it.
const (
	HeaderKey        = routing.HeaderPrefix + "key"
	HeaderShard      = routing.HeaderPrefix + "shard"
	HeaderGroup      = routing.HeaderPrefix + "group"
	HeaderDeliveries = routing.HeaderPrefix + "deliveries"
	// HeaderUndecodable marks a stream record that is no message, and says why.
	HeaderUndecodable = routing.HeaderPrefix + "undecodable"
	// HeaderReplayFor names the one group that a replayed message is for.
	HeaderReplayFor = routing.HeaderPrefix + "replay-for"
)

const (
	burialRetryDelay = time.Second
	maxKeyInHeader   = 1024
)

// fingerprint tells a message from others when it comes through another reader.
func (r *reading) fingerprint(m *consumerpool.Message) string {
	var properties wire.Properties
	_ = wire.ParseProperties(m.Properties, &properties)
	properties.SetHeaders(properties.Headers().Without(wire.DeliveryCountHeader))
	digest := sha256.New()
	digest.Write(fmt.Appendf(nil, "%q %q %x", r.spec.name, m.RoutingKey, properties.Append(nil)))
	digest.Write(m.Body)
	return fmt.Sprintf("%x", digest.Sum(nil)[:8])
}

// Failed implements consumerpool.Host.
func (r *reading) Failed(m *consumerpool.Message, outcome consumerpool.Outcome) {
	l := r.queue.Layout()
	if m.Failures == 0 && m.Redelivered && len(l.Failures) > 0 {
		fingerprint := r.fingerprint(m)
		for _, failure := range l.Failures {
			if failure.Fingerprint == fingerprint {
				m.Failures, r.logged[m] = failure.Count, true
			}
		}
	}
	// A crash may well take the sidecar along next, so that count cannot wait.
	if m.Failures++; outcome == consumerpool.Crashed && m.Failures < l.MaxDeliveries {
		r.recordFailures(m, m.Failures)
	}
	var properties wire.Properties
	if l.QueueType() == routing.Quorum && wire.ParseProperties(m.Properties, &properties) == nil {
		properties.SetHeaders(properties.Headers().With(wire.DeliveryCountHeader, wire.Long(int64(m.Failures))))
		m.Properties = properties.Append(nil)
	}
}

func (r *reading) recordFailures(m *consumerpool.Message, count int) {
	if q := r.queue; q.Layout().MaxDeliveries > 0 {
		r.logged[m] = true
		q.vhost.tell(layout.Record{
			Type: layout.TypeFailures, Queue: q.name, Failures: []layout.Failure{{Fingerprint: r.fingerprint(m), Count: count}},
		})
	}
}

// burial is a message on its way to a dead-letter exchange or the parking queue.
type burial struct {
	message  *consumerpool.Message
	rejected bool
}

// Bury implements consumerpool.Host.
func (r *reading) Bury(m *consumerpool.Message, rejected bool) bool {
	q := r.queue
	l := q.Layout()
	_, hasDeadLetters := l.Arguments.Get("x-dead-letter-exchange")
	if rejected && (!feedOf(m.Shard()).streamed || !hasDeadLetters) {
		return false
	}
	if q.burials = append(q.burials, burial{m, rejected}); !q.burying {
		q.burying = true
		q.vhost.tasks.Go(q.buryAll)
	}
	return true
}

func (q *Queue) buryAll() {
	for {
		q.mu.Lock()
		if q.burying = len(q.burials) > 0; !q.burying {
			q.mu.Unlock()
			return
		}
		next := q.burials[0]
		q.burials = q.burials[1:]
		q.mu.Unlock()

		// This ends only with success, or with the queue and its readers.
		for err := q.bury(next); err != nil && wait.Sleep(q.ctx, burialRetryDelay); err = q.bury(next) {
			q.vhost.raise(problemBurial, q.name, fmt.Sprintf("cannot dead-letter or park a message: %v", err),
				"it stays in its shard, and is tried again until it works")
		}
		q.vhost.resolve(problemBurial, q.name)
		q.change(func() {
			r := feedOf(next.message.Shard()).reading
			if q.ctx.Err() != nil {
				// The burial may have failed, so no ack must reach the broker.
				r.dropFeeds(func(*feed) bool { return true })
			}
			r.group.Buried(next.message)
		})
	}
}

func (q *Queue) bury(b burial) error {
	l, m := q.Layout(), q.deadLetter(b)
	if exchange, set := l.Arguments.Get("x-dead-letter-exchange"); set && b.message.Undecodable == nil {
		routed := *m
		if key, set := l.Arguments.Get("x-dead-letter-routing-key"); set {
			routed.RoutingKey = string(key.Data)
		}
		err := q.vhost.publisher.PublishAndWait(q.ctx, string(exchange.Data), &routed)
		nowhere := errors.Is(err, queuebackend.ErrUnroutable) || errors.Is(err, backend.ErrGone)
		// The broker drops a rejected message that has nowhere to go, too.
		if err == nil || nowhere && b.rejected {
			q.counters.deadLettered.Add(1)
			return nil
		}
		if !nowhere && !wire.HasCode(err, wire.AccessRefused) {
			return err
		}
	}
	if err := q.park(m); err != nil {
		return err
	}
	cause := "it failed too often"
	if b.message.Undecodable != nil {
		cause = "it cannot be decoded: " + b.message.Undecodable.Error()
	}
	q.vhost.engine.logger.Warn("parked a message; see `shardproxy dlq list`", "vhost", q.vhost.name, "queue", q.name, "cause", cause)
	return nil
}

func (q *Queue) deadLetter(b burial) *wire.Message {
	f, m := feedOf(b.message.Shard()), b.message.Message
	var properties wire.Properties
	var notes wire.Table
	if b.message.Undecodable != nil || wire.ParseProperties(m.Properties, &properties) != nil {
		properties = wire.Properties{wire.DeliveryMode: {amqp.Persistent}}
		notes = notes.Append(HeaderUndecodable, wire.String(fmt.Sprintf("offset %d: %v", b.message.ID, b.message.Undecodable)))
	}
	reason := "rejected"
	if !b.rejected {
		reason = "delivery_limit"
		key := f.generation.Key.Of(&m, &properties)
		notes = notes.Append(HeaderKey, wire.String(strings.Clone(key[:min(len(key), maxKeyInHeader)]))).
			Append(HeaderShard, wire.String(f.generation.ShardName(b.message.Shard().Index))).
			Append(HeaderGroup, wire.String(f.reading.spec.name)).
			Append(HeaderDeliveries, wire.Long(int64(b.message.Failures)))
	}
	properties.SetHeaders(properties.Headers().Without(wire.DeliveryCountHeader))
	q.carrier().DeadLetter(&m, &properties, reason, time.Now())
	properties.SetHeaders(append(properties.Headers(), notes...))
	m.Properties = properties.Append(nil)
	return &m
}

// wrapForShard is Carrier.Wrap, but keeps the group that a replay is for.
func wrapForShard(carrier origin.Carrier, m *wire.Message, properties *wire.Properties, redelivered bool) {
	group, addressed := properties.Headers().Get(HeaderReplayFor)
	if carrier.Wrap(m, properties, redelivered); addressed {
		properties.SetHeaders(properties.Headers().Append(HeaderReplayFor, group))
	}
}

func isForAnotherGroup(m *wire.Message, group string) bool {
	var properties wire.Properties
	if !bytes.Contains(m.Properties, []byte(HeaderReplayFor)) || wire.ParseProperties(m.Properties, &properties) != nil {
		return false
	}
	addressee, addressed := properties.Headers().Get(HeaderReplayFor)
	return addressed && string(addressee.Data) != group
}
