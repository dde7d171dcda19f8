package queue

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"

	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
)

// Readers share a few connections, with a channel each. One goroutine reads a connection,
// and the broker closes all of it for some faults of one queue, so there is more than one.
const (
	shardRoles = 2
	// maxPausing is how many sources can have a connection of their own.
	maxPausing = 4

	inletRole = "inlet readers"
	// suspectRole is for the readers of queues that have brought down a connection or failed to close.
	suspectRole = "readers of failing queues"
	pausingRole = "readers of large messages"
)

var errUnused = errors.New("the connection has no readers")

// linkKey says which readers may share a link.
type linkKey struct {
	role string
	// pauser is set for a link that is one source's own, and pauses while that has no room.
	pauser *source
}

// link is a connection, from its first reader to its last.
type link struct {
	linkKey
	// ctx ends with the connection; cancelling it drops the connection.
	ctx    context.Context
	cancel context.CancelCauseFunc
	// conn is set before ready closes.
	conn        *amqpconn.Conn
	ready, done chan struct{}
	intake      intake

	// The pool's lock guards these.
	readers, channels int
}

// linkPool holds the links of a Backend.
type linkPool struct {
	mu      sync.Mutex
	open    []*link
	sources int
}

// nextRole spreads sources over the connections for shards.
func (p *linkPool) nextRole() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sources++
	return "readers " + strconv.Itoa(1+p.sources%shardRoles)
}

// join returns a connected link with room for so many channels. The reader must leave it, and free the channels.
func (b *Backend) join(ctx context.Context, key linkKey, channels int) (*link, error) {
	for ctx.Err() == nil {
		l := b.findOrDial(key, channels)
		select {
		case <-l.ready:
			if b.links.reserve(l, channels) {
				return l, nil
			}
		case <-ctx.Done():
		case <-l.ctx.Done():
			b.links.leave(l)
			return nil, context.Cause(l.ctx)
		}
		b.links.leave(l)
	}
	return nil, context.Cause(ctx)
}

func (b *Backend) findOrDial(key linkKey, channels int) *link {
	p := &b.links
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open = slices.DeleteFunc(p.open, func(l *link) bool { return l.ctx.Err() != nil })
	pausing := 0
	for _, l := range p.open {
		if l.pauser != nil && l.pauser != key.pauser {
			pausing++
		}
	}
	if key.pauser != nil && pausing >= maxPausing {
		key = linkKey{role: key.pauser.role}
	}
	at := slices.IndexFunc(p.open, func(l *link) bool { return l.linkKey == key && l.takes(channels) })
	if at < 0 {
		at, p.open = len(p.open), append(p.open, b.dial(key))
	}
	p.open[at].readers++
	return p.open[at]
}

// takes needs the pool's lock. How many channels a connection has is known only once it is made.
func (l *link) takes(channels int) bool {
	select {
	case <-l.ready:
		return l.conn.Fresh() && (l.channels == 0 || l.channels+channels <= l.conn.ChannelMax())
	default:
		return true
	}
}

func (p *linkPool) reserve(l *link, channels int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	fits := l.takes(channels)
	if fits {
		l.channels += channels
	}
	return fits
}

func (p *linkPool) free(l *link, channels int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l.channels -= channels
}

// leave closes a link that has no other reader, and waits for that.
func (p *linkPool) leave(l *link) {
	p.mu.Lock()
	l.readers--
	last := l.readers == 0
	if last {
		l.cancel(errUnused)
	}
	p.mu.Unlock()
	if last {
		<-l.done
	}
}

func (b *Backend) dial(key linkKey) *link {
	l := &link{linkKey: key, ready: make(chan struct{}), done: make(chan struct{})}
	l.ctx, l.cancel = context.WithCancelCause(context.Background())
	options := amqpconn.Options{VHost: b.VHost, Role: key.role, Leased: true}
	if key.pauser != nil {
		l.intake.stallLimit, options.Pause = key.pauser.stallLimit, l.pause
	}
	go l.serve(b.Dialer, options)
	return l
}

// serve owns the connection.
func (l *link) serve(dialer *rabbit.Dialer, options amqpconn.Options) {
	defer close(l.done)
	conn, err := amqpconn.Dial(l.ctx, dialer, options)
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
	l.intake.hurry(1)
	conn.Close()
}
