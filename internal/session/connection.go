package session

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/consumerpool"
	"github.com/shardproxy/shardproxy/internal/backend"
	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/observe"
	"github.com/shardproxy/shardproxy/internal/support/sockopt"
)

const (
	// deliveryHighWater is how much may wait for the app before deliveries pause.
	deliveryHighWater = 256 << 10
	// replyHighWater is how much may wait for the app before its input is left
	// unread. Deliveries do not count: an app may finish a write before it reads on.
	replyHighWater = 4 << 20
	// confirmTimeout is how long a close or a count waits for sharded publishes.
	confirmTimeout = 5 * time.Second
	// blockedAfter is how long a publish must wait on an alarm before the app is told.
	blockedAfter = 250 * time.Millisecond
)

// Terms is what the handshake settled.
type Terms struct {
	FrameMax   int
	ChannelMax uint16
	// AppChannelMax is the app's own, lower limit, which leaves room for a spare channel.
	AppChannelMax uint16
	Broker        rabbit.Version
	// CancelNotify and BlockedNotify are capabilities of the app's client.
	CancelNotify, BlockedNotify bool
}

// connectionState is where a connection is in its life.
type connectionState uint8

const (
	connectionOpen connectionState = iota
	// connectionClosing passes on a close that the app or the broker began.
	connectionClosing
	// connectionAborted closes both sides for a reason of our own.
	connectionAborted
	connectionEnded
)

// connection pairs an app's connection with its own connection to the broker.
//
// Two goroutines read, one from each peer, and handle each frame under mu. A queue
// never takes mu: it leaves messages in mailboxes. And no queue's lock is taken under
// mu: such calls go through callUnlocked or later.
type connection struct {
	host   *Host
	logger *slog.Logger
	vhost  *control.VHost
	hooks  observe.Hooks
	terms  Terms
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
	inbox  inbox

	// turn is held by whoever may send the broker a request and wait for its
	// reply: the goroutine that reads the app, or a timer.
	turn sync.Mutex
	// gatherer belongs to the goroutine that reads the app.
	gatherer gatherer

	mu sync.Mutex
	// progress is broadcast when something that await may be waiting for happens.
	progress    sync.Cond
	app, broker peer
	channels    map[uint16]*channel
	state       connectionState
	rights      rights
	held        held
	// tallies is what gets have found in each queue. disturbances counts all else that may have changed it.
	tallies      map[*control.Queue]*tally
	disturbances uint64
	// hasMessaged is set once the app has published, or had a sharded delivery.
	hasMessaged bool
	// seconds is the clock for ack timeouts, which runs from the first sharded consumer on.
	seconds   int64
	stopClock func() bool
	// queuedDeliveries counts the bytes of our own deliveries that wait for the app.
	queuedDeliveries int
	// brokerBlocked and selfBlocked are the two causes of connection.blocked.
	brokerBlocked, selfBlocked bool
	// registering is set while a publish waits for the control log.
	registering, watchingAlarm bool

	// settlements and chores wait to be done outside the lock, in order.
	settlements      []consumerpool.Settlement
	spareSettlements []consumerpool.Settlement
	chores           []func()
	doingChores      bool
	// autoAcked are settled once they are written to the app.
	autoAcked []consumerpool.Settlement
	spareMail []*consumerpool.Message
	// unflushed lists the writers with publishes from this read batch.
	unflushed []backend.Writer
}

func (c *connection) isOpen() bool { return c.state == connectionOpen }

func (c *connection) run() {
	defer c.every(c.app.socket.Heartbeat/2, func() { c.beat(&c.app) })()
	defer c.every(c.broker.socket.Heartbeat/2, func() { c.beat(&c.broker) })()
	defer c.every(rightsLifetime, func() { c.spawn(c.recheckConsumers) })()
	c.tasks.Go(c.readBroker)
	c.readApp()
	c.tasks.Wait()
	if c.stopClock != nil {
		c.stopClock()
	}
}

// every calls step under the lock at each interval, until the result is called.
func (c *connection) every(interval time.Duration, step func()) (stop func() bool) {
	if interval <= 0 {
		return func() bool { return false }
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.startTimer(interval, step)
}

// startTimer is every for a caller that has the lock.
func (c *connection) startTimer(interval time.Duration, step func()) (stop func() bool) {
	var timer *time.Timer
	timer = time.AfterFunc(interval, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.state != connectionEnded {
			step()
			timer.Reset(interval)
		}
	})
	return timer.Stop
}

// spawn runs a task that takes the lock by itself.
func (c *connection) spawn(task func()) {
	if c.state != connectionEnded {
		c.tasks.Go(task)
	}
}

// beat sends our own heartbeat. A peer's cannot be relayed: it sends none while
// it is busy, and the frames that it is busy with may never reach the other.
func (c *connection) beat(p *peer) {
	if !p.wrote && p.queued() == 0 {
		p.write(wire.Heartbeat)
		c.kick(p)
	}
	p.wrote = false
}

func (c *connection) readApp() {
	var err error
	for err == nil {
		c.turn.Lock()
		err = c.handleBatch(&c.app, c.fromApp)
		if err == nil {
			c.mu.Lock()
			c.endAppBatch()
			c.await(0, func() bool { return c.app.queued()-c.queuedDeliveries < replyHighWater })
			c.mu.Unlock()
		}
		c.turn.Unlock()
		if err == nil {
			if c.gatherer.shouldPause(c.app.socket.Reader.LastRead()) {
				sockopt.Gather(c.app.socket.Conn, ampleRead, gatherPause)
			}
			err = c.app.fill()
		}
	}
	c.turn.Lock()
	defer c.turn.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endAppBatch()
	if reason := new(wire.Error); errors.As(err, &reason) {
		c.abort(reason)
		c.flushBeforeClose(&c.app)
		c.unlocked(c.app.socket.Linger)
	}
	c.end()
}

func (c *connection) readBroker() {
	var err error
	for err == nil {
		err = c.handleBatch(&c.broker, c.fromBroker)
		c.mu.Lock()
		c.doChores()
		c.kick(&c.broker)
		c.flush(&c.app)
		c.mu.Unlock()
		if err == nil {
			err = c.broker.fill()
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.broker.broken = true
	_ = c.broker.socket.Close()
	if c.state == connectionClosing {
		// Once the app has heard the broker's last word, it may be waiting for the socket to close.
		c.flushBeforeClose(&c.app)
		c.unlocked(func() { _ = c.app.socket.Close() })
	}
	c.abort(wire.Errorf(wire.ConnectionForced, "shardproxy lost its connection to the broker"))
	c.doChores()
}

func (c *connection) handleBatch(from *peer, handle func(wire.Frame)) error {
	for {
		frame, err := from.socket.Reader.Next()
		if frame == nil {
			return err
		}
		if frame.Type() != wire.FrameHeartbeat || frame.Channel() != 0 {
			c.mu.Lock()
			handle(frame)
			c.mu.Unlock()
		}
	}
}

// endAppBatch sends on all that the app's frames have brought about so far.
func (c *connection) endAppBatch() {
	if writers := c.unflushed; len(writers) > 0 {
		c.unflushed = nil
		c.unlocked(func() {
			for _, writer := range writers {
				writer.Flush()
			}
		})
	}
	c.doChores()
	c.flush(&c.broker)
	c.kick(&c.app)
}

// abort closes the connection with a reason of our own.
func (c *connection) abort(reason *wire.Error) {
	c.limitClosing()
	if !c.isOpen() {
		return
	}
	c.logger.Info("closing an app's connection", "app", c.app.socket.RemoteAddr().String(), "cause", reason.Text)
	c.beginClosing()
	c.state = connectionAborted
	c.app.writeMethod(0, &wire.ConnectionClose{Reason: *reason})
	c.broker.writeMethod(0, &wire.ConnectionClose{Reason: wire.Error{Code: wire.ReplySuccess, Text: "shardproxy: " + reason.Text}})
	c.kick(&c.app)
	c.kick(&c.broker)
}

// beginClosing stops all sharded work.
func (c *connection) beginClosing() {
	if !c.isOpen() {
		return
	}
	c.state = connectionClosing
	for _, ch := range c.channels {
		ch.stop()
	}
	c.cancel()
	c.progress.Broadcast()
	c.spawn(c.finishChores)
}

// limitClosing bounds the wait for both peers. An app's own close has no such
// limit, as the broker may still be working through what the app published.
func (c *connection) limitClosing() { time.AfterFunc(CloseTimeout, c.dropSockets) }

func (c *connection) dropSockets() {
	_ = c.app.socket.Close()
	_ = c.broker.socket.Close()
}

// end follows the last read from the app.
func (c *connection) end() {
	_ = c.app.socket.Close()
	c.app.broken = true
	for _, ch := range c.channels {
		ch.stop()
	}
	c.doChores()
	// A layout change must not think these publishes lost while they may arrive.
	c.await(confirmTimeout, func() bool { return c.broker.broken || !c.hasUnconfirmed() })
	c.beginClosing()
	c.flushBeforeClose(&c.broker)
	c.dropSockets()
	for _, ch := range c.channels {
		ch.silence()
	}
	c.flush(&c.app)
	for c.app.writing || c.doingChores {
		c.progress.Wait()
	}
	c.doChores()
	c.state = connectionEnded
}

func (c *connection) hasUnconfirmed() bool {
	for _, ch := range c.channels {
		if ch.publisher.confirms.holding > 0 {
			return true
		}
	}
	return false
}
