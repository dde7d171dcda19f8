package engine

import (
	"context"
	"errors"
	"sync"

	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/support/budget"
)

// pump reads one shard for a job of the sidecar's own, with no consumer behind it.
type pump struct {
	backend.Reader
	account *budget.Account
	news    signal

	mu     sync.Mutex
	unread []backend.Delivery
	// active is set once the broker delivers to the reader.
	active, reachedEnd, closed bool
	err                        error
	// taken is the weight of the batch that the job has in hand.
	taken int
}

func openPump(source backend.Source, shard int, account *budget.Account) *pump {
	p := &pump{account: account, news: make(signal, 1)}
	p.Reader = source.Open(shard, p)
	return p
}

func (p *pump) note(change func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
	p.news.raise()
}

// Subscribed implements backend.Sink.
func (p *pump) Subscribed() {}

// Deliver implements backend.Sink.
func (p *pump) Deliver(batch []backend.Delivery) {
	p.account.Add(weightOf(batch))
	p.note(func() { p.active, p.unread = true, append(p.unread, batch...) })
}

// ReachedEnd implements backend.Sink.
func (p *pump) ReachedEnd() { p.note(func() { p.reachedEnd = true }) }

// Closed implements backend.Sink.
func (p *pump) Closed(err error) { p.note(func() { p.closed, p.err = true, err }) }

func weightOf(batch []backend.Delivery) (weight int) {
	for i := range batch {
		weight += batch[i].Size() + messageOverhead
	}
	return weight
}

// await waits for a condition, which is checked under the lock.
func (p *pump) await(ctx context.Context, holds func() bool) error {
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

// run hands each batch to handle and then acks it, until the end that FindEnd asked for.
func (p *pump) run(ctx context.Context, handle func([]backend.Delivery) error) error {
	for {
		var batch []backend.Delivery
		err := p.await(ctx, func() bool {
			batch, p.unread = p.unread, nil
			return len(batch) > 0 || p.reachedEnd
		})
		p.account.Add(-p.taken)
		if p.taken = weightOf(batch); err != nil || len(batch) == 0 {
			return err
		}
		if !p.Fresh() {
			return errors.New("the connection to the broker is in doubt")
		}
		if err := handle(batch); err != nil {
			return err
		}
		ids := make([]uint64, len(batch))
		for i := range batch {
			ids[i] = batch[i].ID
		}
		p.Ack(ids)
	}
}

// close returns nil when the broker has all the acks.
func (p *pump) close() error {
	p.Close(0)
	err := p.await(context.Background(), func() bool { return false })
	p.account.Add(-p.taken - weightOf(p.unread))
	p.taken, p.unread = 0, nil
	return err
}
