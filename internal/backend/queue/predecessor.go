package queue

import (
	"cmp"
	"time"

	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// From RabbitMQ 4.3, a quorum queue keeps the messages of a consumer whose node is lost, in
// case that node comes back. The next reader gets a fence sooner. So a reader of a queue that has no single
// active consumer passes nothing on while the queue counts another consumer. What it gets
// meanwhile is gathered with the returns, which sort before it.

const (
	defaultDisconnectedTimeout = time.Minute
	// disconnectedMargin is for the broker's timer, which starts when the queue's leader hears of the loss.
	disconnectedMargin = 5 * time.Second
)

// predecessorPatience is how long the queue may keep an earlier reader's messages, or 0.
func (r *reader) predecessorPatience() time.Duration {
	s := &r.source.shards
	if !s.External || !s.Fenced || !r.mayBeQuorum() || !r.link.conn.Version.AtLeast(4, 3) {
		return r.source.keepsMessages
	}
	return cmp.Or(s.DisconnectedTimeout, defaultDisconnectedTimeout) + disconnectedMargin
}

// awaitPredecessor follows the subscription, since only the reader's own consumer proves that
// a count is true. A lost consumer is counted until its node is back, so the wait must also end by the clock.
func (r *reader) awaitPredecessor() error {
	patience, since := r.predecessorPatience(), time.Now()
	for announced := false; r.awaitsPredecessor(); {
		shown, err := count(r.channel, r.queue)
		switch {
		case err != nil:
			return err
		case shown.Consumers == 0:
			// A new leader starts the broker's timer again.
			since = time.Now()
		case shown.Consumers == 1, time.Since(since) >= patience:
			// A delivery that left before the returns came back must not end the gathering.
			r.awaitQuiet(briefQuiet, anyCount)
			r.mu.Lock()
			r.returns.awaited = false
			r.mu.Unlock()
			return nil
		case !announced:
			announced = true
			r.source.logger().Info("the queue may keep messages for a reader whose node was lost; waiting for them", "queue", r.queue, "limit", patience)
		}
		if !wait.Sleep(r.ctx, fencePoll) {
			break
		}
	}
	return nil
}

func (r *reader) awaitsPredecessor() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.returns.awaited
}
