package engine

import (
	"context"
	"fmt"
	"sync/atomic"

	"github.com/shardproxy/shardproxy/routing"
)

// slowPath follows the connections whose users have no grant on a queue's shards.
// It takes no lock, because connections report to it while they hold their own.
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
	q.vhost.raise(problemNoGrant, q.name, "an app's user may not write to the shards' exchanges, so its publishes take the slower way through the inlet",
		fmt.Sprintf("add %s to that user's write permission, then have the app connect again", routing.GrantPattern(q.name)))
}

// reviewSlowPath ends the problem once there has been no such connection since the last review.
func (q *Queue) reviewSlowPath() {
	wasUsed := q.slowPath.lately.Swap(q.slowPath.connections.Load() > 0)
	if !wasUsed {
		q.vhost.resolve(problemNoGrant, q.name)
	}
}
