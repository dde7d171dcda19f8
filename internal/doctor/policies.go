package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/display"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/management"
	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// harm is what a policy key does to a queue of ours.
type harm struct {
	severity Severity
	effect   string
	// inherited harms are none when the logical name has the same setting.
	inherited bool
}

var (
	drops = harm{Fault, "drops messages", true}

	harmsToQueues = map[string]harm{
		"x-expires":          {Fault, "deletes it, messages and all, while it has no reader", false},
		"x-message-ttl":      drops,
		"x-max-length":       drops,
		"x-max-length-bytes": drops,
		"x-delivery-limit":   {Fault, "drops messages that no app has seen, since each hand-over counts as a delivery", false},
		"x-consumer-timeout": {Warning, "also times the messages that only wait in a sidecar", false},
	}
	harmsToStreams = map[string]harm{
		"x-max-age":          {Warning, "replaces its retention, which also removes unread messages", true},
		"x-max-length-bytes": {Warning, "replaces its retention, which also removes unread messages", true},
	}
	harmsToLog = map[string]harm{
		"x-max-age":          {Fault, "can remove the record of every layout", false},
		"x-max-length-bytes": {Warning, "replaces its retention; too little loses the record of every layout", false},
	}
)

// part is something that sidecars keep on the broker.
type part struct {
	// owner is the sharded queue, if any, and inherited are its arguments.
	owner     string
	inherited wire.Table
	// what describes it; kind is a queue type, or exchange.
	what, name, kind string
	harms            map[string]harm
}

const exchangeKind = string(routing.KindExchange)

func (v *visit) parts() []part {
	parts := []part{
		{what: "the control log", name: controllog.Name, kind: string(routing.Stream), harms: harmsToLog},
		{what: "the control log's exchange", name: controllog.Name, kind: exchangeKind},
	}
	for _, s := range v.subjects {
		add := func(what, name string, kind routing.Backend, harms map[string]harm) {
			parts = append(parts, part{s.name, s.arguments, what, name, string(kind), harms})
		}
		for _, g := range s.layout.Generations() {
			for _, shard := range g.ShardNames() {
				if g.Backend == routing.Stream && !g.Attached {
					add("each partition", shard, g.Backend, harmsToStreams)
					add("the super stream's exchange", g.Base, routing.Backend(exchangeKind), nil)
				} else if !g.Backend.Borrowed() && !g.Attached {
					add("each shard", shard, g.Backend, harmsToQueues)
					add("each shard's exchange", shard, routing.Backend(exchangeKind), nil)
				}
			}
		}
		parts = append(parts, part{owner: s.name, what: "the queue of parked messages", name: layout.ParkingQueue(s.name), kind: string(routing.Quorum), harms: harmsToParked})
	}
	return parts
}

var harmsToParked = map[string]harm{
	"x-expires":     {Warning, "deletes it, messages and all, unless somebody looks in time", false},
	"x-message-ttl": {Warning, "drops its messages, unless somebody looks in time", false},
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
	fix := fmt.Sprintf("change the pattern of %s to %s", title, display.ShellWord(sparing(policy.Pattern, p.name)))
	if p.kind == exchangeKind && policy.ShardsPerNode() > 0 {
		v.find(Fault, "plugin-matches-ours", p.owner, fmt.Sprintf("%s makes the sharding plugin shard %s, which copies the traffic to queues that nobody reads", title, p.what), fix)
	}
	arguments := policy.Arguments()
	for field := range arguments.All() {
		key := string(field)
		harm, harmful := p.harms[key]
		if limit, isNumber := arguments.Integer(key); !harmful || isNumber && limit < 0 || harm.inherited && show(arguments, key) == show(p.inherited, key) {
			continue
		}
		v.find(harm.severity, "harmful-policy", p.owner,
			fmt.Sprintf("%s sets %s to %s on %s, which %s", title, strings.TrimPrefix(key, "x-"), show(arguments, key), p.what, harm.effect), fix)
	}
}

// sparing returns a pattern that matches the same, but for our names.
func sparing(pattern, name string) string {
	ours := strings.TrimPrefix(ownPattern, "^")
	if !routing.IsReserved(name) {
		// A named super stream, or one of its partitions.
		ours += "|" + strings.Trim(exactly(strings.TrimRight(name, "0123456789")), "^$")
	}
	return "^(?!" + ours + ").*?(?:" + pattern + ")"
}
