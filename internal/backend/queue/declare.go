package queue

import (
	"context"
	"errors"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// Make implements backend.Backend. Each shard is a queue behind a fanout exchange of the same name.
func (b *Backend) Make(ctx context.Context, g *routing.Generation, arguments wire.Table) error {
	return b.declareShards(ctx, g, arguments, false)
}

// Repair implements backend.Backend. An exchange confirms and drops what comes before
// it is bound, so each first gets an alternate exchange that is bound already.
func (b *Backend) Repair(ctx context.Context, g *routing.Generation, arguments wire.Table) error {
	return b.declareShards(ctx, g, arguments, true)
}

func (b *Backend) declareShards(ctx context.Context, g *routing.Generation, arguments wire.Table, inUse bool) error {
	if g.Traits().External {
		return nil
	}
	fronts := backend.ShardsOf(g).Fronts
	if err := b.DeclareDeadQueue(ctx); err != nil {
		return err
	}
	version, err := b.Topology.Version(ctx)
	if err != nil {
		return err
	}
	arguments = spreadOverNodes(shardArguments(arguments, g.Backend), g.Backend, version)
	// A failure must not cancel the others, since that drops the connection that all calls share.
	var declares errgroup.Group
	var failed atomic.Bool
	// Shards that are declared together all go to the node that had the fewest queues before them.
	declares.SetLimit(min(max(1, g.Shards/rabbit.ParallelChannels), rabbit.ParallelChannels))
	for shard := 0; shard < g.Shards && !failed.Load(); shard++ {
		declares.Go(func() error {
			err := b.declareWithExchange(ctx, g.ShardName(shard), arguments, inUse)
			if err == nil && fronts != nil {
				err = b.declareFront(ctx, fronts[shard])
			}
			if err != nil {
				failed.Store(true)
			}
			return err
		})
	}
	return declares.Wait()
}

func (b *Backend) declareFront(ctx context.Context, name string) error {
	return b.declareWithExchange(ctx, name, storeArguments(routing.Quorum), false)
}

// DeclareDeadQueue makes the vhost's dead queue.
func (b *Backend) DeclareDeadQueue(ctx context.Context) error {
	return b.declareWithExchange(ctx, routing.DeadQueue, holdingArguments(routing.Quorum).Append("x-single-active-consumer", wire.Bool(true)), false)
}

// declareWithExchange makes a queue, and a fanout exchange of the same name in front of it.
func (b *Backend) declareWithExchange(ctx context.Context, name string, arguments wire.Table, inUse bool) error {
	bind := func(channel *rabbit.Channel) error {
		alternate := name + ".alt"
		if inUse {
			if err := channel.DeclareFanout(rabbit.Fanout{Name: alternate, Queue: name}); err != nil {
				return err
			}
		}
		return channel.DeclareFanout(rabbit.Fanout{Name: name, Queue: name, Alternate: alternate})
	}
	declare := func(arguments wire.Table) error {
		return rabbit.BesideRivals(ctx, func() error {
			return b.Topology.Do(ctx, func(channel *rabbit.Channel) error {
				if _, err := channel.DeclareQueue(name, true, arguments); err != nil {
					return err
				}
				return bind(channel)
			})
		})
	}
	version, err := b.Topology.Version(ctx)
	if err != nil {
		return err
	}
	if version.AtLeast(4, 3) && arguments.Text("x-queue-type") != string(routing.Quorum) {
		// Such a queue never times out, and refuses the argument. Trying it first would
		// not do: the broker drops the connection when a refusal cannot hold the name.
		arguments = arguments.Without(consumerTimeoutArgument)
	}
	err = declare(arguments)
	if refusesTimeout(err) {
		// The connection has moved to a node that was upgraded meanwhile.
		err = declare(arguments.Without(consumerTimeoutArgument))
	}
	if errors.Is(err, rabbit.ErrOtherArguments) {
		// The queue was made when the app's settings were different, and stays as it is.
		return b.Topology.Do(ctx, bind)
	}
	return err
}
