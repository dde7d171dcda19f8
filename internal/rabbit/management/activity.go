package management

import (
	"context"
	"fmt"
	"net/url"
	"slices"

	rabbithole "github.com/michaelklishin/rabbit-hole/v3"
)

// IsAdministrator reports whether the account may see other users' grants and connections.
func (c *Client) IsAdministrator(ctx context.Context) (bool, error) {
	who, err := ask(ctx, c, "the account", (*rabbithole.Client).Whoami)
	return err == nil && slices.Contains(who.Tags, "administrator"), err
}

// IsFeatureDisabled reports whether the broker has a feature flag, and it is off. It needs an administrator.
func (c *Client) IsFeatureDisabled(ctx context.Context, name string) (bool, error) {
	type flag struct{ Name, State string }
	flags, err := get[[]flag](ctx, c, "the feature flags", "feature-flags")
	return slices.Contains(flags, flag{name, "disabled"}), err
}

// Grant is one user's permission patterns in a vhost.
type Grant struct{ User, Configure, Write, Read string }

// Grants needs an administrator.
func (c *Client) Grants(ctx context.Context, vhost string) ([]Grant, error) {
	return get[[]Grant](ctx, c, fmt.Sprintf("the permissions of vhost %q", vhost), "vhosts/"+url.PathEscape(vhost)+"/permissions")
}

// HasStatistics reports whether the broker serves the statistics that Connections
// and PublishRate read. It does not with its metrics collector off.
func (c *Client) HasStatistics(ctx context.Context) (bool, error) {
	overview, err := get[struct {
		Disabled bool `json:"disable_stats"`
	}](ctx, c, "the overview", "overview?columns=disable_stats")
	return err == nil && !overview.Disabled, err
}

// Connection is a connection as the statistics have it, some seconds late.
type Connection struct {
	Name, User string
	Properties map[string]any `json:"client_properties"`
	// Consumes lists the queues on which it has consumers.
	Consumes  []string `json:"-"`
	Publishes bool     `json:"-"`
}

type rates struct {
	Stats struct {
		Publish struct{ Rate float64 } `json:"publish_details"`
	} `json:"message_stats"`
}

type channel struct {
	rates
	Connection any `json:"connection_details"`
}

type consumer struct {
	Queue   struct{ Name string }
	Channel any `json:"channel_details"`
}

// detail reads a mapping that is an empty list until the broker has its content.
func detail(mapping any, key string) string {
	fields, _ := mapping.(map[string]any)
	text, _ := fields[key].(string)
	return text
}

// Clients lists a vhost's connections without what they do. All but a monitoring account see only their own.
func (c *Client) Clients(ctx context.Context, vhost string) ([]*Connection, error) {
	return get[[]*Connection](ctx, c, "the connections", "vhosts/"+url.PathEscape(vhost)+"/connections?columns=name,user,client_properties")
}

// Connections lists a vhost's connections with what they do.
func (c *Client) Connections(ctx context.Context, vhost string) ([]*Connection, error) {
	escaped := url.PathEscape(vhost)
	connections, err := c.Clients(ctx, vhost)
	if err != nil {
		return nil, err
	}
	channels, err := get[[]channel](ctx, c, "the channels", "vhosts/"+escaped+"/channels")
	if err != nil {
		return nil, err
	}
	consumers, err := get[[]consumer](ctx, c, "the consumers", "consumers/"+escaped)
	publishes, consumes := map[string]bool{}, map[string][]string{}
	for _, channel := range channels {
		if channel.Stats.Publish.Rate > 0 {
			publishes[detail(channel.Connection, "name")] = true
		}
	}
	for _, consumer := range consumers {
		name := detail(consumer.Channel, "connection_name")
		consumes[name] = append(consumes[name], consumer.Queue.Name)
	}
	for _, connection := range connections {
		connection.Publishes, connection.Consumes = publishes[connection.Name], consumes[connection.Name]
	}
	return connections, err
}

// PublishRate is how many messages a second have lately reached a queue.
func (c *Client) PublishRate(ctx context.Context, vhost, queue string) (float64, error) {
	answer, err := get[struct {
		rates
		Type   string
		Length struct{ Rate float64 } `json:"messages_details"`
	}](ctx, c, fmt.Sprintf("the rates of %q", queue), "queues/"+url.PathEscape(vhost)+"/"+url.PathEscape(queue))
	if notFound(err) {
		return 0, nil
	}
	if answer.Type == stream {
		// The broker counts no publishes over the stream protocol, but nothing that is read leaves a stream.
		return max(answer.Stats.Publish.Rate, answer.Length.Rate), err
	}
	return answer.Stats.Publish.Rate, err
}

// Unacked is how many of a queue's messages its consumers held some seconds ago. It is nil with no statistics.
func (c *Client) Unacked(ctx context.Context, vhost, queue string) (*int, error) {
	answer, err := get[struct {
		Unacked *int `json:"messages_unacknowledged"`
	}](ctx, c, fmt.Sprintf("the counts of %q", queue), "queues/"+url.PathEscape(vhost)+"/"+url.PathEscape(queue))
	return answer.Unacked, err
}
