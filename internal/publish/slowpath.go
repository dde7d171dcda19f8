package publish

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/internal/status"
	"github.com/shardproxy/shardproxy/routing"
)

// slowPath follows the connections whose users have no grant on a queue's shards.
type slowPath struct {
	connections atomic.Int64
	// lately keeps the problem steady for apps that connect for each publish.
	lately atomic.Bool
}

// NoGrant reports a connection whose publishes must all take the inlet, until its context ends.
func (q *Queue) NoGrant(connection context.Context) {
	q.slowPath.connections.Add(1)
	q.slowPath.lately.Store(true)
	context.AfterFunc(connection, func() { q.slowPath.connections.Add(-1) })
	q.Raise(status.SlowPath, "an app's user may not write to the shards' exchanges, so its publishes take the slower way through the inlet",
		fmt.Sprintf("add %s to that user's write permission, then have the app connect again", routing.GrantPattern(q.Name)))
}

// ReviewSlowPath ends the problem once there has been no such connection since the last review.
func (q *Queue) ReviewSlowPath() {
	wasUsed := q.slowPath.lately.Swap(q.slowPath.connections.Load() > 0)
	if !wasUsed {
		q.Resolve(status.SlowPath)
	}
}
