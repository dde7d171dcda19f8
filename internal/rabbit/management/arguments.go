package management

import (
	"encoding/binary"
	"encoding/json"
	"maps"
	"math"
	"slices"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// precedence says what counts when a queue's argument and a policy disagree.
type precedence int

const (
	argumentWins precedence = iota
	policyWins
	lowerWins
)

// policyArguments are the policy keys that have an x- argument, and how a
// classic queue resolves each.
var policyArguments = map[string]precedence{
	"message-ttl": lowerWins, "expires": lowerWins, "max-length": lowerWins, "max-length-bytes": lowerWins,
	"delivery-limit": lowerWins, "consumer-timeout": lowerWins, "max-in-memory-length": lowerWins, "max-in-memory-bytes": lowerWins,
	"dead-letter-exchange": argumentWins, "dead-letter-routing-key": argumentWins, "dead-letter-strategy": argumentWins,
	"overflow": argumentWins, "queue-mode": argumentWins, "queue-version": argumentWins, "queue-leader-locator": argumentWins,
	"max-age": policyWins, "stream-max-segment-size-bytes": policyWins, "stream-filter-size-bytes": policyWins,
	"initial-cluster-size": policyWins,
	"delayed-retry-type":   policyWins, "delayed-retry-min": lowerWins, "delayed-retry-max": lowerWins,
	"consumer-disconnected-timeout": lowerWins,
}

// Effective merges the arguments of a queue that need not exist with the
// policies that its name and type would get.
func Effective(policies []Policy, name, queueType string, own wire.Table) (wire.Table, error) {
	return target{name: name, kind: queueType}.effective(policies, own)
}

func (t target) effective(policies []Policy, own wire.Table) (wire.Table, error) {
	policies, err := t.allInForce(policies)
	if err != nil {
		return nil, err
	}
	var definition wire.Table
	for _, policy := range policies {
		definition = merge(definition, policy.Arguments(), operatorPrecedence)
	}
	return merge(own, definition, t.precedence), nil
}

func operatorPrecedence(key string) precedence { return max(policyArguments[key], policyWins) }

func (t target) precedence(key string) precedence {
	if (t.kind == quorum && key == "overflow") || (t.kind == stream && key == "max-length-bytes") {
		return policyWins
	}
	return policyArguments[key]
}

func asArguments(definition map[string]any) wire.Table {
	arguments := map[string]any{}
	for key, value := range definition {
		if _, known := policyArguments[key]; known {
			arguments["x-"+key] = value
		}
	}
	return encodeTable(arguments)
}

func merge(own, policy wire.Table, rule func(key string) precedence) wire.Table {
	merged := append(wire.Table{}, own...)
	for field, value := range policy.All() {
		name := string(field)
		existing, set := own.Get(name)
		if wins := rule(name[len("x-"):]); !set || wins == policyWins || (wins == lowerWins && limit(value) < limit(existing)) {
			merged = merged.With(name, value)
		}
	}
	return merged
}

// limit orders limits, of which a negative one is none.
func limit(value wire.Value) int64 {
	if n, ok := value.Integer(); ok && n >= 0 {
		return n
	}
	return math.MaxInt64
}

func encodeTable(fields map[string]any) wire.Table {
	table := wire.Table{}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		table = table.Append(name, encodeValue(fields[name]))
	}
	return table
}

func encodeValue(decoded any) wire.Value {
	switch value := decoded.(type) {
	case string:
		return wire.String(value)
	case bool:
		return wire.Bool(value)
	case float64:
		return encodeNumber(value)
	case json.Number:
		if n, err := value.Int64(); err == nil {
			return wire.Long(n)
		}
		number, _ := value.Float64()
		return encodeFloat(number)
	case map[string]any:
		return wire.Nested(encodeTable(value))
	case []any:
		elements := make([]wire.Value, len(value))
		for i, element := range value {
			elements[i] = encodeValue(element)
		}
		return wire.Array(elements...)
	}
	return wire.Value{Type: 'V'}
}

// encodeNumber restores the integers that JSON made floats.
func encodeNumber(number float64) wire.Value {
	switch {
	case number != math.Trunc(number):
		return encodeFloat(number)
	case number >= math.MaxInt64:
		return wire.Long(math.MaxInt64)
	}
	return wire.Long(int64(number))
}

func encodeFloat(number float64) wire.Value {
	return wire.Value{Type: 'd', Data: binary.BigEndian.AppendUint64(nil, math.Float64bits(number))}
}
