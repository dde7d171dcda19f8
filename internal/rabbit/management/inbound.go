package management

import (
	"context"
	"fmt"
	"slices"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
)

// Inbound is a binding as seen from its destination.
type Inbound struct {
	Source, RoutingKey string
	Arguments          wire.Table
}

// BindingsToQueue lists a queue's bindings, without that of the default exchange.
func (c *Client) BindingsToQueue(ctx context.Context, vhost, name string) ([]Inbound, error) {
	return c.inbound(ctx, name, func(api *rabbithole.Client) ([]rabbithole.BindingInfo, error) {
		return api.ListQueueBindings(vhost, name)
	})
}

// BindingsToExchange lists the bindings from other exchanges.
func (c *Client) BindingsToExchange(ctx context.Context, vhost, name string) ([]Inbound, error) {
	return c.inbound(ctx, name, func(api *rabbithole.Client) ([]rabbithole.BindingInfo, error) {
		return api.ListExchangeBindingsWithDestination(vhost, name)
	})
}

func (c *Client) inbound(ctx context.Context, name string, list func(*rabbithole.Client) ([]rabbithole.BindingInfo, error)) ([]Inbound, error) {
	infos, err := ask(ctx, c, fmt.Sprintf("the bindings to %q", name), list)
	var bindings []Inbound
	for _, info := range infos {
		if info.Source != "" {
			bindings = append(bindings, Inbound{info.Source, info.RoutingKey, encodeTable(info.Arguments)})
		}
	}
	return bindings, err
}

// AppliedPolicy returns the policy that an exchange has by now, which lags a
// moment behind the list of policies. It is the zero Policy when there is none.
func (c *Client) AppliedPolicy(ctx context.Context, vhost, name string) (Policy, error) {
	info, err := get[struct{ Policy string }](ctx, c, fmt.Sprintf("exchange %q", name), exchangePath(vhost, name)+"?disable_stats=true")
	if err != nil || info.Policy == "" {
		return Policy{}, err
	}
	policies, err := c.Policies(ctx, vhost)
	if at := slices.IndexFunc(policies, func(p Policy) bool { return !p.Operator && p.Name == info.Policy }); at >= 0 {
		return policies[at], nil
	}
	return Policy{Name: info.Policy}, err
}

// HasModulusHashBuiltIn reports whether x-modulus-hash works without the
// sharding plugin, as it does from RabbitMQ 4.3.
func (c *Client) HasModulusHashBuiltIn(ctx context.Context) (bool, error) {
	overview, err := get[struct {
		Version string `json:"rabbitmq_version"`
	}](ctx, c, "the broker's version", "overview?disable_stats=true")
	version := rabbit.ParseVersion(overview.Version)
	if err == nil && version == (rabbit.Version{}) {
		err = fmt.Errorf("the broker's version %q cannot be read", overview.Version)
	}
	return version.AtLeast(4, 3), err
}
