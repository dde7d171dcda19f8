package queue

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/routing"
)

// turnPatiencePerQueue adds to the time that a rival gets to delete the queues.
const turnPatiencePerQueue = 100 * time.Millisecond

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
	patience := cmp.Or(b.turnPatience, rabbit.TurnPatience) + time.Duration(len(names))*turnPatiencePerQueue
	// The wait may be longer than one call is given, so the next call goes on with it.
	fence := deleteFenceName(names[0])
	since, _ := b.deleteWaits.LoadOrStore(fence, time.Now())
	_, err := holder.TakeTurn(ctx, fence, patience-time.Since(since.(time.Time)), func(*rabbit.Channel) error { return nil })
	if ctx.Err() == nil {
		b.deleteWaits.Delete(fence)
	}
	if err != nil {
		return err
	}
	return b.Topology.Each(ctx, len(names), func(channel *rabbit.Channel, i int) error { return channel.DeleteQueue(names[i]) })
}

func deleteFenceName(queue string) string { return fenceName(queue, 0) + ".delete" }
