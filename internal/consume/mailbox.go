package consume

import (
	"sync"

	"github.com/shardproxy/shardproxy/consumerpool"
)

// mailboxBytes is how much may wait in a mailbox. One larger message still fits an empty one.
const mailboxBytes = 64 << 10

// Mailbox carries one consumer's messages from its queue to its connection. Each side
// uses it under its own lock, and it calls neither, so those locks never meet.
type Mailbox struct {
	// Arrived is called when there is something new to take. It must not block.
	Arrived func()
	// Credit is asked before each message is taken in, unless it is nil. It must not block.
	Credit func() bool

	mu       sync.Mutex
	messages []*consumerpool.Message
	bytes    int
	// declined says that the queue offers no more until the subscriber resumes.
	declined bool
	// cancelled says that the queue has ended the consumer, and closed that the connection has.
	cancelled, closed bool
}

// Offer implements consumerpool.Outlet.
func (b *Mailbox) Offer(m *consumerpool.Message) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed || b.bytes >= mailboxBytes || b.Credit != nil && !b.Credit() {
		b.declined = true
		return false
	}
	b.messages, b.bytes = append(b.messages, m), b.bytes+m.Size()
	if len(b.messages) == 1 {
		b.Arrived()
	}
	return true
}

func (b *Mailbox) cancel() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.cancelled = true
	b.Arrived()
}

// Mail is what a mailbox held.
type Mail struct {
	Messages []*consumerpool.Message
	// Declined asks for Subscriber.Resume. Cancelled says that the queue is gone.
	Declined, Cancelled bool
}

// Take empties the mailbox, and leaves it spare to fill next.
func (b *Mailbox) Take(spare []*consumerpool.Message) Mail {
	b.mu.Lock()
	defer b.mu.Unlock()
	mail := Mail{b.messages, b.declined, b.cancelled}
	b.messages, b.bytes, b.declined = spare[:0], 0, false
	return mail
}

// Close takes no more messages in, and returns those that were not taken out.
func (b *Mailbox) Close() []*consumerpool.Message {
	b.mu.Lock()
	b.closed = true
	b.mu.Unlock()
	return b.Take(nil).Messages
}
