package amqpconn

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/rabbit"
	"github.com/shardproxy/shardproxy/internal/support/sockopt"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const (
	// goodbyeLimit bounds the wait for the broker's connection.close-ok.
	goodbyeLimit = time.Second
	// pausedBeat is short because only a write notices that the broker has
	// dropped a connection whose reads are paused.
	pausedBeat = 25 * time.Millisecond
	// flushThreshold is how much may wait for a Flush.
	flushThreshold = 64 << 10
	// maxKeptBuffer is the largest write buffer that is used again.
	maxKeptBuffer = 1 << 20
)

var (
	// ErrClosed reports a connection or a channel that this side closed.
	ErrClosed = errors.New("closed by the sidecar")
	// ErrStale reports a connection that the broker may have given up.
	ErrStale = errors.New("heartbeats with the broker were missed")
)

// Conn is a connection. It is safe for concurrent use. What waits to be sent
// has no limit here: callers bound it by their unconfirmed or unacked messages.
type Conn struct {
	// Version is that of the node at the other end.
	Version rabbit.Version

	socket  net.Conn
	tuned   wire.ConnectionTuneOK
	started time.Time
	life    liveness
	blocked atomic.Bool
	wake    wait.Signal
	ctx     context.Context
	cancel  context.CancelCauseFunc
	running sync.WaitGroup

	mu          sync.Mutex
	out         []byte
	channels    map[uint16]*Channel
	lastChannel uint16
}

func start(socket net.Conn, frames *wire.Reader, tuned wire.ConnectionTuneOK, options Options) *Conn {
	heartbeat := time.Duration(tuned.Heartbeat) * time.Second
	beat := heartbeat / beatsPerHeartbeat
	c := &Conn{
		socket: socket, tuned: tuned, started: time.Now(),
		life: liveness{patience: unleasedPatienceInBeats * beat, leased: options.Leased},
		wake: wait.NewSignal(), channels: map[uint16]*Channel{},
	}
	c.ctx, c.cancel = context.WithCancelCause(context.Background())
	if options.Leased {
		c.life.patience = patienceInBeats * beat
		sockopt.LimitUnacknowledged(socket, heartbeat)
	}
	frames.FrameMax = int(tuned.FrameMax)
	c.running.Go(func() { (&receiver{conn: c, frames: frames, pause: options.Pause}).run() })
	c.running.Go(c.writeLoop)
	c.running.Go(func() { c.beatLoop(beat) })
	return c
}

// Fresh reports whether the broker must still regard the connection as alive.
// One that is not ends within a quarter of a heartbeat.
func (c *Conn) Fresh() bool { return c.ctx.Err() == nil && c.life.fresh(c.age()) }

// Blocked reports whether the broker has stopped reading because of an alarm.
func (c *Conn) Blocked() bool { return c.ctx.Err() == nil && c.blocked.Load() }

// ChannelMax is how many channels can be open at once.
func (c *Conn) ChannelMax() int { return int(c.tuned.ChannelMax) }

// Done closes when the connection has ended.
func (c *Conn) Done() <-chan struct{} { return c.ctx.Done() }

// Err says why the connection ended, or is nil.
func (c *Conn) Err() error { return context.Cause(c.ctx) }

// Flush starts sending what was written.
func (c *Conn) Flush() { c.wake.Raise() }

// Abort drops the connection without waiting.
func (c *Conn) Abort(reason error) { c.cancel(reason) }

// Close says goodbye and waits for the connection's goroutines, so a Handler
// must not call it.
func (c *Conn) Close() {
	defer time.AfterFunc(goodbyeLimit, func() { c.Abort(ErrClosed) }).Stop()
	c.mu.Lock()
	c.out = wire.AppendMethod(c.out, 0, &wire.ConnectionClose{Reason: wire.Error{Code: wire.ReplySuccess}})
	c.mu.Unlock()
	c.Flush()
	c.running.Wait()
}

func (c *Conn) age() time.Duration { return time.Since(c.started) }

func (c *Conn) writeLoop() {
	var batch []byte
	for {
		select {
		case <-c.wake:
		case <-c.Done():
			return
		}
		c.mu.Lock()
		batch, c.out = c.out, batch[:0]
		c.mu.Unlock()
		if len(batch) == 0 {
			continue
		}
		if _, err := c.socket.Write(batch); err != nil {
			c.Abort(lost(err))
			return
		}
		c.life.noteWrite(c.age())
		if cap(batch) > maxKeptBuffer {
			batch = nil
		}
	}
}

// beatLoop stands apart from the others, which may both be stuck on the socket.
func (c *Conn) beatLoop(beat time.Duration) {
	defer c.socket.Close()
	ticker := time.NewTicker(beat)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-c.Done():
			return
		}
		if !c.Fresh() {
			c.Abort(ErrStale)
			return
		}
		c.mu.Lock()
		if len(c.out) == 0 {
			c.out = append(c.out, wire.Heartbeat...)
		}
		c.mu.Unlock()
		c.Flush()
		if c.life.paused.Load() {
			ticker.Reset(pausedBeat)
		} else {
			ticker.Reset(beat)
		}
	}
}

func lost(err error) error { return fmt.Errorf("the connection to the broker was lost: %w", err) }
