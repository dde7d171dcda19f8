package engine

import (
	"context"
	"errors"

	amqp "github.com/rabbitmq/amqp091-go"

	"github.com/shardproxy/shardproxy/internal/backend"
	queuebackend "github.com/shardproxy/shardproxy/internal/backend/queue"
	"github.com/shardproxy/shardproxy/internal/layout"
)

// SwapInlets begins to replace inlets. From then on the pool finishes the swap,
// whatever becomes of the caller. The queue that takes over must exist.
func (q *Queue) SwapInlets(ctx context.Context, swap layout.Swap) error {
	swap.ID = newID()
	if err := q.declareSwitch(ctx, &swap); err != nil {
		return errors.Join(err, q.deleteSwitch(ctx, &swap))
	}
	err := q.vhost.log.Append(ctx, layout.BeginSwap{Ref: layout.Ref{Queue: q.name, Generation: q.Layout().Generation.ID}, Swap: &swap})
	if layout.IsVerdict(err) {
		// A switch that stays behind has no traffic, so this failure does not matter.
		_ = q.deleteSwitch(ctx, &swap)
	}
	return err
}

// swapWatch is what one keeper has done and seen of a swap.
type swapWatch struct {
	id string
	// emptyLooks counts the looks in a row that found no message ready.
	emptyLooks int
}

// advanceSwap ends a swap when the old inlets have neither messages nor readers,
// since counts leave out what a reader holds.
func (k *keeper) advanceSwap(ctx context.Context, q *Queue) error {
	const looksBeforeSeal = 2
	v, swap := k.vhost, q.Layout().Swap
	if swap == nil || v.log.Blocked() {
		return nil
	}
	watch := k.swaps[q.name]
	if watch == nil || watch.id != swap.ID {
		if err := q.moveBindings(ctx, swap); err != nil {
			return err
		}
		watch = &swapWatch{id: swap.ID}
		k.swaps[q.name] = watch
	}
	left, err := v.CountInlets(ctx, swap.From)
	if err != nil {
		return err
	}
	if watch.emptyLooks++; left.Messages > 0 {
		watch.emptyLooks = 0
	}
	var record layout.Record
	seal := layout.Seal{Queue: q.name, Swap: &layout.Swap{ID: swap.ID}}
	switch {
	case left.Messages > 0 && swap.Sealed:
		record = layout.Unseal(seal)
	case watch.emptyLooks < looksBeforeSeal:
		return nil
	case !swap.Sealed:
		record = seal
	case left.Consumers > 0:
		return nil
	default:
		if empty, err := v.proveEmpty(ctx, swap.From); !empty {
			return err
		}
		if err := q.deleteSwitch(ctx, swap); err != nil {
			return err
		}
		record = layout.Swapped(seal)
	}
	return v.log.Append(ctx, record)
}

// CountInlets adds up the ready messages and the consumers of the queues that exist.
func (v *VHost) CountInlets(ctx context.Context, inlets []string) (queuebackend.Count, error) {
	var sum queuebackend.Count
	for _, inlet := range inlets {
		queue, err := v.inspect(ctx, inlet)
		if err != nil && !errors.Is(err, backend.ErrGone) {
			return sum, err
		}
		sum.Messages, sum.Consumers = sum.Messages+queue.Messages, sum.Consumers+queue.Consumers
	}
	return sum, nil
}

// proveEmpty asks the queues themselves: a quorum queue that has no leader counts as empty.
func (v *VHost) proveEmpty(ctx context.Context, queues []string) (bool, error) {
	for _, name := range queues {
		if _, err := v.inspect(ctx, name); errors.Is(err, backend.ErrGone) {
			continue
		}
		found := false
		err := v.topology.Do(ctx, func(channel *amqp.Channel) (err error) {
			_, found, err = channel.Get(name, false)
			return err
		})
		if found || err != nil {
			return false, err
		}
	}
	return true, nil
}
