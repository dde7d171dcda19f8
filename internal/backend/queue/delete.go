package queue

import (
	"context"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// A rival gets this long to delete the queues. After that its fence is taken to have leaked.
const (
	turnPatience         = 15 * time.Second
	turnPatiencePerQueue = 100 * time.Millisecond
)

// DeleteQueues removes the queues that exist, and says how many messages they held.
//
// Members take turns. RabbitMQ 4.2 answers two deletes of one quorum queue with an
// internal error, and they can corrupt the node's directory of all quorum queues.
func (t *Topology) DeleteQueues(ctx context.Context, names []string) (messages int, err error) {
	if len(names) == 0 {
		return 0, nil
	}
	// The fence goes with this connection.
	holder := NewTopology(t.dialer, t.vhost)
	defer holder.Close()
	if err := holder.awaitTurn(ctx, deleteFenceName(names[0]), t.turnPatience+time.Duration(len(names))*turnPatiencePerQueue); err != nil {
		return 0, err
	}
	return t.sum(ctx, names, func(channel *amqp.Channel, name string) (int, error) {
		return channel.QueueDelete(name, false, false, false)
	})
}

func deleteFenceName(queue string) string { return fenceName(queue, 0) + ".delete" }

func (t *Topology) awaitTurn(ctx context.Context, fence string, patience time.Duration) error {
	for giveUpAt := time.Now().Add(patience); time.Now().Before(giveUpAt); {
		err := t.Do(ctx, func(channel *amqp.Channel) error { return declareExclusive(channel, fence) })
		if isQueueLimit(err) {
			// A full vhost has no room for the fence, and only deleting makes any.
			return nil
		}
		if !isTaken(err, fence) {
			return err
		}
		if !wait.Sleep(ctx, fencePoll) {
			return ctx.Err()
		}
	}
	return nil
}

func declareExclusive(channel *amqp.Channel, name string) error {
	const exclusive = true
	_, err := channel.QueueDeclare(name, false, false, exclusive, false, amqp.Table{"x-queue-type": string(routing.Classic)})
	return err
}
