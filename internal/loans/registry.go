package loans

import (
	"context"
	"crypto/sha256"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/controllog"
	"github.com/shardproxy/shardproxy/internal/layout"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/peers"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/rabbit/amqpconn"
	"github.com/shardproxy/shardproxy/internal/support/wait"
	"github.com/shardproxy/shardproxy/routing"
)

// A borrower registers as a consumer of two empty queues: the shard's, whose consumers a new
// reader counts, and one of its own, which shows whether this very borrower is still there.
// Neither takes a publish, so an alarm on the broker holds up no part of it.

const (
	// leftoverLifetime removes a queue that has outlived its consumers, as in a restart of the broker.
	leftoverLifetime = time.Minute
	// registerPatience is how long a registration is tried again, when the shard's queue is deleted under it.
	registerPatience = time.Second
	// leavePatience bounds the end of a registration. Past it the connection is dropped.
	leavePatience = 10 * time.Second

	ownTag = "shardproxy-borrower"
)

// Place is where the borrowers of one shard and one group register, and leave their statements.
type Place struct{ queue, notes string }

// PlaceOf must give the same names in every release.
func PlaceOf(generation, shard, position string) Place {
	sum := sha256.Sum256(fmt.Appendf(nil, "%q %q", shard, position))
	return Place{fmt.Sprintf("%sloans.%x", routing.Prefix, sum[:12]), layout.NoteKey(generation, fmt.Sprintf("loans/%x/", sum[:12]))}
}

func (p Place) queueOf(borrower string) string { return p.queue + "." + borrower }

// Registry is the registrations in one vhost. It is safe for concurrent use.
type Registry struct {
	Dialer   *rabbit.Dialer
	VHost    string
	Topology *rabbit.Topology
	Log      *controllog.Log
	Peers    *peers.Pool
	// Tell appends a record in the background.
	Tell func(layout.Record)

	mu sync.Mutex
	// current is open only while this member is registered somewhere.
	current *connection
}

type connection struct {
	*amqpconn.Conn
	users int
}

func (r *Registry) connect(ctx context.Context) (*connection, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.current == nil || r.current.Err() != nil {
		conn, err := amqpconn.Dial(ctx, r.Dialer, amqpconn.Options{VHost: r.VHost, Role: "loans", Leased: true})
		if err != nil {
			return nil, err
		}
		r.current = &connection{Conn: conn}
	}
	r.current.users++
	return r.current, nil
}

func (r *Registry) release(c *connection) {
	r.mu.Lock()
	c.users--
	unused := c.users == 0
	if unused && r.current == c {
		r.current = nil
	}
	r.mu.Unlock()
	if unused {
		c.Close()
	}
}

// Registration is one borrower's.
type Registration struct {
	registry *Registry
	place    Place
	borrower string
	conn     *connection
	channel  *amqpconn.Channel
	lost     atomic.Bool
}

// Register returns once every reader that starts later will count the borrower.
func (r *Registry) Register(ctx context.Context, place Place, borrower string) (*Registration, error) {
	conn, err := r.connect(ctx)
	if err != nil {
		return nil, err
	}
	var made *Registration
	err = wait.Retry(ctx, wait.Backoff{First: 5 * time.Millisecond, Most: 100 * time.Millisecond}, registerPatience, func() (bool, error) {
		made = &Registration{registry: r, place: place, borrower: borrower, conn: conn}
		err := made.consume()
		return wire.HasCode(err, wire.NotFound), err
	})
	if err != nil {
		r.release(conn)
		return nil, err
	}
	return made, nil
}

func (g *Registration) consume() (err error) {
	lose := func() { g.lost.Store(true) }
	g.channel, err = g.conn.Open(amqpconn.Handler{Cancel: lose, Closed: func(error) { lose() }})
	if err != nil {
		return err
	}
	arguments := wire.Table{}.Append("x-queue-type", wire.String(string(routing.Classic))).Append("x-expires", wire.Long(leftoverLifetime.Milliseconds()))
	own := g.place.queueOf(g.borrower)
	// An audit relies on a borrower being counted for as long as its own queue has a consumer.
	g.channel.Cast(&wire.QueueDeclare{Queue: g.place.queue, Durable: true, AutoDelete: true, Arguments: arguments})
	g.channel.Cast(&wire.BasicConsume{Queue: g.place.queue, NoAck: true})
	g.channel.Cast(&wire.QueueDeclare{Queue: own, Durable: true, AutoDelete: true, Arguments: arguments})
	return g.channel.Call(&wire.BasicConsume{Queue: own, Tag: ownTag, NoAck: true}, wire.BasicConsumeOKID)
}

// Fresh reports whether the broker must still have the registration. It is cheap.
func (g *Registration) Fresh() bool { return !g.lost.Load() && g.conn.Fresh() }

// Close ends the registration, and takes its statement out of gossip.
func (g *Registration) Close() {
	defer time.AfterFunc(leavePatience, func() { g.conn.Abort(amqpconn.ErrClosed) }).Stop()
	// If either call fails, the channel has ended, and the registration with it.
	_ = g.channel.Call(&wire.BasicCancel{Tag: ownTag}, wire.BasicCancelOKID)
	_ = g.channel.Close()
	g.registry.Peers.SetBulletin(g.place.notes+g.borrower, nil)
	g.registry.release(g.conn)
}
