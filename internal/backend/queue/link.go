package queue

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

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
	// intake belongs to the reading goroutine.
	intake intake

	mu       sync.Mutex
	closing  int
	endPause context.CancelFunc
}

func newLink(ctx context.Context, account *budget.Account, stallLimit time.Duration) *link {
	l := &link{account: account, intake: intake{stallLimit: stallLimit}, ready: make(chan struct{}), endPause: func() {}}
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	return l
}

// serve owns the connection.
func (l *link) serve(options *source) {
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
	case <-l.ctx.Done():
	}
	if reason := context.Cause(l.ctx); errors.Is(reason, errCloseTimedOut) {
		conn.Abort(reason)
	}
	l.hurry(1)
	conn.Close()
}

// hurry counts the readers that are closing. They need the broker's replies,
// so the link does not pause for the memory budget while there are any.
func (l *link) hurry(change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closing += change
	l.endPause()
}

func (l *link) hurried() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.closing > 0
}

func (l *link) admit(size int) bool {
	hasRoom := l.account.HasRoom()
	return l.intake.admit(size, hasRoom, !hasRoom && l.hurried())
}

func (l *link) pause(ctx context.Context) {
	for !l.account.HasRoom() && l.intake.patience() > 0 && ctx.Err() == nil {
		began := time.Now()
		wait, cancel := context.WithTimeout(ctx, l.intake.patience())
		l.mu.Lock()
		l.endPause = cancel
		l.mu.Unlock()
		if l.hurried() {
			cancel()
			return
		}
		l.account.Wait(wait.Done())
		cancel()
		l.intake.stalled += time.Since(began)
	}
}
