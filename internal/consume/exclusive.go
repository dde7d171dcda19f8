package consume

import (
	"context"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// checkExclusive refuses a consumer that an exclusive one shuts out, or the
// other way round. The lock is in the control log, so it holds without gossip.
func (q *Queue) checkExclusive(ctx context.Context, exclusive bool) error {
	v := q.VHost
	if holder := q.Layout().Exclusive; holder != "" && holder != v.Log.Writer() {
		dead, err := v.DeadWriters(ctx, []string{holder})
		switch {
		case err != nil:
		case len(dead) > 0:
			err = v.Log.Append(ctx, layout.Gone{Writers: dead})
		default:
			err = v.Log.Sync(ctx)
		}
		if err != nil {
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
	q.mu.Lock()
	q.locking++
	q.mu.Unlock()
	defer func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.locking--
		q.unlock()
	}()
	if err := q.lock(ctx); err != nil {
		return err
	}
	return q.admit(s, spec)
}

func (q *Queue) lock(ctx context.Context) error {
	const poll = 5 * time.Millisecond
	v := q.VHost
	// An unlock that is still on its way would undo the new lock.
	for len(v.Unsent()) > 0 && wait.Sleep(ctx, poll) {
	}
	if err := v.Log.Register(ctx); err != nil {
		return err
	}
	return v.Log.Append(ctx, layout.Lock{Queue: q.Name, Writer: v.Log.Writer()})
}

func (q *Queue) unlock() {
	if writer := q.VHost.Log.Writer(); writer != "" && q.exclusive == nil && q.locking == 0 {
		q.VHost.Tell(layout.Unlock{Queue: q.Name, Writer: writer})
	}
}
