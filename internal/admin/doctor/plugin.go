package doctor

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/rabbit/management"
	"github.com/shardproxy/shardproxy/routing"
)

// equivalent is the policy of ours that equals one of the sharding plugin's.
type equivalent struct {
	Exchange string `yaml:"exchange"`
	VHost    string `yaml:"vhost"`
	Priority int    `yaml:"priority,omitempty"`
	Shards   int    `yaml:"shards"`
}

func pluginConfig(visits []*visit) string {
	var policies []equivalent
	for _, v := range visits {
		for _, policy := range v.policies {
			if policy.ShardsPerNode() > 0 {
				policies = append(policies, v.translate(policy)...)
			}
		}
	}
	if len(policies) == 0 {
		return ""
	}
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	_ = encoder.Encode(map[string]any{"policies": policies}) // Strings and integers cannot fail.
	return text.String()
}

func (v *visit) pluginShards(exchange string) []string {
	return slices.DeleteFunc(slices.Clone(v.queues), func(queue string) bool {
		owner, _, isShard := management.ParsePluginShard(queue)
		return !isShard || owner != exchange
	})
}

// pluginNodes counts the nodes on which the plugin has made shards.
func (v *visit) pluginNodes() int {
	nodes := map[string]bool{}
	for _, queue := range v.queues {
		if _, node, isShard := management.ParsePluginShard(queue); isShard {
			nodes[node] = true
		}
	}
	return max(1, len(nodes))
}

// translate keeps the pattern where ours would choose the same exchanges. Where
// it looks ahead, or another broker policy hides it in part, it lists their names.
func (v *visit) translate(policy management.Policy) []equivalent {
	if !slices.Contains([]string{"all", "exchanges"}, policy.ApplyTo) {
		return nil
	}
	pattern, err := regexp.Compile(policy.Pattern)
	faithful := err == nil && policy.Pattern != ""
	var sharded []string
	for _, exchange := range slices.DeleteFunc(slices.Clone(v.exchanges), routing.IsReserved) {
		// A pattern that cannot be evaluated is reported by checkBrokerPolicies.
		inForce, _ := management.InForce(v.policies, exchange, exchangeKind)
		switch {
		case len(inForce) > 0 && inForce[0].Name == policy.Name:
			sharded = append(sharded, exactly(exchange))
			v.checkAdopted(exchange, policy)
		case faithful && pattern.MatchString(exchange) && (len(inForce) == 0 || inForce[0].ShardsPerNode() == 0):
			faithful = false
		}
	}
	ours := equivalent{config.AsPattern(policy.Pattern), v.vhost, policy.Priority, min(routing.MaxShards, policy.ShardsPerNode()*v.pluginNodes())}
	if !faithful {
		ours.Exchange = strings.Join(sharded, "|")
		if ours.Exchange == "" {
			return nil
		}
	}
	return []equivalent{ours}
}

func (v *visit) checkAdopted(exchange string, policy management.Policy) {
	if v.state.Layouts[exchange] == nil && v.cfg.Policies.Match(v.vhost, routing.KindExchange, exchange) == nil {
		v.find(Note, "plugin-not-adopted", exchange, fmt.Sprintf("the sharding plugin shards this exchange under its policy %q, and no policy of ours matches it", policy.Name),
			"to adopt its shards, add the configuration that equals the plugin's policies")
	}
}
