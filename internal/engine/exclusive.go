package engine

import (
	"context"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// checkExclusive refuses a consumer that an exclusive one shuts out, or the
// other way round. The lock is in the control log, so it holds without gossip.
func (q *Queue) checkExclusive(ctx context.Context, exclusive bool) error {
	v := q.vhost
	if holder := q.Layout().Exclusive; holder != "" && holder != v.log.Writer() {
		if err := v.dropDeadWriters(ctx, []string{holder}); err != nil {
			return err
		}
		if err := v.log.Sync(ctx); err != nil {
			return err
		}
		if q.Layout().Exclusive != "" {
			return layout.ErrLocked
		}
	}
	if exclusive && q.Consumers() > 0 {
		return layout.ErrLocked
	}
	return nil
}

// admitExclusive takes the lock, and gives it back unless a consumer then holds
// it: even an append that failed may take effect.
func (q *Queue) admitExclusive(ctx context.Context, s *Subscriber, spec groupSpec) error {
	q.change(func() { q.locking++ })
	defer q.change(func() {
		q.locking--
		q.unlock()
	})
	err := q.lock(ctx)
	if err == nil {
		q.change(func() { err = q.admit(s, spec) })
	}
	return err
}

func (q *Queue) lock(ctx context.Context) error {
	v := q.vhost
	// An unlock that is still on its way would undo the new lock.
	for v.hasUnsent() && wait.Sleep(ctx, tickInterval/10) {
	}
	if err := v.log.Register(ctx); err != nil {
		return err
	}
	return v.log.Append(ctx, layout.Lock{Queue: q.name, Writer: v.log.Writer()})
}

func (q *Queue) unlock() {
	if writer := q.vhost.log.Writer(); writer != "" && q.exclusive == nil && q.locking == 0 {
		q.vhost.tell(layout.Unlock{Queue: q.name, Writer: writer})
	}
}
