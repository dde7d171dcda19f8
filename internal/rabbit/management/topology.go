package management

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// Queue is a queue with the settings that are in force on it.
type Queue struct {
	Exists bool
	// Type is classic, quorum or stream.
	Type                           string
	Durable, AutoDelete, Exclusive bool
	// Own are the arguments that it was declared with.
	Own wire.Table
	// Arguments are the queue's own merged with its policies; never nil.
	Arguments wire.Table
}

// QueueSettings reads a queue. For one that does not exist, Arguments are what
// the policies would give a classic queue of the name.
func (c *Client) QueueSettings(ctx context.Context, vhost, name string) (Queue, error) {
	policies, err := c.Policies(ctx, vhost)
	if err != nil {
		return Queue{}, err
	}
	return c.QueueUnder(ctx, policies, vhost, name)
}

// QueueUnder is QueueSettings for policies that have been read already.
func (c *Client) QueueUnder(ctx context.Context, policies []Policy, vhost, name string) (Queue, error) {
	info, err := c.queue(ctx, vhost, name)
	if notFound(err) {
		arguments, err := Effective(policies, name, classic, nil)
		return Queue{Arguments: arguments}, err
	} else if err != nil {
		return Queue{}, err
	}
	queue := Queue{
		Exists: true, Type: info.Type, Durable: info.Durable, AutoDelete: bool(info.AutoDelete), Exclusive: info.Exclusive,
		Own: encodeTable(info.Arguments),
	}
	queue.Arguments, err = target{name: name, kind: info.Type, reported: info.Policy}.effective(policies, queue.Own)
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
		return api.GetExchange(vhost, cmp.Or(name, DefaultExchange))
	})
	if notFound(err) {
		return Exchange{}, c.checkVHost(ctx, vhost)
	} else if err != nil {
		return Exchange{}, err
	}
	return Exchange{true, info.Type, info.Durable, info.AutoDelete, info.Internal, encodeTable(info.Arguments)}, nil
}

// DefaultExchange is the name, in the API and in permissions, of the exchange that has none.
const DefaultExchange = "amq.default"

// PluginShards lists the sharding plugin's queues for an exchange on all nodes,
// bound or not, sorted as text.
func (c *Client) PluginShards(ctx context.Context, vhost, exchange string) ([]string, error) {
	names, err := c.QueueNames(ctx, vhost)
	return slices.DeleteFunc(names, func(name string) bool {
		owner, _, isShard := ParsePluginShard(name)
		return !isShard || owner != exchange
	}), err
}

// A node's name has no spaces, which tells exchange "a" from "a - b".
var pluginShard = regexp.MustCompile(`(?s)^` + routing.PluginPrefix + `(.*) - ([^ ]+@[^ ]+) - \d+$`)

// ParsePluginShard takes the name of one of the sharding plugin's queues apart.
func ParsePluginShard(queue string) (exchange, node string, ok bool) {
	parts := pluginShard.FindStringSubmatch(queue)
	if parts == nil {
		return "", "", false
	}
	return parts[1], parts[2], true
}

// QueueNames lists a vhost's queues, sorted as text.
func (c *Client) QueueNames(ctx context.Context, vhost string) ([]string, error) {
	return c.names(ctx, "queues", vhost)
}

// ExchangeNames lists a vhost's exchanges, sorted as text.
func (c *Client) ExchangeNames(ctx context.Context, vhost string) ([]string, error) {
	return c.names(ctx, "exchanges", vhost)
}

func (c *Client) names(ctx context.Context, of, vhost string) ([]string, error) {
	items, err := get[[]struct{ Name string }](ctx, c, fmt.Sprintf("the %s of vhost %q", of, vhost),
		of+"/"+url.PathEscape(vhost)+"?disable_stats=true&columns=name")
	var names []string
	for _, item := range items {
		names = append(names, item.Name)
	}
	slices.Sort(names)
	return names, err
}

// Listed is a queue in a list.
type Listed struct{ Name, Type string }

// QueuesContaining lists the queues whose names hold some text.
func (c *Client) QueuesContaining(ctx context.Context, vhost, text string) ([]Listed, error) {
	var queues []Listed
	for page := 1; ; page++ {
		query := url.Values{"disable_stats": {"true"}, "columns": {"name,type"}, "name": {text}, "page_size": {"500"}, "page": {strconv.Itoa(page)}}
		answer, err := get[struct {
			Items []Listed
			Pages int `json:"page_count"`
		}](ctx, c, fmt.Sprintf("the queues of vhost %q", vhost), "queues/"+url.PathEscape(vhost)+"?"+query.Encode())
		queues = append(queues, answer.Items...)
		if err != nil || page >= answer.Pages {
			return queues, err
		}
	}
}

// ReplicasDown counts the nodes of a quorum queue or a stream on which it is not running.
func (c *Client) ReplicasDown(ctx context.Context, vhost, name string) (int, error) {
	info, err := c.queue(ctx, vhost, name)
	if err != nil || len(info.Online) == 0 {
		return 0, err
	}
	return len(info.Members) - len(info.Online), nil
}

// ReplicaAddresses lists the AMQP addresses of the nodes that run a stream, by the hosts in their names.
// Only a user with the tag monitoring is told their ports, so those default to that of a known node.
func (c *Client) ReplicaAddresses(ctx context.Context, vhost, stream string, known rabbit.Endpoint) (addresses []string, err error) {
	info, err := c.queue(ctx, vhost, stream)
	if err != nil {
		return nil, err
	}
	type listener struct {
		Node, Protocol string
		Port           int
	}
	overview, _ := get[struct{ Listeners []listener }](ctx, c, "the listeners", "overview")
	protocol := "amqp"
	if known.TLS {
		protocol = "amqp/ssl"
	}
	for _, node := range info.Online {
		_, host, _ := strings.Cut(node, "@")
		_, port, _ := net.SplitHostPort(known.Address)
		if at := slices.IndexFunc(overview.Listeners, func(l listener) bool { return l.Node == node && l.Protocol == protocol }); at >= 0 {
			port = strconv.Itoa(overview.Listeners[at].Port)
		}
		addresses = append(addresses, net.JoinHostPort(host, port))
	}
	return addresses, nil
}

func (c *Client) queue(ctx context.Context, vhost, name string) (*rabbithole.DetailedQueueInfo, error) {
	return ask(ctx, c, fmt.Sprintf("queue %q", name), func(api *rabbithole.Client) (*rabbithole.DetailedQueueInfo, error) {
		if name != "." && name != ".." {
			return api.GetQueueWithParameters(vhost, name, withoutStatistics())
		}
		// No URL can end in these names.
		all, err := api.ListQueuesWithParametersIn(vhost, withoutStatistics())
		if at := slices.IndexFunc(all, func(q rabbithole.QueueInfo) bool { return q.Name == name }); at >= 0 {
			return new(rabbithole.DetailedQueueInfo(all[at])), nil
		}
		return nil, cmp.Or[error](err, rabbithole.ErrorResponse{StatusCode: http.StatusNotFound})
	})
}
