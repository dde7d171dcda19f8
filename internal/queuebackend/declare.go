package queuebackend

import (
	"context"
	"crypto/rand"
	"strconv"
	"sync/atomic"

	amqp "github.com/rabbitmq/amqp091-go"
	"golang.org/x/sync/errgroup"

	"github.com/shardproxy/shardproxy/internal/wire"
	"github.com/shardproxy/shardproxy/routing"
)

// DeclareShards makes each shard's queue and the fanout exchange that feeds it.
// The arguments are the app's; see shardArguments. It can be repeated.
func (t *Topology) DeclareShards(ctx context.Context, g routing.Generation, arguments wire.Table) error {
	return t.declareShards(ctx, g, arguments, false)
}

// RestoreShards is DeclareShards for shards that are being published to. An
// exchange confirms and drops what comes before it is bound, so each first gets
// an alternate exchange that is bound already.
func (t *Topology) RestoreShards(ctx context.Context, g routing.Generation, arguments wire.Table) error {
	return t.declareShards(ctx, g, arguments, true)
}

func (t *Topology) declareShards(ctx context.Context, g routing.Generation, arguments wire.Table, inUse bool) error {
	if err := t.DeclareDeadQueue(ctx); err != nil {
		return err
	}
	arguments = shardArguments(arguments, g.Backend)
	// A failure must not cancel the others, since that drops the connection that all calls share.
	var declares errgroup.Group
	var failed atomic.Bool
	declares.SetLimit(parallelChannels)
	for shard := 0; shard < g.Shards && !failed.Load(); shard++ {
		declares.Go(func() error {
			err := t.declareFed(ctx, g.ShardName(shard), arguments, inUse)
			if err == nil && g.Has(routing.MarkGuarded) {
				err = t.declareFront(ctx, FrontName(&g, shard))
			}
			if err != nil {
				failed.Store(true)
			}
			return err
		})
	}
	return declares.Wait()
}

func (t *Topology) declareFront(ctx context.Context, name string) error {
	return t.declareFed(ctx, name, storeArguments(routing.Quorum), false)
}

// DeclareDeadQueue makes the vhost's dead queue.
func (t *Topology) DeclareDeadQueue(ctx context.Context) error {
	return t.declareFed(ctx, routing.DeadQueue, holdingArguments(routing.Quorum).Append("x-single-active-consumer", wire.Bool(true)), false)
}

// declareFed makes a queue, and a fanout exchange of the same name that feeds it.
func (t *Topology) declareFed(ctx context.Context, name string, arguments wire.Table, inUse bool) error {
	feed := func(channel *amqp.Channel) error {
		alternate := name + ".alt"
		if inUse {
			if err := declareFeeder(channel, alternate, name, nil); err != nil {
				return err
			}
		}
		return declareFeeder(channel, name, name, amqp.Table{"alternate-exchange": alternate})
	}
	declare := func(arguments wire.Table) error {
		return BesideRivals(ctx, func() error {
			return t.Do(ctx, func(channel *amqp.Channel) error {
				if _, err := channel.QueueDeclare(name, true, false, false, false, arguments.Decoded()); err != nil {
					return err
				}
				return feed(channel)
			})
		})
	}
	version, err := t.Version(ctx)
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
	if mentions(err, "inequivalent arg") && mentions(err, "for queue") {
		// The queue was made when the app's settings were different, and stays as it is.
		return t.Do(ctx, feed)
	}
	return err
}

// Feed binds a fanout exchange of ours to a queue, which lets a publish reach that
// queue alone and keep its routing key.
func (t *Topology) Feed(ctx context.Context, exchange, queue string) error {
	return t.Do(ctx, func(channel *amqp.Channel) error { return declareFeeder(channel, exchange, queue, nil) })
}

func declareFeeder(channel *amqp.Channel, exchange, queue string, arguments amqp.Table) error {
	// The exchange goes with its queue. Left behind, it would confirm publishes and drop them.
	const autoDelete = true
	if err := channel.ExchangeDeclare(exchange, amqp.ExchangeFanout, true, autoDelete, false, false, arguments); err != nil {
		return err
	}
	return channel.QueueBind(queue, "", exchange, false, nil)
}

// CheckRoom returns the broker's refusal if its limits do not allow the sidecar's
// account so many more channels, and the vhost so many more queues.
func (t *Topology) CheckRoom(ctx context.Context, channels, queues int) error {
	connection, err := t.dialer.Connect(ctx, t.vhost, "check of limits")
	if err != nil {
		return err
	}
	defer connection.Shutdown()
	defer context.AfterFunc(ctx, connection.Abort)()
	var channel *amqp.Channel
	for opened := 0; opened < max(1, channels-1) && err == nil; opened++ {
		channel, err = connection.Channel()
	}
	prefix := routing.Prefix + "probe." + rand.Text() + "."
	var declared []string
	for len(declared) < queues && err == nil {
		declared = append(declared, prefix+strconv.Itoa(len(declared)))
		err = declareExclusive(channel, declared[len(declared)-1])
	}
	for i := 0; i < len(declared) && err == nil; i++ {
		// They would go with the connection, but not at once.
		_, err = channel.QueueDelete(declared[i], false, false, false)
	}
	if err == nil && channels > 1 {
		// The broker counts channels in the background, so the last one comes after the slower work.
		_, err = connection.Channel()
	}
	if err = refusal(err); ReachedLimit(err) == "" {
		// Any other failure says nothing about the limits.
		return nil
	}
	return err
}
