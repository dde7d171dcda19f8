package stream

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/backend/stream/streamwire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// maxBalancerDials is how often a load balancer is tried for one node.
	maxBalancerDials = 12
	// leaderPatience is how long no other node stands in for one that was within
	// reach. Such a leader is most likely about to be replaced.
	leaderPatience   = 10 * time.Second
	defaultHeartbeat = 5 * time.Second
)

// Options say how to reach the streams of one vhost.
type Options struct {
	Dialer *rabbit.Dialer
	// Port is the stream port on the dialer's hosts.
	Port int
	// Addresses, when set, are the only ones dialled: a load balancer or mapped
	// ports, behind which the hosts that the broker advertises are out of reach.
	Addresses []string
	VHost     string
	Logger    *slog.Logger
	// Notes keep what a group has acked beyond a gap.
	Notes backend.Notes
}

// Backend serves super streams. It is safe for concurrent use. Close its writers and sources first.
type Backend struct {
	options Options
	// A disk alarm stops a connection that publishes, and scans are slow, so each kind has its own.
	queries, readers, writers *linkSet
	// Standbys take turns to look for a backlog that stands still: those that are meant to have their partition, and the others.
	dueLooks, spareLooks wait.Turns
	// library admits one call of the stream library at a time.
	library *semaphore.Weighted
	// publishingID grows across writers, so that one can take over another's name.
	publishingID atomic.Uint64
	// blockedWriters counts the writers that an alarm holds back.
	blockedWriters atomic.Int32

	mu        sync.Mutex
	freeNames []string
	// reached remembers the address that last led to each node.
	reached map[string]nodeAddress
	// lost says since when such a node has been out of reach.
	lost map[string]time.Time
}

// New returns a client that connects when it has to.
func New(options Options) *Backend {
	options.Logger = cmp.Or(options.Logger, slog.New(slog.DiscardHandler))
	c := &Backend{options: options, library: semaphore.NewWeighted(1), reached: map[string]nodeAddress{}, lost: map[string]time.Time{}}
	c.queries = c.newLinkSet("stream queries", math.MaxInt)
	c.readers, c.writers = c.newLinkSet("stream reader", readersPerLink), c.newLinkSet("stream writer", publishersPerLink)
	return c
}

// Close drops the connections.
func (c *Backend) Close() {
	for _, set := range []*linkSet{c.queries, c.readers, c.writers} {
		set.close()
	}
}

// nodeAddress is a stream address and the account to use there.
type nodeAddress struct {
	address  string
	endpoint *rabbit.Endpoint
}

// seeds lists the addresses that may lead to a node, from the one that last did.
func (c *Backend) seeds(node string) []nodeAddress {
	var addresses []nodeAddress
	endpoints := c.options.Dialer.Endpoints
	for i, address := range c.options.Addresses {
		addresses = append(addresses, nodeAddress{address, &endpoints[i%len(endpoints)]})
	}
	if len(addresses) == 0 {
		for i, endpoint := range endpoints {
			host, _, _ := net.SplitHostPort(endpoint.Address)
			addresses = append(addresses, nodeAddress{net.JoinHostPort(host, strconv.Itoa(c.options.Port)), &endpoints[i]})
		}
		if node != anyNode {
			addresses = append(addresses, nodeAddress{node, &endpoints[0]})
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	first := max(0, slices.Index(addresses, c.reached[node]))
	return slices.Concat(addresses[first:], addresses[:first])
}

// dial connects to the node, or to another when no address leads there.
func (c *Backend) dial(ctx context.Context, node, role string) (*streamwire.Conn, error) {
	var other *streamwire.Conn
	var failures []error
	addresses := c.seeds(node)
	for tries := len(addresses) + maxBalancerDials; tries > 0 && len(addresses) > 0 && ctx.Err() == nil; tries-- {
		target := addresses[0]
		addresses = addresses[1:]
		conn, err := c.open(ctx, target, role)
		if err != nil {
			failures = append(failures, fmt.Errorf("stream port %s: %w", target.address, err))
			continue
		}
		if other != nil {
			other.Close()
		}
		if node == anyNode || conn.Node == node {
			c.mu.Lock()
			c.reached[node], c.reached[conn.Node] = target, target
			delete(c.lost, conn.Node)
			c.mu.Unlock()
			return conn, nil
		}
		other, addresses = conn, append(addresses, target)
	}
	if other == nil {
		return nil, cmp.Or(errors.Join(failures...), ctx.Err())
	}
	if c.justLost(node) {
		other.Close()
		return nil, fmt.Errorf("the leader %s is out of reach", node)
	}
	c.options.Logger.Warn("cannot reach a stream's leader; going through another node", "leader", node, "node", other.Node)
	return other, nil
}

func (c *Backend) justLost(node string) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if _, wasReached := c.reached[node]; wasReached && c.lost[node].IsZero() {
		c.lost[node] = time.Now()
	}
	return time.Since(c.lost[node]) < leaderPatience
}

func (c *Backend) open(ctx context.Context, target nodeAddress, role string) (*streamwire.Conn, error) {
	dialer := c.options.Dialer
	socket, err := dialer.Socket(ctx, target.address, target.endpoint.TLS)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, rabbit.DialTimeout)
	defer cancel()
	return streamwire.Open(ctx, socket, streamwire.Login{
		User: target.endpoint.User, Password: target.endpoint.Password(), VHost: c.options.VHost,
		Name: dialer.Name + " " + role, Heartbeat: c.heartbeat(),
	})
}

func (c *Backend) heartbeat() time.Duration {
	return cmp.Or(c.options.Dialer.Heartbeat, defaultHeartbeat)
}

// takeName returns a producer name that no living writer has, anywhere.
func (c *Backend) takeName() string {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.freeNames) == 0 {
		return "shardproxy-" + rand.Text()[:16]
	}
	name := c.freeNames[0]
	c.freeNames = c.freeNames[1:]
	return name
}

func (c *Backend) releaseName(name string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.freeNames = append(c.freeNames, name)
}

// streamError names the stream, and says backend.ErrGone when it is.
func streamError(stream string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, streamwire.NoSuchStream) {
		err = backend.ErrGone
	}
	return fmt.Errorf("stream %q: %w", stream, err)
}
