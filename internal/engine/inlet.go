package engine

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// inletGrace leaves time to whoever deleted the real queue to delete its layout
// too, or to declare it again with other arguments.
const inletGrace = 5 * time.Second

// rebindInlets covers an exchange that was deleted and declared again behind the
// sidecars, which no failure gives away. Unlike a repair, it declares nothing.
func (v *VHost) rebindInlets(ctx context.Context) error {
	var failures []error
	// A layout that is out of date would undo a swap's unbinding.
	catchUp := sync.OnceValue(func() error { return v.log.Sync(ctx) })
	for _, q := range v.view.Load().queues {
		if q.Layout().Kind != routing.KindExchange {
			continue
		}
		if err := catchUp(); err != nil {
			return err
		}
		failures = append(failures, q.rebindInlets(ctx))
	}
	return errors.Join(failures...)
}

func (q *Queue) rebindInlets(ctx context.Context) error {
	v, l := q.vhost, q.Layout()
	if l.Kind != routing.KindExchange || l.Swap != nil || l.Generation.Backend.Borrowed() || q.ctx.Err() != nil {
		return nil
	}
	for _, inlet := range l.Inlets {
		if routing.IsPluginShard(inlet) {
			continue
		}
		if err := v.bindInlet(ctx, inlet, q.name, l.ID, l.ExchangeType); err != nil && !wire.HasCode(err, wire.NotFound) {
			return err
		}
	}
	return nil
}

// restoreRealQueue declares the real queue again, as the app did.
// Without it, the broker confirms and drops what does not pass a sidecar's hash.
func (q *Queue) restoreRealQueue() {
	l := q.Layout()
	if !l.HasRealQueue() || l.Declared == nil && !q.has(madeQueue) || l.Unsharded() || q.restoring.Swap(true) {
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
		if !missing() || !wait.Sleep(ctx, inletGrace) || v.log.Sync(ctx) != nil || !missing() {
			return
		}
		// After a failure, the inlet's reader asks for another repair.
		durable, arguments := true, realQueueArguments(l)
		if !q.has(madeQueue) {
			durable, arguments = l.Declared.Durable, l.Declared.Arguments.Decoded()
		}
		err := v.declareMissing(ctx, q.name, durable, arguments)
		if err == nil {
			err = q.rebindInlets(ctx)
		}
		if err == nil {
			v.engine.logger.Warn("the queue was deleted behind the sidecar and is declared again; bind it again if it had bindings",
				"vhost", v.name, "queue", q.name)
		}
	})
}
