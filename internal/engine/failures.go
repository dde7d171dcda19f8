package engine

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/wire"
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

// Failed implements consumerpool.Host.
func (r *reading) Failed(m *consumerpool.Message, outcome consumerpool.Outcome) time.Duration {
	l, version := r.queue.Layout(), r.queue.vhost.topology.LastVersion()
	if m.Failures == 0 && m.Redelivered && len(l.Failures) > 0 {
		fingerprint := fingerprint(r.spec.name, &m.Message)
		for _, failure := range l.Failures {
			if failure.Fingerprint == fingerprint {
				m.Failures, r.logged[m] = failure.Count, true
			}
		}
	}
	quorum := l.QueueType() == routing.Quorum
	// From RabbitMQ 4.3 a nack returns a message without failing it. A limit of the user's own still counts it.
	tellsApart := quorum && version.AtLeast(4, 3)
	failed := outcome != consumerpool.Nacked || !tellsApart
	if failed || l.MaxDeliveries != deliveriesUnder(&l.Spec, version) {
		m.Failures++
	}
	m.Returns = max(m.Returns+1, m.Failures)
	// A crash may well take the sidecar along next, so that count cannot wait.
	if outcome == consumerpool.Crashed && m.Failures < l.MaxDeliveries {
		r.recordFailures(m, m.Failures)
	}
	if !quorum {
		return 0
	}
	properties := parseProperties(m.Properties)
	if m.Failures > 0 {
		properties.SetHeaders(properties.Headers().With(wire.DeliveryCountHeader, wire.Long(int64(m.Failures))))
	}
	if tellsApart {
		properties.SetHeaders(properties.Headers().With(acquiredCountHeader, wire.Long(int64(m.Returns))))
	}
	m.Properties = properties.Append(nil)
	if !tellsApart {
		return 0
	}
	return layout.RetryDelay(l.Arguments, failed, m.Failures)
}

func (r *reading) recordFailures(m *consumerpool.Message, count int) {
	if q := r.queue; q.Layout().MaxDeliveries > 0 {
		r.logged[m] = true
		failure := layout.Failure{Fingerprint: fingerprint(r.spec.name, &m.Message), Count: count}
		q.vhost.tell(layout.Record{Type: layout.TypeFailures, Queue: q.name, Failures: []layout.Failure{failure}})
	}
}
