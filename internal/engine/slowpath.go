package engine

import (
	"context"
	"fmt"

	"github.com/shardproxy/shardproxy/routing"
)

// slowPath follows the connections whose users have no grant on a queue's shards.
type slowPath struct {
	connections int
	// lately keeps the problem steady for apps that connect for each publish.
	lately bool
}

// NoGrant reports a connection whose publishes must all take the inlet, until its context ends.
func (q *Queue) NoGrant(connection context.Context) {
	q.change(func() { q.slowPath = slowPath{connections: q.slowPath.connections + 1, lately: true} })
	context.AfterFunc(connection, func() { q.change(func() { q.slowPath.connections-- }) })
	q.vhost.raise(problemNoGrant, q.name, "an app's user may not write to the shards' exchanges, so its publishes take the slower way through the inlet",
		fmt.Sprintf("add %s to that user's write permission, then have the app connect again", routing.GrantPattern(q.name)))
}

// reviewSlowPath ends the problem once there has been no such connection since the last review.
func (q *Queue) reviewSlowPath() {
	q.mu.Lock()
	defer q.mu.Unlock()
	if !q.slowPath.lately {
		q.vhost.resolve(problemNoGrant, q.name)
	}
	q.slowPath.lately = q.slowPath.connections > 0
}
