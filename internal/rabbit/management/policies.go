package management

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dlclark/regexp2"
	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Kinds of target.
const (
	classic  = "classic"
	quorum   = "quorum"
	stream   = "stream"
	exchange = "exchange"
)

// matchTimeout stops a pattern that backtracks without end.
const matchTimeout = time.Second

// Policy is one of the broker's policies.
type Policy struct {
	Name, Pattern string
	// ApplyTo is all, exchanges, queues, classic_queues, quorum_queues or streams.
	ApplyTo    string
	Priority   int
	Definition map[string]any
	// Operator marks an operator policy.
	Operator bool
}

// Policies lists a vhost's policies and operator policies, highest priority first.
func (c *Client) Policies(ctx context.Context, vhost string) ([]Policy, error) {
	return ask(ctx, c, fmt.Sprintf("the policies of vhost %q", vhost), func(api *rabbithole.Client) ([]Policy, error) {
		ordinary, err := api.ListPoliciesIn(vhost)
		if err != nil {
			return nil, err
		}
		operator, err := api.ListOperatorPoliciesIn(vhost)
		if err != nil {
			return nil, err
		}
		var policies []Policy
		for _, p := range ordinary {
			policies = append(policies, Policy{p.Name, p.Pattern, p.ApplyTo, p.Priority, p.Definition, false})
		}
		for _, p := range operator {
			policies = append(policies, Policy{p.Name, p.Pattern, p.ApplyTo, p.Priority, p.Definition, true})
		}
		slices.SortStableFunc(policies, func(a, b Policy) int { return cmp.Compare(b.Priority, a.Priority) })
		return policies, nil
	})
}

// PluginPolicy returns the policy that makes the sharding plugin shard the
// exchange, or nil. One that a higher priority hides is not in force.
func (c *Client) PluginPolicy(ctx context.Context, vhost, name string) (*Policy, error) {
	policies, err := c.Policies(ctx, vhost)
	if err != nil {
		return nil, err
	}
	policy, err := target{name: name, kind: exchange}.inForce(policies, false)
	if policy == nil || policy.ShardsPerNode() == 0 {
		return nil, err
	}
	return policy, nil
}

var applyTo = map[string][]string{
	classic:  {"all", "queues", "classic_queues"},
	quorum:   {"all", "queues", "quorum_queues"},
	stream:   {"all", "queues", "streams"},
	exchange: {"all", "exchanges"},
}

// unsupported lists the keys that make the broker skip a whole policy for a
// type of queue.
var unsupported = func() map[string][]string {
	ofStreams := []string{"max-age", "stream-max-segment-size-bytes", "initial-cluster-size"}
	ofQuorum := []string{"delivery-limit", "dead-letter-strategy", "max-in-memory-length", "max-in-memory-bytes", "target-group-size"}
	ofClassic := []string{"max-priority", "queue-mode", "queue-master-locator", "ha-mode", "ha-params", "ha-sync-mode",
		"ha-promote-on-shutdown", "ha-promote-on-failure"}
	ofQueues := []string{"expires", "message-ttl", "dead-letter-exchange", "dead-letter-routing-key", "max-length", "overflow"}
	return map[string][]string{
		classic: slices.Concat(ofStreams, ofQuorum),
		quorum:  slices.Concat(ofStreams, ofClassic),
		stream:  slices.Concat(ofQueues, ofQuorum, ofClassic),
	}
}()

// Matches reports whether the policy fits a name, whatever its priority. The
// kind is classic, quorum, stream or exchange.
func (p *Policy) Matches(name, kind string) (bool, error) {
	hasKey := func(key string) bool { return p.Definition[key] != nil }
	if !slices.Contains(applyTo[kind], p.ApplyTo) || slices.ContainsFunc(unsupported[kind], hasKey) {
		return false, nil
	}
	matches, err := match(p.Pattern, name)
	if err != nil {
		return false, fmt.Errorf("the pattern of broker policy %q: %w", p.Name, err)
	}
	return matches, nil
}

// match takes the broker's patterns, which often look ahead, as in ^(?!amq\.). Go's cannot.
func match(pattern, name string) (bool, error) {
	compiled, err := regexp2.Compile(pattern, regexp2.RE2)
	if err != nil {
		return false, err
	}
	compiled.MatchTimeout = matchTimeout
	return compiled.MatchString(name)
}

// InForce picks, from what Policies returned, the policy and the operator policy
// that a name of this kind gets.
func InForce(policies []Policy, name, kind string) ([]Policy, error) {
	return target{name: name, kind: kind}.allInForce(policies)
}

func (t target) allInForce(policies []Policy) ([]Policy, error) {
	var chosen []Policy
	for _, operator := range []bool{false, true} {
		if policy, err := t.inForce(policies, operator); err != nil {
			return nil, err
		} else if policy != nil {
			chosen = append(chosen, *policy)
		}
	}
	return chosen, nil
}

// ShardsPerNode is 0 unless this is a policy of the sharding plugin.
func (p *Policy) ShardsPerNode() int {
	shards, _ := p.Definition["shards-per-node"].(float64)
	return int(shards)
}

// Arguments are the queue arguments that the policy stands for.
func (p *Policy) Arguments() wire.Table { return asArguments(p.Definition) }

// target is something that policies apply to.
type target struct {
	name, kind string
	// reported is the policy that the broker named, which settles a tie.
	reported string
}

// inForce picks the ordinary or the operator policy from a sorted list.
func (t target) inForce(policies []Policy, operator bool) (*Policy, error) {
	var best *Policy
	for _, policy := range policies {
		if policy.Operator != operator {
			continue
		}
		matches, err := policy.Matches(t.name, t.kind)
		if err != nil {
			return nil, err
		}
		winsTie := best != nil && !operator && policy.Priority == best.Priority && policy.Name == t.reported
		if matches && (best == nil || winsTie) {
			best = &policy
		}
	}
	return best, nil
}
