package read

import (
	"context"
	"errors"
	"sync"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/support/budget"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// Pump reads one shard for a job of the sidecar's own, with no consumer behind it.
type Pump struct {
	reader  backend.Reader
	account *budget.Account
	news    wait.Signal
	// unseen is called as the reader leaves, if no app can have seen what it hands back.
	unseen func()
	// taken is the weight of the batch that the job has in hand.
	taken int

	mu     sync.Mutex
	unread []backend.Delivery
	// active is set once the broker delivers to the reader.
	active, reachedEnd, closed bool
	err                        error
}

// OpenPump charges what it reads to the source's account. The function unseen may be nil.
func OpenPump(source backend.Source, shard int, account *budget.Account, unseen func()) *Pump {
	p := &Pump{account: account, news: wait.NewSignal(), unseen: unseen}
	p.reader = source.Open(shard, (*pumpSink)(p))
	return p
}

// FindEnd makes Run return once it has had all that the shard holds now.
func (p *Pump) FindEnd() { p.reader.FindEnd() }

// Reject has the broker dead-letter a message of the batch in hand.
func (p *Pump) Reject(id uint64) { p.reader.Reject(id) }

// Ack settles messages of the batch in hand, ahead of the rest.
func (p *Pump) Ack(messages []backend.Delivery) {
	ids := make([]uint64, len(messages))
	for i := range messages {
		ids[i] = messages[i].ID
	}
	p.reader.Ack(ids)
}

// AwaitTurn waits until the broker delivers to this reader.
func (p *Pump) AwaitTurn(ctx context.Context) error {
	return p.await(ctx, func() bool { return p.active })
}

// IsEmpty looks for the shard's end, and gives up at the first message before it.
func (p *Pump) IsEmpty(ctx context.Context) (empty bool, err error) {
	p.FindEnd()
	err = p.await(ctx, func() bool {
		empty = p.reachedEnd && len(p.unread) == 0
		return p.reachedEnd || len(p.unread) > 0
	})
	return empty, err
}

// Run hands each batch to handle and then acks it, until the end that FindEnd asked for.
func (p *Pump) Run(ctx context.Context, handle func([]backend.Delivery) error) error {
	for {
		var batch []backend.Delivery
		err := p.await(ctx, func() bool {
			batch, p.unread = p.unread, nil
			return len(batch) > 0 || p.reachedEnd
		})
		p.account.Add(-p.taken)
		p.taken = Weight(batch...)
		if err != nil || len(batch) == 0 {
			return err
		}
		if !p.reader.Fresh() {
			return errors.New("the connection to the broker is in doubt")
		}
		if err := handle(batch); err != nil {
			return err
		}
		p.Ack(batch)
	}
}

// Close returns nil when the broker has all the acks.
func (p *Pump) Close() error {
	p.reader.Close(0)
	err := p.await(context.Background(), func() bool { return false })
	p.account.Add(-p.taken - Weight(p.unread...))
	p.taken, p.unread = 0, nil
	return err
}

// await waits for a condition, which is checked under the lock.
func (p *Pump) await(ctx context.Context, holds func() bool) error {
	for {
		p.mu.Lock()
		done, closed, err := holds(), p.closed, p.err
		p.mu.Unlock()
		if closed || done {
			return err
		}
		select {
		case <-p.news:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// pumpSink is a Pump as its reader sees it.
type pumpSink Pump

func (p *pumpSink) note(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.news.Raise()
}

func (p *pumpSink) Subscribed()      {}
func (p *pumpSink) ReachedEnd()      { p.note(func() { p.reachedEnd = true }) }
func (p *pumpSink) Closed(err error) { p.note(func() { p.closed, p.err = true, err }) }

func (p *pumpSink) Deliver(batch []backend.Delivery) {
	p.account.Add(Weight(batch...))
	p.note(func() { p.active, p.unread = true, append(p.unread, batch...) })
}

func (p *pumpSink) Leaving(allNew bool) {
	if allNew && p.unseen != nil {
		p.unseen()
	}
}
