package layout

import (
	"fmt"
	"slices"

	"github.com/shardproxy/shardproxy/routing"
)

// Difference names the first setting in which a policy, if any, is at odds with the layout.
func (l *Layout) Difference(policy *routing.Policy) string {
	g := &l.Generation
	differs := func(setting string, configured, logged any) string {
		return fmt.Sprintf("the policy has %s %v, but the layout has %v", setting, configured, logged)
	}
	switch {
	case policy == nil || g.Traits().External:
		return ""
	case policy.Backend != "" && policy.Backend != g.Backend:
		return differs("backend", policy.Backend, g.Backend)
	case policy.Shards != g.Shards && !g.Attached:
		return differs("shards", policy.Shards, g.Shards)
	case !slices.Equal(policy.Weights, g.Weights):
		return differs("weights", policy.Weights, g.Weights)
	case !policy.Key.IsMetBy(g.Key):
		return differs("key", policy.Key, g.Key)
	case policy.Order != l.Order && (policy.OrderGiven || l.Order == routing.OrderNone):
		return differs("order", policy.Order, l.Order)
	case policy.MaxDeliveries != 0 && policy.MaxDeliveries != l.MaxDeliveries:
		return differs("max_deliveries", policy.MaxDeliveries, l.MaxDeliveries)
	case policy.RetryDelay != 0 && policy.RetryDelay != l.RetryDelay:
		return differs("retry_delay", policy.RetryDelay, l.RetryDelay)
	}
	return ""
}
