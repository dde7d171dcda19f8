package stream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"
	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// DefaultMaxAge is the retention of a stream that names none and is not bare; see routing.Mark.
const DefaultMaxAge = 7 * 24 * time.Hour

// Declare makes the generation's super stream, or finishes making it. One that
// is attached must exist, and is left as it is.
func (c *Client) Declare(ctx context.Context, g routing.Generation) error {
	if g.Attached {
		_, _, err := c.Describe(ctx, g.Base)
		return err
	}
	// Declaring would succeed on a broker that lacks the stream plugin.
	l, err := c.queries.acquire(ctx, anyNode)
	if err != nil {
		return err
	}
	l.release()
	connection, err := c.options.Dialer.Connect(ctx, c.options.VHost, "stream topology")
	if err != nil {
		return err
	}
	defer connection.Shutdown()
	defer context.AfterFunc(ctx, connection.Abort)()
	channel, err := connection.Channel()
	if err == nil {
		err = declare(channel, g)
	}
	if err != nil {
		return streamError(g.Base, cmp.Or(ctx.Err(), err))
	}
	return nil
}

// declare leaves the exchange until the slow part is done, so that others
// hardly ever see a super stream with partitions missing.
func declare(channel *amqp.Channel, g routing.Generation) error {
	arguments := streamArguments(&g)
	for _, name := range g.ShardNames() {
		if _, err := channel.QueueDeclare(name, true, false, false, false, arguments); err != nil {
			return err
		}
	}
	if err := channel.ExchangeDeclare(g.Base, amqp.ExchangeDirect, true, false, false, false, amqp.Table{"x-super-stream": true}); err != nil {
		return err
	}
	for shard, name := range g.ShardNames() {
		key := strconv.Itoa(shard)
		if len(g.BindingKeys) > 0 {
			key = g.BindingKeys[shard]
		}
		if err := channel.QueueBind(name, key, g.Base, false, amqp.Table{"x-stream-partition-order": int64(shard)}); err != nil {
			return err
		}
	}
	return nil
}

func streamArguments(g *routing.Generation) amqp.Table {
	s := g.Stream
	arguments := amqp.Table{"x-queue-type": "stream", "x-queue-leader-locator": cmp.Or(s.LeaderLocator, "balanced")}
	if s.MaxAge > 0 || s.MaxBytes == 0 && !g.Bare() {
		arguments["x-max-age"] = fmt.Sprintf("%ds", int64((cmp.Or(s.MaxAge, DefaultMaxAge)+time.Second-1)/time.Second))
	}
	for name, value := range map[string]int64{
		"x-max-length-bytes": s.MaxBytes, "x-stream-max-segment-size-bytes": s.SegmentBytes,
		"x-stream-filter-size-bytes": int64(s.FilterBytes), "x-initial-cluster-size": int64(s.Replicas),
	} {
		if value > 0 {
			arguments[name] = value
		}
	}
	return arguments
}

// Describe lists a super stream's partitions, or returns backend.ErrGone. The
// binding keys are nil when they are 0 to n-1, or do not end the partitions' names.
func (c *Client) Describe(ctx context.Context, superStream string) (partitions, bindingKeys []string, err error) {
	// A call that outlives ctx must not write to the results.
	var names, keys []string
	err = c.withLibrary(ctx, func(env *stream.Environment) (err error) {
		if names, err = env.QueryPartitions(superStream); err == nil {
			keys, err = namedKeys(env, superStream, names)
		}
		return err
	})
	if errors.Is(err, stream.StreamDoesNotExist) || err == nil && len(names) == 0 {
		err = backend.ErrGone
	}
	if err != nil {
		return nil, nil, streamError(superStream, err)
	}
	return names, keys, nil
}

// namedKeys guesses the keys from the names, since the protocol can only check one.
func namedKeys(env *stream.Environment, superStream string, partitions []string) ([]string, error) {
	keys, numbered := make([]string, len(partitions)), true
	for i, partition := range partitions {
		keys[i] = strings.TrimPrefix(partition, superStream+"-")
		numbered = numbered && keys[i] == strconv.Itoa(i)
	}
	if numbered {
		return nil, nil
	}
	for i, key := range keys {
		if routed, err := env.QueryRoute(superStream, key); err != nil || !slices.Contains(routed, partitions[i]) {
			return nil, err
		}
	}
	return keys, nil
}

// Delete removes the super stream with its messages, if it exists.
func (c *Client) Delete(ctx context.Context, g routing.Generation) error {
	return streamError(g.Base, c.withLibrary(ctx, func(env *stream.Environment) error {
		err := env.DeleteSuperStream(g.Base)
		if !errors.Is(err, stream.StreamDoesNotExist) {
			return err
		}
		// A declare or delete that was cut short leaves partitions with no exchange.
		for _, name := range g.ShardNames() {
			if err := env.DeleteStream(name); err != nil && !errors.Is(err, stream.StreamDoesNotExist) {
				return err
			}
		}
		return nil
	}))
}
