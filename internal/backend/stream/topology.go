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

	"github.com/rabbitmq/rabbitmq-stream-go-client/pkg/stream"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// nameRoom is what a partition's name has left for the names of the vhost and the queue.
// The broker makes one folder name of both, and hangs when that passes 255 bytes.
const nameRoom = 200

// Name implements backend.Backend.
func (c *Backend) Name(ctx context.Context, g *routing.Generation, queue, chosen string) error {
	g.Base = cmp.Or(chosen, routing.Stem(queue[:min(len(queue), max(0, nameRoom-len(c.options.VHost)))])+g.ID)
	if chosen == "" {
		return nil
	}
	partitions, bindingKeys, err := c.Describe(ctx, chosen)
	if errors.Is(err, backend.ErrGone) {
		return nil
	}
	g.Attached, g.Queues, g.Shards, g.BindingKeys = true, partitions, len(partitions), bindingKeys
	return err
}

// Needs implements backend.Backend. The stream protocol has no channels.
func (*Backend) Needs(*routing.Generation) (channels, queues int) { return 0, 0 }

// Cut implements backend.Backend. Stream clients write to the partitions themselves, so nothing can.
func (*Backend) Cut(context.Context, *routing.Generation) error { return nil }

// Repair implements backend.Backend.
func (c *Backend) Repair(ctx context.Context, g *routing.Generation, _ wire.Table) error {
	return c.Make(ctx, g, nil)
}

// Make implements backend.Backend. A super stream that is attached is left as it is.
func (c *Backend) Make(ctx context.Context, g *routing.Generation, _ wire.Table) error {
	if g.Attached {
		return nil
	}
	// Declaring would succeed on a broker that lacks the stream plugin.
	l, err := c.queries.acquire(ctx, anyNode)
	if err != nil {
		return err
	}
	l.releaseGuest()
	connection, err := c.options.Dialer.Connect(ctx, c.options.VHost, "stream topology")
	if err != nil {
		return err
	}
	defer connection.Shutdown()
	defer context.AfterFunc(ctx, connection.Abort)()
	if err := connection.Do(func(channel *rabbit.Channel) error { return declare(channel, g) }); err != nil {
		return streamError(g.Base, cmp.Or(ctx.Err(), err))
	}
	return nil
}

// declare leaves the exchange until the slow part is done, so that others
// hardly ever see a super stream with partitions missing.
func declare(channel *rabbit.Channel, g *routing.Generation) error {
	arguments := streamArguments(g)
	for _, name := range g.ShardNames() {
		if _, err := channel.DeclareQueue(name, true, arguments); err != nil {
			return err
		}
	}
	exchange := rabbit.Exchange{Name: g.Base, Type: "direct", Durable: true, Arguments: wire.Table{}.Append("x-super-stream", wire.Bool(true))}
	if err := channel.DeclareExchange(exchange); err != nil {
		return err
	}
	for shard, name := range g.ShardNames() {
		key := strconv.Itoa(shard)
		if len(g.BindingKeys) > 0 {
			key = g.BindingKeys[shard]
		}
		order := wire.Table{}.Append("x-stream-partition-order", wire.Long(int64(shard)))
		if err := channel.Bind(rabbit.Binding{Exchange: g.Base, To: name, Key: key, Arguments: order}); err != nil {
			return err
		}
	}
	return nil
}

func streamArguments(g *routing.Generation) wire.Table {
	s := g.Stream
	arguments := wire.Table{}.Append("x-queue-type", wire.String("stream")).Append("x-queue-leader-locator", wire.String(cmp.Or(s.LeaderLocator, "balanced")))
	if s.MaxAge > 0 || s.MaxBytes == 0 && !g.Bare() {
		seconds := int64((cmp.Or(s.MaxAge, routing.UnmarkedMaxAge) + time.Second - 1) / time.Second)
		arguments = arguments.Append("x-max-age", wire.String(fmt.Sprintf("%ds", seconds)))
	}
	for name, value := range map[string]int64{
		"x-max-length-bytes": s.MaxBytes, "x-stream-max-segment-size-bytes": s.SegmentBytes,
		"x-stream-filter-size-bytes": int64(s.FilterBytes), "x-initial-cluster-size": int64(s.Replicas),
	} {
		if value > 0 {
			arguments = arguments.Append(name, wire.Long(value))
		}
	}
	return arguments
}

// Describe lists a super stream's partitions, or returns backend.ErrGone. The
// binding keys are nil when they are 0 to n-1, or do not end the partitions' names.
func (c *Backend) Describe(ctx context.Context, superStream string) (partitions, bindingKeys []string, err error) {
	// A call that outlives ctx must not write to the results.
	var names, keys []string
	err = c.withLibrary(ctx, func(env *stream.Environment) (err error) {
		names, err = env.QueryPartitions(superStream)
		if err == nil {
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

// Delete implements backend.Backend.
func (c *Backend) Delete(ctx context.Context, g *routing.Generation) error {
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
