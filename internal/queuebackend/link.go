package queuebackend

import (
	"context"
	"errors"
	"sync"

	"github.com/shardproxy/shardproxy/internal/amqpconn"
	"github.com/shardproxy/shardproxy/internal/budget"
)

// maxOverdraft is how far past the budget a link reads for a closing reader,
// whose replies lie behind the other readers' messages.
const maxOverdraft = 64 << 20

const lostWhilePaused = "readers lost their connection while the memory budget was spent; " +
	"the broker drops one that is not read for its TCP send timeout, 30 s by default. " +
	"Lower the prefetch or raise the budget, so that the prefetched messages fit"

var errUnused = errors.New("the connection has no readers")

// link is a source's connection, from its first reader to its last.
type link struct {
	account *budget.Account
	// ctx ends with the connection; cancelling it drops the connection.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// conn is set before ready closes.
	conn  *amqpconn.Conn
	ready chan struct{}
	// readers is guarded by the source's lock.
	readers int
	// overdraft belongs to the reading goroutine.
	overdraft int

	mu       sync.Mutex
	closing  int
	endPause context.CancelFunc
}

func newLink(ctx context.Context, account *budget.Account) *link {
	l := &link{account: account, ready: make(chan struct{}), endPause: func() {}}
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	return l
}

// serve owns the connection.
func (l *link) serve(options *SourceOptions) {
	conn, err := amqpconn.Dial(l.ctx, options.Dialer, amqpconn.Options{VHost: options.VHost, Role: "readers", Leased: true, Pause: l.pause})
	if err != nil {
		l.cancel(err)
		return
	}
	l.conn = conn
	close(l.ready)
	select {
	case <-conn.Done():
		l.cancel(conn.Err())
		if !l.account.HasRoom() {
			options.Logger.Warn(lostWhilePaused, "vhost", options.VHost, "shard", options.Generation.ShardName(0))
		}
	case <-l.ctx.Done():
	}
	if reason := context.Cause(l.ctx); errors.Is(reason, errCloseTimedOut) {
		conn.Abort(reason)
	}
	l.hurry(1)
	conn.Close()
}

// hurry counts those that need the broker's replies whatever the budget says.
func (l *link) hurry(change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closing += change
	l.endPause()
}

func (l *link) pause(ctx context.Context) {
	for !l.account.HasRoom() {
		wait, cancel := context.WithCancel(ctx)
		l.mu.Lock()
		l.endPause = cancel
		hurried := l.closing > 0 && l.overdraft < maxOverdraft
		l.mu.Unlock()
		if !hurried {
			l.account.Wait(wait.Done())
		}
		cancel()
		if hurried || ctx.Err() != nil {
			return
		}
	}
	l.overdraft = 0
}
