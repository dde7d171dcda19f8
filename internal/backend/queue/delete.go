package queue

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// A rival gets this long to delete the queues. After that its fence is taken to have leaked.
const (
	turnPatience         = 15 * time.Second
	turnPatiencePerQueue = 100 * time.Millisecond
)

// Delete implements backend.Backend.
//
// Members take turns. RabbitMQ 4.2 answers two deletes of one quorum queue with an
// internal error, and they can corrupt the node's directory of all quorum queues.
func (b *Backend) Delete(ctx context.Context, g *routing.Generation) error {
	if err := b.Cut(ctx, g); err != nil {
		return err
	}
	shards := backend.ShardsOf(g)
	names := slices.Concat(shards.Names, shards.Fronts)
	// The fence goes with this connection.
	holder := rabbit.NewTopology(b.Dialer, b.VHost)
	defer holder.Close()
	patience := cmp.Or(b.turnPatience, turnPatience) + time.Duration(len(names))*turnPatiencePerQueue
	// The wait may be longer than one call is given, so the next call goes on with it.
	fence := deleteFenceName(names[0])
	since, _ := b.deleteWaits.LoadOrStore(fence, time.Now())
	err := awaitTurn(ctx, holder, fence, patience-time.Since(since.(time.Time)))
	if ctx.Err() == nil {
		b.deleteWaits.Delete(fence)
	}
	if err != nil {
		return err
	}
	return b.Topology.Each(ctx, len(names), func(channel *rabbit.Channel, i int) error { return channel.DeleteQueue(names[i]) })
}

func deleteFenceName(queue string) string { return fenceName(queue, 0) + ".delete" }

func awaitTurn(ctx context.Context, holder *rabbit.Topology, fence string, patience time.Duration) error {
	return wait.Retry(ctx, wait.Backoff{First: fencePoll}, patience, func() (bool, error) {
		err := holder.Do(ctx, func(channel *rabbit.Channel) error { return channel.DeclareExclusive(fence) })
		if errors.Is(err, rabbit.ErrQueueLimit) {
			// A full vhost has no room for the fence, and only deleting makes any.
			return false, nil
		}
		if isTaken(err, fence) {
			return true, nil
		}
		return false, err
	})
}
