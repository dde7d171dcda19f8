package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/parking"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/support/display"
	"github.com/shardproxy/shardproxy/routing"
)

// harm is what a policy key does to a queue of ours.
type harm struct {
	severity Severity
	effect   string
	// applies is nil for a key that always harms. It gets the policy's arguments and the queue's own.
	applies func(key string, policy, queue wire.Table) bool
}

// isStricter holds for a limit that removes messages which the queue itself would keep.
func isStricter(key string, policy, queue wire.Table) bool {
	limit, _ := policy.Integer(key)
	own, set := queue.Integer(key)
	// A stream's limits are its retention, which no queue of another type shares.
	return !set || own < 0 || limit < own || queue.Text(queueType) == string(routing.Stream)
}

func differs(key string, policy, queue wire.Table) bool { return show(policy, key) != show(queue, key) }

// shrinksSegments matters because retention never removes the segment that is being written, and ours are large.
func shrinksSegments(_ string, policy, _ wire.Table) bool {
	_, set := policy.Get("x-stream-max-segment-size-bytes")
	return set
}

func each(h harm, keys ...string) map[string]harm {
	harms := map[string]harm{}
	for _, key := range keys {
		harms[key] = h
	}
	return harms
}

var (
	retentionKeys = []string{"x-max-age", "x-max-length-bytes"}
	droppingKeys  = []string{"x-message-ttl", "x-expires", "x-max-length", "x-max-length-bytes"}

	timesOut = harm{Warning, "also times the messages that only wait in a sidecar", nil}
	refuses  = harm{Fault, "is stricter than the queue's own setting, so sidecars will refuse its first use", isStricter}

	// Sidecars withstand length limits and delivery limits on shards.
	harmsToNewShards = map[string]harm{"x-expires": refuses, "x-message-ttl": refuses, "x-consumer-timeout": timesOut}
	harmsToShards    = map[string]harm{
		"x-expires":          {Fault, "deletes it, messages and all, when the queue itself would stay", isStricter},
		"x-message-ttl":      {Fault, "expires messages that the queue would keep; sidecars put them back, out of order", isStricter},
		"x-consumer-timeout": timesOut,
	}
	harmsToInlet      = each(harm{Fault, "drops messages that the queue would keep", isStricter}, droppingKeys...)
	harmsToDeadQueue  = each(harm{Warning, "can drop expired messages that wait there to be dead-lettered while no sidecar runs", nil}, droppingKeys...)
	harmsToPartitions = each(harm{Warning, "replaces its retention, which also removes unread messages", differs}, retentionKeys...)
	harmsToBackup     = each(harm{Warning, "with the policy's segment size can remove the last record of the layouts", shrinksSegments}, retentionKeys...)
	harmsToParked     = each(harm{Warning, "with the policy's segment size removes them, unless somebody looks in time", shrinksSegments}, retentionKeys...)
)

// part is something that sidecars keep on the broker.
type part struct {
	// owner is the sharded queue, if any, and own are its arguments.
	owner string
	own   wire.Table
	// what describes it; kind is a queue type, or exchange.
	what, name, kind string
	harms            map[string]harm
}

const exchangeKind = string(routing.KindExchange)

func (v *visit) parts() []part {
	parts := []part{
		{what: "the control log's exchange", name: controllog.Name, kind: exchangeKind},
		// A log that retention has cut is put back from its backup.
		{what: "the control log's backup", name: controllog.BackupName, kind: string(routing.Stream), harms: harmsToBackup},
		{what: "the exchange of the control log's backup", name: controllog.BackupName, kind: exchangeKind},
		{what: "the exchange " + routing.DeadQueue, name: routing.DeadQueue, kind: exchangeKind},
	}
	for _, s := range v.subjects {
		parts = append(parts, s.parts()...)
	}
	return parts
}

func (s *subject) parts() (parts []part) {
	add := func(what, name, kind string, harms map[string]harm) {
		parts = append(parts, part{s.name, s.arguments, what, name, kind, harms})
	}
	onShards := harmsToShards
	if !s.logged {
		onShards = harmsToNewShards
	}
	for _, g := range s.layout.Generations() {
		if g.Attached || g.Traits().External {
			continue
		}
		for _, shard := range g.ShardNames() {
			if g.Traits().Positions {
				add("each partition", shard, string(g.Backend), harmsToPartitions)
				add("the super stream's exchange", g.Base, exchangeKind, nil)
			} else {
				add("each shard", shard, string(g.Backend), onShards)
				add("each shard's exchange", shard, exchangeKind, nil)
			}
		}
		if !g.Traits().Positions && layout.SettingsOf(s.arguments).DeadLetters != nil {
			parts = append(parts, part{what: "the queue " + routing.DeadQueue, name: routing.DeadQueue, kind: string(routing.Quorum), harms: harmsToDeadQueue})
		}
	}
	for _, inlet := range s.layout.Inlets {
		kind := routing.Classic
		if s.layout.Generation.Traits().CountsDeliveries {
			kind = routing.Quorum
		}
		if strings.HasPrefix(inlet, routing.Prefix) {
			add("the inlet", inlet, string(kind), harmsToInlet)
		}
	}
	for turn := range 2 {
		add("the stream of parked messages", parking.StreamName(s.name, turn), string(routing.Stream), harmsToParked)
		add("the exchange for parked messages", parking.StreamName(s.name, turn), exchangeKind, nil)
	}
	return parts
}

func (v *visit) checkBrokerPolicies(context.Context) error {
	for _, p := range v.parts() {
		policies, err := management.InForce(v.policies, p.name, p.kind)
		if err != nil {
			return err
		}
		for _, policy := range policies {
			v.checkPart(p, policy)
		}
	}
	return nil
}

func (v *visit) checkPart(p part, policy management.Policy) {
	title := fmt.Sprintf("broker policy %q", policy.Name)
	if policy.Operator {
		title = fmt.Sprintf("operator policy %q", policy.Name)
	}
	fix := fmt.Sprintf("change the pattern of %s to %s", title, display.ShellWord(excludingOurs(policy.Pattern, p.name)))
	if p.kind == exchangeKind && policy.ShardsPerNode() > 0 {
		v.find(Fault, "plugin-matches-ours", p.owner, fmt.Sprintf("%s makes the sharding plugin shard %s, which copies the traffic to queues that nobody reads", title, p.what), fix)
	}
	arguments := policy.Arguments()
	for field := range arguments.All() {
		key := string(field)
		harm, harmful := p.harms[key]
		if limit, isNumber := arguments.Integer(key); !harmful || isNumber && limit < 0 || harm.applies != nil && !harm.applies(key, arguments, p.own) {
			continue
		}
		v.find(harm.severity, "harmful-policy", p.owner,
			fmt.Sprintf("%s sets %s to %s on %s, which %s", title, strings.TrimPrefix(key, "x-"), show(arguments, key), p.what, harm.effect), fix)
	}
}

// excludingOurs returns a pattern that matches the same, but for our names.
func excludingOurs(pattern, name string) string {
	ours := strings.TrimPrefix(ownPattern, "^")
	if !routing.IsReserved(name) {
		// A named super stream, or one of its partitions.
		ours += "|" + strings.Trim(exactly(strings.TrimRight(name, "0123456789")), "^$")
	}
	return "^(?!" + ours + ").*?(?:" + pattern + ")"
}
