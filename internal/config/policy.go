package config

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/routing"
)

type policy = routing.Policy

const maxPolicies = 1000

var queueSettings = []setting[policy]{
	{key: "queue", help: "shard the queue of this `NAME`, or those that a regular expression matches", apply: pattern(routing.KindQueue)},
	{key: "exchange", help: "shard an exchange of this `NAME` or pattern, as the sharding plugin does", apply: pattern(routing.KindExchange)},
	{key: "vhost", help: "the one `VHOST` in which the policy holds (default: all)",
		apply: into(func(p *policy) *string { return &p.VHost }, shortName)},
	{key: "priority", help: "of the policies that match, the highest `NUMBER` wins (default 0)",
		apply: into(func(p *policy) *int { return &p.Priority }, integer(math.MinInt32, math.MaxInt32))},
	{key: "key", help: "`SOURCE` of the key: " + routing.KeySourceForms + "; A+B joins two, A=~REGEXP takes a group; of several, the first present", list: true,
		apply: into(func(p *policy) *routing.Key { return &p.Key }, keySources)},
	{key: "from", help: "exchanges that the queue is bound to, as `NAME,NAME,...`, whose publishes are to skip the inlet", list: true,
		apply: into(func(p *policy) *[]string { return &p.From }, listOf(fromExchange))},
	{key: "shards", help: "`NUMBER` of shards (default 8, or as many as there are weights)",
		apply: into(func(p *policy) *int { return &p.Shards }, integer(1, routing.MaxShards))},
	{key: "weights", help: "each shard's share of the keys, as `N,N,...`; not for streams", list: true,
		apply: into(func(p *policy) *[]int { return &p.Weights }, listOf(integer(1, routing.MaxWeight)))},
	choice("backend", "`TYPE` of the shards: classic, quorum or stream (default: the type that the app declares, else classic)", "",
		func(p *policy) *routing.Backend { return &p.Backend }, "classic", "quorum", "stream"),
	{key: "prefetch", help: "`NUMBER` of messages that each shard's reader reads ahead at most (default: from the shard count)",
		apply: into(func(p *policy) *int { return &p.Prefetch }, integer(1, routing.MaxPrefetch))},
	choice("order", "`ORDER`: strict has one message of a key in flight, key pipelines a key to one consumer, none is a work queue (default: strict if a key is named, else key)", "",
		func(p *policy) *routing.Order { return &p.Order }, "key", "strict", "none"),
	{key: "max_deliveries", help: "dead-letter a message after this `NUMBER` of deliveries (default: as the app's queue would)",
		apply: into(func(p *policy) *int { return &p.MaxDeliveries }, integer(1, math.MaxInt32))},
	{key: "retry_delay", help: "hold a requeued message back for this `INTERVAL`, doubled with each try",
		apply: into(func(p *policy) *time.Duration { return &p.RetryDelay }, interval(0, maxWait))},
	{key: "arguments", help: "queue arguments that AMQP cannot reveal, as `YAML`: '{x-dead-letter-exchange: dead}'",
		apply: into(func(p *policy) *wire.Table { return &p.Arguments }, queueArguments)},
}

var streamSettings = []setting[policy]{
	{key: "stream_name", help: "`NAME` of the super stream to make or attach to; implies backend stream",
		apply: into(func(p *policy) *string { return &p.StreamName }, shortName)},
	{key: "group", help: "streams: `NAME` under which this sidecar's consumers keep their position",
		apply: into(func(p *policy) *string { return &p.Group }, groupName)},
	{key: "start", help: "streams: `PLACE` at which a new group starts: first, last, next, an offset, a time or an interval (default first)",
		apply: into(func(p *policy) *routing.Start { return &p.Start }, fromText(routing.ParseStart))},
	{key: "filter", help: "streams: `SOURCE` of a published message's filter value", list: true,
		apply: into(func(p *policy) *routing.Key { return &p.Stream.Filter }, keySources)},
	{key: "max_age", help: "streams: keep messages for this `INTERVAL` (default: until every group has read them)",
		apply: into(func(p *policy) *time.Duration { return &p.Stream.MaxAge }, interval(time.Second, forever))},
	{key: "max_bytes", help: "streams: keep at most this `SIZE` in each partition",
		apply: into(func(p *policy) *int64 { return &p.Stream.MaxBytes }, size(1))},
	{key: "segment_bytes", help: "streams: `SIZE` of a segment file, the unit of retention",
		apply: into(func(p *policy) *int64 { return &p.Stream.SegmentBytes }, size(1))},
	choice("leader_locator", "streams: `RULE` that places leaders: balanced or client-local", "",
		func(p *policy) *string { return &p.Stream.LeaderLocator }, "balanced", "client-local", "least-leaders", "random"),
	{key: "filter_bytes", help: "streams: `NUMBER` of bytes in each chunk's Bloom filter, 16 to 255",
		apply: into(func(p *policy) *int { return &p.Stream.FilterBytes }, integer(16, 255))},
	{key: "replicas", help: "streams: `NUMBER` of nodes that hold each partition",
		apply: into(func(p *policy) *int { return &p.Stream.Replicas }, integer(1, math.MaxUint8))},
}

var (
	policySettings = slices.Concat(queueSettings, streamSettings)
	policyKeys     = keysOf(policySettings)
)

func keySources(v value) (routing.Key, error) {
	return parseEach(v.items(routing.SplitKeySources), fromText(routing.ParseKeySource))
}

func fromExchange(v value) (string, error) {
	name, err := shortName(v)
	if name == "amq.default" || strings.HasPrefix(name, routing.Prefix) {
		return "", fmt.Errorf("%q is no exchange that a queue can be bound to", name)
	}
	return name, err
}

// IsBareName reports whether a policy's text means only itself, so that orders leaves orders.dlq alone.
func IsBareName(text string) bool { return !strings.ContainsAny(text, `\+*?()|[]{}^$`) }

// AsPattern writes a regular expression so that it is not read as a bare name.
func AsPattern(expression string) string {
	if IsBareName(expression) {
		return ".*" + expression
	}
	return expression
}

func pattern(kind routing.Kind) func(*policy, value) error {
	return func(p *policy, v value) error {
		if p.Kind != "" {
			return errors.New("a policy is for a queue or for an exchange, not both")
		}
		text, err := v.text()
		if err != nil {
			return err
		}
		if IsBareName(text) {
			text = "^" + regexp.QuoteMeta(text) + "$"
		}
		p.Kind = kind
		p.Pattern, err = regexp.Compile(text)
		if err != nil {
			return fmt.Errorf("%w (patterns are RE2: .* matches anything, and there is no look-ahead)", err)
		}
		return nil
	}
}

func (d *draft) setPolicies(v value) error {
	v, err := v.structured()
	if err != nil || !v.given() {
		return err
	}
	if len(v.list()) > maxPolicies {
		return fmt.Errorf("there are more than %d policies", maxPolicies)
	}
	for _, node := range v.list() {
		given, err := v.at(node).fields(among(policyKeys))
		if err != nil {
			return err
		}
		if err := d.addPolicy(v.at(node), given); err != nil {
			return err
		}
	}
	return nil
}

// addLonePolicy reads the policy keys that stand outside any list.
func (d *draft) addLonePolicy() error {
	for _, key := range policyKeys {
		if v, present := d.given[key]; present {
			return d.addPolicy(v, d.given)
		}
	}
	return nil
}

func (d *draft) addPolicy(whole value, given values) error {
	var p policy
	if err := applyAll(policySettings, &p, given); err != nil {
		return err
	}
	if p.Kind == "" {
		return whole.errorf("a policy needs a queue or an exchange to apply to")
	}
	fillDefaults(&p)
	if err := checkPolicy(&p, given); err != nil {
		return err
	}
	d.Policies = append(d.Policies, p)
	return nil
}

func fillDefaults(p *policy) {
	p.OrderGiven = p.Order != ""
	switch {
	case p.OrderGiven:
	case len(p.Key) > 0:
		// Whoever names a key wants it handled in order. With several of its messages in flight,
		// an app's worker threads or a requeue would break that.
		p.Order = routing.OrderStrict
	default:
		p.Order = routing.OrderKey
	}
	if len(p.Key) == 0 && (p.Kind == routing.KindExchange || p.Order == routing.OrderNone) {
		p.Key = routing.ByRoutingKey()
	}
	if p.Shards == 0 {
		p.Shards = len(p.Weights)
	}
	if p.Shards == 0 {
		p.Shards = routing.DefaultShards
	}
	if p.Backend == "" && p.StreamName != "" {
		p.Backend = routing.Stream
	}
}

func checkPolicy(p *policy, given values) error {
	if len(p.Key) == 0 {
		return given["queue"].errorf("a queue policy needs a key, such as header:order-id, or order none")
	}
	if len(p.From) > 0 && p.Kind != routing.KindQueue {
		return given["from"].errorf("is for a queue policy")
	}
	for _, s := range streamSettings {
		if v := given[s.key]; v.given() && p.Backend != "" && !p.Backend.Traits().Positions {
			return v.errorf("is for streams, but the backend is %s", p.Backend)
		}
	}
	// Each value is in range by now, which leaves how the weights fit the rest.
	shards := routing.Generation{Backend: p.Backend, Shards: p.Shards, Weights: p.Weights, Key: p.Key, Prefetch: 1}
	return given["weights"].blame(shards.Validate())
}

// integerArguments are numbers to the broker, however YAML quotes them.
var integerArguments = []string{
	"x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes", "x-max-priority", "x-delivery-limit",
	"x-consumer-timeout", "x-queue-version", "x-quorum-initial-group-size", "x-quorum-target-group-size",
	"x-initial-cluster-size", "x-stream-max-segment-size-bytes", "x-stream-filter-size-bytes",
}

func queueArguments(v value) (wire.Table, error) {
	v, err := v.structured()
	if err != nil {
		return nil, err
	}
	fields, err := v.fields(argumentName)
	if err != nil {
		return nil, err
	}
	table := wire.Table{}
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		argument, err := argumentValue(fields[name])
		if err != nil {
			return nil, fields[name].blame(err)
		}
		table = table.Append(name, argument)
	}
	return table, nil
}

func argumentName(written string) (string, error) {
	name := strings.ReplaceAll(strings.ToLower(written), "_", "-")
	if !strings.HasPrefix(name, "x-") || shownKey(name) != name {
		return "", fmt.Errorf("%q is not a queue argument; those are named like x-dead-letter-exchange", shownKey(written))
	}
	return name, nil
}

func argumentValue(v value) (wire.Value, error) {
	text, err := v.exactText()
	switch tag := v.node.ShortTag(); {
	case err != nil || strings.HasPrefix(v.key, "x-dead-letter-"):
		return wire.String(text), err
	case tag == "!!int" || slices.Contains(integerArguments, v.key):
		n, err := integer(math.MinInt, math.MaxInt)(v)
		if err != nil {
			return wire.Value{}, fmt.Errorf("%q is not a whole number", text)
		}
		return wire.Long(int64(n)), nil
	case tag == "!!bool":
		return wire.Bool(strings.EqualFold(text, "true")), nil
	}
	return wire.String(text), nil
}
