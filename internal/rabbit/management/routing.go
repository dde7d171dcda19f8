package management

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net/url"

	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Routing is all that decides where an exchange sends a message.
type Routing struct {
	// Type is "" for an exchange that does not exist.
	Type string
	// Alternate is nil when neither an argument nor a policy names an alternate exchange.
	Alternate *string
	Bindings  []Binding
}

// Routing reads an exchange with its bindings.
func (c *Client) Routing(ctx context.Context, vhost, name string) (Routing, error) {
	info, err := get[struct {
		Type, Policy string
		Arguments    map[string]any
	}](ctx, c, fmt.Sprintf("exchange %q", name), exchangePath(vhost, name)+"?disable_stats=true")
	if notFound(err) {
		return Routing{}, c.checkVHost(ctx, vhost)
	}
	const key = "alternate-exchange"
	alternate, found := info.Arguments[key], Routing{Type: info.Type}
	if err == nil && alternate == nil && info.Policy != "" {
		var policy Policy
		policy, err = c.AppliedPolicy(ctx, vhost, name)
		alternate = policy.Definition[key]
	}
	if text, named := alternate.(string); named {
		found.Alternate = &text
	}
	if err == nil {
		found.Bindings, err = c.BindingsFrom(ctx, vhost, name)
	}
	return found, err
}

func exchangePath(vhost, name string) string {
	return "exchanges/" + url.PathEscape(vhost) + "/" + url.PathEscape(cmp.Or(name, DefaultExchange))
}

// Binding leads from an exchange to a queue or to another exchange.
type Binding struct {
	Destination string
	ToExchange  bool
	RoutingKey  string
	Arguments   wire.Table
}

// BindingsFrom lists an exchange's bindings; a missing exchange has none.
func (c *Client) BindingsFrom(ctx context.Context, vhost, exchange string) ([]Binding, error) {
	infos, err := get[[]struct {
		Destination string
		Type        string `json:"destination_type"`
		RoutingKey  string `json:"routing_key"`
		Arguments   bindingArguments
	}](ctx, c, fmt.Sprintf("the bindings of %q", exchange), exchangePath(vhost, exchange)+"/bindings/source")
	if notFound(err) {
		return nil, c.checkVHost(ctx, vhost)
	}
	var bindings []Binding
	for _, info := range infos {
		bindings = append(bindings, Binding{info.Destination, info.Type == "exchange", info.RoutingKey, encodeTable(info.Arguments)})
	}
	return bindings, err
}

// bindingArguments keeps 1 apart from 1.0, as a headers exchange does.
type bindingArguments map[string]any

func (a *bindingArguments) UnmarshalJSON(data []byte) error {
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	return decoder.Decode((*map[string]any)(a))
}
