package publish

import (
	"crypto/rand"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/origin"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/sharded"
)

// minReceiptTTL keeps the request for a receipt off messages that may expire in
// the real queue, where it would show on the dead letter.
const minReceiptTTL = 10 * time.Second

// MayAskReceipt reports whether a forwarder will take this publish from the inlet, behind all that is there.
func (r *Route) MayAskReceipt(properties *wire.Properties) bool {
	l, now := r.Queue.Layout(), time.Now()
	if l.Inlet() == nil || len(l.Inlets) != 1 || l.Swap != nil || l.HasLimitsInShards() || r.Queue.VHost.Peers.HasOlderPeers() {
		return false
	}
	expiry := origin.ExpiryOf(properties, r.Queue.Settings().TTL, now)
	return expiry.At == 0 || r.Queue.Attended() && !expiry.AtOnce && !expiry.Passed(now.Add(minReceiptTTL))
}

// Receipt is one publish's request, to the forwarder of each queue that it reaches.
type Receipt struct{ asker, token string }

// NewReceipt adds the request to a publish. Hold a route first, so that this sidecar is a writer.
func NewReceipt(v *sharded.VHost, m *wire.Message, properties *wire.Properties) Receipt {
	r := Receipt{v.Log.Writer(), rand.Text()}
	properties.SetHeaders(properties.Headers().With(origin.ReceiptHeader, wire.String(r.token+" "+r.asker)))
	m.Properties = properties.Append(nil)
	return r
}

// Expect calls answered, which must not block, if the receipt of a route's queue comes in time.
func (r Receipt) Expect(route *Route, answered func(sameGeneration bool)) {
	forget := route.Queue.VHost.Notices.Expect(r.token+route.Queue.Layout().ID, func(generation string) { answered(generation == route.Generation.ID) })
	time.AfterFunc(ReceiptLifetime, forget)
}

// SendReceipt answers the request of a message that a generation has stored, if it has one.
func (q *Queue) SendReceipt(request, generation string) {
	if token, asker, asked := strings.Cut(request, " "); asked {
		q.VHost.Notices.Answer(asker, token+q.Layout().ID, generation)
	}
}
