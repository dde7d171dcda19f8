package layout

import (
	"reflect"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Unlimited stands for a limit that is not set.
const Unlimited = -1

// Settings are what a queue's arguments and policies make it do.
type Settings struct {
	// DeadLetters is nil for a queue with no dead-letter exchange.
	DeadLetters *DeadLetters

	// Each of these is Unlimited when it is not set.
	TTL, Expires, ConsumerTimeout      time.Duration
	MaxLength, MaxBytes, DeliveryLimit int64
}

// DeadLetters says where a queue sends its dead letters.
type DeadLetters struct {
	Exchange string
	// RoutingKey replaces the message's own, unless it is nil.
	RoutingKey *string
	// AtLeastOnce says that the queue keeps a dead letter until it can be routed.
	AtLeastOnce bool
}

// SettingsOf reads a queue's arguments. A stream has retention in place of TTLs
// and length limits, so it has none of those.
func SettingsOf(arguments wire.Table) Settings {
	s := Settings{
		TTL: Unlimited, Expires: Unlimited, MaxLength: Unlimited, MaxBytes: Unlimited,
		ConsumerTimeout: milliseconds(arguments, "x-consumer-timeout"), DeliveryLimit: limit(arguments, "x-delivery-limit"),
	}
	if exchange, set := arguments.Get("x-dead-letter-exchange"); set {
		s.DeadLetters = &DeadLetters{Exchange: string(exchange.Data)}
		s.DeadLetters.AtLeastOnce = arguments.Text("x-dead-letter-strategy") == "at-least-once" &&
			arguments.Text("x-queue-type") == string(routing.QuorumQueue) && arguments.Text("x-overflow") == "reject-publish"
		if key, set := arguments.Get("x-dead-letter-routing-key"); set {
			s.DeadLetters.RoutingKey = new(string(key.Data))
		}
	}
	if arguments.Text("x-queue-type") != string(routing.StreamQueue) {
		s.TTL, s.Expires = milliseconds(arguments, "x-message-ttl"), milliseconds(arguments, "x-expires")
		s.MaxLength, s.MaxBytes = limit(arguments, "x-max-length"), limit(arguments, "x-max-length-bytes")
	}
	return s
}

// LimitsLength reports whether there is a limit on the number of messages or on their bytes.
func (s *Settings) LimitsLength() bool { return s.MaxLength != Unlimited || s.MaxBytes != Unlimited }

func limit(arguments wire.Table, name string) int64 {
	if n, set := arguments.Integer(name); set && n >= 0 {
		return n
	}
	return Unlimited
}

func milliseconds(arguments wire.Table, name string) time.Duration {
	// The cap keeps a huge value from overflowing.
	const century = 100 * 365 * 24 * time.Hour
	if n := limit(arguments, name); n != Unlimited {
		return time.Duration(min(n, century.Milliseconds())) * time.Millisecond
	}
	return Unlimited
}

// Lower returns the lower of two limits, either of which may be Unlimited.
func Lower[T ~int64](a, b T) T {
	if a == Unlimited || b == Unlimited {
		return max(a, b)
	}
	return min(a, b)
}

// Leads reports whether a dead letter that had one routing key would arrive
// through this exchange with another.
func (d *DeadLetters) Leads(from, exchange, routingKey string) bool {
	if d == nil || d.Exchange != exchange {
		return false
	}
	if d.RoutingKey != nil {
		from = *d.RoutingKey
	}
	return from == routingKey
}

// SameSettings reports whether two specs say the same of the queue's settings.
func SameSettings(a, b *Spec) bool {
	return reflect.DeepEqual(a.Arguments.Decoded(), b.Arguments.Decoded()) && a.Unknown == b.Unknown && a.MaxDeliveries == b.MaxDeliveries
}

// HasLimitsInShards reports whether the shards themselves may enforce a TTL or a
// share of a length limit, which only new shards can change.
func (l *Layout) HasLimitsInShards() bool {
	g, s := &l.Generation, SettingsOf(l.Arguments)
	limited := s.TTL != Unlimited || s.LimitsLength()
	return limited && !g.Bare() && g.Traits().Exchanges
}

// Knows reports whether a generation belongs to a layout, is being made or is being removed.
func (s *State) Knows(generation string) bool {
	for _, l := range s.Layouts {
		if l.Has(generation) {
			return true
		}
	}
	return s.Proposal(generation) != nil || s.Notes[NoteKey(sideNotes, generation)] != nil ||
		slices.ContainsFunc(s.Discarded, func(g routing.Generation) bool { return g.ID == generation })
}

// RetryDelay is how long a quorum queue of RabbitMQ 4.3 holds back a message that comes back to it.
func RetryDelay(arguments wire.Table, failed bool, failures int) time.Duration {
	kind, least := arguments.Text("x-delayed-retry-type"), milliseconds(arguments, "x-delayed-retry-min")
	applies := kind == "all" || kind == "failed" && failed || kind == "returned" && !failed
	if !applies || least <= 0 {
		return 0
	}
	most := milliseconds(arguments, "x-delayed-retry-max")
	if most <= 0 {
		most = least
	}
	return min(least*min(time.Duration(max(1, failures)), most/least+1), most)
}

// NeedsShardsFor reports whether the shards cannot serve a queue with these arguments.
func (l *Layout) NeedsShardsFor(arguments wire.Table) bool {
	g := &l.Generation
	if !g.Traits().Exchanges {
		return false
	}
	if !g.Bare() {
		return Inequivalent(l.Arguments, arguments) != ""
	}
	return g.Traits().Priorities && limit(l.Arguments, "x-max-priority") != limit(arguments, "x-max-priority")
}
