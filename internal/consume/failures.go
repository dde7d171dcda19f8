package consume

import (
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/settings"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/routing"
)

// tellsReturnsApart reports whether the app's queue can take a message back without
// counting a failed delivery, as a quorum queue does from RabbitMQ 4.3.
func tellsReturnsApart(q *sharded.Queue) bool {
	return q.Layout().QueueType() == routing.QuorumQueue && q.VHost.Topology.LastVersion().AtLeast(4, 3)
}

func (h *host) CameBack(m *consumerpool.Message, outcome consumerpool.Outcome) time.Duration {
	q := h.queue
	l, tellsApart := q.Layout(), tellsReturnsApart(q)
	if h.spec.role == forForwarder || !outcome.Blames() && !tellsApart {
		return 0
	}
	if m.Failures == 0 && m.Redelivered && len(l.Failures) > 0 {
		if count := loggedFailures(l, origin.Fingerprint(h.spec.name, &m.Message)); count > 0 {
			m.Failures, h.logged[m] = count, true
		}
	}
	returned := tellsApart && (outcome == consumerpool.Nacked || outcome == consumerpool.Recovered)
	// A limit of the user's own counts a nack on every broker.
	ownLimit := l.MaxDeliveries != settings.Deliveries(&l.Spec, q.VHost.Topology.LastVersion())
	if outcome.Blames() && (!returned || ownLimit) {
		m.Failures++
	}
	m.Returns = max(m.Returns+1, m.Failures)
	// A crash may well take the sidecar along next, so that count cannot wait.
	if outcome == consumerpool.Crashed && m.Failures < l.MaxDeliveries {
		h.recordFailures(m, m.Failures)
	}
	showCounts(q, m)
	if !tellsApart {
		return 0
	}
	return layout.RetryDelay(l.Arguments, !returned, m.Failures)
}

func loggedFailures(l *layout.Layout, fingerprint string) int {
	if at := slices.IndexFunc(l.Failures, func(f layout.Failure) bool { return f.Fingerprint == fingerprint }); at >= 0 {
		return l.Failures[at].Count
	}
	return 0
}

// showCounts adds the headers in which a quorum queue tells of earlier deliveries.
func showCounts(q *sharded.Queue, m *consumerpool.Message) {
	if q.Layout().QueueType() != routing.QuorumQueue || m.Returns == 0 {
		return
	}
	properties := m.Parsed()
	if m.Failures > 0 {
		properties.SetHeaders(properties.Headers().With(wire.DeliveryCountHeader, wire.Long(int64(m.Failures))))
	}
	if tellsReturnsApart(q) {
		properties.SetHeaders(properties.Headers().With(origin.AcquiredCountHeader, wire.Long(int64(m.Returns))))
	}
	m.Properties = properties.Append(nil)
}

func (h *host) recordFailures(m *consumerpool.Message, count int) {
	if q := h.queue; q.Layout().MaxDeliveries > 0 {
		h.logged[m] = true
		failure := layout.Failure{Fingerprint: origin.Fingerprint(h.spec.name, &m.Message), Count: count}
		q.VHost.Tell(layout.Failed{Queue: q.Name, Failures: []layout.Failure{failure}})
	}
}
