package engine

import (
	"context"
	"errors"
	"time"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/routing"
)

// inletGrace leaves time to whoever deleted the real queue to delete its layout
// too, or to declare it again with other arguments.
const inletGrace = 5 * time.Second

// restoreRealQueue declares the inlet of a queue layout again, as the app did.
// Without it, the broker confirms and drops what does not pass a sidecar's hash.
func (q *Queue) restoreRealQueue() {
	l := q.Layout()
	if l.Kind != routing.KindQueue || l.Declared == nil || l.Unsharded() || q.restoring.Swap(true) {
		return
	}
	v := q.vhost
	v.tasks.Go(func() {
		defer q.restoring.Store(false)
		ctx, cancel := context.WithTimeout(q.ctx, callTimeout)
		defer cancel()
		missing := func() bool {
			_, err := v.inspect(ctx, q.name)
			return errors.Is(err, backend.ErrGone)
		}
		if !missing() || !sleep(ctx, inletGrace) || v.log.Sync(ctx) != nil || !missing() {
			return
		}
		// After a failure, the inlet's reader asks for another repair.
		err := v.topology.Do(ctx, func(channel *amqp.Channel) error {
			_, err := channel.QueueDeclare(q.name, l.Declared.Durable, false, false, false, l.Declared.Arguments.Decoded())
			return err
		})
		if err == nil {
			v.engine.logger.Warn("the queue was deleted behind the sidecar and is declared again; bind it again if it had bindings",
				"vhost", v.name, "queue", q.name)
		}
	})
}
