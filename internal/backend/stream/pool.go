package stream

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
)

const (
	anyNode = ""
	// A connection has 256 identifiers of each kind, and a reader may use two.
	readersPerLink    = 120
	publishersPerLink = 250
	// linkLinger is how long an unused connection stays open.
	linkLinger = 5 * time.Second
	// slowRequests is how many costly requests one connection has under way. The
	// broker works through them in turn, and heartbeats wait behind them.
	slowRequests = 4
)

var errClosed = errors.New("the stream client was closed")

// pool shares connections among partitions that have the same leader.
type pool struct {
	client   *Backend
	role     string
	capacity int
	ctx      context.Context
	cancel   context.CancelCauseFunc
	running  sync.WaitGroup

	mu      sync.Mutex
	links   map[*link]struct{}
	dialing map[string]*dialAttempt
}

type dialAttempt struct {
	done chan struct{}
	err  error
}

type link struct {
	*streamwire.Conn
	pool *pool
	// serves is the node whose streams go here. It is Conn.Node where possible.
	serves string
	slow   chan struct{}
	// The pool's lock guards these.
	users    int
	lastUsed time.Time
}

func (c *Backend) newPool(role string, capacity int) *pool {
	p := &pool{client: c, role: role, capacity: capacity, links: map[*link]struct{}{}, dialing: map[string]*dialAttempt{}}
	p.ctx, p.cancel = context.WithCancelCause(context.Background())
	return p
}

func (p *pool) close() {
	p.mu.Lock()
	p.cancel(errClosed)
	p.mu.Unlock()
	p.running.Wait()
}

// spawn runs work in a goroutine that close waits for, unless it came first.
func (p *pool) spawn(work func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		go work()
		return
	}
	p.running.Go(work)
}

// forStream returns a connection to the stream's leader, to be released.
func (p *pool) forStream(ctx context.Context, stream string) (*link, error) {
	asked, err := p.acquire(ctx, anyNode)
	if err != nil {
		return nil, err
	}
	var leader string
	err = asked.inTurn(ctx, func() (err error) {
		leader, err = asked.Leader(ctx, stream)
		return err
	})
	asked.release()
	if err != nil {
		return nil, err
	}
	return p.acquire(ctx, leader)
}

func (p *pool) acquire(ctx context.Context, node string) (*link, error) {
	for {
		l, attempt := p.findOrDial(node)
		if l != nil {
			return l, nil
		}
		if attempt == nil {
			return nil, errClosed
		}
		select {
		case <-attempt.done:
			if attempt.err != nil {
				return nil, attempt.err
			}
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

func (p *pool) findOrDial(node string) (*link, *dialAttempt) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() != nil {
		return nil, nil
	}
	for l := range p.links {
		if l.Fresh() && (node == anyNode || l.serves == node && l.users < p.capacity) {
			l.users++
			return l, nil
		}
	}
	if p.dialing[node] == nil {
		attempt := &dialAttempt{done: make(chan struct{})}
		p.dialing[node] = attempt
		p.running.Go(func() { p.connect(node, attempt) })
	}
	return nil, p.dialing[node]
}

// connect dials, and keeps the connection until it fails or falls idle.
func (p *pool) connect(node string, attempt *dialAttempt) {
	conn, err := p.client.dial(p.ctx, node, p.role)
	l := &link{Conn: conn, pool: p, serves: node, slow: make(chan struct{}, slowRequests), lastUsed: time.Now()}
	p.mu.Lock()
	delete(p.dialing, node)
	if attempt.err = err; err == nil {
		if node == anyNode {
			l.serves = conn.Node
		}
		p.links[l] = struct{}{}
	}
	p.mu.Unlock()
	close(attempt.done)
	if err != nil {
		return
	}
	defer conn.Close()
	for ended := false; !l.retire(ended); {
		select {
		case <-time.After(linkLinger):
		case <-conn.Done():
			ended = true
		case <-p.ctx.Done():
			ended = true
		}
	}
}

// retire takes the link out of the pool if it has ended or is idle.
func (l *link) retire(ended bool) bool {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	if !ended && (l.users > 0 || time.Since(l.lastUsed) < linkLinger) {
		return false
	}
	delete(l.pool.links, l)
	return true
}

// standsIn reports whether the link leads to another node than the leader.
func (l *link) standsIn() bool {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	return l.serves != l.Node
}

func (l *link) release() {
	l.pool.mu.Lock()
	defer l.pool.mu.Unlock()
	l.users--
	l.lastUsed = time.Now()
}

// inTurn makes a costly request.
func (l *link) inTurn(ctx context.Context, request func() error) error {
	select {
	case l.slow <- struct{}{}:
		defer func() { <-l.slow }()
		return request()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// subscribe and cancel outlive ctx, since giving up on either would cost the
// neighbours their connection. Its heartbeat bounds them.
func (l *link) subscribe(ctx context.Context, request streamwire.Request) (s *streamwire.Subscription, err error) {
	err = l.inTurn(ctx, func() error {
		s, err = l.Subscribe(l.pool.ctx, request)
		return err
	})
	if errors.Is(err, streamwire.StreamUnavailable) {
		// If this is a stand-in with no replica, the next dial may fare better.
		l.pool.mu.Lock()
		l.serves = l.Node
		l.pool.mu.Unlock()
	}
	return s, err
}

func (l *link) cancel(s *streamwire.Subscription) error {
	return l.inTurn(l.pool.ctx, func() error { return s.Cancel(l.pool.ctx) })
}
