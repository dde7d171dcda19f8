package dropin_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/testkit/rig"
)

// provenance is where a queue gets one of its settings from.
type provenance string

const (
	nowhere          provenance = ""
	byArgument       provenance = "argument"
	byPolicy         provenance = "policy"
	byOperator       provenance = "operator policy"
	byCatchAllPolicy provenance = "catch-all policy"
	byCatchAll       provenance = "catch-all operator policy"
	unreachedLimit              = 1_000_000
)

// setUp is what both queues of a differential run are given. Its limits and its TTL are never reached, which
// is left to limitCase, but each changes the way that messages take.
type setUp struct {
	deadLettering, ttl, maxLength, deliveryLimit provenance
	// throughExchange sends dead letters through a fanout exchange with their routing key, and not the default one.
	throughExchange bool
	length          int
	exchangeType    string
	// from names the bound exchange in the sidecar's policy.
	from bool
	// restricted gives the apps rights on their own names only, and mayNotRoute none to publish to the bound exchange.
	restricted, mayNotRoute bool
	// crowded adds a second publishing connection, and messages that expire.
	crowded bool
	user    rig.User
}

func usualSetUp(s *site) setUp {
	return setUp{deadLettering: byArgument, exchangeType: "topic", user: s.vhost.Broker.Admin}
}

func generateSetUp(seed uint64) setUp {
	r := &run{random: rand.New(rand.NewPCG(seed, 1))}
	anywhere := []provenance{nowhere, byArgument, byPolicy, byCatchAll}
	u := setUp{
		deadLettering: pick(r, byArgument, byPolicy, byPolicy, nowhere), ttl: pick(r, anywhere...), maxLength: pick(r, anywhere...),
		deliveryLimit: pick(r, nowhere, byCatchAll), throughExchange: r.oneIn(2), length: pick(r, 5000, unreachedLimit),
		exchangeType: pick(r, "topic", "topic", "direct", "fanout", "headers"), from: r.oneIn(2), restricted: !r.oneIn(3), crowded: true,
	}
	u.mayNotRoute = u.restricted && r.oneIn(5)
	return u
}

// settings returns those of one origin, by their names in a policy.
func (u setUp) settings(from provenance, queue string) map[string]any {
	settings := map[string]any{}
	switch {
	case u.deadLettering != from:
	case u.throughExchange:
		settings["dead-letter-exchange"] = queue + ".dead"
	default:
		settings["dead-letter-exchange"], settings["dead-letter-routing-key"] = "", queue+".dead"
	}
	if u.ttl == from {
		settings["message-ttl"] = 3_600_000
	}
	if u.maxLength == from {
		settings["max-length"] = u.length
	}
	if u.deliveryLimit == from {
		settings["delivery-limit"] = unreachedLimit
	}
	return settings
}

func (u setUp) bindingKey() string {
	if u.exchangeType == "topic" {
		return "in.*"
	}
	return "in.x"
}

// apply comes before the sidecar starts, which then need not notice a change of policy.
func (u *setUp) apply(s *site, seed uint64) {
	api, vhost := s.vhost.Management, s.vhost.Name
	plain, sharded := queuesOf(seed)
	for _, queue := range []string{plain, sharded} {
		if definition := u.settings(byPolicy, queue); len(definition) > 0 {
			rig.Check(s, "set a policy", rig.Done(api.PutPolicy(vhost, queue, rabbithole.Policy{Pattern: "^" + queue + "$", ApplyTo: "queues", Definition: definition})))
		}
	}
	if definition := u.settings(byCatchAll, ""); len(definition) > 0 {
		rig.Check(s, "set a policy", rig.Done(api.PutOperatorPolicy(vhost, "all", rabbithole.OperatorPolicy{Pattern: ".*", ApplyTo: "queues", Definition: definition})))
	}
	if u.from {
		s.policies = strings.Replace(policies, "shards: 3", "shards: 3, from: ["+sharded+".in]", 1)
	}
	u.user = s.vhost.Broker.Admin
	if u.restricted {
		const own = `^(plain|orders)-`
		write := own + `|^amq\.default$`
		if u.mayNotRoute {
			write = own + `\d+(\.other|\.dead)?$|^amq\.default$`
		}
		u.user = s.vhost.NewUser(s, own, write, own)
	}
}

// TestDifferentialWithSettings gives each seed a vhost with generated policies, bindings and rights.
func TestDifferentialWithSettings(t *testing.T) {
	t.Parallel()
	rig.NotCore(t)
	for i, backend := range []string{"classic", "quorum", "stream"} {
		first, count := seeds(t)
		if count > 1 && !rig.Long() {
			// To save time, each backend gets one seed, and another than the rest.
			first, count = 2+3*uint64(i), 1
		}
		for seed := first; seed < first+count; seed++ {
			t.Run(fmt.Sprint(backend, "/seed=", seed), func(t *testing.T) {
				t.Parallel()
				u := generateSetUp(seed)
				t.Logf("%+v", u)
				s := newSite(t, backend, pipelined, func(s *site) { u.apply(s, seed) })
				newRun(s, seed, u).play()
			})
		}
	}
}

// expire comes while the queue is empty and has no consumer, as an ordinary queue expires only what is at its head.
func (r *run) expire() {
	if r.deadLettering == nowhere {
		return
	}
	r.both("publish what expires", func(s *side) {
		s.send(keyed("", s.queue, "expiring", 0, with(wire.Expiration, "1")))
		s.watcher.awaitCounts(s.dead, 1, 0)
	})
}

// publishTogether has two connections publish at once. Order holds within a channel, so the second has a key of its own.
func (r *run) publishTogether() {
	if !r.manyKeys || !r.exists || r.transactional {
		return
	}
	r.messages++
	routed := r.oneIn(2) && !r.mayNotRoute
	r.both(fmt.Sprint("publish on two connections, routed ", routed), func(s *side) {
		exchange, key := "", s.queue
		if routed {
			exchange, key = s.exchange, "in.x"
		}
		if s.second == nil {
			s.second = connect(s.t, s.url)
		}
		var theirs []wire.Message
		for number := 3 * r.messages; number < 3*r.messages+3; number++ {
			s.send(keyed(exchange, key, "k0", number))
			theirs = append(theirs, keyed(exchange, key, "second", number))
		}
		refused := s.second.publishConfirmed(theirs...)
		s.replies = append(s.replies, fmt.Sprint("the second connection had ", refused, " refused, and returned ", s.second.returns))
		s.second.returns = nil
	})
}

// compareDeadLetters reads both dead-letter queues with no sidecar.
func (r *run) compareDeadLetters() {
	reader := r.direct()
	read := func(s *side) (letters []string) {
		count := reader.inspect(s.dead).Messages
		reader.must(&wire.BasicConsume{Queue: s.dead, Tag: s.dead, NoAck: true})
		for _, d := range slices.SortedStableFunc(slices.Values(reader.take(int(count))), byKey) {
			letters = append(letters, strings.ReplaceAll(describeDeadLetter(d, r.restricted), s.queue, "Q"))
		}
		return letters
	}
	if want, got := read(r.plain), read(r.sharded); !slices.Equal(got, want) {
		r.Fatalf("after\n  %s\nan ordinary queue's dead letters are\n  %s\nand the sharded one's\n  %s",
			strings.Join(r.script, "\n  "), strings.Join(want, "\n  "), strings.Join(got, "\n  "))
	}
}

// describeDeadLetter leaves out times, and the cluster-id and user_id of queue-settings.md.
func describeDeadLetter(d delivery, restricted bool) string {
	properties, headers := d.Parsed(), d.headers().Decoded()
	deaths, _ := headers["x-death"].([]any)
	for _, death := range deaths {
		delete(death.(map[string]any), "time")
	}
	properties[wire.Headers], properties[wire.ClusterID] = nil, nil
	if restricted {
		properties[wire.UserID] = nil
	}
	return fmt.Sprintf("%s from %q by %q with %v and %q", d.Body, d.Exchange, d.RoutingKey, headers, properties.Append(nil))
}
