package doctor

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// subject is a name that is sharded, or will be at its first use.
type subject struct {
	name string
	// policy is nil when only the control log knows the name.
	policy *routing.Policy
	// layout is the logged one, or else a forecast from the policy.
	layout *layout.Layout
	logged bool
	// arguments are the queue's own, merged with its broker policies.
	arguments wire.Table
	// straight says that sidecars publish to the shards, and not by the broker's routing.
	straight bool
}

// forecastID stands in for the random id of a generation that does not exist yet.
const forecastID = "forecast"

const queueType = "x-queue-type"

func (v *visit) findSubjects(ctx context.Context) error {
	names := slices.Concat(slices.Collect(maps.Keys(v.state.Layouts)), v.queues, v.exchanges)
	for _, policy := range v.cfg.Policies {
		if name, whole := policy.Pattern.LiteralPrefix(); whole {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		s := &subject{name: name, layout: v.state.Layouts[name]}
		s.logged = s.layout != nil
		if s.logged {
			s.policy = v.cfg.Policies.Match(v.vhost, s.layout.Kind, name)
		} else if policy := v.policyFor(name); policy != nil {
			s.policy, s.layout = policy, forecast(name, policy)
		}
		if s.layout == nil || s.layout.Unsharded() {
			continue
		}
		if reason, err := v.readArguments(ctx, s); err != nil {
			return err
		} else if reason != "" && !s.logged {
			v.find(Warning, "not-sharded", name, reason.Error(), reason.Remedy())
			continue
		}
		if err := v.readRouting(ctx, s); err != nil {
			return err
		}
		v.subjects = append(v.subjects, s)
	}
	return nil
}

func (v *visit) readRouting(ctx context.Context, s *subject) error {
	if !s.logged && s.layout.Kind == routing.KindExchange && v.api != nil {
		exchange, err := v.api.Exchange(ctx, v.vhost, s.name)
		if err != nil {
			return err
		}
		s.layout.ExchangeType = exchange.Type
	}
	s.straight = s.layout.Kind == routing.KindQueue || v.state.IsHashed(s.layout)
	return nil
}

// policyFor passes over a policy when the name belongs to something of the other kind only.
func (v *visit) policyFor(name string) *routing.Policy {
	_, isQueue := slices.BinarySearch(v.queues, name)
	_, isExchange := slices.BinarySearch(v.exchanges, name)
	if policy := v.cfg.Policies.Match(v.vhost, routing.KindExchange, name); policy != nil && (isExchange || !isQueue) {
		return policy
	}
	if isQueue || !isExchange {
		return v.cfg.Policies.Match(v.vhost, routing.KindQueue, name)
	}
	return nil
}

func forecast(name string, policy *routing.Policy) *layout.Layout {
	return &layout.Layout{Name: name, Spec: layout.Spec{Kind: policy.Kind, Generation: routing.Generation{
		Backend: cmp.Or(policy.Backend, routing.Classic), Shards: 1, Base: cmp.Or(policy.StreamName, routing.Stem(name)+forecastID),
	}}}
}

// readArguments also says why the queue must stay whole, if it must.
func (v *visit) readArguments(ctx context.Context, s *subject) (layout.Unshardable, error) {
	given := s.layout.PolicyArguments
	if !s.logged {
		given = s.policy.Arguments
	}
	if v.api == nil {
		s.arguments = layout.Overlay(s.layout.Arguments, given)
		return "", nil
	}
	queue, err := v.api.QueueUnder(ctx, v.policies, v.vhost, s.name)
	if err != nil {
		return "", err
	}
	if !queue.Exists {
		if s.layout.Declared != nil {
			queue.Own = s.layout.Declared.Arguments
		}
		queue.Type = cmp.Or(layout.Overlay(queue.Own, given, s.layout.Arguments).Text(queueType), string(routing.Classic))
		queue.Arguments, err = management.Effective(v.policies, s.name, queue.Type, queue.Own)
	}
	s.arguments = layout.Overlay(queue.Arguments.With(queueType, wire.String(queue.Type)), given)
	if !s.logged && s.policy.Backend == "" {
		s.layout.Generation.Backend = routing.Backend(queue.Type)
	}
	return layout.WhyUnshardable(queue.Exclusive, queue.AutoDelete, queue.Own), err
}

// checkSettingsKnown forecasts the refusal of a first use whose settings nothing tells.
func (v *visit) checkSettingsKnown(context.Context) error {
	if v.api != nil || !v.logRead {
		return nil
	}
	for i := range v.cfg.Policies {
		policy := &v.cfg.Policies[i]
		if !policy.AppliesTo(v.vhost) || policy.Arguments != nil {
			continue
		}
		inUse := slices.ContainsFunc(v.subjects, func(s *subject) bool { return s.logged && s.policy == policy })
		name, whole := policy.Pattern.LiteralPrefix()
		if whole && (v.state.Layouts[name] != nil || v.cfg.Policies.Match(v.vhost, policy.Kind, name) != policy) {
			continue
		}
		problem := fmt.Sprintf("the first use of a name under policy %d (%s: %s) is refused, since its broker policies cannot be read", i+1, policy.Kind, policy.Pattern)
		if policy.Kind == routing.KindExchange {
			problem += ", unless the sharding plugin shards it"
		}
		v.find(faultIf(!inUse && policy.Kind == routing.KindQueue), "settings-unknown", "", problem,
			"set `management` to the management API, or give the policy `arguments` ({} if there are none)")
	}
	return nil
}

func (v *visit) checkLayouts(context.Context) error {
	for _, s := range v.subjects {
		if difference := s.layout.Difference(s.policy); s.logged && difference != "" {
			v.find(Warning, "policy-differs", s.name, difference,
				"the control log rules: bring the policy up to date, or change the layout with shardproxy reshard or shardproxy migrate")
		}
		if g := &s.layout.Generation; v.state.IsMostlyKeyless(g.ID) {
			v.find(Fault, status.MostlyKeyless, s.name, fmt.Sprintf("most of its latest messages have no key under %q, so they keep no order", g.Key),
				"find the right key with shardproxy advise, and set it with shardproxy reshard NAME --key SPEC; if order does not matter, set `order: none`")
		}
	}
	return nil
}

func show(arguments wire.Table, key string) string {
	if value, set := arguments.Get(key); set {
		return fmt.Sprintf("%#v", value.Decoded())
	}
	return "none"
}

// checkPoliciesMatch needs the lists of names, and so the management API.
func checkPoliciesMatch(visits []*visit) {
	home := visits[0]
	for i := range home.cfg.Policies {
		policy := &home.cfg.Policies[i]
		seen := slices.DeleteFunc(slices.Clone(visits), func(v *visit) bool { return v.api == nil || !policy.AppliesTo(v.vhost) })
		if len(seen) == 0 || slices.ContainsFunc(seen, func(v *visit) bool { return v.uses(policy) }) {
			continue
		}
		problem := fmt.Sprintf("policy %d (%s: %s) applies to no %[2]s", i+1, policy.Kind, policy.Pattern)
		fix := "correct its pattern or vhost, unless no app has declared the name yet; shardproxy route NAME says why a name misses"
		if name, reason := seen[0].nearMiss(i); name != "" {
			problem += fmt.Sprintf("; it misses %q because %s", name, reason)
		}
		seen[0].find(Warning, "policy-unused", "", problem, fix)
	}
}

func (v *visit) names(kind routing.Kind) []string {
	if kind == routing.KindExchange {
		return v.exchanges
	}
	return v.queues
}

func (v *visit) uses(policy *routing.Policy) bool {
	return slices.ContainsFunc(v.names(policy.Kind), func(name string) bool { return v.cfg.Policies.Match(v.vhost, policy.Kind, name) == policy })
}

// nearMiss finds a name that fits the pattern of a policy which is not chosen for it.
func (v *visit) nearMiss(index int) (name, reason string) {
	for _, kind := range []routing.Kind{routing.KindQueue, routing.KindExchange} {
		for _, name := range v.names(kind) {
			if !routing.IsReserved(name) && v.cfg.Policies[index].Pattern.MatchString(name) {
				return name, v.cfg.Policies.Explain(v.vhost, kind, name)[index].Reason
			}
		}
	}
	return "", ""
}
