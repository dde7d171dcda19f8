package publish

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// A layout change does not wait for a writer that the broker took for dead. What that writer
// still had on its way may then reach an old shard behind the end that its reader has found.
// So the broker's confirm counts only if the change had not gone on without this member by then.

// ErrLate is the verdict on a publish to shards that a layout change has left meanwhile.
var ErrLate = errors.New("the layout changed while this sidecar was cut off from the broker")

const syncPause = 50 * time.Millisecond

// IsSurelyInTime reports whether a publish by this route, if the broker has it now, keeps its order.
// Without a lease, our copy of the control log cannot tell. The route must be held.
func (r *Route) IsSurelyInTime() bool { return r.routes.vhost.Log.MayPublish() && r.isAwaited() }

func (r *Route) isAwaited() bool {
	switch v := r.routes.vhost; {
	case !r.closed.Load():
		return true
	case r.Queue == nil:
		return layout.Includes(v.Log.State().Writers, v.ID)
	default:
		return r.Queue.Ctx.Err() != nil || r.Queue.Layout().Awaits(r.id, v.ID)
	}
}

// doubt is a publish that was confirmed when IsSurelyInTime did not hold.
type doubt struct {
	routes []*Route
	then   func(error)
}

// Verify reads the control log to its end, and then tells from another goroutine whether
// a confirmed publish by these routes was in time. They must be held until then.
func Verify(routes []*Route, then func(error)) {
	all := routes[0].routes
	all.mu.Lock()
	defer all.mu.Unlock()
	all.doubts = append(all.doubts, doubt{routes, then})
	if len(all.doubts) == 1 {
		all.vhost.Tasks.Go(all.settleDoubts)
	}
}

func (r *Routes) settleDoubts() {
	for more := true; more; {
		r.mu.Lock()
		doubts := r.doubts
		r.mu.Unlock()
		err := r.catchUp(r.vhost.Ctx)
		for _, d := range doubts {
			d.then(verdictOn(d.routes, err))
		}
		r.mu.Lock()
		r.doubts = slices.Clone(r.doubts[len(doubts):])
		more = len(r.doubts) > 0
		r.mu.Unlock()
	}
}

func (r *Routes) catchUp(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, sharded.CallTimeout)
	defer cancel()
	return wait.Retry(ctx, wait.Backoff{First: syncPause}, sharded.CallTimeout, func() (bool, error) {
		err := r.vhost.Log.Sync(ctx)
		return err != nil && !errors.Is(err, layout.ErrNewer), err
	})
}

func verdictOn(routes []*Route, unread error) error {
	if unread != nil {
		return fmt.Errorf("cannot tell whether the layout has changed: %w", unread)
	}
	if slices.ContainsFunc(routes, func(r *Route) bool { return !r.isAwaited() }) {
		return ErrLate
	}
	return nil
}

// mayResend keeps a writer that has reconnected from sending what would be late.
func (r *Route) mayResend(ctx context.Context) error {
	if r.IsSurelyInTime() {
		return nil
	}
	return verdictOn([]*Route{r}, r.routes.catchUp(ctx))
}
