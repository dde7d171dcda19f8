package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// fingerprint tells a message from others when it comes through another reader.
func fingerprint(group string, m *wire.Message) string {
	properties := parseProperties(m.Properties)
	dropBrokerCounts(properties)
	properties.SetHeaders(properties.Headers())
	digest := sha256.New()
	digest.Write(fmt.Appendf(nil, "%q %q %x", group, m.RoutingKey, properties.Append(nil)))
	digest.Write(m.Body)
	return hex.EncodeToString(digest.Sum(nil)[:fingerprintSize])
}

// tellsReturnsApart reports whether the app's queue can take a message back without
// counting a failed delivery, as a quorum queue does from RabbitMQ 4.3.
func (q *Queue) tellsReturnsApart() bool {
	return q.Layout().QueueType() == routing.Quorum && q.vhost.topology.LastVersion().AtLeast(4, 3)
}

// CameBack implements consumerpool.Host.
func (r *reading) CameBack(m *consumerpool.Message, outcome consumerpool.Outcome) time.Duration {
	q := r.queue
	l, tellsApart := q.Layout(), q.tellsReturnsApart()
	if r.forwarder != nil || !outcome.Blames() && !tellsApart {
		return 0
	}
	if m.Failures == 0 && m.Redelivered && len(l.Failures) > 0 {
		fingerprint := fingerprint(r.spec.name, &m.Message)
		for _, failure := range l.Failures {
			if failure.Fingerprint == fingerprint {
				m.Failures, r.logged[m] = failure.Count, true
			}
		}
	}
	returned := tellsApart && (outcome == consumerpool.Nacked || outcome == consumerpool.Recovered)
	// A limit of the user's own counts a nack on every broker.
	ownLimit := l.MaxDeliveries != deliveriesUnder(&l.Spec, q.vhost.topology.LastVersion())
	if outcome.Blames() && (!returned || ownLimit) {
		m.Failures++
	}
	m.Returns = max(m.Returns+1, m.Failures)
	// A crash may well take the sidecar along next, so that count cannot wait.
	if outcome == consumerpool.Crashed && m.Failures < l.MaxDeliveries {
		r.recordFailures(m, m.Failures)
	}
	q.showCounts(m)
	if !tellsApart {
		return 0
	}
	return layout.RetryDelay(l.Arguments, !returned, m.Failures)
}

// showCounts adds the headers in which a quorum queue tells of earlier deliveries.
func (q *Queue) showCounts(m *consumerpool.Message) {
	if q.Layout().QueueType() != routing.Quorum || m.Returns == 0 {
		return
	}
	properties := parseProperties(m.Properties)
	if m.Failures > 0 {
		properties.SetHeaders(properties.Headers().With(wire.DeliveryCountHeader, wire.Long(int64(m.Failures))))
	}
	if q.tellsReturnsApart() {
		properties.SetHeaders(properties.Headers().With(acquiredCountHeader, wire.Long(int64(m.Returns))))
	}
	m.Properties = properties.Append(nil)
}

func (r *reading) recordFailures(m *consumerpool.Message, count int) {
	if q := r.queue; q.Layout().MaxDeliveries > 0 {
		r.logged[m] = true
		failure := layout.Failure{Fingerprint: fingerprint(r.spec.name, &m.Message), Count: count}
		q.vhost.tell(layout.Failed{Queue: q.name, Failures: []layout.Failure{failure}})
	}
}
