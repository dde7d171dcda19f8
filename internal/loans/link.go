// Package loans carries lent messages between two members, and keeps on the broker the
// registrations that make lending safe. Package consumerpool makes the decisions.
package loans

import (
	"context"
	"crypto/hmac"
	"encoding/gob"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/support/secret"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// beatInterval is the longest that either end of a link says nothing.
const beatInterval = 250 * time.Millisecond

// ErrNotAdmitted is for a holder that has stopped lending since it made its offer.
var ErrNotAdmitted = errors.New("the holder did not admit this member")

// Request opens a link. It names a shard, and the member that wants to borrow from it.
type Request struct {
	VHost, Queue, Group, Set string
	Shard                    int
	// ID is the name under which the member will register.
	Member, ID string
	// Proof is there because the link's certificate speaks only for the vhost that the pool was found in.
	Proof []byte
}

// Sign adds the proof that the member can read the control log of the request's vhost, which has this secret.
func (r *Request) Sign(root []byte) { r.Proof = r.proof(root) }

// SignedWith checks the proof.
func (r *Request) SignedWith(root []byte) bool {
	return len(root) > 0 && hmac.Equal(r.Proof, r.proof(root))
}

func (r *Request) proof(root []byte) []byte { return secret.Derive(root, "loan "+r.ID) }

// welcome answers a Request that the holder admits. It closes the link on any other.
type welcome struct{ KeySpec string }

// frame is all that follows. An empty one is a sign of life.
type frame[T any] struct{ Batch []T }

// Link is one end of the connection between a holder and a borrower. What waits to be
// sent has no limit here, since the borrower's capacity bounds the loans.
type Link[In, Out any] struct {
	encoder *gob.Encoder
	decoder *gob.Decoder
	ctx     context.Context
	cancel  context.CancelFunc
	due     wait.Signal

	mu  sync.Mutex
	out []Out
}

// The two ends.
type (
	// ToHolder is the borrower's.
	ToHolder = Link[consumerpool.Grant, consumerpool.Report]
	// ToBorrower is the holder's.
	ToBorrower = Link[consumerpool.Report, consumerpool.Grant]
)

// impatient fails a read that brings nothing for too long, however large the frame.
type impatient struct {
	net.Conn
	patience time.Duration
}

func (c impatient) Read(into []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(c.patience)); err != nil {
		return 0, err
	}
	return c.Conn.Read(into)
}

// newLink gives up on a silent peer before the broker does, which takes two heartbeats
// or more. So the borrowers of a frozen holder have stated their keys when the next one starts.
func newLink[In, Out any](ctx context.Context, conn net.Conn, heartbeat time.Duration) *Link[In, Out] {
	l := &Link[In, Out]{encoder: gob.NewEncoder(conn), decoder: gob.NewDecoder(impatient{conn, heartbeat * 3 / 2}), due: wait.NewSignal()}
	l.ctx, l.cancel = context.WithCancel(ctx)
	context.AfterFunc(l.ctx, func() { _ = conn.Close() })
	return l
}

// Ask returns once the holder has admitted the request, and says how it takes the keys.
// The link owns the connection, and ends with ctx.
func Ask(ctx context.Context, conn net.Conn, heartbeat time.Duration, request Request) (l *ToHolder, keySpec string, err error) {
	l = newLink[consumerpool.Grant, consumerpool.Report](ctx, conn, heartbeat)
	var answer welcome
	err = l.encoder.Encode(request)
	if err == nil {
		err = l.decoder.Decode(&answer)
	}
	if err != nil {
		l.Close()
		return nil, "", fmt.Errorf("%w: %w", ErrNotAdmitted, err)
	}
	return l, answer.KeySpec, nil
}

// Listen reads a borrower's request. The link owns the connection, and ends with ctx.
func Listen(ctx context.Context, conn net.Conn, heartbeat time.Duration) (l *ToBorrower, request Request, err error) {
	l = newLink[consumerpool.Report, consumerpool.Grant](ctx, conn, heartbeat)
	if err := l.decoder.Decode(&request); err != nil {
		l.Close()
		return nil, request, err
	}
	return l, request, nil
}

// Welcome admits the request that Listen returned. A failure shows in Run.
func Welcome(l *ToBorrower, keySpec string) {
	if l.encoder.Encode(welcome{keySpec}) != nil {
		l.Close()
	}
}

// Send never blocks.
func (l *Link[In, Out]) Send(out Out) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.out = append(l.out, out)
	l.due.Raise()
}

// Close never blocks. What has not been sent is lost.
func (l *Link[In, Out]) Close() { l.cancel() }

// Run sends, and passes on what arrives, until the link ends.
func (l *Link[In, Out]) Run(receive func([]In)) {
	var writing sync.WaitGroup
	defer writing.Wait()
	defer l.Close()
	writing.Go(func() { wait.Repeat(l.ctx, l.due, beatInterval, l.write) })
	for {
		var in frame[In]
		if l.decoder.Decode(&in) != nil {
			return
		}
		if len(in.Batch) > 0 {
			receive(in.Batch)
		}
	}
}

func (l *Link[In, Out]) write() {
	l.mu.Lock()
	batch := l.out
	l.out = nil
	l.mu.Unlock()
	if l.encoder.Encode(frame[Out]{batch}) != nil {
		l.Close()
	}
}
