package consume

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/loans"
	"github.com/shardproxy/shardproxy/internal/read"
	"github.com/shardproxy/shardproxy/internal/sharded"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// The borrower's side of loans.

// statementPause lets a burst of acks go into one statement.
const statementPause = 100 * time.Millisecond

// lender implements consumerpool.Lender.
type lender struct {
	readers   *Readers
	borrowing *consumerpool.Borrowing
	// ctx ends with Close.
	ctx   context.Context
	close context.CancelFunc

	// These are set under the Readers' lock, before the borrowing hears that it is registered.
	link         *loans.ToHolder
	registration *loans.Registration

	// statement is the latest, until it is made known.
	statement atomic.Pointer[consumerpool.Statement]
	stated    wait.Signal
}

// Borrow implements consumerpool.Lending.
func (h *host) Borrow(b *consumerpool.Borrowing) consumerpool.Lender {
	v := h.queue.VHost
	l := &lender{readers: (*Readers)(h), borrowing: b, stated: wait.NewSignal()}
	l.ctx, l.close = context.WithCancel(v.Ctx)
	request := loans.Request{
		VHost: v.Name, Queue: h.queue.Name, Group: h.spec.name, Set: b.Shard.Set.Name, Shard: b.Shard.Index, Member: v.ID, ID: sharded.NewID() + sharded.NewID(),
	}
	request.Sign(v.Log.State().Secret)
	place := placeOf(b.Shard)
	v.Tasks.Go(func() { l.run(request, place) })
	return l
}

func (h *host) HasRoom(set *consumerpool.ShardSet) bool { return sourceOf(set).account.HasRoom() }

func (h *host) Borrowed(m *consumerpool.Message) {
	m.Weight = read.Weight(m.Delivery)
	sourceOf(m.Shard().Set).account.Add(m.Weight)
}

func (h *host) Returned(m *consumerpool.Message) { sourceOf(m.Shard().Set).account.Add(-m.Weight) }

func (l *lender) Send(report consumerpool.Report) { l.link.Send(report) }
func (l *lender) Fresh() bool                     { return l.registration.Fresh() }
func (l *lender) Close()                          { l.close() }

func (l *lender) State(statement consumerpool.Statement) {
	l.link.Close()
	l.statement.Store(&statement)
	l.stated.Raise()
}

func (l *lender) tell(news func()) { l.readers.Do(func(*consumerpool.Group) { news() }) }

func (l *lender) run(request loans.Request, place loans.Place) {
	err := l.borrow(request, place)
	if err != nil && l.ctx.Err() == nil && !errors.Is(err, loans.ErrNotAdmitted) {
		l.readers.queue.Say(slog.LevelInfo, "could not borrow from a busy shard; it is tried again", "holder", l.borrowing.Member, "cause", err)
	}
	l.tell(l.borrowing.Cut)
	l.tell(func() { l.borrowing.Closed(time.Now()) })
	l.close()
}

// borrow returns after Close, or when it cannot start.
func (l *lender) borrow(request loans.Request, place loans.Place) error {
	v, b := l.readers.queue.VHost, l.borrowing
	conn, err := v.Peers.Dial(l.ctx, b.Member)
	if err != nil {
		return err
	}
	link, keySpec, err := loans.Ask(l.ctx, conn, v.Dialer.Heartbeat, request)
	if err != nil {
		return err
	}
	var running sync.WaitGroup
	defer running.Wait()
	defer link.Close()
	running.Go(func() {
		link.Run(l.receive)
		l.tell(b.Cut)
	})
	registration, err := v.Loans.Register(l.ctx, place, request.ID)
	if err != nil {
		return err
	}
	defer registration.Close()
	l.tell(func() {
		l.link, l.registration = link, registration
		b.Registered(request.ID, keySpec, time.Now())
	})
	l.passOnStatements()
	return nil
}

func (l *lender) receive(grants []consumerpool.Grant) {
	l.tell(func() {
		for _, grant := range grants {
			l.borrowing.Receive(grant, time.Now())
		}
	})
}

// passOnStatements returns after Close, when the last one is out.
func (l *lender) passOnStatements() {
	for open := true; open; {
		select {
		case <-l.stated:
		case <-l.ctx.Done():
			open = false
		}
		if statement := l.statement.Swap(nil); statement != nil {
			l.registration.State(l.readers.queue.VHost.Ctx, *statement)
			wait.Sleep(l.ctx, statementPause)
		}
	}
}
