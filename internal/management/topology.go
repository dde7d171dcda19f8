package management

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// Queue is a queue with the settings that are in force on it.
type Queue struct {
	Exists bool
	// Type is classic, quorum or stream.
	Type                           string
	Durable, AutoDelete, Exclusive bool
	// Arguments are the queue's own merged with its policies; never nil.
	Arguments wire.Table
}

// QueueSettings reads a queue. For one that does not exist, Arguments are what
// the policies would give a classic queue of the name.
func (c *Client) QueueSettings(ctx context.Context, vhost, name string) (Queue, error) {
	info, err := ask(ctx, c, fmt.Sprintf("queue %q", name), func(api *rabbithole.Client) (*rabbithole.DetailedQueueInfo, error) {
		return api.GetQueueWithParameters(vhost, name, withoutStatistics())
	})
	if notFound(err) {
		arguments, err := c.EffectiveArguments(ctx, vhost, name, classic, nil)
		return Queue{Arguments: arguments}, err
	} else if err != nil {
		return Queue{}, err
	}
	queue := Queue{Exists: true, Type: info.Type, Durable: info.Durable, AutoDelete: bool(info.AutoDelete), Exclusive: info.Exclusive}
	queue.Arguments, err = c.effective(ctx, vhost, target{name: name, kind: info.Type, reported: info.Policy}, encodeTable(info.Arguments))
	return queue, err
}

// Exchange is an exchange as it was declared.
type Exchange struct {
	Exists                        bool
	Type                          string
	Durable, AutoDelete, Internal bool
	Arguments                     wire.Table
}

// Exchange reads an exchange.
func (c *Client) Exchange(ctx context.Context, vhost, name string) (Exchange, error) {
	info, err := ask(ctx, c, fmt.Sprintf("exchange %q", name), func(api *rabbithole.Client) (*rabbithole.DetailedExchangeInfo, error) {
		return api.GetExchange(vhost, cmp.Or(name, defaultExchange))
	})
	if notFound(err) {
		return Exchange{}, c.checkVHost(ctx, vhost)
	} else if err != nil {
		return Exchange{}, err
	}
	return Exchange{true, info.Type, info.Durable, info.AutoDelete, info.Internal, encodeTable(info.Arguments)}, nil
}

// defaultExchange is the API's name for the exchange that has none.
const defaultExchange = "amq.default"

// Binding leads from an exchange to a queue or to another exchange.
type Binding struct {
	Destination string
	ToExchange  bool
	RoutingKey  string
	Arguments   wire.Table
}

// BindingsFrom lists an exchange's bindings; a missing exchange has none.
func (c *Client) BindingsFrom(ctx context.Context, vhost, exchange string) ([]Binding, error) {
	infos, err := ask(ctx, c, fmt.Sprintf("the bindings of %q", exchange), func(api *rabbithole.Client) ([]rabbithole.BindingInfo, error) {
		return api.ListExchangeBindingsWithSource(vhost, cmp.Or(exchange, defaultExchange))
	})
	if notFound(err) {
		return nil, c.checkVHost(ctx, vhost)
	} else if err != nil {
		return nil, err
	}
	var bindings []Binding
	for _, info := range infos {
		bindings = append(bindings, Binding{info.Destination, info.DestinationType == "exchange", info.RoutingKey, encodeTable(info.Arguments)})
	}
	return bindings, nil
}

// PluginShards lists the sharding plugin's queues for an exchange on all nodes,
// bound or not, sorted as text.
func (c *Client) PluginShards(ctx context.Context, vhost, exchange string) ([]string, error) {
	// A node's name has no spaces, which tells exchange "a" from "a - b".
	shard, err := regexp.Compile("^" + regexp.QuoteMeta(routing.PluginPrefix+exchange) + ` - [^ ]+@[^ ]+ - \d+$`)
	if err != nil {
		return nil, err
	}
	queues, err := ask(ctx, c, fmt.Sprintf("the queues of vhost %q", vhost), func(api *rabbithole.Client) ([]rabbithole.QueueInfo, error) {
		query := withoutStatistics()
		query.Set("columns", "name")
		return api.ListQueuesWithParametersIn(vhost, query)
	})
	var names []string
	for _, queue := range queues {
		if shard.MatchString(queue.Name) {
			names = append(names, queue.Name)
		}
	}
	slices.Sort(names)
	return names, err
}
