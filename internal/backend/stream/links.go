package stream

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
)

const (
	anyNode = ""
	// A connection has 256 identifiers of each kind. Some are kept for short scans.
	readersPerLink    = 240
	scansPerLink      = 12
	publishersPerLink = 250
	// linkLinger is how long an unused connection stays open.
	linkLinger = 5 * time.Second
	// slowRequests is how many costly requests one connection has under way. The
	// broker works through them in turn, and heartbeats wait behind them.
	slowRequests = 4
)

var errClosed = errors.New("the stream client was closed")

// linkSet shares connections among the partitions, of any queue, that have the same leader.
type linkSet struct {
	client   *Backend
	role     string
	capacity int
	ctx      context.Context
	cancel   context.CancelCauseFunc
	running  sync.WaitGroup

	mu      sync.Mutex
	open    map[*link]struct{}
	dialing map[string]*dialAttempt
}

type dialAttempt struct {
	done chan struct{}
	err  error
}

type link struct {
	*streamwire.Conn
	set *linkSet
	// serves is the node whose streams go here. It is Conn.Node where possible.
	serves      string
	slow, scans *semaphore.Weighted
	// The link set's lock guards these. Each of the users has a place, and the guests need none.
	users, guests int
	lastUsed      time.Time
}

func (c *Backend) newLinkSet(role string, capacity int) *linkSet {
	set := &linkSet{client: c, role: role, capacity: capacity, open: map[*link]struct{}{}, dialing: map[string]*dialAttempt{}}
	set.ctx, set.cancel = context.WithCancelCause(context.Background())
	return set
}

func (set *linkSet) close() {
	set.mu.Lock()
	set.cancel(errClosed)
	set.mu.Unlock()
	set.running.Wait()
}

// isCrowded reports whether the users need more than two connections, wherever their leaders are.
func (set *linkSet) isCrowded() bool {
	set.mu.Lock()
	defer set.mu.Unlock()
	users := 0
	for l := range set.open {
		users += l.users
	}
	return users > 2*set.capacity
}

// forStream returns a connection to the stream's leader, to be released.
func (set *linkSet) forStream(ctx context.Context, stream string) (*link, error) {
	asked, err := set.acquire(ctx, anyNode)
	if err != nil {
		return nil, err
	}
	var leader string
	err = asked.inTurn(ctx, func() (err error) {
		leader, _, err = asked.Members(ctx, stream)
		return err
	})
	asked.releaseGuest()
	if err != nil {
		return nil, err
	}
	return set.acquire(ctx, leader)
}

// acquire makes the caller a guest with anyNode, and otherwise a user.
func (set *linkSet) acquire(ctx context.Context, node string) (*link, error) {
	for {
		l, attempt := set.findOrDial(node)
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

func (set *linkSet) findOrDial(node string) (*link, *dialAttempt) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if set.ctx.Err() != nil {
		return nil, nil
	}
	for l := range set.open {
		switch {
		case !l.Fresh():
		case node == anyNode:
			l.guests++
			return l, nil
		case l.serves == node && l.users < set.capacity:
			l.users++
			return l, nil
		}
	}
	if set.dialing[node] == nil {
		attempt := &dialAttempt{done: make(chan struct{})}
		set.dialing[node] = attempt
		set.running.Go(func() { set.connect(node, attempt) })
	}
	return nil, set.dialing[node]
}

// connect dials, and keeps the connection until it fails or falls idle.
func (set *linkSet) connect(node string, attempt *dialAttempt) {
	conn, err := set.client.dial(set.ctx, node, set.role)
	l := &link{Conn: conn, set: set, serves: node, lastUsed: time.Now()}
	l.slow, l.scans = semaphore.NewWeighted(slowRequests), semaphore.NewWeighted(scansPerLink)
	set.mu.Lock()
	delete(set.dialing, node)
	attempt.err = err
	if err == nil {
		if node == anyNode {
			l.serves = conn.Node
		}
		set.open[l] = struct{}{}
	}
	set.mu.Unlock()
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
		case <-set.ctx.Done():
			ended = true
		}
	}
}

// retire takes the link out of its set if it has ended or is idle.
func (l *link) retire(ended bool) bool {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	if !ended && (l.users+l.guests > 0 || time.Since(l.lastUsed) < linkLinger) {
		return false
	}
	delete(l.set.open, l)
	return true
}

// standsIn reports whether the link leads to another node than the leader.
func (l *link) standsIn() bool {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	return l.serves != l.Node
}

func (l *link) release() {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	l.users--
	l.lastUsed = time.Now()
}

// releaseGuest does not keep a link open that has been without users for long.
func (l *link) releaseGuest() {
	l.set.mu.Lock()
	defer l.set.mu.Unlock()
	l.guests--
	if len(l.set.open) == 1 {
		l.lastUsed = time.Now()
	}
}

// sibling returns a place on this link, or on another to the same node.
func (l *link) sibling(ctx context.Context) (*link, error) {
	l.set.mu.Lock()
	node := l.serves
	l.set.mu.Unlock()
	return l.set.acquire(ctx, node)
}

// inTurn makes a costly request, once fewer than slowRequests are under way.
func (l *link) inTurn(ctx context.Context, request func() error) error {
	if err := l.slow.Acquire(ctx, 1); err != nil {
		return context.Cause(ctx)
	}
	defer l.slow.Release(1)
	return request()
}

// subscribe and cancel do not end with ctx, since giving up on either aborts the
// connection, which other partitions share. Its heartbeat bounds the wait.
func (l *link) subscribe(ctx context.Context, request streamwire.Request) (s *streamwire.Subscription, err error) {
	err = l.inTurn(ctx, func() error {
		s, err = l.Subscribe(l.set.ctx, request)
		return err
	})
	if errors.Is(err, streamwire.StreamUnavailable) {
		// If this is a stand-in with no replica, the next dial may fare better.
		l.set.mu.Lock()
		l.serves = l.Node
		l.set.mu.Unlock()
	}
	return s, err
}

func (l *link) cancel(s *streamwire.Subscription) error {
	return l.inTurn(l.set.ctx, func() error { return s.Cancel(l.set.ctx) })
}
