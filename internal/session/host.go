package session

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/shardproxy/shardproxy/internal/control"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/observe"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

// Host is what all of a sidecar's connections share.
type Host struct {
	logger *slog.Logger
	hooks  observe.Hooks
	held   *heldLimit
	// accepted is the largest body that the broker is known to take from anyone.
	accepted atomic.Pointer[acceptedSize]
	// connections holds each open *connection as a key.
	connections sync.Map
	pulse       wait.Pulse
}

type acceptedSize struct {
	bytes int
	at    time.Time
}

func (h *Host) largestBody() int {
	if accepted := h.accepted.Load(); accepted != nil && time.Since(accepted.at) < rightsLifetime {
		return accepted.bytes
	}
	return 0
}

// NewHost takes the sidecar's memory setting.
func NewHost(logger *slog.Logger, hooks observe.Hooks, memory int64) *Host {
	return &Host{logger: logger, hooks: hooks, held: newHeldLimit(memory)}
}

// Serve returns when the connection has ended. When ctx ends, the app is sent away.
func (h *Host) Serve(ctx context.Context, vhost *control.VHost, app, broker Socket, terms Terms) {
	c := &connection{
		host: h, logger: h.logger, vhost: vhost, hooks: h.hooks, terms: terms, app: newPeer(app), broker: newPeer(broker),
		channels: map[uint16]*channel{}, held: held{shared: h.held}, inbox: inbox{arrived: wait.NewSignal()},
	}
	c.progress.L = &c.mu
	c.ctx, c.cancel = context.WithCancel(context.Background())
	h.connections.Store(c, nil)
	defer h.connections.Delete(c)
	defer context.AfterFunc(ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.abort(wire.Errorf(wire.ConnectionForced, "shardproxy is shutting down"))
	})()
	c.run()
}

// WatchLocks passes through every connection's lock, which nothing holds while it waits for a peer, until ctx ends.
func (h *Host) WatchLocks(ctx context.Context) {
	h.pulse.Beat()
	wait.Repeat(ctx, nil, wait.StuckAfter/4, func() {
		for key := range h.connections.Range {
			c := key.(*connection)
			c.mu.Lock()
			c.mu.Unlock() //nolint:staticcheck // Getting the lock is the whole test.
		}
		h.pulse.Beat()
	})
}

// Stuck is nil unless some connection's lock has not come free for a long time.
func (h *Host) Stuck() error {
	if silence := h.pulse.Silence(); silence > wait.StuckAfter {
		return fmt.Errorf("an app's connection has not been served for %s", silence.Round(time.Second))
	}
	return nil
}
