package routing

import (
	"regexp"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Kind says whether apps publish to an exchange or to a queue of the name.
type Kind string

// The kinds of policy and layout.
const (
	KindQueue    Kind = "queue"
	KindExchange Kind = "exchange"
)

// Order says how a key's messages are handed to consumers.
type Order string

// The orders.
const (
	// OrderKey pipelines a key to one consumer.
	OrderKey Order = "key"
	// OrderStrict keeps one message of a key in flight.
	OrderStrict Order = "strict"
	// OrderNone is a plain work queue.
	OrderNone Order = "none"
)

// MaxGroupName is in bytes. It leaves room for the suffixes of saved positions.
const MaxGroupName = 128

// Policy seeds the first layout of each name that it matches.
type Policy struct {
	Kind    Kind
	Pattern *regexp.Regexp
	// VHost is "" for every vhost.
	VHost    string
	Priority int

	Key     Key
	Shards  int
	Weights []int
	// Backend is "" for the type that the app declares.
	Backend Backend
	// Prefetch is each reader's window; 0 picks one from the shard count.
	Prefetch int

	Order Order
	// OrderGiven is false when Order is a default.
	OrderGiven bool
	// MaxDeliveries is 0 for what the app's own queue would do.
	MaxDeliveries int
	// RetryDelay holds a requeued message back; it doubles with each try.
	RetryDelay time.Duration
	// Arguments are queue arguments that AMQP cannot tell us. Nil is unknown.
	Arguments wire.Table

	// From lists the exchanges whose publishes this sidecar routes to the shards itself. It is not logged.
	From []string

	// StreamName picks the super stream's name, or attaches to one that exists.
	StreamName string
	Stream     StreamSettings
	// Group and Start belong to this sidecar's consumers and are not logged.
	Group string
	Start Start
}

// StreamSettings are a super stream's options. Zero values leave the default.
type StreamSettings struct {
	MaxAge        time.Duration `json:"max_age,omitempty"`
	MaxBytes      int64         `json:"max_bytes,omitempty"`
	SegmentBytes  int64         `json:"segment_bytes,omitempty"`
	LeaderLocator string        `json:"leader_locator,omitempty"`
	FilterBytes   int           `json:"filter_bytes,omitempty"`
	Replicas      int           `json:"replicas,omitempty"`
	// Filter is where a published message's filter value comes from.
	Filter Key `json:"filter,omitempty"`
}

// Policies is a sidecar's policies in the order of its configuration.
type Policies []Policy

// Match returns the policy for a name, or nil. The highest priority wins, and
// among equals the first. Internal and broker-made names match nothing.
func (ps Policies) Match(vhost string, kind Kind, name string) *Policy {
	if IsReserved(name) {
		return nil
	}
	var best *Policy
	for i := range ps {
		p := &ps[i]
		if p.Kind == kind && p.AppliesTo(vhost) && (best == nil || p.Priority > best.Priority) && p.Pattern.MatchString(name) {
			best = p
		}
	}
	return best
}

// AppliesTo reports whether the policy holds in this vhost.
func (p *Policy) AppliesTo(vhost string) bool { return p.VHost == "" || p.VHost == vhost }
