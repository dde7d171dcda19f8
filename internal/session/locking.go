package session

import (
	"context"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/consume"
	"github.com/shardproxy/shardproxy/internal/message/wire"
)

// Every method here is called with the connection's lock held, and may give it
// up for a while. Afterwards the channel or the connection may have closed.

// callTimeout bounds one call into a queue on an app's behalf.
const callTimeout = 60 * time.Second

func (c *connection) unlocked(work func()) {
	c.mu.Unlock()
	defer c.mu.Lock()
	work()
}

// callUnlocked runs a call that may wait for the broker or take a queue's lock.
func (c *connection) callUnlocked(call func(context.Context) error) (err error) {
	c.endAppBatch()
	ctx, cancel := context.WithTimeout(c.ctx, callTimeout)
	defer cancel()
	c.unlocked(func() { err = call(ctx) })
	return err
}

// await waits for a condition, without limit when timeout is 0, and reports
// whether it holds. It gives up when the connection closes.
func (c *connection) await(timeout time.Duration, holds func() bool) bool {
	if holds() {
		return true
	}
	expired := false
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			expired = true
			c.progress.Broadcast()
		}).Stop()
	}
	c.endAppBatch()
	for !holds() {
		if expired || !c.isOpen() {
			return false
		}
		c.progress.Wait()
	}
	return true
}

// watchForAlarm tells the app, as the broker would, when an alarm holds up a
// publish that the broker's connection does not see. The watch ends by itself.
func (c *connection) watchForAlarm() {
	if c.watchingAlarm {
		return
	}
	c.watchingAlarm = true
	time.AfterFunc(blockedAfter, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		waiting := c.isOpen() && (c.registering || c.hasUnconfirmed())
		c.setBlocked(&c.selfBlocked, waiting && c.vhost.Blocked(), "an alarm on the broker")
		c.watchingAlarm = false
		if waiting {
			c.watchForAlarm()
		}
	})
}

func (c *connection) setBlocked(cause *bool, blocked bool, reason string) {
	before := c.brokerBlocked || c.selfBlocked
	*cause = blocked
	switch now := c.brokerBlocked || c.selfBlocked; {
	case now == before || !c.terms.BlockedNotify || !c.isOpen():
		return
	case now:
		c.app.writeMethod(0, &wire.ConnectionBlocked{Reason: reason})
	default:
		c.app.writeMethod(0, wire.ConnectionUnblockedID)
	}
	c.kick(&c.app)
}

// flush writes what waits for a peer. This is how a slow peer slows the other. It
// does not wait for bytes that another goroutine has already taken to write.
func (c *connection) flush(p *peer) {
	for p.writing && p.queued() > 0 {
		c.progress.Wait()
	}
	if !p.writing {
		p.writing = true
		c.drain(p)
	}
}

// flushBeforeClose also waits for a write that is under way, which closing the socket would cut off.
func (c *connection) flushBeforeClose(p *peer) {
	c.flush(p)
	_ = p.socket.SetWriteDeadline(time.Now().Add(CloseTimeout))
	for p.writing {
		c.progress.Wait()
	}
}

// kick has what waits for a peer written soon. It never gives up the lock.
func (c *connection) kick(p *peer) {
	if p.writing || p.queued() == 0 || c.state == connectionEnded {
		return
	}
	p.writing = true
	c.spawn(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.drain(p)
	})
}

func (c *connection) drain(p *peer) {
	for p.queued() > 0 {
		buffer := p.pending
		p.pending, p.wrote = nil, true
		autoAcked := len(c.autoAcked)
		if p == &c.app {
			c.queuedDeliveries = 0
		}
		if !p.broken {
			c.mu.Unlock()
			_, err := p.socket.Write(*buffer)
			c.mu.Lock()
			if err != nil {
				// The reader of this peer finds out next, and ends the connection.
				p.broken = true
				_ = p.socket.SetReadDeadline(time.Now().Add(CloseTimeout))
			}
		}
		if cap(*buffer) <= maxPooledBuffer {
			*buffer = (*buffer)[:0]
			writeBuffers.Put(buffer)
		}
		if p == &c.app {
			c.written(autoAcked)
		}
		c.progress.Broadcast()
	}
	p.writing = false
	c.progress.Broadcast()
}

// written settles the first auto-ack deliveries, which have left for the app,
// and makes use of the room.
func (c *connection) written(autoAcked int) {
	for _, settlement := range c.autoAcked[:autoAcked] {
		if c.app.broken {
			settlement.Outcome = consumerpool.Returned
		}
		c.settlements = append(c.settlements, settlement)
	}
	rest := copy(c.autoAcked, c.autoAcked[autoAcked:])
	clear(c.autoAcked[rest:])
	c.autoAcked = c.autoAcked[:rest]
	c.deliverMail()
	c.doChores()
}

// later puts off a call into a queue until doChores.
func (c *connection) later(chore func()) { c.chores = append(c.chores, chore) }

// doChores makes the calls that were put off. Chores go before settlements, so
// that a consumer is gone before its messages come back. One goroutine works
// at a time, to keep the order; it also does what others add meanwhile.
func (c *connection) doChores() {
	if c.doingChores || len(c.chores)+len(c.settlements) == 0 {
		return
	}
	c.doingChores = true
	for len(c.chores)+len(c.settlements) > 0 {
		chores, settlements := c.chores, c.settlements
		c.chores, c.settlements = nil, c.spareSettlements
		c.mu.Unlock()
		for _, chore := range chores {
			chore()
		}
		consume.Settle(settlements)
		clear(settlements)
		c.mu.Lock()
		c.spareSettlements = settlements[:0]
		c.deliverMail()
	}
	c.doingChores = false
	c.progress.Broadcast()
}

// finishChores is doChores for a goroutine of its own.
func (c *connection) finishChores() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.doChores()
}

// catchUp waits until the queues know of all that the app has done.
func (c *connection) catchUp() {
	c.doChores()
	c.await(0, func() bool { return !c.doingChores })
}
