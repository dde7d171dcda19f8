// Package proxy is the sidecar's AMQP face. Each app connection gets a
// connection of its own to the broker. Frames pass as they are, unless they
// concern a sharded queue.
package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/shardproxy/shardproxy/internal/config"
	"github.com/shardproxy/shardproxy/internal/engine"
	"github.com/shardproxy/shardproxy/internal/message/wire"
	"github.com/shardproxy/shardproxy/internal/support/wait"
)

const acceptRetryDelay = 100 * time.Millisecond

// Server accepts app connections.
type Server struct {
	engine   *engine.Engine
	config   *config.Config
	logger   *slog.Logger
	listener net.Listener
	held     *heldLimit
	// connections holds each open *connection as a key.
	connections sync.Map
	pulse       wait.Pulse

	// ctx ends when the remaining apps are to be sent away.
	ctx    context.Context
	cancel context.CancelFunc
	tasks  sync.WaitGroup
}

// Listen starts serving on the configured address.
func Listen(cfg *config.Config, e *engine.Engine, logger *slog.Logger) (*Server, error) {
	listener, err := net.Listen("tcp", cfg.Listen)
	if err != nil {
		return nil, err
	}
	if cfg.ListenTLS != nil {
		listener = tls.NewListener(listener, cfg.ListenTLS)
	}
	s := &Server{engine: e, config: cfg, logger: logger, listener: listener, held: newHeldLimit(cfg.Memory)}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.tasks.Go(s.accept)
	s.tasks.Go(s.watchLocks)
	return s, nil
}

// Address is where apps connect.
func (s *Server) Address() string { return s.listener.Addr().String() }

// Close tells the remaining apps that the sidecar is going, and waits until
// their connections have ended, which takes a few seconds at most.
func (s *Server) Close() {
	_ = s.listener.Close()
	s.cancel()
	s.tasks.Wait()
}

func (s *Server) accept() {
	for {
		socket, err := s.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			s.logger.Warn("cannot accept a connection", "cause", err)
			time.Sleep(acceptRetryDelay)
			continue
		}
		if s.engine.Connections.Add(1) > int64(s.config.MaxConnections) {
			s.engine.Connections.Add(-1)
			s.logger.Warn("refused a connection: max_connections is reached", "limit", s.config.MaxConnections)
			_ = socket.Close()
			continue
		}
		s.tasks.Go(func() {
			defer s.engine.Connections.Add(-1)
			s.serve(socket)
		})
	}
}

func (s *Server) serve(socket net.Conn) {
	c, err := s.shakeHands(socket)
	if err != nil {
		s.logger.Debug("a connection did not open", "app", socket.RemoteAddr().String(), "cause", err)
		return
	}
	defer s.engine.Leave(c.vhost)
	s.connections.Store(c, nil)
	defer s.connections.Delete(c)
	defer context.AfterFunc(s.ctx, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.abort(wire.Errorf(wire.ConnectionForced, "shardproxy is shutting down"))
	})()
	c.run()
}

// watchLocks passes through every connection's lock, which nothing holds while it waits for a peer.
func (s *Server) watchLocks() {
	for {
		s.pulse.Beat()
		if !wait.Sleep(s.ctx, wait.StuckAfter/4) {
			return
		}
		for key := range s.connections.Range {
			c := key.(*connection)
			c.mu.Lock()
			c.mu.Unlock() //nolint:staticcheck // Getting the lock is the whole test.
		}
	}
}

// Stuck is nil unless some connection's lock has not come free for a long time. The server may be nil.
func (s *Server) Stuck() error {
	if s == nil {
		return nil
	}
	if silence := s.pulse.Silence(); silence > wait.StuckAfter && s.ctx.Err() == nil {
		return fmt.Errorf("an app's connection has not been served for %s", silence.Round(time.Second))
	}
	return nil
}
